"""Every step's CUDA branch can be traced. Fake tensors stand in for the GPU's, so nothing runs.

`make test-oldest` repeats this on the oldest supported torch, whose Dynamo follows less Python.
"""

import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from gpuload import transforms as T
from gpuload.transforms.compiling.direct.graph import is_available
from gpuload.transforms.functional import bracketing, selection
from tests.cuda_codegen import generate
from tests.steps import CHAINS, make_batch, make_chain

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="it needs a CUDA build of torch")


def through_dynamo(step, batch):
    """The code of the one graph that `fullgraph=True` gives, and the shape of the image."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        results = graph.graph.output_node().args[0]
        examples = [node.meta["example_value"] for node in results]
        return lambda *_: examples

    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = {n: torch.empty(x.shape, dtype=x.dtype, device="cuda:0") for n, x in batch.items()}
        keys = torch.empty(len(batch["image"]), dtype=torch.int64, device="cuda:0")
        image = T.compile(step, backend=backend)(fakes, keys)["image"]
    assert (len(graphs), image.device.type) == (1, "cuda")
    return graphs[0].code, image.shape[1:]


@pytest.mark.parametrize("name", ["statistics", "functions"])
def test_dynamo_traces_percentiles_and_users_functions(name):
    """No other step has a branch for CUDA, and `test_compile.py` traces them all on the CPU."""
    batch = make_batch(dtype=torch.uint16)
    code, shape = through_dynamo(make_chain(name), batch)
    assert shape == make_chain(name)(batch)["image"].shape[1:]
    assert ("bracket_select" in code) == (name == "statistics")


@pytest.fixture
def traced(monkeypatch):
    """Makes `generate` stop after tracing, and lists the operations that it has traced."""
    if not is_available():
        pytest.skip("the direct way does not serve this torch")
    operations = []

    def no_code(graph, *_):
        operations.extend(node.target for node in graph.graph.nodes)
        return "", SimpleNamespace(constants={})

    monkeypatch.setattr("gpuload.transforms.compiling.direct.generating._write_code", no_code)
    return operations


@pytest.mark.parametrize("name", [name for name in CHAINS if name != "functions"])
def test_without_dynamo_each_step_traces_for_any_batch_size(name, traced):
    from gpuload.transforms.compiling.direct import generating

    batch = make_batch(dtype=torch.uint16)
    program = generate(make_chain(name), batch).program
    assert not any(map(generating._is_in_place, traced))
    assert (torch.ops.gpuload.bracket_select.default in traced) == (name == "statistics")
    assert [name for name, _ in program.results] == list(make_chain(name)(batch))
    assert ("index", ("input", "index")) in program.results
    assert all(map(program.accepts, [2, 3, 4, 5, 1000]))


def test_kornia_takes_its_formulas_for_compiling(traced, monkeypatch):
    """Its eager ones make `tiles2d` three times slower."""
    from kornia import color

    original, compiling = color.rgb_to_hsv, []

    def spy(image):
        compiling.append(torch.compiler.is_compiling())
        return original(image)

    monkeypatch.setattr(color, "rgb_to_hsv", spy)
    generate(T.random_hsv(hue=0.1), {"image": make_batch(2)["image"]})
    assert set(compiling) == {True}
    assert not torch.compiler.is_compiling()


@pytest.mark.parametrize(
    ("dtype", "side", "where", "passes"),
    [
        (torch.uint8, 16, None, 1),
        (torch.uint16, 16, "mask", 2),
        (torch.float32, 16, None, 3),
        (torch.uint16, 1024, None, 1),
        (torch.float32, 1024, "mask", 2),
    ],
)
def test_dynamo_traces_histograms_of_short_and_long_rows(dtype, side, where, passes, monkeypatch):
    monkeypatch.setattr(bracketing, "by_bracket", selection.by_histogram)
    image = torch.empty(2, 1, side, side, dtype=dtype, device="meta")
    code, _ = through_dynamo(T.percentile_normalize(where=where), {"image": image, "mask": image})
    assert code.count(".scatter_add(") == passes


def test_the_makefile_names_the_oldest_supported_torch():
    root = Path(__file__).parents[2]
    needs = tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"]
    tested = re.search(r"torch==(\d+\.\d+)\.0", (root / "Makefile").read_text())[1]
    assert f"torch>={tested}" in needs
