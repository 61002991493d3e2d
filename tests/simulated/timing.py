"""Make the simulated machine's work take virtual time, at the speeds of a real one.

The real loader, executor and chooser run on a small store, whose batch stands for a large one.
This shows whether they schedule and choose well. Its times are never figures of real speed.
"""

import contextlib
import dataclasses

import pytest

from gpuload import prefetcher
from gpuload.formats.codecs.layout import Codec
from gpuload.reading import reader, runner
from gpuload.reading.cuda import fetch, memory
from gpuload.reading.host import executor as host
from gpuload.reading.routing import choosing, speeds
from gpuload.runtime import turns
from tests.simulated.clock import Clock, Resource

GB = 1e9


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The defaults were measured on an H200 with 16 Xeon cores. Rates are in bytes a second."""

    cores: int = 16
    core_decodes: float = 0.45 * GB
    core_copies: float = 2 * GB
    disk: float = 20 * GB  # for GPUDirect Storage, which was not measured
    link: float = 53 * GB
    card_decodes: float = 90 * GB
    plan_seconds: float = 0.003


@dataclasses.dataclass(frozen=True)
class Batches:
    """What each batch of the small store stands for."""

    decoded: float
    bitstream_nbytes: int
    wave_seconds: float  # the least that a wave of such streams takes


class Timing:
    def __init__(self, hardware, batches, real_nbytes):
        self.hardware, self.batches = hardware, batches
        self.scale = batches.decoded / real_nbytes
        self.clock = clock = Clock()
        names = ("python", "cores", "disk", "link", "card")
        self.resources = {name: Resource(clock) for name in names}

    def end_of(self, cost, *earliest):
        """When a piece of work on a stream will end."""
        start, hardware = max(self.clock.now, *earliest), self.hardware
        match cost:
            case "upload", nbytes:
                return self.resources["link"].reserve(start, nbytes * self.scale / hardware.link)
            case "decode", _, total:
                seconds = max(total * self.scale / hardware.card_decodes, self.batches.wave_seconds)
                return self.resources["card"].reserve(start, seconds)
        return start

    def step(self, gpu, seconds):
        """A training step, which needs its batch and then the whole GPU."""
        gpu.block(gpu.record())
        self.resources["card"].work(seconds)

    def urgently(self, name, seconds):
        self.clock.sleep_until(self.resources[name].reserve(0.0, seconds))
        return seconds


@contextlib.contextmanager
def timed(machine, hardware, batches, real_nbytes):
    """`real_nbytes` is what a batch of the small store decodes to."""
    timing = Timing(hardware, batches, real_nbytes)
    scale, clock, cores = timing.scale, timing.clock, hardware.cores
    make_plan, execute, stage = reader.make_plan, host.execute, fetch.Staged.__init__
    read_directly, work_of, typical, on_gpu = (
        fetch.Direct.fill,
        runner._work,
        speeds.typical_work,
        speeds.on_gpu,
    )

    def planning(*arguments):
        timing.resources["python"].work(hardware.plan_seconds)
        return make_plan(*arguments)

    def decoding(plan, out):
        execute(plan, out)
        copied = (plan.chunks.nbytes.sum() + out.nbytes) * scale / hardware.core_copies
        seconds = (plan.spans.nbytes.sum() * scale / hardware.core_decodes + copied) / cores
        timing.resources["cores"].work(seconds)
        return seconds

    def staging(self, *arguments):
        stage(self, *arguments)
        self.seconds = timing.urgently("cores", self.nbytes * scale / hardware.core_copies / cores)

    def reading_directly(self, buffer):
        read_directly(self, buffer)
        self.seconds = timing.urgently("disk", self.nbytes * scale / hardware.disk)

    def scaled_work(*arguments):
        sizes = [nbytes * scale for nbytes in work_of(*arguments)[3:]]
        return speeds.Work(Codec.ZSTD, batches.bitstream_nbytes, 1000, *sizes)

    def scaled_typical(array):
        return typical(array)._replace(bitstream_nbytes=batches.bitstream_nbytes)

    with pytest.MonkeyPatch.context() as patch:
        for module in (prefetcher, turns, memory):
            patch.setattr(module, "threading", clock.threading)
        for module in (turns, choosing):
            patch.setattr(module, "time", clock.time)
        patch.setattr(reader, "make_plan", planning)
        patch.setattr(runner, "_work", scaled_work)
        patch.setattr(host, "execute", decoding)
        patch.setattr(fetch.Staged, "__init__", staging)
        patch.setattr(fetch.Direct, "fill", reading_directly)
        patch.setattr(speeds, "typical_work", scaled_typical)
        patch.setattr(speeds, "on_gpu", lambda work, n, budget: on_gpu(work, n, budget * scale))
        patch.setattr(choosing, "thread_count", lambda: cores)
        for stream in machine.streams.values():
            stream.time = 0.0
        patch.setattr(machine, "timing", timing)
        yield timing
