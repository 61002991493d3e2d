"""The simulated device notices the mistakes that it exists to notice."""

import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload.reading.cuda import nvcomp
from gpuload.runtime import device as devices
from tests import stores
from tests.simulated import simulate
from tests.simulated.gpu import SimulatedCuda
from tests.simulated.machine import POISON, Violation

pytestmark = pytest.mark.simulated_cuda


def test_work_runs_only_when_the_host_waits_and_fresh_memory_is_poisoned(machine):
    gpu = devices.cuda(0)
    copied, fresh = (gpu.pinned((4,), torch.uint8).zero_() for _ in range(2))
    gpu.copy(gpu.upload(torch.ones(4, dtype=torch.uint8)), copied)
    gpu.copy(gpu.empty((4,), torch.uint8), fresh)
    assert copied.tolist() == fresh.tolist() == [0] * 4
    gpu.block(gpu.record())
    assert (copied.tolist(), fresh.tolist()) == ([1] * 4, [POISON] * 4)


@pytest.mark.parametrize("dropped", ["wait", "keep"])
def test_a_dropped_wait_or_keep_is_a_violation(monkeypatch, dropped):
    monkeypatch.setattr(SimulatedCuda, dropped, lambda *_: None)
    with pytest.raises(Violation, match="not ordered"), simulate():
        for batch in gl.prefetch([np.ones(9)] * 4, "cuda"):
            batch.sum()


def test_swapped_nvcomp_arguments_are_caught(tmp_path, monkeypatch):
    name = "nvcompBatchedZstdDecompressAsync"
    parameters = list(nvcomp.FUNCTIONS[name].items())
    parameters[2], parameters[3] = parameters[3], parameters[2]
    monkeypatch.setitem(nvcomp.FUNCTIONS, name, dict(parameters))
    stores.write(tmp_path)
    with pytest.raises(Violation, match="out of bounds"), simulate(), pytest.raises(gl.RouteError):
        gl.read(tmp_path, [(0, 0, 0)], stores.SHAPE, route="staged")
