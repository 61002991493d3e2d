"""The host's part in a read on a GPU route, with a device that does nothing. It needs no GPU.

Planning and tables run in Python between the core's calls, so no GPU makes a batch cost less.
"""

import contextlib
import math
import statistics
import time
import types
from unittest import mock

import numpy as np
import torch

import gpuload as gl
from benchmarks import reading
from gpuload.reading import reader
from gpuload.reading.cuda import engine, executor, gds, libraries, self_check
from gpuload.reading.files import Files
from gpuload.runtime import device as devices

WORKLOADS = ("plate", "sharded", "volume", "half-blank-slide")


def nothing(*arguments, **options):
    return None


class IdleGpu(devices.Cuda):
    """Every allocation is a view of the same host memory."""

    def __init__(self):
        super().__init__(0)
        self.memory = torch.zeros(1 << 30, dtype=torch.uint8)

    def empty(self, shape, dtype):
        return self.memory[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def pinned(self, shape, dtype):
        """A wave's report must read as no fault."""
        return torch.zeros(shape, dtype=dtype) if shape == (16,) else self.empty(shape, dtype)

    def use(self, stream):
        return contextlib.nullcontext()

    def holds(self, tensor):
        return True

    def handle(self):
        return 0

    def seconds_between(self, first, last):
        return 0.0

    def record(self, timed=False):
        return "an event"

    new_stream = wait = block = copy = keep = empty_cache = nothing


class IdleCupy:
    """Arguments are checked and converted as for a real launch."""

    class cuda:
        class Stream:
            from_external = staticmethod(contextlib.nullcontext)

    def __init__(self, **_):
        self.RawModule, self.compile = IdleCupy, nothing

    def get_function(self, name):
        return nothing


class IdleNvcomp:
    """Its scratch queries are real, so the waves are those of a real read."""

    def __init__(self):
        self.real = libraries.nvcomp()

    def __getitem__(self, name):
        idle = name.endswith("Async") or "CRC32" in name
        return (lambda *_: 0) if idle else self.real[name]


class IdleKvikio:
    """Files are really opened, and reads are only counted."""

    memory_register = memory_deregister = staticmethod(nothing)

    def __init__(self):
        self.calls = 0

    def CuFile(self, path, flags):
        self.calls += 1
        file = open(path, "rb")  # noqa: SIM115  # it closes with the handle, as kvikio's does
        return types.SimpleNamespace(fileno=file.fileno, raw_read_async=self.read)

    def read(self, target, stream, nbytes, offset, within):
        self.calls += 1
        return types.SimpleNamespace(check_bytes_done=lambda: nbytes)


@contextlib.contextmanager
def idle_device():
    gpu, nvcomp, kvikio = IdleGpu(), IdleNvcomp(), IdleKvikio()
    with (
        mock.patch.multiple(devices, count=lambda start: 1, cuda=lambda index: gpu),
        mock.patch.multiple(libraries, cupy=IdleCupy, nvcomp=lambda: nvcomp, kvikio=lambda: kvikio),
        mock.patch.object(gds.Gds, "probe", nothing),
        mock.patch.object(engine, "_ENGINES", {}),
        mock.patch.object(self_check, "verify", nothing),
    ):
        yield kvikio


def stages(read, windows):
    """Seconds for planning, for tables and launches, and for fetching; and the number of waves."""
    plans, fetches, waves = [], [], []
    plan_waves = executor.plan_waves

    def counting(*arguments):
        waves.append(len(made := plan_waves(*arguments)))
        return made

    def timed(function, spent):
        def call(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            if spent is plans or plans:  # planning fetches headers too
                spent.append(time.perf_counter() - began)
            return result

        return call

    with (
        mock.patch.object(reader, "make_plan", timed(reader.make_plan, plans)),
        mock.patch.object(executor, "plan_waves", counting),
        mock.patch.object(Files, "fetch", timed(Files.fetch, fetches)),
        mock.patch.object(gds.Gds, "read_to_gpu", timed(gds.Gds.read_to_gpu, fetches)),
    ):
        began = time.perf_counter()
        read(windows)
        whole = time.perf_counter() - began
    return sum(plans), whole - sum(plans) - sum(fetches), sum(fetches), sum(waves)


def host_side(device, rounds):
    results, rng = {}, np.random.default_rng()
    with idle_device() as kvikio:
        for name in WORKLOADS:
            make, window, batch = reading.WORKLOADS[name]
            for file in reading.files_of(make()):
                file.read_bytes()
            arrays = [gl.open_array(path) for path in make()]
            batches = [
                reading.random_windows(rng, arrays, window, 4 * batch)
                for _ in range(8 + 3 * rounds)
            ]
            staged, direct = (reading.with_gpuload(make(), "cuda:0", r) for r in ("staged", "gds"))
            rows = [stages(staged, windows) for windows in batches][8:]
            plan, tables, fetching, waves = map(statistics.median, zip(*rows, strict=True))
            for windows in batches[:8]:
                direct(windows)
            kvikio.calls = 0
            in_python = [sum(stages(direct, windows)[:3]) for windows in batches[8:]]
            results[name] = {
                "windows": 4 * batch,
                "python_ms": round(1000 * (plan + tables), 1),
                "plan_ms": round(1000 * plan, 1),
                "tables_ms": round(1000 * tables, 1),
                "fetch_ms": round(1000 * fetching, 1),
                "waves": waves,
                "gds_python_ms": round(1000 * statistics.median(in_python), 1),
                "kvikio_calls": round(kvikio.calls / len(in_python)),
            }
    return results
