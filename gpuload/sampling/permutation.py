"""A keyed permutation that is evaluated position by position, in constant memory."""

import functools

import numpy as np

from gpuload import random
from gpuload.common.options import apportion

_ROUNDS = 8
_LARGEST_TABLE = 1 << 16
_MIN_HALF_BITS = 4  # narrower halves make too few distinct permutations to be fair


@functools.lru_cache(4)
def _tables(round_keys: bytes, size: int) -> np.ndarray:
    return random.below(np.frombuffer(round_keys, np.int64)[:, None] + np.arange(size), size)


def permute(positions: np.ndarray, length: int, key: np.ndarray) -> np.ndarray:
    """Where `positions` go under the permutation of `range(length)` that `key` chooses.

    A Feistel network permutes the numbers of some even bit width. A result that is too large goes
    through it again, which keeps the map one-to-one.
    """
    half = max(-(-(length - 1).bit_length() // 2), _MIN_HALF_BITS)
    size = 1 << half
    round_keys = random.fold(key, np.arange(_ROUNDS))
    # For many positions it pays to hash each value of a half once.
    use_tables = size <= min(4 * len(positions), _LARGEST_TABLE) or half == _MIN_HALF_BITS
    tables = _tables(round_keys.tobytes(), size) if use_tables else None

    def network(values: np.ndarray) -> np.ndarray:
        left, right = values >> half, values & (size - 1)
        for i in range(_ROUNDS):
            if tables is None:
                mixed = random.below(round_keys[i] + right, size)
            else:
                mixed = tables[i].take(right)
            left, right = right, left ^ mixed
        return left << half | right

    if half == _MIN_HALF_BITS:  # most results would be too large, so sort the first few instead
        return network(np.arange(length)).argsort()[positions]
    result = network(positions)
    outside = np.flatnonzero(result >= length)
    while len(outside):
        result[outside] = again = network(result[outside])
        outside = outside[again >= length]
    return result


def deal(count: int, fractions: np.ndarray, seed: int, what: str) -> np.ndarray:
    """Assign `count` things to parts at random, in these fractions. Returns their parts."""
    if count < np.count_nonzero(fractions):
        raise ValueError(
            f"{count} {what} cannot be split into {len(fractions)} parts: split by something "
            "finer, with by="
        )
    parts = np.repeat(np.arange(len(fractions)), apportion(count, fractions))
    return parts[permute(np.arange(count), count, random.fold(random.key_of(seed), 0))]
