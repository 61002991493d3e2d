import gc
import importlib.util
import os
import re
from pathlib import Path

import pytest
import torch

from gpuload.reading.native import library
from tests.simulated import simulate

CORPUS = Path(os.environ.get("GPULOAD_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
SIMULATED, GPU = pytest.mark.simulated_cuda, pytest.mark.gpu
# Or netCDF4 would point h5py at plugins that were built for another copy of HDF5.
os.environ.setdefault("HDF5_PLUGIN_PATH", str(Path(__file__).parent / "fixtures"))

if importlib.util.find_spec("hypothesis"):  # see --skip-missing
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=int(os.environ.get("GPULOAD_TEST_EXAMPLES", 150)),
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--skip-missing",
        action="store_true",
        help="skip the tests that need a package which is not installed, as on a borrowed GPU",
    )


def _skip_if_a_package_is_missing(report, config):
    if report.failed and config.getoption("--skip-missing"):
        words = r"No module named '(?!gpuload|tests|benchmarks)(\w+)|requires the '(\w+)' package"
        if match := re.search(words, report.longreprtext):
            report.outcome = "skipped"
            report.longrepr = (report.fspath, 0, f"{match[1] or match[2]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_a_package_is_missing((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_a_package_is_missing((yield), item.config)


def pytest_collection_modifyitems(config, items):
    """With no GPU, leave out the tests that need one. Asked for by `-m gpu`, they fail instead."""
    asked = config.option.markexpr
    unwanted = set() if "exhaustive" in asked else {"exhaustive"}
    if not torch.cuda.is_available() and asked != "gpu":
        unwanted.add("gpu")
    left_out = {item for item in items if any(map(item.get_closest_marker, unwanted))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Tracing makes many objects, and each collection would walk all that has been imported."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def collect_garbage():
    """Each simulated GPU maps a large workspace. With too many of them left, no fork succeeds."""
    yield
    gc.collect()


@pytest.fixture
def corpus():
    if not CORPUS.is_dir():
        pytest.skip(f"the public test arrays are not at {CORPUS}; set GPULOAD_CORPUS")
    return CORPUS


@pytest.fixture
def machine():
    with simulate() as simulated:
        yield simulated


def _device(request, kind):
    if kind == "simulated":
        request.getfixturevalue("machine")
    return "cpu" if kind == "cpu" else "cuda"


_CUDA = [pytest.param("simulated", marks=SIMULATED), pytest.param("gpu", marks=GPU)]


@pytest.fixture(params=_CUDA)
def cuda(request):
    """The name of a CUDA device, simulated or real."""
    return _device(request, request.param)


@pytest.fixture(params=["cpu", *_CUDA])
def device(request):
    return _device(request, request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def real_device(request):
    return request.param


@pytest.fixture(
    params=[
        "cpu-host",
        "python-host",
        *[
            pytest.param(f"{kind.values[0]}-{route}", marks=kind.marks)
            for kind in _CUDA
            for route in ("gds", "staged", "host")
        ],
    ]
)
def way(request):
    """Arguments for `gl.read`: every route on every device. A named route never falls back."""
    kind, route = request.param.split("-")
    if kind == "python":
        request.getfixturevalue("monkeypatch").setattr(library, "load", lambda: None)
        kind = "cpu"
    return {"device": _device(request, kind), "route": route}
