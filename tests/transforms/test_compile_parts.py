"""A long compiled pipeline runs in parts on a CPU, with the same results."""

import pytest
import torch
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from gpuload.transforms.compiling.direct import graph, parts
from gpuload.transforms.compiling.direct.store import Program


@pytest.mark.parametrize("size", [2, 3, 4, 7, 8, 9, 33])
def test_parts_cover_the_batch_and_keep_every_thread_busy(size, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    split = parts.split(Program("", {}, [], [], [], "True", scratch=1 << 30), size)
    assert [i for part in split for i in range(size)[part]] == list(range(size))
    assert len(split) == max(size // 4, 1)


def test_code_for_one_batch_size_runs_whole():
    program = Program("", {}, [], [], [], "L['t0'] == 99", scratch=1 << 30)
    assert parts.split(program, 99) == [slice(0, 99)]


@pytest.mark.inductor
@pytest.mark.skipif(not graph.is_available(), reason="the direct way does not serve this torch")
def test_results_do_not_depend_on_the_parts(monkeypatch):
    view = T.compose(T.random_resized_crop(4), T.cast(torch.float64, channels_last=True))
    pipeline = T.views(local=T.repeat(view, 3))
    size = 2 * max(torch.get_num_threads(), 2) + 1
    batch, keys = {"image": torch.rand(size, 2, 10, 40)}, gl.random.keys(size, 0)
    compiled = T.compile(pipeline)
    whole = compiled(batch, keys)["local_image"]
    assert_close(whole, pipeline(batch, keys)["local_image"], atol=1e-5, rtol=0)

    counts, run = [], parts.run
    monkeypatch.setattr(parts, "_KEPT_BYTES", 1)
    monkeypatch.setattr(parts, "run", lambda split, f: counts.append(len(split)) or run(split, f))
    joined = compiled(batch, keys)["local_image"]
    assert counts == [2]
    assert torch.equal(joined, whole)
    assert joined.is_contiguous(memory_format=torch.channels_last)
