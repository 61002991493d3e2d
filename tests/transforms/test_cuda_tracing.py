"""Every step's CUDA branch can be traced. Fake tensors stand in for the GPU's, so nothing runs.

`make test-oldest` repeats this on the oldest supported torch, whose Dynamo follows less Python.
"""

import re
import tomllib
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from gpuload import transforms as T
from gpuload.transforms.compiling import generating
from gpuload.transforms.functional import bracketing, selection
from tests.cuda_codegen import generate
from tests.steps import STEPS, WITH_FUNCTIONS, make, make_batch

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


@pytest.mark.parametrize("name", STEPS)
def test_dynamo_traces_each_step_whole(name):
    batch = make_batch(dtype=torch.uint16)
    code, shape = through_dynamo(make(name), batch)
    assert shape == make(name)(batch)["image"].shape[1:]
    assert ("bracket_select" in code) == name.startswith("percentile")


@pytest.mark.parametrize("name", [name for name in STEPS if name not in WITH_FUNCTIONS])
def test_without_dynamo_each_step_traces_for_any_batch_size(name, monkeypatch):
    def no_code(graph, *_):
        assert not any(generating._is_in_place(node.target) for node in graph.graph.nodes)
        return "", {}

    monkeypatch.setattr(generating, "_write_code", no_code)
    batch = make_batch(dtype=torch.uint16)
    program = generate(make(name), batch).program
    assert [name for name, _ in program.results] == list(make(name)(batch))
    assert ("index", ("input", "index")) in program.results
    assert all(map(program.accepts, [2, 3, 4, 5, 1000]))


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
