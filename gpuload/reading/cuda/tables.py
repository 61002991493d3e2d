"""A plan's tables in the form that the kernels read. They are made for all its waves at once."""

import zlib
from typing import NamedTuple

import numpy as np
from numcodecs import zstd

from gpuload.common.segments import changes, round_up, starts
from gpuload.formats.codecs import headers
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda import source
from gpuload.reading.plan.locate import Kind
from gpuload.reading.plan.planner import Boxes, Plan
from gpuload.reading.plan.schedule import Schedule
from gpuload.reading.plan.windows import Fills

DECODED_ALIGNMENT = 16
TILE = 4096  # elements per thread block of `assemble`
_MAX_SPLITS, _MIN_SPLIT_BYTES = 16, 128  # blosc's rules for splitting a block by byte plane

# For each codec, a valid payload that decodes to one zero byte.
_DEFLATED = zlib.compress(b"\0", wbits=-zlib.MAX_WBITS)
_PAYLOADS = [b"", zstd.compress(b"\0"), b"\x10\0", _DEFLATED, _DEFLATED]
_SLOT_BYTES = 32
PLACEHOLDERS = np.frombuffer(b"".join(p.ljust(_SLOT_BYTES, b"\0") for p in _PAYLOADS), np.int64)
_PAYLOAD_NBYTES = np.array([len(payload) for payload in _PAYLOADS])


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


class Streams(NamedTuple):
    """The compressed streams of each span."""

    codec: np.ndarray
    splits: np.ndarray  # in a whole block
    counts: np.ndarray
    largest: np.ndarray  # decoded bytes
    decoded_nbytes: np.ndarray  # in all; 0 for a span that is not compressed


class Wave(NamedTuple):
    """Positions are in the wave's fetch buffer."""

    spans: np.ndarray
    block_position: np.ndarray
    block_nbytes: np.ndarray
    batches: list[Batch]
    gather: Gather
    checked_position: np.ndarray  # of the chunks that end with a crc32c
    checked_nbytes: np.ndarray
    decoded_nbytes: int


def _flags_and_typesize(blosc_word: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return blosc_word >> 16 & 0xFF, np.maximum(blosc_word >> 24, 1)


def streams_of(plan: Plan) -> Streams:
    chunks, spans = plan.chunks, plan.spans
    flags, typesize = _flags_and_typesize(chunks.blosc_word)
    split = (chunks.kind == Kind.BLOCKS.value) & (flags & headers.UNSPLIT == 0)
    split &= (typesize <= _MAX_SPLITS) & (chunks.block_nbytes >= _MIN_SPLIT_BYTES * typesize)
    splits = np.where(split, typesize, chunks.kind != Kind.PLAIN.value)[spans.chunk]
    block = chunks.block_nbytes[spans.chunk]
    whole, rest = np.divmod(spans.nbytes, block)
    largest = np.maximum((whole > 0) * block // np.maximum(splits, 1), rest)
    counts, decoded = whole * splits + (rest > 0), spans.nbytes * (splits > 0)
    return Streams(chunks.codec[spans.chunk], splits, counts, largest, decoded)


def wave_tables(plan: Plan, schedule: Schedule, streams: Streams) -> list[Wave]:
    chunk, wave, heads = plan.spans.chunk, schedule.span_wave, schedule.span_bounds[:-1]
    padded = round_up(streams.decoded_nbytes, DECODED_ALIGNMENT)
    decoded_position = _starts_in_wave(padded, heads, wave)
    first_stream, batches = _number_streams(streams, heads, wave)
    first_block = schedule.block_bounds[:-1]
    spans = source.rows(
        "Span",
        first_block=first_block - first_block[heads][wave],
        first_stream=first_stream,
        decoded_position=decoded_position,
        decoded_nbytes=streams.decoded_nbytes,
        block_nbytes=plan.chunks.block_nbytes[chunk],
        splits=streams.splits,
        codec=streams.codec,
        in_blosc=plan.chunks.kind[chunk] == Kind.BLOCKS.value,
        placeholder=streams.codec * _SLOT_BYTES,
        placeholder_nbytes=_PAYLOAD_NBYTES[streams.codec],
    )
    span_position = np.where(streams.splits, decoded_position, schedule.block_position[first_block])
    gathers = _box_tables(plan, schedule, span_position)
    checked = (plan.chunks.checksum[chunk] * changes(chunk)).nonzero()[0]
    checked_position = schedule.chunk_position[checked]
    checked_nbytes = plan.chunks.nbytes[chunk[checked]]
    own_spans, own_blocks, own_checks = (
        _slices(bounds)
        for bounds in (
            schedule.span_bounds,
            schedule.block_bounds[schedule.span_bounds],
            checked.searchsorted(schedule.span_bounds),
        )
    )
    return [
        Wave(
            spans=spans[own_spans[number]],
            block_position=schedule.block_position[own_blocks[number]],
            block_nbytes=schedule.block_nbytes[own_blocks[number]],
            batches=batches[number],
            gather=gathers[number],
            checked_position=checked_position[own_checks[number]],
            checked_nbytes=checked_nbytes[own_checks[number]],
            decoded_nbytes=nbytes,
        )
        for number, nbytes in enumerate(np.add.reduceat(padded, heads).tolist())
    ]


def _slices(bounds: np.ndarray) -> list[slice]:
    return list(map(slice, bounds[:-1].tolist(), bounds[1:].tolist()))


def _starts_in_wave(sizes: np.ndarray, heads: np.ndarray, wave: np.ndarray) -> np.ndarray:
    """Lay items end to end, starting anew with each wave's first."""
    position = starts(sizes)
    return position - position[heads][wave]


def _number_streams(
    streams: Streams, heads: np.ndarray, wave: np.ndarray
) -> tuple[np.ndarray, list[list[Batch]]]:
    """Each span's first stream, and each wave's batches. Streams are numbered codec by codec."""
    order = np.lexsort((streams.codec, wave))  # rows move only within their wave
    codec, counts = streams.codec[order], streams.counts[order]
    first = _starts_in_wave(counts, heads, wave)
    opens = changes(wave, codec).nonzero()[0]
    columns = (
        wave[opens],
        codec[opens],
        first[opens],
        np.add.reduceat(counts, opens),
        np.maximum.reduceat(streams.largest[order], opens),
        np.add.reduceat(streams.decoded_nbytes[order], opens),
    )
    batches: list[list[Batch]] = [[] for _ in heads]
    for number, kind, low, count, largest, total in np.array(columns).T.tolist():
        if count:
            batches[number].append(Batch(Codec(kind), slice(low, low + count), largest, total))
    first_stream = np.empty_like(first)
    first_stream[order] = first
    return first_stream, batches


def _box_tables(plan: Plan, schedule: Schedule, span_position: np.ndarray) -> list[Gather]:
    chunks, boxes = plan.chunks, plan.boxes
    flags, typesize = _flags_and_typesize(chunks.blosc_word)
    flags *= chunks.kind == Kind.BLOCKS.value  # a stored frame is never shuffled
    shuffles, origins = source.enum("Shuffle"), source.enum("Origin")
    shuffle = np.where(flags & headers.BITSHUFFLE, shuffles["BIT_SHUFFLE"], shuffles["NO_SHUFFLE"])
    shuffle[(flags & headers.SHUFFLE != 0) & (typesize > 1)] = shuffles["BYTE_SHUFFLE"]
    plain = chunks.kind == Kind.PLAIN.value
    chunk = plan.spans.chunk[boxes.span]
    return _gathers(
        boxes.span.searchsorted(schedule.span_bounds),
        boxes.extent,
        boxes.source_stride,
        boxes.stride,
        origin=np.where(plain, origins["FROM_FETCHED"], origins["FROM_DECODED"])[chunk],
        span_position=span_position[boxes.span],
        span_nbytes=plan.spans.nbytes[boxes.span],
        source=boxes.source,
        target=boxes.target,
        swap=chunks.swap[chunk],
        shuffle=shuffle[chunk],
        typesize=typesize[chunk],
        block_nbytes=chunks.block_nbytes[chunk],
    )


def fill_table(fills: Fills) -> Gather:
    return _gathers(
        np.array([0, len(fills)]),
        fills.extent,
        np.zeros_like(fills.stride),
        fills.stride,
        origin=source.enum("Origin")["FROM_VALUE"],
        value=fills.value.view(f"i{fills.value.itemsize}"),
        target=fills.target,
    )[0]


def copy_table(boxes: Boxes) -> Gather:
    """For boxes whose `source` is a place in a buffer of plain values."""
    return _gathers(
        np.array([0, len(boxes)]),
        boxes.extent,
        boxes.source_stride,
        boxes.stride,
        origin=source.enum("Origin")["FROM_FETCHED"],
        source=boxes.source,
        target=boxes.target,
    )[0]


def _gathers(
    bounds: np.ndarray,
    extent: np.ndarray,
    source_stride: np.ndarray,
    stride: np.ndarray,
    **columns: object,
) -> list[Gather]:
    """One for each wave, whose boxes lie between two `bounds`. Other fields of `Box` are 0."""
    ndim = extent.shape[1]
    used = [axis for axis in range(ndim) if axis == ndim - 1 or extent[:, axis].max() > 1]
    axes = np.empty((len(extent), len(used), len(source.fields("Axis"))), np.int64)
    count = np.ones(len(extent), np.int64)
    per_axis = {"extent": extent, "source_stride": source_stride, "stride": stride}
    for place, axis in enumerate(used):
        count *= extent[:, axis]
        for field, name in enumerate(source.fields("Axis")):
            axes[:, place, field] = per_axis[name][:, axis]
    tiles, heads = -(-count // TILE), bounds[:-1]
    wave = np.arange(len(heads)).repeat(bounds[1:] - heads)
    columns |= {"first_tile": _starts_in_wave(tiles, heads, wave), "count": count}
    boxes = source.rows("Box", **dict.fromkeys(source.fields("Box"), 0) | columns)
    totals = np.add.reduceat(tiles, heads).tolist()
    return [
        Gather(boxes[own], axes[own], n) for own, n in zip(_slices(bounds), totals, strict=True)
    ]
