"""The same seeds give the same batches as in the release."""

import pytest

from gpuload import transforms as T
from tests.compat import cases, recording

# These give no batch, or make their objects through old import paths.
NOT_BATCHES = ("-error-", "loader-finding", "loader-place", "loader-report", "loader-stitcher")
NAMES = [name for name in cases.CASES if not any(part in name for part in NOT_BATCHES)]


@pytest.mark.parametrize("name", NAMES)
def test_results_are_those_of_the_release(name, recorded_data):
    case = cases.CASES[name]
    recording.assert_as_recorded(case.use(case.make()), name)


def test_the_recipe_has_every_released_step():
    released = {path.partition(":")[2] for path in recording.results()["public names"]}
    others = {"Compiled", "Transform", "compile", "drawn", "invert", "read_size", "repeat"}
    groups = {"compose", "one_of", "views"}
    assert released.intersection(T.__all__) - others - groups == set(cases.STEPS)
