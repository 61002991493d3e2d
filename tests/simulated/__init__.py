"""A simulated CUDA machine, on which the real prefetcher, executor and kernel source run.

It replaces `gpuload.runtime.device.Cuda` and NVIDIA's libraries, and nothing above them. It shows
that the logic and the ordering are right. It says nothing about speed, or about real hardware.
"""

import contextlib
import functools

import pytest

from gpuload.reading.cuda import engine, libraries
from gpuload.runtime import device
from tests.simulated.cupy import FakeCupy
from tests.simulated.gpu import SimulatedCuda
from tests.simulated.kvikio import FakeKvikio
from tests.simulated.machine import Machine
from tests.simulated.nvcomp import FakeNvcomp


@contextlib.contextmanager
def simulate(gpus=2):
    """Yield the machine. Leaving the block fails if anything broke its rules."""
    pytest.importorskip("nvidia.libnvcomp", reason="the simulation needs the cu13 extra's headers")
    machine = Machine()
    machine.cupy, machine.kvikio = FakeCupy(machine), FakeKvikio(machine)
    machine.nvcomp, machine.cufile = FakeNvcomp(machine), machine.kvikio.cufile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "count", lambda start=True: gpus)
        patch.setattr(device, "current_index", lambda: machine.thread.gpu)
        patch.setattr(device, "cuda", functools.cache(lambda i: SimulatedCuda(machine, i)))
        patch.setattr(device, "has_started", lambda: bool(machine.streams))
        patch.setattr(engine, "_ENGINES", {})
        for name in ("cupy", "nvcomp", "kvikio"):
            patch.setattr(libraries, name, lambda name=name: getattr(machine, name))
        yield machine
    machine.finish()
