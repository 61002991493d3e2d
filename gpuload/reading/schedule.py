"""Cut a plan into waves of bounded size, and lay out each wave's two buffers.

A wave *fetches* byte ranges of files into one buffer and *decodes* into another. On the host a
wave is one thread's task; on a GPU it is one batch for the decoder.
"""

from dataclasses import dataclass

import numpy as np

from gpuload.reading.locate import Kind
from gpuload.reading.plan import Plan
from gpuload.reading.tables import Table, changes, expand, merge, round_up, starts

MAX_GAP_BYTES = 8 << 10  # ranges nearer than this become one
_RANGE_BYTES = 8 << 20  # longer ranges are split, so that several threads can share them
_DECODED_ALIGNMENT = 16


@dataclass
class Ranges(Table):
    """Bytes to fetch, sorted by wave, file and offset."""

    wave: np.ndarray
    file: np.ndarray
    offset: np.ndarray
    nbytes: np.ndarray
    position: np.ndarray  # in the wave's fetch buffer


@dataclass
class Checks(Table):
    """Fetched chunks that end with a crc32c."""

    wave: np.ndarray
    chunk: np.ndarray
    position: np.ndarray
    nbytes: np.ndarray


@dataclass
class Schedule:
    """Wave w owns rows `bounds[w]` to `bounds[w + 1]` of each table."""

    ranges: Ranges
    checks: Checks
    block_position: np.ndarray  # in the fetch buffer
    span_position: np.ndarray  # in the decode buffer; in the fetch buffer for plain spans
    # True where a span starts a run: spans of one chunk whose blocks decode end to end.
    opens_run: np.ndarray
    span_wave: np.ndarray
    span_bounds: list[int]
    block_bounds: list[int]
    box_bounds: list[int]
    range_bounds: list[int]
    check_bounds: list[int]
    fetched_nbytes: list[int]
    decoded_nbytes: list[int]

    def __len__(self) -> int:
        return len(self.fetched_nbytes)


def span_sizes(plan: Plan, alignment: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """For each span, at most how many bytes it adds to the fetch and to the decode buffer."""
    blocks, chunks = plan.blocks, plan.chunks[plan.spans.chunk]
    apart = changes(blocks.span)
    heads = np.flatnonzero(apart)
    apart[1:] |= blocks.offset[1:] != (blocks.offset + blocks.nbytes)[:-1]
    slack = MAX_GAP_BYTES + 2 * alignment
    fetched = np.add.reduceat(blocks.nbytes + apart * slack, heads)
    whole = (chunks.nbytes + slack) * changes(plan.spans.chunk)
    decoded = (plan.spans.nbytes + _DECODED_ALIGNMENT) * (chunks.kind != Kind.PLAIN)
    return np.where(chunks.checksum, whole, fetched), decoded


def make_schedule(plan: Plan, cost: np.ndarray, budget: int, alignment: int = 1) -> Schedule:
    """Group spans so that their `cost` adds up to at most `budget`, or one span stands alone.

    Ranges start on multiples of `alignment`, in the file and in the buffer.
    """
    spans, chunks = plan.spans, plan.chunks[plan.spans.chunk]
    span_bounds = _wave_bounds(cost, budget, changes(spans.chunk) | (chunks.checksum == 0))
    waves = np.arange(len(span_bounds))
    wave = np.repeat(waves[:-1], np.diff(span_bounds))
    ranges, block_position, fetched = _ranges(plan, wave, alignment)

    first_block = np.flatnonzero(changes(plan.blocks.span))
    checked = (chunks.checksum != 0) & changes(spans.chunk)
    chunk_position = (block_position - plan.blocks.offset)[first_block] + chunks.offset
    checks = Checks(wave, spans.chunk, chunk_position, chunks.nbytes)[checked]

    plain = chunks.kind == Kind.PLAIN
    opens_run = changes(wave, spans.chunk)
    opens_run[1:] |= (spans.nbytes % chunks.block_nbytes != 0)[:-1]  # only a last block is short
    nbytes = spans.nbytes * ~plain
    run_heads = np.flatnonzero(opens_run)
    run_nbytes = np.add.reduceat(nbytes, run_heads)
    nbytes[np.roll(opens_run, -1)] += -run_nbytes % _DECODED_ALIGNMENT
    decoded_position, decoded = _lay_out(wave, nbytes)

    return Schedule(
        ranges=ranges,
        checks=checks,
        block_position=block_position,
        span_position=np.where(plain, block_position[first_block], decoded_position),
        opens_run=opens_run,
        span_wave=wave,
        span_bounds=span_bounds,
        block_bounds=plan.blocks.span.searchsorted(span_bounds).tolist(),
        box_bounds=plan.boxes.span.searchsorted(span_bounds).tolist(),
        range_bounds=ranges.wave.searchsorted(waves).tolist(),
        check_bounds=checks.wave.searchsorted(waves).tolist(),
        fetched_nbytes=fetched,
        decoded_nbytes=decoded,
    )


def _wave_bounds(cost: np.ndarray, budget: int, may_start: np.ndarray) -> list[int]:
    candidates = np.append(np.flatnonzero(may_start), len(cost))
    spent = np.append(0, np.cumsum(cost))[candidates]
    furthest = (spent.searchsorted(spent + budget, side="right") - 1).tolist()
    chosen = [0]
    while chosen[-1] < len(candidates) - 1:
        chosen.append(max(furthest[chosen[-1]], chosen[-1] + 1))
    return candidates[chosen].tolist()


def _lay_out(wave: np.ndarray, nbytes: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Place items end to end within each wave. Returns their positions and the waves' sizes."""
    heads = np.flatnonzero(changes(wave))
    position = starts(nbytes)
    return position - position[heads][wave], np.add.reduceat(nbytes, heads).tolist()


def _ranges(
    plan: Plan, span_wave: np.ndarray, alignment: int
) -> tuple[Ranges, np.ndarray, list[int]]:
    blocks, chunks = plan.blocks, plan.chunks
    chunk = plan.spans.chunk[blocks.span]
    wave, file = span_wave[blocks.span], chunks.file[chunk]
    # A checksum covers its whole chunk, so all of that is fetched, though not all is decoded.
    whole = chunks.checksum[chunk] != 0
    low = np.where(whole, chunks.offset[chunk], blocks.offset)
    high = round_up(low + np.where(whole, chunks.nbytes[chunk], blocks.nbytes), alignment)
    low -= low % alignment

    new_file = changes(wave, file)
    order = np.lexsort((low, np.cumsum(new_file)))  # rows move only within their wave and file
    joined, heads, ends = merge(new_file, low[order], high[order], MAX_GAP_BYTES)
    offset = low[order][heads]
    position, fetched = _lay_out(wave[heads], ends - offset)
    block_position = blocks.offset.copy()
    block_position[order] += (position - offset)[joined]

    sizes = np.array([plan.files[i].size for i in file[heads].tolist()], np.int64)
    nbytes = np.minimum(ends, sizes) - offset
    ranges = Ranges(wave[heads], file[heads], offset, nbytes, position)
    rows, number = expand(-(-nbytes // _RANGE_BYTES))
    ranges, skip = ranges[rows], number * _RANGE_BYTES
    ranges.offset += skip
    ranges.position += skip
    ranges.nbytes = np.minimum(ranges.nbytes - skip, _RANGE_BYTES)
    return ranges, block_position, fetched
