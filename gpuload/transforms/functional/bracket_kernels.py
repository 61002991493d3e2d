"""Exact order statistics on a GPU in one pass over the data, as three Triton kernels.

1. `_choose_bracket` looks at a sample of the row, and picks two values that almost surely enclose
   the wanted rank.
2. `_split_row` reads the whole row once. It counts the values below the bracket and on its ends,
   and copies out those strictly inside. So ties, which are common in images, cost nothing.
3. `_find_value` bisects among the copied values. If the bracket has missed the rank, or held more
   values than its capacity, it bisects the whole row instead: slow, but still exact.

Values are compared as *codes*: int32 numbers in the same order as the float32 values.
Importing this module imports Triton, so only `bracketing.py` does, at the first call on a GPU.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

SAMPLE_SIZE = 4096
SPLIT_TILE, FIND_TILE = 4096, 8192  # how many values a program holds at a time
CHOOSE_WARPS, SPLIT_WARPS, FIND_WARPS = 8, 8, 16
MARGIN_SIGMAS = 5  # the bracket's reach to either side, in deviations of the sample's rank

_LOWEST, _HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
# A bracket's tally: how many of the row's values lie where, and how many count at all.
_BELOW, _ON_LOW, _INSIDE, _ON_HIGH, _TOTAL = (tl.constexpr(i) for i in range(5))
_TALLY_SIZE = tl.constexpr(5)


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Turn the bits of a float32 into its code, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _load_codes(
    rows: tl.tensor, counted: tl.tensor, at: tl.tensor, in_row: tl.tensor, MASKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes of the values at the offsets `at`, and which of them count."""
    values = tl.load(rows + at, in_row, other=0).to(tl.float32)
    valid = in_row & (values == values)  # NaN differs from itself
    if MASKED:
        valid &= tl.load(counted + at, in_row, other=0) != 0
    return _mirror_negatives(values.to(tl.int32, bitcast=True)), valid


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def _count_both(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two counts for the price of one sum. Each has half of an int32, so must be under 2**15."""
    packed = tl.sum(tl.where(first, 1, 0) + tl.where(second, 1 << 16, 0))
    return packed & 0xFFFF, packed >> 16


@triton.jit
def _add(counter: tl.tensor, amount: tl.tensor) -> tl.tensor:
    """Add to a counter that other programs add to as well. Returns its value before."""
    return tl.atomic_add(counter, amount.to(tl.int64), sem="relaxed")


@triton.jit
def _choose_bracket(
    rows: tl.tensor,
    counted: tl.tensor,
    fractions: tl.tensor,
    ends: tl.tensor,
    length: tl.tensor,
    SIGMAS: tl.constexpr,
    FRACTIONS: tl.constexpr,
    SAMPLE: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    """One program for each row, fraction and end of the bracket: side 0 is the low end."""
    row, which, side = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)

    # Take one value from each of `SAMPLE` equal parts of the row. Its place in the part is
    # scrambled, so that the sample cannot fall in step with the lines of an image.
    part = tl.arange(0, SAMPLE).to(tl.int64)
    start, stop = part * length // SAMPLE, (part + 1) * length // SAMPLE
    scrambled = (part * 2654435761 >> 7) & 0xFFFF
    at = start + scrambled * (stop - start) // 65536
    codes, valid = _load_codes(rows, counted, row * length + at, stop > start, MASKED)
    sampled = _count(valid)

    # How many sampled values lie below the wanted one is binomial.
    fraction = tl.load(fractions + which).to(tl.float32)
    margin = SIGMAS * (tl.sqrt(sampled * fraction * (1 - fraction)) + 1)
    rank = tl.floor(fraction * (sampled - 1) + (2 * side - 1) * margin).to(tl.int32) + side
    rank = tl.minimum(tl.maximum(rank, -1), sampled)

    # Bisect for the code of that rank in the sample.
    low = tl.min(tl.where(valid, codes, _HIGHEST)).to(tl.int64)
    high = tl.max(tl.where(valid, codes, _LOWEST)).to(tl.int64)
    while low < high:
        middle = (low + high) >> 1
        enough = _count(valid & (codes <= middle.to(tl.int32))) > rank
        low = tl.where(enough, low, middle + 1)
        high = tl.where(enough, middle, high)
    end = low.to(tl.int32)

    # A rank beyond the sample leaves the bracket open, unless ties there would overfill it.
    few_ties = _count(valid & (codes == end)) <= SAMPLE // 32
    open_below = (side == 0) & few_ties & ((rank < 0) | (sampled == 0))
    open_above = (side == 1) & few_ties & ((rank >= sampled) | (sampled == 0))
    end = tl.where(open_below, _LOWEST, tl.where(open_above, _HIGHEST, end))
    tl.store(ends + (row * FRACTIONS + which) * 2 + side, end.to(tl.int32))


@triton.jit
def _split_row(
    rows: tl.tensor,
    counted: tl.tensor,
    ends: tl.tensor,
    tallies: tl.tensor,
    copied: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    FRACTIONS: tl.constexpr,
    TILE: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    """One program for each tile of each row."""
    tl.static_assert(TILE < 2**15, "`_count_both` would overflow")
    tiles = tl.cdiv(length, TILE)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    at = (tl.program_id(0) % tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
    codes, valid = _load_codes(rows, counted, row * length + at, at < length, MASKED)
    for which in tl.static_range(FRACTIONS):
        bracket = row * FRACTIONS + which
        low, high = tl.load(ends + bracket * 2), tl.load(ends + bracket * 2 + 1)
        tally = tallies + bracket * _TALLY_SIZE

        below, on_low = _count_both(valid & (codes < low), valid & (codes == low))
        on_high, total = _count_both(valid & (codes == high) & (high != low), valid)
        _add(tally + _BELOW, below)
        _add(tally + _ON_LOW, on_low)
        _add(tally + _ON_HIGH, on_high)
        _add(tally + _TOTAL, total)

        # Adding to the tally also reserves places for this tile's values. Their order is free.
        inside = valid & (codes > low) & (codes < high)
        so_far = tl.cumsum(inside.to(tl.int32), 0)
        place = _add(tally + _INSIDE, tl.max(so_far)) + so_far - 1
        tl.store(copied + bracket * capacity + place, codes, inside & (place < capacity))


@triton.jit
def _find_value(
    rows: tl.tensor,
    counted: tl.tensor,
    fractions: tl.tensor,
    ends: tl.tensor,
    tallies: tl.tensor,
    copied: tl.tensor,
    pairs: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    FRACTIONS: tl.constexpr,
    TILE: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    """One program for each row, fraction and value of the pair: side 0 is the lower one."""
    row, which, side = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    bracket = row * FRACTIONS + which
    low = tl.load(ends + bracket * 2).to(tl.int64)
    high = tl.load(ends + bracket * 2 + 1).to(tl.int64)
    tally = tallies + bracket * _TALLY_SIZE
    below, on_low = tl.load(tally + _BELOW), tl.load(tally + _ON_LOW)
    inside, on_high = tl.load(tally + _INSIDE), tl.load(tally + _ON_HIGH)
    total = tl.load(tally + _TOTAL)

    last_rank = tl.maximum(total - 1, 0)
    position = tl.load(fractions + which) * last_rank.to(tl.float64)
    rank = tl.minimum(tl.floor(position).to(tl.int64) + side, last_rank)
    rank_inside = rank - below - on_low
    was_copied = (rank_inside >= 0) & (rank_inside < inside) & (inside <= capacity)

    if (total == 0) | ((rank >= below) & (rank_inside < 0)):
        high = low  # it is the low end, or there is nothing to find
    elif (rank_inside >= inside) & (rank_inside < inside + on_high):
        low = high  # it is the high end
    elif was_copied == 0:
        low, high = tl.zeros_like(low) + _LOWEST, tl.zeros_like(high) + _HIGHEST

    while low < high:
        middle = ((low + high) >> 1).to(tl.int32)
        at_most_middle = tl.zeros((TILE,), tl.int32)
        if was_copied:
            for first_place in range(0, inside, TILE):
                place = first_place + tl.arange(0, TILE)
                address = copied + bracket * capacity + place
                copies = tl.load(address, place < inside, other=_HIGHEST)
                at_most_middle += (copies <= middle).to(tl.int32)
        else:
            for start in range(0, length, TILE):
                at = start + tl.arange(0, TILE)
                codes, valid = _load_codes(rows, counted, row * length + at, at < length, MASKED)
                at_most_middle += (valid & (codes <= middle)).to(tl.int32)
        enough = tl.sum(at_most_middle.to(tl.int64)) > tl.where(was_copied, rank_inside, rank)
        low = tl.where(enough, low, middle.to(tl.int64) + 1)
        high = tl.where(enough, middle.to(tl.int64), high)

    value = _mirror_negatives(low.to(tl.int32)).to(tl.float32, bitcast=True)
    tl.store(pairs + bracket * 2 + side, value)


def _capacity(length: int) -> int:
    """How many values a bracket can hold. The widest, the median's, takes about 8% of a row."""
    return length // 8 + 64


def select(rows: Tensor, fractions: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    """Launch the kernels on the current device and stream. See `bracketing.py` for the shapes."""
    *leading, length = rows.shape
    row_count = math.prod(leading)
    wanted = len(fractions)
    capacity = _capacity(length)
    rows, fractions = rows.contiguous(), fractions.contiguous()
    mask = rows if counted is None else counted.expand_as(rows).contiguous()  # `rows` is not read

    ends = rows.new_empty((row_count, wanted, 2), dtype=torch.int32)
    tallies = rows.new_zeros((*leading, wanted, _TALLY_SIZE.value), dtype=torch.int64)
    copied = rows.new_empty((row_count, wanted, capacity), dtype=torch.int32)
    pairs = rows.new_empty((*leading, wanted, 2), dtype=torch.float32)

    each_side = (row_count, wanted, 2)
    each_tile = (row_count * math.ceil(length / SPLIT_TILE),)
    shared = {"FRACTIONS": wanted, "MASKED": counted is not None}
    _choose_bracket[each_side](
        *(rows, mask, fractions, ends, length),
        SIGMAS=MARGIN_SIGMAS,
        SAMPLE=SAMPLE_SIZE,
        num_warps=CHOOSE_WARPS,
        **shared,
    )
    _split_row[each_tile](
        *(rows, mask, ends, tallies, copied, length, capacity),
        TILE=SPLIT_TILE,
        num_warps=SPLIT_WARPS,
        **shared,
    )
    _find_value[each_side](
        *(rows, mask, fractions, ends, tallies, copied, pairs, length, capacity),
        TILE=FIND_TILE,
        num_warps=FIND_WARPS,
        **shared,
    )
    # A copy, since a compiled graph expects a result that starts its own memory.
    counts = tallies[..., 0, _TOTAL.value].clone(memory_format=torch.contiguous_format)
    return pairs, counts
