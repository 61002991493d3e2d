"""Decode blosc's zstd blocks together, and unshuffle only the columns that are wanted.

A block holds whole rows, and zstd must decode all of it. But bit-shuffling leaves each bit plane in
row order, so columns can be cut out before they are unshuffled. Both steps are one library call
for a whole run of blocks.
"""

import functools
from typing import NamedTuple

import numpy as np

from gpuload.formats.codecs import decoders, headers
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.plan.locate import Chunks, Kind
from gpuload.reading.plan.planner import Plan
from gpuload.reading.plan.schedule import Schedule

_MAGIC = b"\x28\xb5\x2f\xfd"
_FLAGS = headers.BITSHUFFLE | headers.UNSPLIT
_HEAD = np.dtype([("length", "<u4"), ("magic", "S4"), ("descriptor", "u1"), ("size", "<u4")])
_BYTES = {size: np.dtype(f"V{size}") for size in (11, 13)}  # with a size of two bytes, or four
_FEWEST_BLOCKS = 4


class Cut(NamedTuple):
    """How one run is decoded. Sizes are in bytes."""

    positions: np.ndarray  # of the blocks in the fetch buffer
    heads: bytes  # what they must start with
    encoded: int  # from the first block's start to the last one's end
    block: int
    rows: int  # in a block
    first: int  # the columns that are kept
    width: int
    typesize: int


def plan_cuts(
    plan: Plan,
    schedule: Schedule,
    chunks: Chunks,
    block_bounds: np.ndarray,
    decoded: np.ndarray,
    box_run: np.ndarray,
    source: np.ndarray,
) -> tuple[list[Cut | None], np.ndarray, np.ndarray]:
    """A `Cut` for each run that allows one, and every box's source and strides within the result.

    `chunks` and the `decoded` sizes have a row per run, and `source` is a box's first byte in its
    run when that is uncut.
    """
    boxes, typesize = plan.boxes, plan.arrays[0].dtype.itemsize
    position, encoded_nbytes = schedule.block_position, schedule.block_nbytes
    block, first, count = chunks.block_nbytes, block_bounds[:-1], np.diff(block_bounds)
    cuts: list[Cut | None] = [None] * len(count)
    fit = (chunks.kind == Kind.BLOCKS) & (chunks.codec == Codec.ZSTD) & (count >= _FEWEST_BLOCKS)
    fit &= chunks.blosc_word >> 16 & 0xFF1F == typesize << 8 | _FLAGS
    if not fit.any():
        return cuts, source, boxes.source_stride

    lengths = [a.chunks[a.layout.order[-1]] if a.layout and a.ndim else 1 for a in plan.arrays]
    box_heads = box_run.searchsorted(np.arange(len(count)))
    row = typesize * np.array(lengths)[chunks.array]
    unit = 8 * typesize  # the columns that share a byte in each bit plane
    apart = np.append(False, position[1:] != (position + encoded_nbytes)[:-1])
    apart[first] = False
    fit &= (row % unit == 0) & (block % row == 0) & (block >= 256)
    fit &= ~np.logical_or.reduceat(apart, first) & (decoded % block == 0)

    line, column = np.divmod(source, row[box_run])
    end = column + (boxes.extent[:, -1] - 1) * boxes.source_stride[:, -1] + typesize
    low = np.minimum.reduceat(column, box_heads) // unit * unit
    width = -(-np.maximum.reduceat(end, box_heads) // unit) * unit - low
    moved, narrow = fit[box_run], width[box_run]
    source = np.where(moved, line * narrow + column - low[box_run], source)
    strides = boxes.source_stride.copy()
    strides[moved, :-1] = (strides[:, :-1] // row[box_run, None] * narrow[:, None])[moved]

    # zstd states a size below 64 KiB + 256 in two bytes, less 256, and a larger one in four.
    stated = block.repeat(count)
    heads, small = np.empty(len(position), _HEAD), stated < 65792
    heads["length"], heads["magic"] = encoded_nbytes - 4, _MAGIC
    heads["descriptor"] = np.where(small, 0x60, 0xA0)
    heads["size"] = stated - 256 * small
    table = heads.view(np.uint8).reshape(len(position), -1)
    rows = np.column_stack(
        [
            np.arange(len(fit)),
            first,
            count,
            np.add.reduceat(encoded_nbytes, first),
            block,
            block // row,
            low,
            width,
        ]
    )
    for run, at, n, encoded, nbytes, lines, left, kept in rows[fit].tolist():
        expected = table[at : at + n, : 11 if nbytes < 65792 else 13].tobytes()
        cuts[run] = Cut(
            position[at : at + n], expected, encoded, nbytes, lines, left, kept, typesize
        )
    return cuts, source, strides


def scratch_nbytes(decoded_nbytes: np.ndarray) -> np.ndarray:
    """The room that `decode` needs: the run, and a frame of its columns with their tables."""
    return 2 * decoded_nbytes + decoded_nbytes // 32 + 128


def decode(cut: Cut, frame: np.ndarray, fetched: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    """The cut columns, row after row. `frame` is the same run as blosc would take it."""
    positions, heads, encoded, block, rows, first, width, typesize = cut
    count, nbytes = len(positions), len(positions) * block
    shuffled, narrow = scratch[:nbytes], scratch[nbytes:]
    begins = np.ndarray(
        len(fetched) - _HEAD.itemsize + 1, _BYTES[len(heads) // count], fetched, 0, 1
    )
    if len(begins) <= positions[-1] or (found := begins[positions]).tobytes() != heads:
        decoders.blosc_frame(frame, shuffled)  # some block is stored plain, or is damaged
        columns = shuffled.reshape(count * rows, -1)[:, first : first + width]
        narrow[: columns.size].reshape(columns.shape)[...] = columns
        return narrow

    # Blosc's length field parts one zstd frame from the next. Moving the frame's start over it,
    # and filling the gap with a dictionary number of 0, which means none, joins them in place.
    table, joined, piece = _templates(count, rows, width, typesize, heads[8 : found.itemsize])
    begins[positions] = joined
    decoders.zstd_frames(frame[len(frame) - encoded :], shuffled)

    # Blosc unshuffles them, given a frame whose blocks are the cut planes, stored plain.
    kept, start, shape = rows * width, len(table), (count, 8 * typesize * rows)
    narrow[:start] = table
    np.ndarray(count, "<u4", narrow, start, kept + 4)[...] = kept
    planes = np.ndarray(shape, piece, shuffled, first // (8 * typesize), (block, block // shape[1]))
    np.ndarray(shape, piece, narrow, start + 4, (kept + 4, piece.itemsize))[...] = planes
    decoders.blosc_frame(narrow[: start + count * (kept + 4)], shuffled[: count * kept])
    return shuffled


@functools.lru_cache(1024)
def _templates(
    count: int, rows: int, width: int, typesize: int, stated: bytes
) -> tuple[np.ndarray, np.void, np.dtype]:
    """The cut frame's header and offsets, a joined frame's start, and one row of one bit plane."""
    kept = rows * width
    start, total = 16 + 4 * count, 16 + count * (kept + 8)
    header = headers.BLOSC_HEADER.pack(2, 1, _FLAGS, typesize, count * kept, kept, total)
    offsets = np.arange(start, total, kept + 4, dtype="<u4")
    joined = _MAGIC + bytes((stated[0] | 3, 0, 0, 0, 0)) + stated[1:]
    table = np.frombuffer(header + offsets.tobytes(), np.uint8)
    return table, np.void(joined), np.dtype(f"V{width // (8 * typesize)}")
