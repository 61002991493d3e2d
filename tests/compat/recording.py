"""The files that were recorded with each release, and the data that their cases read."""

import contextlib
import functools
import json
import os
from pathlib import Path
from unittest import mock

from tests.compat import cases, data, summary
from tests.servers import serve

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = ["924aafd", "60f4ece"]  # oldest first. Each has a folder in FIXTURES


@contextlib.contextmanager
def served(folder):
    """Write the data and serve it on loopback. Yields the URL."""
    data.write(folder)
    with serve(folder) as server:
        yield server.url


@contextlib.contextmanager
def inside(folder, url):
    """Let the cases find the data."""
    with mock.patch.dict(os.environ, {cases.SERVER: url}), contextlib.chdir(folder):
        yield


def up_to(release):
    return RELEASES[: RELEASES.index(release) + 1]


def recipes_of(release):
    """The names of the transforms that a release can make."""
    known = [name for name, case in cases.CASES.items() if case.since in up_to(release)]
    return [name for name in known if name.startswith("transforms-")]


@functools.cache
def results(release):
    """The results that are new in a release, or that differ from those of the one before."""
    path = FIXTURES / release / "results.json"
    return json.loads(path.read_text()) if path.exists() else {}


def latest(name, releases):
    """The last of these releases that recorded a result for a case, or None."""
    return next((each for each in reversed(releases) if name in results(each)), None)


def assert_as_recorded(result, name, release=RELEASES[-1]):
    of_release = results(latest(name, up_to(release)))
    summary.assert_matches(result, of_release[name], of_release["rounding"])
