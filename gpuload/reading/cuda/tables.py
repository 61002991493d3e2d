"""A plan's tables in the form that the kernels read."""

import zlib
from typing import NamedTuple

import numpy as np
from numcodecs import zstd

from gpuload.formats import framing
from gpuload.formats.layout import Codec
from gpuload.reading.cuda import source
from gpuload.reading.locate import Kind
from gpuload.reading.plan import Plan
from gpuload.reading.schedule import Schedule
from gpuload.reading.tables import starts
from gpuload.reading.windows import Fills

TILE = 4096  # elements per thread block of `assemble`
_MAX_SPLITS, _MIN_SPLIT_BYTES = 16, 128  # blosc's rules for splitting a block by byte plane

# For each codec, a valid payload that decodes to one zero byte.
_DEFLATED = zlib.compress(b"\0", wbits=-zlib.MAX_WBITS)
_PAYLOADS = [b"", zstd.compress(b"\0"), b"\x10\0", _DEFLATED, _DEFLATED]
_SLOT_BYTES = 32
PLACEHOLDERS = np.frombuffer(b"".join(p.ljust(_SLOT_BYTES, b"\0") for p in _PAYLOADS), np.int64)


class Batch(NamedTuple):
    """The streams of one codec in one wave."""

    codec: Codec
    rows: slice
    largest: int  # decoded bytes
    total: int


class Gather(NamedTuple):
    """The arguments of `assemble`."""

    boxes: np.ndarray
    axes: np.ndarray  # (boxes, ndim, fields)
    tiles: int


def _flags_and_typesize(blosc_word: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return blosc_word >> 16 & 0xFF, np.maximum(blosc_word >> 24, 1)


def stream_counts(plan: Plan) -> np.ndarray:
    """How many compressed streams each block holds."""
    chunk = plan.spans.chunk[plan.blocks.span]
    kind, block = plan.chunks.kind[chunk], plan.chunks.block_nbytes[chunk]
    flags, typesize = _flags_and_typesize(plan.chunks.blosc_word[chunk])
    split = (kind == Kind.BLOCKS) & (flags & framing.UNSPLIT == 0) & (typesize <= _MAX_SPLITS)
    split &= (plan.blocks.decoded_nbytes == block) & (block // typesize >= _MIN_SPLIT_BYTES)
    return np.where(split, typesize, kind != Kind.PLAIN)


def block_table(
    plan: Plan, schedule: Schedule, counts: np.ndarray, wave: int
) -> tuple[np.ndarray, list[Batch]]:
    """The wave's compressed blocks. Their streams are numbered codec by codec."""
    rows = np.arange(*schedule.block_bounds[wave : wave + 2])
    rows = rows[counts[rows] > 0]
    chunk = plan.spans.chunk[plan.blocks.span[rows]]
    order = plan.chunks.codec[chunk].argsort(kind="stable")
    rows, chunk = rows[order], chunk[order]
    blocks, streams, codec = plan.blocks[rows], counts[rows], plan.chunks.codec[chunk]
    first = starts(streams)
    table = source.rows(
        "Block",
        position=schedule.block_position[rows],
        nbytes=blocks.nbytes,
        decoded_position=schedule.span_position[blocks.span] + blocks.start,
        decoded_nbytes=blocks.decoded_nbytes,
        codec=codec,
        in_blosc=plan.chunks.kind[chunk] == Kind.BLOCKS,
        streams=streams,
        first_stream=first,
        placeholder=codec * _SLOT_BYTES,
        placeholder_nbytes=np.array([len(payload) for payload in _PAYLOADS])[codec],
    )
    batches = []
    for number in np.unique(codec).tolist():
        mine = codec == number
        low, decoded = int(first[mine][0]), blocks.decoded_nbytes[mine]
        span = slice(low, low + int(streams[mine].sum()))
        batches.append(
            Batch(Codec(number), span, int((decoded // streams[mine]).max()), int(decoded.sum()))
        )
    return table, batches


def box_table(plan: Plan, schedule: Schedule, wave: int) -> Gather:
    boxes = plan.boxes[slice(*schedule.box_bounds[wave : wave + 2])]
    chunk = plan.spans.chunk[boxes.span]
    chunks = plan.chunks[chunk]
    flags, typesize = _flags_and_typesize(chunks.blosc_word)
    flags = flags * (chunks.kind == Kind.BLOCKS)  # a stored frame is never shuffled
    shuffles, origins = source.enum("Shuffle"), source.enum("Origin")
    swapped = [bool(a.layout and not a.layout.stored_dtype.isnative) for a in plan.arrays]
    return _gather(
        boxes.extent,
        boxes.source_stride,
        boxes.stride,
        origin=np.where(
            chunks.kind == Kind.PLAIN, origins["FROM_FETCHED"], origins["FROM_DECODED"]
        ),
        value=0,
        span_position=schedule.span_position[boxes.span],
        span_nbytes=plan.spans.nbytes[boxes.span],
        source=boxes.source,
        target=boxes.target,
        swap=np.array(swapped)[plan.chunk_array[chunk]],
        shuffle=np.select(
            [(flags & framing.SHUFFLE != 0) & (typesize > 1), flags & framing.BITSHUFFLE != 0],
            [shuffles["BYTE_SHUFFLE"], shuffles["BIT_SHUFFLE"]],
            shuffles["NO_SHUFFLE"],
        ),
        typesize=typesize,
        block_nbytes=chunks.block_nbytes,
    )


def fill_table(fills: Fills) -> Gather:
    unused = (
        "span_position",
        "span_nbytes",
        "source",
        "swap",
        "shuffle",
        "typesize",
        "block_nbytes",
    )
    return _gather(
        fills.extent,
        np.zeros_like(fills.stride),
        fills.stride,
        origin=source.enum("Origin")["FROM_VALUE"],
        value=fills.value.view(f"i{fills.value.itemsize}"),
        target=fills.target,
        **dict.fromkeys(unused, 0),
    )


def _gather(
    extent: np.ndarray, source_stride: np.ndarray, stride: np.ndarray, **columns: object
) -> Gather:
    count = extent.prod(axis=1)
    tiles = -(-count // TILE)
    used = extent.max(axis=0) > 1
    used[-1] = True
    axes = source.rows("Axis", extent=extent, source_stride=source_stride, stride=stride)[:, used]
    boxes = source.rows("Box", first_tile=starts(tiles), count=count, **columns)
    return Gather(boxes, axes, int(tiles.sum()))
