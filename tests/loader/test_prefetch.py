"""`gl.prefetch`: structure, order, errors, stopping, and streams."""

import collections
import dataclasses
import gc
import itertools
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload.runtime import device as devices
from tests.batches import prefetch_threads

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    note: str


def test_structure_strings_and_length_are_kept(device):
    item = {
        "pair": Pair(torch.arange(3), [np.array([1.5], ">f4"), None, ("text", 4)]),
        "record": Record(torch.ones(2, 3).T, "note"),
        "names": np.array(["a", "b"]),
        "ordered": collections.OrderedDict(b=torch.tensor(7)),
    }
    batches = gl.prefetch([item, item], device)
    assert len(batches) == len(list(batches)) == 2
    result = next(iter(batches))
    tensors = [
        result["pair"].left,
        result["pair"].right[0],
        result["record"].value,
        result["ordered"]["b"],
    ]
    assert [t.tolist() for t in tensors] == [[0, 1, 2], [1.5], [[1, 1]] * 3, 7]
    assert result["pair"].right[1:] == [None, ("text", 4)]
    assert (result["record"].note, result["names"].tolist()) == ("note", ["a", "b"])
    assert type(result["ordered"]) is collections.OrderedDict
    gpu = devices.resolve(device)
    assert gpu is None or all(map(gpu.holds, tensors))


def test_a_kept_batch_is_never_overwritten_even_if_the_source_reuses_its_buffer(device):
    def refill(buffer):
        for i in range(20):
            buffer[:] = i
            yield buffer

    kept = list(gl.prefetch(refill(np.zeros(1000)), device))
    assert [batch.sum().item() for batch in kept] == [1000 * i for i in range(20)]


def test_batches_dropped_while_their_step_is_queued_are_safe(cuda):
    sums = [batch.sum() for batch in gl.prefetch((torch.full((99,), i) for i in range(30)), cuda)]
    assert [total.item() for total in sums] == [99 * i for i in range(30)]


def test_items_that_are_on_the_device_already_are_waited_for(cuda):
    gpu = devices.resolve(cuda)
    with gpu.use(gpu.new_stream()):
        items = gl.prefetch((gpu.upload(torch.full((9,), i)) for i in range(5)), cuda)
        assert [batch.sum().item() for batch in items] == [0, 9, 18, 27, 36]


def test_sparse_tensors(real_device):
    dense = torch.eye(3)
    with warnings.catch_warnings(action="ignore"):
        items = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()]
    assert all(len(devices._dense_parts(item)) > 1 for item in items)
    assert all(item.to_dense().cpu().equal(dense) for item in gl.prefetch(items, real_device))


def test_an_error_arrives_at_its_batch(device):
    def failing():
        yield from (torch.tensor(0), torch.tensor(1))
        raise KeyError("third")

    batches = iter(gl.prefetch(failing(), device, depth=5))
    assert [next(batches).item() for _ in range(2)] == [0, 1]
    with pytest.raises(KeyError, match="third"):
        next(batches)
    assert list(batches) == []


def test_it_runs_ahead_by_depth_and_no_further():
    made = threading.Semaphore(0)
    batches = iter(gl.prefetch((made.release() for _ in itertools.count()), "cpu", depth=3))
    next(batches)
    assert all(made.acquire(timeout=30) for _ in range(4))
    assert not made.acquire(timeout=0.2)


def test_break_stops_the_thread_without_the_garbage_collector(device):
    gc.collect()
    gc.disable()
    try:
        for _ in range(30):
            for _ in gl.prefetch(itertools.repeat(torch.ones(3)), device):
                break
        for thread in prefetch_threads():
            thread.join(30)
        assert not prefetch_threads()
    finally:
        gc.enable()


def test_next_then_a_loop_loses_nothing():
    batches = gl.prefetch(iter(range(6)), "cpu")
    assert [next(batches), *batches] == list(range(6))


def test_a_loop_after_a_break_loses_nothing():
    batches = gl.prefetch(iter(range(6)), "cpu")
    assert [*itertools.islice(batches, 2), *batches] == list(range(6))


def test_exit_is_quiet_while_threads_are_stalled_or_compute():
    program = """
import time, torch, gpuload as gl
def compute(forever):
    while forever:
        torch.nn.functional.avg_pool3d(torch.ones(1, 64, 64, 64), 3, 1, 1)
    return 0
for batch in gl.Loader(gl.map([0, 0, 1, 1], compute, workers=2), 2, device="cpu"):
    time.sleep(0.1)
    break
batches = iter(gl.prefetch((time.sleep(s) for s in (0, 9999)), "cpu"))
next(batches)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
