"""Read through a cache on the GPU.

A missing chunk enters whole, so that other patches of it hit. Decoded chunks are then cropped by
one kernel. Compressed ones stand in for their files, and are decoded as on any GPU route.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.common.segments import c_strides, changes, heads_of, round_up, starts
from gpuload.reading.cache import Cache
from gpuload.reading.cuda import decode, tables
from gpuload.reading.cuda.arena import Arena, Key, Lease
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.cuda.executor import Execution
from gpuload.reading.cuda.fetch import Transport
from gpuload.reading.cuda.memory import DeviceMemory
from gpuload.reading.files import Files, Ranges
from gpuload.reading.plan.finding import Found
from gpuload.reading.plan.pieces import Cut, Pieces
from gpuload.reading.plan.planner import Boxes, Plan, plan_pieces
from gpuload.storage.files import File

_FILL_BYTES = 256 << 20  # decoded at a time, which bounds the pinned memory of the host route
_Fill = Callable[[np.ndarray, np.ndarray, Tensor], None]  # chunks, their places, and the memory


class Held(NamedTuple):
    places: np.ndarray  # by chunk: where it begins in the arena, or -1
    lease: Lease


def hold_decoded(
    cache: Cache, engine: Engine, cut: Cut, run: Callable[[Plan, Tensor], object]
) -> Held:
    """Bring a read's chunks into the cache as far as they fit. `run` reads a plan into a tensor."""
    corner, extent = _chunk_boxes(cut)
    like = cut.arrays[0]
    itemsize = like.dtype.itemsize
    sizes = extent.prod(axis=1) * itemsize

    def fill(chunks: np.ndarray, places: np.ndarray, memory: Tensor) -> None:
        low, high = int(places[0]), int(places[-1] + sizes[chunks[-1]])
        pieces = Pieces(
            array=cut.chunk_array[chunks],
            origin=corner[chunks],
            extent=extent[chunks],
            target=(places - low) // itemsize,
            stride=c_strides(extent[chunks]),
            repeat=np.ones_like(extent[chunks]),
            chunk=chunks,
        )
        others = np.ones(len(sizes), bool)
        others[chunks] = False
        plan = plan_pieces(cut._replace(pieces=pieces, padding=cut.padding[:0]), skipped=others)
        with engine.gpu.use(engine.decode_stream):
            run(plan, memory[low:high].view(like.torch_dtype))

    return _hold(cache, engine, cut, sizes, itemsize, fill, decoded=True)


def crop_decoded(engine: Engine, memory: DeviceMemory, cut: Cut, held: Held, out: Tensor) -> None:
    """Write the pieces whose chunks are held. The current stream may then use `out`."""
    pieces = cut.pieces[held.places[cut.pieces.chunk] >= 0]
    if not len(pieces):
        return
    corner, extent = _chunk_boxes(cut)
    stride = (c_strides(extent) * out.element_size())[pieces.chunk]
    source = held.places[pieces.chunk] + np.vecdot(pieces.origin - corner[pieces.chunk], stride)
    boxes = Boxes(
        span=pieces.chunk,
        source=source,
        source_stride=stride * (pieces.repeat == 1),
        extent=pieces.extent * pieces.repeat,
        target=pieces.target,
        stride=pieces.stride,
    )
    table, gpu = tables.copy_table(boxes), engine.gpu
    earlier = gpu.record()
    with Execution(engine, memory) as execution, execution.launching():
        gpu.wait(earlier)
        decode.gather(engine, table, held.lease.memory(), out)


def hold_stored(
    cache: Cache, engine: Engine, memory: DeviceMemory, kind: type[Transport], cut: Cut
) -> Held:
    """Bring a read's chunks into the cache as they are stored, as far as they fit."""
    found, gpu = cut.found, engine.gpu
    limit = max(memory.budget // 4, 1)

    def fill(chunks: np.ndarray, places: np.ndarray, arena: Tensor) -> None:
        wanted = found.file[chunks], found.offset[chunks], found.nbytes[chunks]
        found.files.download(*wanted)
        ranges = Ranges.packed(*wanted).split(limit)
        bounds = heads_of(changes(ranges.position // limit)).tolist()
        with Execution(engine, memory) as execution:
            for part in map(ranges.__getitem__, map(slice, bounds, bounds[1:])):
                low = int(places[0] + part.position[0])
                part.position = part.position - part.position[0]
                transport = kind(engine, found.files, part)
                claim, ready = execution.fetch(transport, transport.nbytes, 0)
                with execution.launching(claim):
                    assert claim.buffer is not None
                    gpu.wait(ready)
                    gpu.copy(claim.buffer[: transport.nbytes], arena[low : low + transport.nbytes])

    held = _hold(cache, engine, cut, found.nbytes, 1, fill, decoded=False)
    return held._replace(lease=held.lease._replace(file=len(found.files)))


def from_arena(plan: Plan, held: Held) -> Plan:
    """The same plan with the arena as one more file, in which the held chunks lie."""
    found, inside = plan.found, held.places >= 0
    file = np.where(inside, held.lease.file, found.file)
    offset = np.where(inside, held.places, found.offset)
    files: Files = found.files.followed_by(File("the cache", held.lease.arena.budget))
    return dataclasses.replace(
        plan,
        found=Found(files, file, offset, found.nbytes),
        chunks=dataclasses.replace(plan.chunks, file=file, offset=offset),
    )


def _chunk_boxes(cut: Cut) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's corner, and its extent within its array."""
    shape = cut.described.chunk_shape[cut.chunk_array]
    corner = cut.chunk_index * shape
    return corner, np.minimum(shape, cut.described.shape[cut.chunk_array] - corner)


def _keys(arena: Arena, cut: Cut, chunks: np.ndarray, decoded: bool) -> list[Key]:
    numbers = np.array([arena.number(array) for array in cut.arrays])
    described, owner = cut.described, cut.chunk_array[chunks]
    grid = -(-described.shape // described.chunk_shape)
    number = np.vecdot(cut.chunk_index[chunks], c_strides(grid)[owner])
    names = zip(numbers[owner].tolist(), number.tolist(), [decoded] * len(chunks), strict=True)
    found = cut.found
    versions = found.files.keys(found.file[chunks], found.offset[chunks])
    return list(zip(names, versions, strict=True))


def _hold(
    cache: Cache,
    engine: Engine,
    cut: Cut,
    sizes: np.ndarray,
    alignment: int,
    fill: _Fill,
    *,
    decoded: bool,
) -> Held:
    arena, found = cache.on_gpu, cut.found
    assert arena is not None
    stored = found.file >= 0
    chunks = stored.nonzero()[0][found.files.settled[found.file[stored]]]
    with arena.lock:
        memory = arena.attach(engine.gpu, engine.decode_stream)
        keys = _keys(arena, cut, chunks, decoded)
        places = arena.find(keys)
        rows = (places < 0).nonzero()[0]
        if arena.make_room([keys[row] for row in rows.tolist()], sizes[chunks[rows]].sum()):
            places[:], rows = -1, np.arange(len(chunks))
        cache.hits += len(chunks) - len(rows)
        cache.misses += int(stored.sum()) - len(chunks) + len(rows)

        first = round_up(arena.nbytes, alignment)
        rows = rows[first + sizes[chunks[rows]] <= arena.budget]
        rows = rows[first + sizes[chunks[rows]].cumsum() <= arena.budget]
        places[rows] = first + starts(sizes[chunks[rows]])
        bounds = heads_of(changes((places[rows] - first) // _FILL_BYTES)).tolist()
        with engine.launching:  # a read whose lease was still good has now queued its use of it
            pass
        for group in map(rows.__getitem__, map(slice, bounds, bounds[1:])):
            fill(chunks[group], places[group], memory)
            arena.put([keys[row] for row in group.tolist()], places[group], sizes[chunks[group]])
        lease = Lease(arena, arena.generation)
    by_chunk = np.full(len(stored), -1)
    by_chunk[chunks] = places
    return Held(by_chunk, lease)


def can_hold(dtype: torch.dtype) -> bool:
    """The kernel that crops moves at most eight bytes at a time."""
    return dtype.itemsize <= 8
