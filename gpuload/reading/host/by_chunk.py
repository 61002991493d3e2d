"""Run a plan without the C core, by decoding each chunk whole.

This serves systems that lack the core, and blocks that the core cannot decode. After a failure of
the core, it raises the error that names the damaged chunk.
"""

import itertools
from typing import NamedTuple

import numpy as np

from gpuload.common.segments import changes, heads_of
from gpuload.formats.array import Array
from gpuload.reading.host import whole
from gpuload.reading.plan.chunks import ChunkKind
from gpuload.reading.plan.planner import Plan
from gpuload.runtime import threads
from gpuload.storage.files import Extent


class Task(NamedTuple):
    """A chunk, or one span of a chunk that is neither compressed nor checksummed."""

    array: Array
    extent: Extent
    index: tuple[int, ...]  # type: ignore[assignment]  # in the grid of chunks
    start: int | None  # of that span in its chunk; None for a whole chunk
    copies: range


def tasks_of(plan: Plan) -> list[Task]:
    chunks, spans = plan.chunks, plan.spans
    is_plain = (chunks.kind == ChunkKind.PLAIN.value) & (chunks.nbytes == chunks.decoded_nbytes)
    first_spans = heads_of(changes(spans.chunk) | is_plain[spans.chunk])
    copy_bounds = plan.copies.span.searchsorted(first_spans).tolist()
    tasks = []
    for span, (low, high) in zip(first_spans, itertools.pairwise(copy_bounds), strict=False):
        chunk, start = spans.chunk[span], None
        extent = plan.locations.extent(chunk)
        assert extent is not None
        if is_plain[chunk]:
            start = int(spans.start[span])
            extent = extent._replace(offset=extent.offset + start, nbytes=int(spans.nbytes[span]))
        array = plan.arrays[chunks.array[chunk]]
        index = tuple(chunks.index[chunk, chunks.index.shape[1] - array.ndim :].tolist())
        tasks.append(Task(array, extent, index, start, range(low, high)))
    return tasks


def execute(plan: Plan, out: np.ndarray) -> None:
    """Run a plan's spans and fills into `out`, a flat array of the plan's dtype."""
    copies, size = plan.copies, out.itemsize
    sources = (plan.spans.start[copies.span] + copies.source).tolist()
    shapes, source_strides = copies.extent.tolist(), copies.source_stride.tolist()

    def view(shape: list[int], target: int, stride: np.ndarray) -> np.ndarray:
        return np.ndarray(shape, out.dtype, out, target * size, (stride * size).tolist())

    def run(task: Task) -> None:
        array, extent, index, start, rows = task
        assert array.layout is not None
        data = whole.decoded_bytes(array, extent, index) if start is None else extent.read()
        for row in rows:
            source = sources[row] - (start or 0)
            dtype = array.layout.stored_dtype
            values = np.ndarray(shapes[row], dtype, data, source, source_strides[row])
            view(shapes[row], copies.target[row], copies.stride[row])[...] = values

    threads.map_all(run, tasks_of(plan))
    for value, target, extent, stride in zip(*vars(plan.fills).values(), strict=True):
        view(extent.tolist(), target, stride)[...] = value
