"""A plan's tables in the form that the kernels read. They are made for all its waves at once."""

import zlib
from typing import NamedTuple

import numpy as np
from numcodecs import zstd

from gpuload.common.segments import changes, round_up, starts
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda import source
from gpuload.reading.plan.chunks import CHECKSUM_BYTES, ChunkKind
from gpuload.reading.plan.planner import Copies, Plan
from gpuload.reading.plan.schedule import Schedule
from gpuload.reading.plan.windows import Fills

DECODED_ALIGNMENT = 16
TILE = 4096  # elements per thread block of `assemble`

# For each codec, a valid payload that decodes to one zero byte.
_DEFLATED = zlib.compress(b"\0", wbits=-zlib.MAX_WBITS)
_PAYLOADS = [b"", zstd.compress(b"\0"), b"\x10\0", _DEFLATED, _DEFLATED]
_SLOT_BYTES = 32
PLACEHOLDERS = np.frombuffer(b"".join(p.ljust(_SLOT_BYTES, b"\0") for p in _PAYLOADS), np.int64)
_PAYLOAD_NBYTES = np.array([len(payload) for payload in _PAYLOADS])


class DecoderCall(NamedTuple):
    """One call of nvCOMP: the bitstreams of one codec in one wave."""

    codec: Codec
    rows: range
    largest: int  # decoded bytes
    total: int


class CopyTable(NamedTuple):
    """The arguments of `assemble`."""

    rows: np.ndarray  # (copies, fields)
    axes: np.ndarray  # (copies, ndim, fields)
    tiles: int


class Bitstreams(NamedTuple):
    """A row for each span. A *bitstream* is what one codec call decodes, such as a zstd frame."""

    codec: np.ndarray
    splits: np.ndarray  # in a whole block
    counts: np.ndarray
    largest: np.ndarray  # decoded bytes
    decoded_nbytes: np.ndarray  # in all; 0 for a span that is not compressed


class WaveTables(NamedTuple):
    """Positions are in the wave's fetch buffer."""

    spans: np.ndarray
    block_position: np.ndarray
    block_stored_nbytes: np.ndarray
    calls: list[DecoderCall]
    copies: CopyTable
    checked_position: np.ndarray  # of the chunks that end with a crc32c
    checked_nbytes: np.ndarray  # without that checksum
    decoded_nbytes: int
    summed_rows: int  # the most that a span has to undo a predictor in, each sample counted


def bitstreams_of(plan: Plan) -> Bitstreams:
    chunks, spans = plan.chunks, plan.spans
    compressed = chunks.kind != ChunkKind.PLAIN.value
    splits = np.where(chunks.kind == ChunkKind.BLOCKS.value, chunks.splits, compressed)[spans.chunk]
    block = chunks.block_nbytes[spans.chunk]
    whole_blocks, rest = np.divmod(spans.nbytes, block)  # a short last block is never split
    return Bitstreams(
        codec=chunks.codec[spans.chunk],
        splits=splits,
        counts=whole_blocks * splits + (rest > 0),
        largest=np.maximum((whole_blocks > 0) * block // np.maximum(splits, 1), rest),
        decoded_nbytes=spans.nbytes * (splits > 0),
    )


def wave_tables(plan: Plan, schedule: Schedule, bitstreams: Bitstreams) -> list[WaveTables]:
    chunk = plan.spans.chunk
    wave = schedule.span_wave
    first_rows = schedule.span_bounds[:-1]
    padded = round_up(bitstreams.decoded_nbytes, DECODED_ALIGNMENT)
    decoded_position = _starts_in_wave(padded, first_rows, wave)
    first_bitstream, calls = _number_bitstreams(bitstreams, first_rows, wave)
    first_block = schedule.block_bounds[:-1]
    row_nbytes, delta_step = plan.chunks.row_nbytes[chunk], plan.chunks.delta_step[chunk]
    spans = source.rows(
        "Span",
        first_block=first_block - first_block[first_rows][wave],
        first_bitstream=first_bitstream,
        decoded_position=decoded_position,
        decoded_nbytes=bitstreams.decoded_nbytes,
        block_nbytes=plan.chunks.block_nbytes[chunk],
        splits=bitstreams.splits,
        codec=bitstreams.codec,
        in_blosc=plan.chunks.kind[chunk] == ChunkKind.BLOCKS.value,
        placeholder=bitstreams.codec * _SLOT_BYTES,
        placeholder_nbytes=_PAYLOAD_NBYTES[bitstreams.codec],
        row_nbytes=row_nbytes,
        delta_nbytes=plan.chunks.delta_nbytes[chunk],
        delta_step=delta_step,
        swap=plan.chunks.swap[chunk],
    )
    summed_rows = bitstreams.decoded_nbytes // np.maximum(row_nbytes, 1) * delta_step
    span_position = np.where(
        bitstreams.splits, decoded_position, schedule.block_position[first_block]
    )
    copy_tables = _copy_tables(plan, schedule, span_position)
    checked = (plan.chunks.checksum[chunk] * changes(chunk)).nonzero()[0]
    checked_position = schedule.chunk_position[checked]
    checked_nbytes = plan.chunks.nbytes[chunk[checked]] - CHECKSUM_BYTES
    own_spans = _slices(schedule.span_bounds)
    own_blocks = _slices(schedule.block_bounds[schedule.span_bounds])
    own_checks = _slices(checked.searchsorted(schedule.span_bounds))
    return [
        WaveTables(
            spans=spans[own_spans[number]],
            block_position=schedule.block_position[own_blocks[number]],
            block_stored_nbytes=schedule.block_stored_nbytes[own_blocks[number]],
            calls=calls[number],
            copies=copy_tables[number],
            checked_position=checked_position[own_checks[number]],
            checked_nbytes=checked_nbytes[own_checks[number]],
            decoded_nbytes=nbytes,
            summed_rows=int(summed_rows[own_spans[number]].max()),
        )
        for number, nbytes in enumerate(np.add.reduceat(padded, first_rows).tolist())
    ]


def _slices(bounds: np.ndarray) -> list[slice]:
    return list(map(slice, bounds[:-1].tolist(), bounds[1:].tolist()))


def _starts_in_wave(sizes: np.ndarray, first_rows: np.ndarray, wave: np.ndarray) -> np.ndarray:
    """Lay items end to end, starting anew with each wave's first."""
    position = starts(sizes)
    return position - position[first_rows][wave]


def _number_bitstreams(
    bitstreams: Bitstreams, first_rows: np.ndarray, wave: np.ndarray
) -> tuple[np.ndarray, list[list[DecoderCall]]]:
    """Each span's first bitstream, and each wave's calls. Numbers go codec by codec."""
    order = np.lexsort((bitstreams.codec, wave))  # rows move only within their wave
    codec, counts = bitstreams.codec[order], bitstreams.counts[order]
    first = _starts_in_wave(counts, first_rows, wave)
    is_first = changes(wave, codec).nonzero()[0]
    columns = (
        wave[is_first],
        codec[is_first],
        first[is_first],
        np.add.reduceat(counts, is_first),
        np.maximum.reduceat(bitstreams.largest[order], is_first),
        np.add.reduceat(bitstreams.decoded_nbytes[order], is_first),
    )
    calls: list[list[DecoderCall]] = [[] for _ in first_rows]
    for number, kind, low, count, largest, total in np.array(columns).T.tolist():
        if count:
            calls[number].append(DecoderCall(Codec(kind), range(low, low + count), largest, total))
    first_bitstream = np.empty_like(first)
    first_bitstream[order] = first
    return first_bitstream, calls


def _copy_tables(plan: Plan, schedule: Schedule, span_position: np.ndarray) -> list[CopyTable]:
    chunks, copies = plan.chunks, plan.copies
    origins = source.enum("Origin")
    plain = chunks.kind == ChunkKind.PLAIN.value
    chunk = plan.spans.chunk[copies.span]
    return _as_copy_tables(
        copies.span.searchsorted(schedule.span_bounds),
        copies.extent,
        copies.source_stride,
        copies.stride,
        origin=np.where(plain, origins["FROM_FETCHED"], origins["FROM_DECODED"])[chunk],
        span_position=span_position[copies.span],
        span_nbytes=plan.spans.nbytes[copies.span],
        source=copies.source,
        target=copies.target,
        swap=chunks.swap[chunk],
        shuffle=chunks.shuffle[chunk],
        typesize=chunks.typesize[chunk],
        block_nbytes=np.where(chunks.row_nbytes, chunks.row_nbytes, chunks.block_nbytes)[chunk],
    )


def fill_table(fills: Fills) -> CopyTable:
    return _as_copy_tables(
        np.array([0, len(fills)]),
        fills.extent,
        np.zeros_like(fills.stride),
        fills.stride,
        origin=source.enum("Origin")["FROM_VALUE"],
        value=fills.value.view(f"i{fills.value.itemsize}"),
        target=fills.target,
    )[0]


def copy_table(copies: Copies) -> CopyTable:
    """For copies whose `source` is an offset in a buffer of plain values."""
    return _as_copy_tables(
        np.array([0, len(copies)]),
        copies.extent,
        copies.source_stride,
        copies.stride,
        origin=source.enum("Origin")["FROM_FETCHED"],
        source=copies.source,
        target=copies.target,
    )[0]


def _as_copy_tables(
    bounds: np.ndarray,
    extent: np.ndarray,
    source_stride: np.ndarray,
    stride: np.ndarray,
    **columns: object,
) -> list[CopyTable]:
    """One for each wave, whose copies lie between two `bounds`. Other fields of `Copy` are 0."""
    ndim = extent.shape[1]
    used = [axis for axis in range(ndim) if axis == ndim - 1 or extent[:, axis].max() > 1]
    axes = np.empty((len(extent), len(used), len(source.fields("Axis"))), np.int64)
    count = np.ones(len(extent), np.int64)
    per_axis = {"extent": extent, "source_stride": source_stride, "stride": stride}
    for place, axis in enumerate(used):
        count *= extent[:, axis]
        for field, name in enumerate(source.fields("Axis")):
            axes[:, place, field] = per_axis[name][:, axis]
    tiles = -(-count // TILE)
    first_rows = bounds[:-1]
    wave = np.arange(len(first_rows)).repeat(bounds[1:] - first_rows)
    columns |= {"first_tile": _starts_in_wave(tiles, first_rows, wave), "count": count}
    copies = source.rows("Copy", **dict.fromkeys(source.fields("Copy"), 0) | columns)
    totals = np.add.reduceat(tiles, first_rows).tolist()
    return [
        CopyTable(copies[own], axes[own], n) for own, n in zip(_slices(bounds), totals, strict=True)
    ]
