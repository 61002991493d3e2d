"""Read through a cache on the GPU.

A missing chunk enters whole and decoded, so that other patches of it hit. One kernel then crops.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpuload.common.segments import c_strides, changes, heads_of, round_up, starts
from gpuload.reading.cache import Cache
from gpuload.reading.cuda import tables
from gpuload.reading.cuda.arena import Arena, Key, Lease
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.cuda.executor import Execution
from gpuload.reading.plan.boxes import plan_boxes, whole_chunks
from gpuload.reading.plan.pieces import ChunkedWindows
from gpuload.reading.plan.planner import Copies, Plan

_FILL_BYTES = 256 << 20  # decoded at a time, which bounds the pinned memory of the host route


def hold(
    cache: Cache, engine: Engine, chunked: ChunkedWindows, run: Callable[[Plan, Tensor], object]
) -> Lease:
    """Bring a read's chunks into the cache as far as they fit. `run` reads a plan into a tensor."""
    arena, locations, like = cache.on_gpu, chunked.locations, chunked.arrays[0]
    assert arena is not None
    stored = locations.file >= 0
    chunks = stored.nonzero()[0][locations.files.settled[locations.file[stored]]]
    boxes = whole_chunks(chunked)
    sizes = boxes.extent[chunks].prod(axis=1) * like.dtype.itemsize
    with arena.lock:
        memory = arena.attach(engine.gpu, engine.decode_stream)
        keys = _keys(arena, chunked, chunks)
        offsets = arena.find(keys)
        missing = (offsets < 0).nonzero()[0]
        if arena.make_room([keys[row] for row in missing.tolist()], sizes[missing].sum()):
            offsets[:] = -1
            missing = np.arange(len(chunks))
        cache.hits += len(chunks) - len(missing)
        cache.misses += int(stored.sum()) - len(chunks) + len(missing)

        first = round_up(arena.nbytes, like.dtype.itemsize)
        entering = missing[first + sizes[missing] <= arena.budget]
        entering = entering[first + sizes[entering].cumsum() <= arena.budget]
        offsets[entering] = first + starts(sizes[entering])
        bounds = heads_of(changes((offsets[entering] - first) // _FILL_BYTES)).tolist()
        with engine.launching:  # a read whose lease was still good has now queued its use of it
            pass
        for rows in map(entering.__getitem__, map(slice, bounds, bounds[1:])):
            target = memory[offsets[rows[0]] :][: sizes[rows].sum()].view(like.torch_dtype)
            with engine.gpu.use(engine.decode_stream):
                run(plan_boxes(chunked, boxes, chunks[rows]), target)
            arena.put([keys[row] for row in rows.tolist()], offsets[rows], sizes[rows])
        by_chunk = np.full(len(stored), -1)
        by_chunk[chunks] = offsets
        return Lease(arena, arena.generation, by_chunk)


def crop(
    engine: Engine, budget: int, copies: Copies, memory: Callable[[], Tensor], out: Tensor
) -> None:
    """Run copies out of decoded chunks in `memory()`. The current stream may then use `out`."""
    if len(copies):
        with Execution(engine, budget, engine.gpu.record()) as execution:
            execution.copy(tables.copy_table(copies), memory, out)


def can_hold(dtype: torch.dtype) -> bool:
    """The kernel that crops moves at most eight bytes at a time."""
    return dtype.itemsize <= 8


def _keys(arena: Arena, chunked: ChunkedWindows, chunks: np.ndarray) -> list[Key]:
    numbers = np.array([arena.number(array) for array in chunked.arrays])
    info = chunked.info
    array_id = chunked.chunk_array[chunks]
    grid = -(-info.shape // info.chunk_shape)
    number = np.vecdot(chunked.chunk_index[chunks], c_strides(grid)[array_id])
    names = zip(numbers[array_id].tolist(), number.tolist(), strict=True)
    locations = chunked.locations
    versions = locations.files.cache_keys(locations.file[chunks], locations.offset[chunks])
    return list(zip(names, versions, strict=True))
