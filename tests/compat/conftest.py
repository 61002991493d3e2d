import pytest

from tests.compat import recording


@pytest.fixture(scope="package")
def _served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with recording.served(folder) as url:
        yield folder, url


@pytest.fixture
def recorded_data(_served):
    """The test runs in the folder of the data that the recorded cases read."""
    with recording.inside(*_served):
        yield
