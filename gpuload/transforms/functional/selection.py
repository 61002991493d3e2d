"""Exact order statistics without sorting: one method for CPUs, and one for any device.

NVIDIA GPUs have a third, in `bracketing.py`. All take rows (B, C, n) of a dtype in `CODE_BITS`,
percentiles (K,) as float64, and optionally which elements count; NaN never does. All return the
two values around each percentile as float32, (B, C, K, 2), and how many elements counted, (B, C).
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from gpuload.common.inductor import materialize

CODE_BITS = {torch.uint8: 8, torch.int8: 8, torch.uint16: 16, torch.int16: 16, torch.float32: 32}
_CODE_OFFSETS = {torch.uint8: 128, torch.uint16: 32768}  # they make the codes signed
# From this length on, a row repays a histogram of 65,536 bins.
_LONG_ROW = 1 << 19
# For codes of so many bits, the bits that each pass fixes.
_SHORT_ROW_DIGITS = {8: (8,), 16: (8, 8), 32: (12, 10, 10)}
_LONG_ROW_DIGITS = {8: (8,), 16: (16,), 32: (16, 16)}
_THREADED_ELEMENTS = 1 << 20
_SAMPLE_STEP = 97  # a prime, which seldom falls in step with an image's rows
_MIN_SAMPLED = 512
_TAIL = 0.06  # the fraction of a row that counts as near an end


def position(q: Tensor, count: Tensor) -> Tensor:
    """Where percentiles fall among `count` sorted values: float64, (B, C, K)."""
    return q / 100 * _last_rank(count)


def _last_rank(count: Tensor) -> Tensor:
    return (count.unsqueeze(-1) - 1).clamp(min=0)


def empty_results(rows: Tensor, q: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    pairs = rows.new_empty((*rows.shape[:2], q.shape[0], 2), dtype=torch.float32)
    return pairs, rows.new_empty(rows.shape[:2], dtype=torch.int64)


def define_operator(schema: str, method: Callable[..., object], devices: list[str]) -> None:
    """Make a method an operator in `torch.ops.gpuload`, which compilers call but never look into.

    `torch.library.custom_op` does the same, but adds several layers of Python to every call.
    """
    name, bracket, signature = schema.partition("(")
    name = f"gpuload::{name}"
    torch.library.define(name, bracket + signature, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, devices, torch._disable_dynamo(method))
    torch.library.register_fake(name, empty_results)


def by_histogram(rows: Tensor, q: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    """Radix selection: each pass fixes the next digit of every wanted value's bit pattern."""
    return fractions_by_histogram(rows, q / 100, counted)


def fractions_by_histogram(
    rows: Tensor, fractions: Tensor, counted: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`by_histogram`, for percentiles that are given from 0 to 1."""
    length = rows.shape[-1]
    bits = CODE_BITS[rows.dtype]
    codes = _to_codes(rows)
    if counted is None:
        counted = ~rows.float().isnan()
    first, *others = _LONG_ROW_DIGITS[bits] if length >= _LONG_ROW else _SHORT_ROW_DIGITS[bits]
    bits -= first
    half = 1 << (first - 1)  # the first digit holds the sign
    totals = _running_totals((codes >> bits) + half, counted, 1, 2 * half)
    count = totals[..., 0, -1].long()
    below = (fractions * _last_rank(count)).floor().long()
    above = torch.minimum(below + 1, _last_rank(count))
    rank = torch.stack([below, above], -1).flatten(-2)
    prefix, rank = _descend(totals, torch.zeros_like(rank), rank)
    prefix = prefix - half
    wanted = prefix.shape[-1]
    for width in others:
        bins = 1 << width
        leading = codes >> bits
        bits -= width
        digit = (codes >> bits) & (bins - 1)
        # An element that matches no prefix adds 0. Spread out, those additions do not contend.
        index = torch.arange(length, dtype=torch.int32, device=rows.device) % (wanted * bins)
        matches = torch.zeros_like(counted)
        owner = torch.zeros_like(prefix)  # values with equal prefixes share the last one's bins
        for slot in range(wanted):
            has_prefix = leading == prefix[..., slot, None]
            index = torch.where(has_prefix, slot * bins + digit, index)
            matches = matches | has_prefix
            owner = torch.where(prefix == prefix[..., slot, None], slot, owner)
        totals = _running_totals(index, matches & counted, wanted, bins)
        found, rank = _descend(totals, owner, rank)
        prefix = prefix * bins + found
    return _from_codes(prefix, rows.dtype).unflatten(-1, (-1, 2)), count


def _running_totals(index: Tensor, counted: Tensor, histograms: int, bins: int) -> Tensor:
    """Cumulative histograms, (B, C, histograms, bins)."""
    dtype = torch.int32 if index.shape[-1] < 2**31 else torch.int64
    empty = torch.zeros((*index.shape[:-1], histograms * bins), dtype=dtype, device=index.device)
    counts = empty.scatter_add(-1, index.long(), counted.to(dtype))
    return counts.unflatten(-1, (histograms, bins)).cumsum(-1, dtype=dtype)


def _descend(totals: Tensor, histogram: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    """The bin of its histogram that holds each rank, and the rank within that bin."""
    bins = totals.shape[-1]
    at = histogram.long() * bins
    passed = torch.zeros_like(rank)
    for bit in reversed(range(bins.bit_length() - 1)):  # a binary search, which is one kernel
        total = totals.flatten(-2).gather(-1, at + ((1 << bit) - 1))
        at = materialize(torch.where(total <= rank, at + (1 << bit), at))
        passed = torch.where(total <= rank, total, passed)
    return materialize((at % bins).to(torch.int32)), rank - passed


def _to_codes(rows: Tensor) -> Tensor:
    """Signed int32 in the same order as the values."""
    if rows.dtype == torch.float32:
        return _mirror_negatives(rows.view(torch.int32))
    return rows.to(torch.int32) - _CODE_OFFSETS.get(rows.dtype, 0)


def _from_codes(codes: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return _mirror_negatives(codes).view(torch.float32)
    return (codes + _CODE_OFFSETS.get(dtype, 0)).float()


def _mirror_negatives(bits: Tensor) -> Tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def by_partition(rows: Tensor, q: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    """NumPy's vectorized quickselect, which on a CPU is several times faster than scattering."""
    return torch.ops.gpuload.by_partition.default(rows, q, counted)


def _by_partition(rows: Tensor, q: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    values = rows.numpy()
    fractions = q.numpy() / 100
    masks = None if counted is None else counted.numpy()
    pairs = np.zeros((*rows.shape[:2], len(q), 2), np.float32)
    counts = np.zeros(rows.shape[:2], np.int64)

    def select(indices: list[tuple[int, ...]]) -> None:
        scratch = np.empty(rows.shape[-1], np.float32)
        for at in indices:
            row = values[at] if masks is None else values[at][masks[at]]
            if row.dtype.kind == "f" and np.isnan(row.min(initial=0)):
                row = row[~np.isnan(row)]
            counts[at] = len(row)
            ranks = (fractions * (len(row) - 1)).astype(int)
            if len(row) and (found := _in_tails(row, ranks)) is None:
                scratch[: len(row)] = row
                found = _neighbours(scratch[: len(row)], ranks)
            pairs[at] = found if len(row) else 0

    all_indices = list(np.ndindex(counts.shape))
    threads = min(torch.get_num_threads(), len(all_indices), rows.numel() // _THREADED_ELEMENTS)
    if threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(select, [all_indices[i::threads] for i in range(threads)]))
    else:
        select(all_indices)
    return torch.from_numpy(pairs), torch.from_numpy(counts)


_SCHEMA = "by_partition(Tensor rows, Tensor q, Tensor? counted) -> (Tensor, Tensor)"
define_operator(_SCHEMA, _by_partition, ["cpu"])


def _in_tails(row: np.ndarray, ranks: np.ndarray) -> list[tuple[float, float]] | None:
    """Like `_neighbours`, among only the values beyond a bound that a sample suggests.

    That is exact, and for a percentile near an end it copies and reorders little. None where a rank
    is not near an end, or where the sample has misled.
    """
    length = len(row)
    nearest = np.minimum(ranks + 2, length - ranks)  # how many values each needs, from its end
    if length < _SAMPLE_STEP * _MIN_SAMPLED or nearest.max() > length * _TAIL:
        return None
    sample = np.sort(row[::_SAMPLE_STEP])
    found = []
    for rank, needed in zip(ranks.tolist(), nearest.tolist(), strict=True):
        expected = needed / _SAMPLE_STEP
        reach = int(expected + 5 * expected**0.5 + 5)
        low = 2 * rank < length
        tail = row.compress(row <= sample[reach] if low else row >= sample[-reach])
        if len(tail) < needed:
            return None
        dropped_below = 0 if low else length - len(tail)
        found += _neighbours(tail.astype(np.float32), np.array([rank - dropped_below]))
    return found


def _neighbours(row: np.ndarray, ranks: np.ndarray) -> list[tuple[float, float]]:
    """For each rank, the value there and the next. Reorders `row`."""
    found = {}
    start = 0
    for rank in sorted(set(ranks.tolist())):  # one at a time: only that form is vectorized
        row[start:].partition(rank - start)
        start = rank + 1
        found[rank] = row[rank], row[min(start, len(row) - 1) :].min()
    return [found[rank] for rank in ranks.tolist()]
