"""Decode blosc's zstd blocks together, and unshuffle only the columns that are wanted.

A block holds whole rows, and zstd must decode all of it. But bit-shuffling leaves each bit plane in
row order, so columns can be cut out before they are unshuffled. Both steps are one library call
for a whole run of blocks.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from gpuload.common.segments import round_up
from gpuload.formats.codecs import decoders, headers
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.host.runs import Runs
from gpuload.reading.plan.chunks import ChunkKind
from gpuload.reading.plan.frames import Shuffle
from gpuload.reading.plan.planner import Copies, Plan
from gpuload.reading.plan.schedule import Schedule

_MAGIC = b"\x28\xb5\x2f\xfd"
_FLAGS = headers.BITSHUFFLE | headers.UNSPLIT
_FEWEST_BLOCKS = 4
# A block starts with blosc's length field, and then zstd's frame header.
_PREFIX = np.dtype([("length", "<u4"), ("magic", "S4"), ("descriptor", "u1"), ("size", "<u4")])
# zstd states a size below this in two bytes, less 256, and a larger one in four.
_SHORT_SIZE_LIMIT = (64 << 10) + 256
_SHORT_PREFIX, _LONG_PREFIX = 11, 13
_PREFIX_DTYPES = {size: np.dtype(f"V{size}") for size in (_SHORT_PREFIX, _LONG_PREFIX)}


class ColumnCrop(NamedTuple):
    """How one run is decoded. Sizes are in bytes."""

    positions: np.ndarray  # of the blocks in the fetch buffer
    prefixes: bytes  # what they must start with
    encoded: int  # from the first block's start to the last one's end
    block: int
    rows: int  # in a block
    left: int  # the first column that is kept
    width: int
    typesize: int


def plan_crops(
    plan: Plan, schedule: Schedule, runs: Runs, copies: Copies
) -> tuple[list[ColumnCrop | None], Copies]:
    """A crop for each run that allows one, and the copies as they read from the cropped rows."""
    typesize = plan.arrays[0].dtype.itemsize
    lengths = [a.chunks[a.layout.order[-1]] if a.layout and a.ndim else 1 for a in plan.arrays]
    row_nbytes = typesize * np.array(lengths)[runs.chunks.array]
    crops: list[ColumnCrop | None] = [None] * len(runs.chunk)
    croppable = _croppable(schedule, runs, row_nbytes, typesize)
    if not croppable.any():
        return crops, copies

    left, width = _wanted_columns(copies, row_nbytes, typesize)
    block = runs.chunks.block_nbytes
    prefixes = _block_prefixes(schedule.block_stored_nbytes, block.repeat(runs.block_count))
    encoded = np.add.reduceat(schedule.block_stored_nbytes, runs.first_block)
    sizes = np.column_stack([encoded, block, block // row_nbytes, left, width]).tolist()
    for run in np.flatnonzero(croppable).tolist():
        blocks = slice(runs.first_block[run], runs.first_block[run] + runs.block_count[run])
        length = _SHORT_PREFIX if block[run] < _SHORT_SIZE_LIMIT else _LONG_PREFIX
        expected = prefixes[blocks, :length].tobytes()
        crops[run] = ColumnCrop._make(
            (schedule.block_position[blocks], expected, *sizes[run], typesize)
        )
    return crops, _from_cropped_rows(copies, croppable, row_nbytes, left, width)


def _croppable(schedule: Schedule, runs: Runs, row_nbytes: np.ndarray, typesize: int) -> np.ndarray:
    chunks, block = runs.chunks, runs.chunks.block_nbytes
    zstd_blocks = (chunks.kind == ChunkKind.BLOCKS) & (chunks.codec == Codec.ZSTD)
    bit_planes = (chunks.shuffle == Shuffle.BIT_SHUFFLE) & (chunks.typesize == typesize)
    unsplit = chunks.splits == 1
    large_enough = (runs.block_count >= _FEWEST_BLOCKS) & (block >= 256)
    whole_rows = (row_nbytes % (8 * typesize) == 0) & (block % row_nbytes == 0)
    whole_blocks = runs.decoded_nbytes % block == 0

    position = schedule.block_position
    after_gap = np.append(False, position[1:] != (position + schedule.block_stored_nbytes)[:-1])
    after_gap[runs.first_block] = False
    contiguous = ~np.logical_or.reduceat(after_gap, runs.first_block)
    return (
        zstd_blocks & bit_planes & unsplit & large_enough & whole_rows & whole_blocks & contiguous
    )


def _wanted_columns(
    copies: Copies, row_nbytes: np.ndarray, typesize: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first column and the width that cover each run's copies."""
    unit = 8 * typesize  # the columns that have one byte in each bit plane
    first_copy = copies.span.searchsorted(np.arange(len(row_nbytes)))
    start = copies.source % row_nbytes[copies.span]
    end = start + (copies.extent[:, -1] - 1) * copies.source_stride[:, -1] + typesize
    left = np.minimum.reduceat(start, first_copy) // unit * unit
    return left, round_up(np.maximum.reduceat(end, first_copy), unit) - left


def _from_cropped_rows(
    copies: Copies, cropped: np.ndarray, row_nbytes: np.ndarray, left: np.ndarray, width: np.ndarray
) -> Copies:
    run = copies.span
    moved = cropped[run]
    row, column = np.divmod(copies.source, row_nbytes[run])
    source = np.where(moved, row * width[run] + column - left[run], copies.source)
    strides = copies.source_stride.copy()
    strides[moved, :-1] = (strides[:, :-1] // row_nbytes[run, None] * width[run, None])[moved]
    return dataclasses.replace(copies, source=source, source_stride=strides)


def _block_prefixes(stored_nbytes: np.ndarray, decoded_nbytes: np.ndarray) -> np.ndarray:
    """The bytes that each block starts with if it is one ordinary zstd frame."""
    short = decoded_nbytes < _SHORT_SIZE_LIMIT
    prefixes = np.empty(len(stored_nbytes), _PREFIX)
    prefixes["length"] = stored_nbytes - 4
    prefixes["magic"] = _MAGIC
    prefixes["descriptor"] = np.where(short, 0x60, 0xA0)
    prefixes["size"] = decoded_nbytes - 256 * short
    return prefixes.view(np.uint8).reshape(len(prefixes), -1)


def scratch_nbytes(decoded_nbytes: np.ndarray) -> np.ndarray:
    """The room that `decode` needs: the run, and a frame of its columns with their tables."""
    return 2 * decoded_nbytes + decoded_nbytes // 32 + 128


def decode(
    crop: ColumnCrop, frame: np.ndarray, fetched: np.ndarray, scratch: np.ndarray
) -> np.ndarray:
    """The wanted columns, row after row. `frame` is the same run as blosc would take it."""
    positions, prefixes, encoded, block, rows, left, width, typesize = crop
    count = len(positions)
    shuffled, narrow = scratch[: count * block], scratch[count * block :]
    prefix_dtype = _PREFIX_DTYPES[len(prefixes) // count]
    prefix_at = np.ndarray(len(fetched) - _PREFIX.itemsize + 1, prefix_dtype, fetched, 0, 1)
    if len(prefix_at) <= positions[-1] or prefix_at[positions].tobytes() != prefixes:
        decoders.blosc_frame(frame, shuffled)  # some block is uncompressed, or is damaged
        columns = shuffled.reshape(count * rows, -1)[:, left : left + width]
        narrow[: columns.size].reshape(columns.shape)[...] = columns
        return narrow

    # Blosc's length field separates one zstd frame from the next. Moving the frame's start over it,
    # and filling the gap with a dictionary number of 0, which means none, joins them in place.
    stated = prefixes[8 : prefix_dtype.itemsize]
    header, joined_prefix, plane_row = _templates(count, rows, width, typesize, stated)
    prefix_at[positions] = joined_prefix
    decoders.zstd_frames(frame[len(frame) - encoded :], shuffled)

    # Blosc unshuffles them, given a frame whose blocks are the cropped planes, uncompressed.
    kept = rows * width
    start = len(header)
    shape = (count, 8 * typesize * rows)
    narrow[:start] = header
    np.ndarray(count, "<u4", narrow, start, kept + 4)[...] = kept
    first_byte = left // (8 * typesize)
    planes = np.ndarray(shape, plane_row, shuffled, first_byte, (block, block // shape[1]))
    np.ndarray(shape, plane_row, narrow, start + 4, (kept + 4, plane_row.itemsize))[...] = planes
    decoders.blosc_frame(narrow[: start + count * (kept + 4)], shuffled[: count * kept])
    return shuffled


@functools.lru_cache(1024)
def _templates(
    count: int, rows: int, width: int, typesize: int, stated: bytes
) -> tuple[np.ndarray, np.void, np.dtype]:
    """The cropped frame's header and offsets, a joined prefix, and one row of one bit plane."""
    kept = rows * width
    start = 16 + 4 * count
    total = start + count * (kept + 4)
    header = headers.BLOSC_HEADER.pack(2, 1, _FLAGS, typesize, count * kept, kept, total)
    offsets = np.arange(start, total, kept + 4, dtype="<u4")
    joined_prefix = _MAGIC + bytes((stated[0] | 3, 0, 0, 0, 0)) + stated[1:]
    plane_row = np.dtype(f"V{width // (8 * typesize)}")
    return np.frombuffer(header + offsets.tobytes(), np.uint8), np.void(joined_prefix), plane_row
