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
from gpuload.reading.plan.locate import Locations
from gpuload.reading.plan.pieces import ChunkedWindows, Pieces
from gpuload.reading.plan.planner import Copies, Plan, plan_pieces
from gpuload.storage.files import File

_FILL_BYTES = 256 << 20  # decoded at a time, which bounds the pinned memory of the host route
_Fill = Callable[[np.ndarray, np.ndarray, Tensor], None]  # chunks, their offsets, and the memory


class ArenaChunks(NamedTuple):
    """Which chunks of a read the cache holds."""

    offsets: np.ndarray  # by chunk: where it begins in the arena, or -1
    lease: Lease


def hold_decoded(
    cache: Cache, engine: Engine, chunked: ChunkedWindows, run: Callable[[Plan, Tensor], object]
) -> ArenaChunks:
    """Bring a read's chunks into the cache as far as they fit. `run` reads a plan into a tensor."""
    corner, extent = _chunk_windows(chunked)
    like = chunked.arrays[0]
    itemsize = like.dtype.itemsize
    sizes = extent.prod(axis=1) * itemsize

    def fill(chunks: np.ndarray, offsets: np.ndarray, memory: Tensor) -> None:
        low, high = int(offsets[0]), int(offsets[-1] + sizes[chunks[-1]])
        pieces = Pieces(
            array=chunked.chunk_array[chunks],
            origin=corner[chunks],
            extent=extent[chunks],
            target=(offsets - low) // itemsize,
            stride=c_strides(extent[chunks]),
            repeat=np.ones_like(extent[chunks]),
            chunk=chunks,
        )
        others = np.ones(len(sizes), bool)
        others[chunks] = False
        plan = plan_pieces(
            chunked._replace(pieces=pieces, padding=chunked.padding[:0]), skipped=others
        )
        with engine.gpu.use(engine.decode_stream):
            run(plan, memory[low:high].view(like.torch_dtype))

    return _hold(cache, engine, chunked, sizes, itemsize, fill, decoded=True)


def crop_decoded(
    engine: Engine, memory: DeviceMemory, chunked: ChunkedWindows, held: ArenaChunks, out: Tensor
) -> None:
    """Write the pieces whose chunks are held. The current stream may then use `out`."""
    pieces = chunked.pieces[held.offsets[chunked.pieces.chunk] >= 0]
    if not len(pieces):
        return
    corner, extent = _chunk_windows(chunked)
    stride = (c_strides(extent) * out.element_size())[pieces.chunk]
    source = held.offsets[pieces.chunk] + np.vecdot(pieces.origin - corner[pieces.chunk], stride)
    copies = Copies(
        span=pieces.chunk,
        source=source,
        source_stride=stride * (pieces.repeat == 1),
        extent=pieces.extent * pieces.repeat,
        target=pieces.target,
        stride=pieces.stride,
    )
    table = tables.copy_table(copies)
    gpu = engine.gpu
    earlier = gpu.record()
    with Execution(engine, memory) as execution, execution.launching():
        gpu.wait(earlier)
        decode.run_copies(engine, table, held.lease.memory(), out)


def hold_stored(
    cache: Cache,
    engine: Engine,
    memory: DeviceMemory,
    transport_type: type[Transport],
    chunked: ChunkedWindows,
) -> ArenaChunks:
    """Bring a read's chunks into the cache as they are stored, as far as they fit."""
    locations = chunked.locations
    gpu = engine.gpu
    limit = max(memory.budget // 4, 1)

    def fill(chunks: np.ndarray, offsets: np.ndarray, arena: Tensor) -> None:
        wanted = locations.file[chunks], locations.offset[chunks], locations.nbytes[chunks]
        locations.files.download(*wanted)
        ranges = Ranges.packed(*wanted).split(limit)
        bounds = heads_of(changes(ranges.position // limit)).tolist()
        with Execution(engine, memory) as execution:
            for part in map(ranges.__getitem__, map(slice, bounds, bounds[1:])):
                low = int(offsets[0] + part.position[0])
                part.position = part.position - part.position[0]
                transport = transport_type(engine, locations.files, part)
                claim, ready = execution.fetch(transport, transport.nbytes, 0)
                with execution.launching(claim):
                    assert claim.buffer is not None
                    gpu.wait(ready)
                    gpu.copy(claim.buffer[: transport.nbytes], arena[low : low + transport.nbytes])

    held = _hold(cache, engine, chunked, locations.nbytes, 1, fill, decoded=False)
    return held._replace(lease=held.lease._replace(file=len(locations.files)))


def from_arena(plan: Plan, held: ArenaChunks) -> Plan:
    """The same plan with the arena as one more file, in which the held chunks lie."""
    locations = plan.locations
    inside = held.offsets >= 0
    file = np.where(inside, held.lease.file, locations.file)
    offset = np.where(inside, held.offsets, locations.offset)
    files: Files = locations.files.followed_by(File("the cache", held.lease.arena.budget))
    return dataclasses.replace(
        plan,
        locations=Locations(files, file, offset, locations.nbytes),
        chunks=dataclasses.replace(plan.chunks, file=file, offset=offset),
    )


def _chunk_windows(chunked: ChunkedWindows) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's corner, and its extent within its array."""
    shape = chunked.info.chunk_shape[chunked.chunk_array]
    corner = chunked.chunk_index * shape
    return corner, np.minimum(shape, chunked.info.shape[chunked.chunk_array] - corner)


def _keys(arena: Arena, chunked: ChunkedWindows, chunks: np.ndarray, decoded: bool) -> list[Key]:
    numbers = np.array([arena.number(array) for array in chunked.arrays])
    info = chunked.info
    array_id = chunked.chunk_array[chunks]
    grid = -(-info.shape // info.chunk_shape)
    number = np.vecdot(chunked.chunk_index[chunks], c_strides(grid)[array_id])
    names = zip(numbers[array_id].tolist(), number.tolist(), [decoded] * len(chunks), strict=True)
    locations = chunked.locations
    versions = locations.files.cache_keys(locations.file[chunks], locations.offset[chunks])
    return list(zip(names, versions, strict=True))


def _hold(
    cache: Cache,
    engine: Engine,
    chunked: ChunkedWindows,
    sizes: np.ndarray,
    alignment: int,
    fill: _Fill,
    *,
    decoded: bool,
) -> ArenaChunks:
    arena = cache.on_gpu
    locations = chunked.locations
    assert arena is not None
    stored = locations.file >= 0
    chunks = stored.nonzero()[0][locations.files.settled[locations.file[stored]]]
    with arena.lock:
        memory = arena.attach(engine.gpu, engine.decode_stream)
        keys = _keys(arena, chunked, chunks, decoded)
        offsets = arena.find(keys)
        rows = (offsets < 0).nonzero()[0]
        if arena.make_room([keys[row] for row in rows.tolist()], sizes[chunks[rows]].sum()):
            offsets[:] = -1
            rows = np.arange(len(chunks))
        cache.hits += len(chunks) - len(rows)
        cache.misses += int(stored.sum()) - len(chunks) + len(rows)

        first = round_up(arena.nbytes, alignment)
        rows = rows[first + sizes[chunks[rows]] <= arena.budget]
        rows = rows[first + sizes[chunks[rows]].cumsum() <= arena.budget]
        offsets[rows] = first + starts(sizes[chunks[rows]])
        bounds = heads_of(changes((offsets[rows] - first) // _FILL_BYTES)).tolist()
        with engine.launching:  # a read whose lease was still good has now queued its use of it
            pass
        for group in map(rows.__getitem__, map(slice, bounds, bounds[1:])):
            fill(chunks[group], offsets[group], memory)
            arena.put([keys[row] for row in group.tolist()], offsets[group], sizes[chunks[group]])
        lease = Lease(arena, arena.generation)
    by_chunk = np.full(len(stored), -1)
    by_chunk[chunks] = offsets
    return ArenaChunks(by_chunk, lease)


def can_hold(dtype: torch.dtype) -> bool:
    """The kernel that crops moves at most eight bytes at a time."""
    return dtype.itemsize <= 8
