"""Serve the pieces of a plan that an array decodes itself, or that go through the cache."""

import numpy as np

from gpuload.common.segments import changes
from gpuload.formats.array import Array
from gpuload.reading.plan.planner import Plan
from gpuload.runtime import threads

_TASK_BYTES = 256 << 10


def execute(plan: Plan, out: np.ndarray) -> None:
    """Copy `plan.delegated` into `out`, decoding each chunk once."""
    pieces = plan.delegated
    # An array without chunks decodes nothing twice, and a window around several pieces may be vast.
    sliced = np.array([not (array.chunked or array.grid) for array in plan.arrays])[pieces.array]
    first_rows = np.flatnonzero(changes(pieces.chunk) | sliced)
    bounds = [*first_rows.tolist(), len(pieces)]
    lows = np.minimum.reduceat(pieces.origin, first_rows).tolist()
    highs = np.maximum.reduceat(pieces.origin + pieces.extent, first_rows).tolist()
    array_ids = pieces.array[first_rows].tolist()
    chunks = pieces.chunk[first_rows].tolist()
    columns = (
        pieces.origin,
        pieces.extent,
        pieces.extent * pieces.repeat,
        pieces.target * out.itemsize,
        pieces.stride * out.itemsize,
    )
    rows = list(zip(*[column.tolist() for column in columns], strict=True))

    def task(group: int) -> None:
        array = plan.arrays[array_ids[group]]
        lead = len(lows[group]) - array.ndim  # axes that the read has, and this array lacks
        data, corner = _decode(plan, array, chunks[group], lows[group][lead:], highs[group][lead:])
        for origin, extent, written, target, stride in rows[bounds[group] : bounds[group + 1]]:
            axes = zip(origin[lead:], corner, extent[lead:], strict=True)
            part = data[tuple([slice(at - low, at - low + n) for at, low, n in axes])]
            np.ndarray(written, out.dtype, out, target, stride)[...] = part

    # Where there is little to copy and nothing to decode, other threads would only add delay.
    brief = sliced.all() and out.nbytes < _TASK_BYTES
    threads.run_all(task, len(first_rows), 1 if brief else None)


def _decode(
    plan: Plan, array: Array, chunk: int, low: list[int], high: list[int]
) -> tuple[np.ndarray, list[int]]:
    """Data that covers the window from `low` to `high`, and where in the array that data starts."""
    stored = plan.locations.extent(chunk)
    if stored is None:
        return array.read_window(tuple(map(slice, low, high))), low
    index = tuple(at // n for at, n in zip(low, array.chunks, strict=True))
    corner = [i * n for i, n in zip(index, array.chunks, strict=True)]
    if cached := plan.cached.get(chunk):
        return cached.decoding.load(array, stored, index), corner
    return array.read_chunk(stored, index), corner
