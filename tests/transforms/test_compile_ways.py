"""The direct way and `torch.compile` give the same results, and the first can be turned off."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from gpuload.transforms.compiling import direct, dynamo
from gpuload.transforms.compiling.common import Input
from gpuload.transforms.compiling.direct import graph
from gpuload.transforms.functional import selection
from tests.steps import STEPS, WITH_FUNCTIONS, CountingBackend, make, make_batch

KEYS = gl.random.keys(4, 0)
CPU = torch.device("cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="the direct way serves only Linux")
@pytest.mark.parametrize(
    ("version", "is_direct"),
    [
        ("2.11.0", True),
        ("2.14.1+cu130", True),
        ("2.110.0", False),
        ("2.14.0.dev20260601+cu130", False),
        ("2.14.0a0+git1234567", False),
        ("3.11.0", False),
    ],
)
def test_the_direct_way_serves_only_tested_releases(version, is_direct, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    inputs = (Input("image", True, (1, 5, 7), torch.float32, CPU),)
    assert (direct.graph_for(T.random_flip(), inputs, CPU) is not None) == is_direct


@pytest.mark.filterwarnings("error::gpuload.FallbackWarning")
def test_an_untested_torch_goes_through_torch_compile_with_no_warning(monkeypatch):
    monkeypatch.setattr(graph, "TESTED_TORCH", ())
    backend, graph_for = CountingBackend(), dynamo.graph_for  # so no C++ has to be built
    monkeypatch.setattr(dynamo, "graph_for", lambda *given: graph_for(*given[:2], backend))
    step, image = T.random_gain((1, 2)), make_batch()["image"]
    assert_close(T.compile(step)(image, KEYS), step(image, KEYS))
    assert len(backend.graphs) == 1


@pytest.mark.exhaustive
@pytest.mark.inductor
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("half", [0, 1])
def test_both_ways_agree_with_each_other_and_with_eager_on_every_step(
    half, real_device, monkeypatch
):
    """Each step is a view of the same input, so that an error in one cannot hide in the next."""
    monkeypatch.setattr(selection, "by_partition", selection.by_histogram)  # the GPU's fallback
    names = [name for name in STEPS if name not in WITH_FUNCTIONS][half::2]
    every = T.views(**{name.replace(" ", "_"): make(name) for name in names})
    batch = make_batch(dtype=torch.float32 if half else torch.uint8, device=real_device)

    def through(way):
        compiled = T.compile(every)
        result = compiled(batch, KEYS)
        assert [type(each) for each in compiled._graphs.values()] == [way]
        return result

    results = {"eager": every(batch, KEYS)}
    if graph.is_available():
        results["direct"] = through(graph.DirectGraph)
    monkeypatch.setattr(graph, "TESTED_TORCH", ())
    results["torch.compile"] = through(dynamo.DynamoGraph)

    for ways in itertools.combinations(results, 2):
        first, second = (results[way] for way in ways)
        assert first.keys() == second.keys()
        for name, value in first.items():
            assert (value.shape, value.dtype) == (second[name].shape, second[name].dtype)
            close = torch.isclose(value.float(), second[name].float(), rtol=0, atol=0.01)
            assert close.float().mean() > 0.998, (name, ways)  # a tie may round either way


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_the_tests_of_results_pass_with_the_direct_way_turned_off():
    program = """
import pytest
from gpuload.transforms.compiling.direct import graph
graph.TESTED_TORCH = ()
raise SystemExit(pytest.main(["-q", "-m", "inductor", "tests/transforms"]))
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
