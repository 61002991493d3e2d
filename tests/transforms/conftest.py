import pytest

from tests import interpreted


@pytest.fixture(scope="session")
def interpreter():
    """Calls a function in a process where Triton interprets its kernels."""
    with interpreted.process() as call:
        yield call
