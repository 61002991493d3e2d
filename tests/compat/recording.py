"""The recorded files, and the folder and server that their pickles refer to."""

import contextlib
import functools
import io
import json
import os
import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from unittest import mock

from tests.compat import cases, data, summary
from tests.servers import serve

FIXTURES = Path(__file__).parents[1] / "fixtures"
RESULTS = FIXTURES / "released_results.json"
PICKLES = FIXTURES / "released_pickles.zip"
CHECKPOINT = FIXTURES / "released_lightning.ckpt"
# What the stored pickles call the data's folder and its server.
FOLDER = "/recorded"
URL = "http://server.invalid"


@contextlib.contextmanager
def served(folder):
    """Write the data and serve it on loopback. Yields the URL."""
    data.write(folder)
    with serve(folder) as server:
        yield server.url


# The parts of recorded results that were wrong. Other tests hold their right values.
CORRECTED = {"sources-subset": "parts"}  # a subset changed its images' sides in a split


@contextlib.contextmanager
def inside(folder, url):
    """Let the cases find the data."""
    with mock.patch.dict(os.environ, {cases.SERVER: url}), contextlib.chdir(folder):
        yield


@functools.cache
def results():
    return json.loads(RESULTS.read_text())


def assert_as_recorded(result, name):
    recorded = results()[name]
    if wrong := CORRECTED.get(name):
        result = {part: value for part, value in result.items() if part != wrong}
        recorded = {path: value for path, value in recorded.items() if path.split("/")[1] != wrong}
    summary.assert_matches(result, recorded, results()["rounding"])


def rewrite_pickle(pickled, replace):
    """Pass each string in a pickle through `replace`. Frames are optional, and are left out."""
    operations = list(pickletools.genops(pickled))
    ends = [start for _, _, start in operations[1:]] + [len(pickled)]
    parts = []
    for (operation, value, start), end in zip(operations, ends, strict=True):
        if "UNICODE" in operation.name:
            text = replace(value).encode()
            parts.append(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)
        elif operation.name != "FRAME":
            parts.append(pickled[start:end])
    return b"".join(parts)


def rewrite_checkpoint(saved, replace):
    """The same, for the pickle inside a file from `torch.save`."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith("/data.pkl"):
                content = rewrite_pickle(content, replace)
            new.writestr(zipfile.ZipInfo(name), content)
    return result.getvalue()


def to_here(text):
    """Point a stored path or URL at the data. It needs `inside`."""
    return text.replace(FOLDER, os.getcwd()).replace(URL, os.environ[cases.SERVER])


def stored_pickle(name):
    with zipfile.ZipFile(PICKLES) as archive:
        return rewrite_pickle(archive.read(name), to_here)
