"""Bring a wave's compressed bytes to the GPU. The two GPU routes differ only here.

A transport is made for one wave, and does then what needs no device memory. Later it is given a
buffer of the copy stream, and fills that in the stream's order.
"""

import contextlib
import itertools
import operator
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuload.formats.array import Array
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.files import Files, Ranges, Row
from gpuload.reading.native import library
from gpuload.reading.native.jobs import Job
from gpuload.runtime import threads
from gpuload.storage.files import File, LocalFile

GDS_ALIGNMENT = 4096
SLACK_BYTES = 64  # decoders read whole words, which may pass the end of the last bitstream
_GDS_TASK_BYTES = 4 << 20
_OPEN_FILES_PER_LANE = 8  # kvikio holds two descriptors for each
_QUEUED_PER_LANE = 8  # cuFile is reported to fail with much over a hundred reads queued


class Transport:
    alignment = 1  # of ranges, in the file and in device memory

    def __init__(self, engine: Engine, files: Files, ranges: Ranges) -> None:
        self.engine, self.files, self.ranges = engine, files, ranges
        self.nbytes = int(ranges.position[-1] + ranges.nbytes[-1])
        self.seconds = 0.0  # of work on the host

    def fill(self, buffer: Tensor) -> None:
        raise NotImplementedError


class Staged(Transport):
    """Threads read into pinned memory, which is then uploaded in one copy."""

    def __init__(self, engine: Engine, files: Files, ranges: Ranges) -> None:
        super().__init__(engine, files, ranges)
        self._pinned = engine.gpu.pinned((self.nbytes,), torch.uint8)
        self.seconds = files.fetch(ranges, self._pinned.numpy())

    def fill(self, buffer: Tensor) -> None:
        self.engine.gpu.copy(self._pinned, buffer[: self.nbytes])


class Direct(Transport):
    """The C core's threads call cuFile, which is in no stream's order and so waits for none."""

    alignment = GDS_ALIGNMENT

    def fill(self, buffer: Tensor) -> None:
        gpu, files = self.engine.gpu, self.files
        gpu.block(gpu.record())  # earlier work may still be using that memory
        request = files.request(
            self.ranges, buffer.data_ptr(), len(buffer), _GDS_TASK_BYTES, self.engine.cufile
        )
        count = -(-self.nbytes // _GDS_TASK_BYTES)
        job = Job("fetch_part", request, count, urgent=True, reading=files.being_read)
        began = time.perf_counter()
        if not job.run(waits=True):
            raise RuntimeError("cuFile could not read a range")
        self.seconds = time.perf_counter() - began


class ThroughKvikio(Transport):
    """Stands in for `Direct` without the C core: kvikio reads on several streams at once.

    Its `pread` would wait for the default stream, where training runs. `raw_read_async` does not.
    Every read has ended when `fill` returns, so a short one is found before anything is decoded.
    """

    alignment = GDS_ALIGNMENT

    def fill(self, buffer: Tensor) -> None:
        began = time.perf_counter()
        engine, gpu = self.engine, self.engine.gpu
        ranges = self.ranges.split(2 * _GDS_TASK_BYTES)
        by_lane = ranges.groups(int(ranges.nbytes.sum()) // len(engine.lanes) + 1)
        allocated = gpu.record()

        def task(lane: int) -> None:
            groups = itertools.groupby(by_lane[lane], operator.itemgetter(0))
            by_file = [(self.files[file], list(rows)) for file, rows in groups]
            with gpu.use(engine.lanes[lane]):
                gpu.wait(allocated)
                for first in range(0, len(by_file), _OPEN_FILES_PER_LANE):
                    _read_files(engine, by_file[first : first + _OPEN_FILES_PER_LANE], buffer)

        threads.run_all(task, len(by_lane), threads=len(by_lane))
        self.seconds = time.perf_counter() - began


def transport_of(engine: Engine, route: str, arrays: Sequence[Array]) -> type[Transport]:
    if route == "staged":
        return Staged
    if library.load() is None:
        return ThroughKvikio
    # kvikio's compatibility mode is a read into pinned memory and a copy. So is `Staged`.
    return Staged if engine.in_compatibility_mode(arrays) else Direct


def _read_files(engine: Engine, by_file: list[tuple[File, list[Row]]], buffer: Tensor) -> None:
    gpu = engine.gpu
    pending: list[tuple[Any, int, File]] = []

    def drain() -> None:
        gpu.block(gpu.record())
        while pending:
            future, nbytes, file = pending.pop()
            if future.check_bytes_done() != nbytes:
                raise RuntimeError(f"kvikio read too few bytes of {file.name}")

    with contextlib.ExitStack() as handles:
        try:
            for file, rows in by_file:
                if not isinstance(file, LocalFile):
                    raise RuntimeError(f"{file.name} is not a local file, so kvikio cannot read it")
                handle = handles.enter_context(engine.kvikio.CuFile(file.name, "r"))
                handles.callback(file.verify, handle.fileno())
                for _, offset, position, nbytes in rows:
                    if len(pending) == _QUEUED_PER_LANE:
                        drain()
                    # A slice, since cuFile takes a device offset only into a registered buffer.
                    target = buffer[position : position + nbytes]
                    future = handle.raw_read_async(target, gpu.handle(), nbytes, offset, 0)
                    pending.append((future, nbytes, file))
        finally:
            drain()  # a read keeps neither its file nor its buffer alive
