"""Make the simulated machine's work take virtual time, at the speeds of a real one.

The real loader and executor run on a small store, whose batch stands for a large one.
This shows whether they overlap their work. Its times are never figures of real speed.
"""

import contextlib
import dataclasses

import pytest

from gpuload import prefetcher
from gpuload.reading import reader
from gpuload.reading.cuda import engine, gds
from gpuload.reading.files import Files
from gpuload.reading.host import executor as host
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
    wave_seconds: float  # the least that a wave of its bitstreams takes


class Timing:
    def __init__(self, hardware, batches, real_nbytes):
        self.hardware, self.batches = hardware, batches
        self.scale = batches.decoded / real_nbytes
        self.clock = clock = Clock()
        # What these upload is tables, which do not grow with the batch that the store stands for.
        self._decoding = [each.decode_stream for each in engine._ENGINES.values()]
        names = ("python", "cores", "disk", "link", "card")
        self.resources = {name: Resource(clock) for name in names}

    def end_of(self, cost, *earliest):
        """When a piece of work on a stream will end."""
        start, hardware = max(self.clock.now, *earliest), self.hardware
        match cost:
            case "upload", nbytes, stream if stream not in self._decoding:
                return self.resources["link"].reserve(start, nbytes * self.scale / hardware.link)
            case "decode", _, total:
                seconds = max(total * self.scale / hardware.card_decodes, self.batches.wave_seconds)
                return self.resources["card"].reserve(start, seconds)
        return start

    def urgently(self, name, seconds):
        self.clock.sleep_until(self.resources[name].reserve(0.0, seconds))


@contextlib.contextmanager
def timed(machine, hardware, batches, real_nbytes):
    """`real_nbytes` is what a batch of the small store decodes to."""
    timing = Timing(hardware, batches, real_nbytes)
    scale, clock, cores = timing.scale, timing.clock, hardware.cores
    make_plan, execute = reader.make_plan, host.execute
    fetch, read_to_gpu = Files.fetch, gds.Gds.read_to_gpu

    def planning(*arguments):
        timing.resources["python"].work(hardware.plan_seconds)
        return make_plan(*arguments)

    def decoding(plan, out):
        execute(plan, out)
        copied = (plan.chunks.nbytes.sum() + out.nbytes) * scale / hardware.core_copies
        seconds = (plan.spans.nbytes.sum() * scale / hardware.core_decodes + copied) / cores
        timing.resources["cores"].work(seconds)

    def staging(files, ranges, buffer):
        fetch(files, ranges, buffer)
        timing.urgently("cores", len(buffer) * scale / hardware.core_copies / cores)

    def reading_directly(self, files, ranges, claim):
        read_to_gpu(self, files, ranges, claim)
        timing.urgently("disk", ranges.nbytes.sum() * scale / hardware.disk)

    with pytest.MonkeyPatch.context() as patch:
        for module in (prefetcher, turns):
            patch.setattr(module, "threading", clock.threading)
        patch.setattr(turns, "time", clock.time)
        for each in engine._ENGINES.values():
            patch.setattr(each.workspace, "_changed", clock.threading.Condition())
        patch.setattr(reader, "make_plan", planning)
        patch.setattr(host, "execute", decoding)
        patch.setattr(Files, "fetch", staging)
        patch.setattr(gds.Gds, "read_to_gpu", reading_directly)
        for stream in machine.streams.values():
            stream.time = 0.0
        patch.setattr(machine, "timing", timing)
        yield timing
