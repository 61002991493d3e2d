"""Serve the pieces of a plan that an array decodes itself, or that go through the cache."""

import itertools

import numpy as np

from gpuload.common.segments import changes
from gpuload.reading.plan.planner import Plan
from gpuload.runtime import threads

_TASK_BYTES = 256 << 10


def execute(plan: Plan, out: np.ndarray) -> None:
    """Copy `plan.delegated` into `out`, decoding each chunk once."""
    pieces = plan.delegated
    # With no chunks there is nothing to share, and a box around several pieces may be vast.
    sliced = np.array([not (array.chunked or array.grid) for array in plan.arrays])[pieces.array]
    heads = np.flatnonzero(changes(pieces.chunk) | sliced)
    lows = np.minimum.reduceat(pieces.origin, heads).tolist()
    highs = np.maximum.reduceat(pieces.origin + pieces.extent, heads).tolist()
    owners, chunks = pieces.array[heads].tolist(), pieces.chunk[heads].tolist()
    bounds = list(itertools.pairwise([*heads.tolist(), len(pieces)]))
    columns = (
        pieces.origin,
        pieces.extent,
        pieces.extent * pieces.repeat,
        pieces.target * out.itemsize,
        pieces.stride * out.itemsize,
    )
    rows = list(zip(*[column.tolist() for column in columns], strict=True))

    def task(group: int) -> None:
        array, chunk = plan.arrays[owners[group]], chunks[group]
        lead = len(lows[group]) - array.ndim
        corner = lows[group][lead:]
        if (stored := plan.found.extent(chunk)) is None:
            data = array.read_window(tuple(map(slice, corner, highs[group][lead:])))
        else:
            index = tuple(low // n for low, n in zip(corner, array.chunks, strict=True))
            corner = [i * n for i, n in zip(index, array.chunks, strict=True)]
            entry = plan.entries.get(chunk)
            data = (
                entry.decoding.load(array, stored, index)
                if entry
                else array.read_chunk(stored, index)
            )
        for origin, extent, written, target, stride in rows[slice(*bounds[group])]:
            box = zip(origin[lead:], corner, extent[lead:], strict=True)
            part = data[tuple([slice(at - low, at - low + n) for at, low, n in box])]
            np.ndarray(written, out.dtype, out, target, stride)[...] = part

    # Where there is little to copy and nothing to decode, other threads would only add delay.
    brief = sliced.all() and out.nbytes < _TASK_BYTES
    threads.run_all(task, len(heads), 1 if brief else None)
