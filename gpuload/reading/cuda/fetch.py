"""Bring a wave's compressed bytes to the GPU. The two GPU routes differ only here.

Both return a buffer of the copy stream, and an event after which it is filled.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload import threads
from gpuload.device import Event
from gpuload.formats.storage.files import File, LocalFile
from gpuload.reading import host
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.plan import Plan
from gpuload.reading.schedule import Ranges
from gpuload.reading.tables import changes, starts

GDS_ALIGNMENT = 4096
SLACK_BYTES = 64  # decoders read whole words, which may pass the end of the last stream
_UPLOAD_BYTES = 2 << 20
_OPEN_FILES_PER_LANE = 8  # kvikio holds two descriptors for each
_QUEUED_PER_LANE = 8  # cuFile is reported to fail with much over a hundred reads queued


class Fetched(NamedTuple):
    buffer: Tensor
    ready: Event


class Transport(NamedTuple):
    fetch: Callable[[Engine, Plan, Ranges, int], Fetched]
    alignment: int


def _shares(ranges: Ranges, nbytes: int) -> list[list[host.Row]]:
    """Ranges in consecutive groups of about `nbytes`."""
    rows = host.range_rows(ranges)
    heads = np.flatnonzero(changes(starts(ranges.nbytes) // nbytes)).tolist()
    return [rows[low:high] for low, high in itertools.pairwise([*heads, len(rows)])]


def _staged(engine: Engine, plan: Plan, ranges: Ranges, nbytes: int) -> Fetched:
    """Threads read into pinned memory, and each part is uploaded while the next is read."""
    gpu = engine.gpu
    pinned = gpu.pinned((nbytes,), torch.uint8)
    memory = pinned.numpy().data
    shares = _shares(ranges, _UPLOAD_BYTES)

    def task(number: int) -> None:
        rows = shares[number]
        host.fetch(plan, rows, memory)
        part = slice(rows[0][2], rows[-1][2] + rows[-1][3])
        with gpu.use(engine.copy_stream):
            gpu.copy(pinned[part], buffer[part])

    with gpu.use(engine.copy_stream):
        buffer = gpu.empty((nbytes + SLACK_BYTES,), torch.uint8)
        threads.run_all(task, len(shares))
        return Fetched(buffer, gpu.record())


def _gds(engine: Engine, plan: Plan, ranges: Ranges, nbytes: int) -> Fetched:
    """kvikio reads into device memory, on several streams at once.

    Its `pread` would wait for the default stream, where training runs. `raw_read_async` does not.
    Every read has ended when this returns, so a short one is found before anything is decoded.
    """
    gpu = engine.gpu
    shares = _shares(ranges, int(ranges.nbytes.sum()) // len(engine.lanes) + 1)

    def task(lane: int) -> None:
        groups = itertools.groupby(shares[lane], operator.itemgetter(0))
        by_file = [(plan.files[file], list(rows)) for file, rows in groups]
        with gpu.use(engine.lanes[lane]):
            gpu.wait(allocated)
            for first in range(0, len(by_file), _OPEN_FILES_PER_LANE):
                _read_files(engine, by_file[first : first + _OPEN_FILES_PER_LANE], buffer)

    with gpu.use(engine.copy_stream):
        memory = gpu.empty((nbytes + SLACK_BYTES + GDS_ALIGNMENT,), torch.uint8)
        buffer = memory[-memory.data_ptr() % GDS_ALIGNMENT :]
        allocated = gpu.record()
        threads.run_all(task, len(shares), threads=len(shares))
        return Fetched(buffer, allocated)


def _read_files(engine: Engine, by_file: list[tuple[File, list[host.Row]]], buffer: Tensor) -> None:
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


TRANSPORTS = {"staged": Transport(_staged, 1), "gds": Transport(_gds, GDS_ALIGNMENT)}
