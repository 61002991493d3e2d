"""The same seeds give the same batches as in the releases."""

import pytest

from tests.compat import cases, recording


@pytest.mark.parametrize("name", cases.CASES)
def test_results_are_those_of_the_release(name, recorded_data):
    case = cases.CASES[name]
    recording.assert_as_recorded(case.use(case.make()), name)
