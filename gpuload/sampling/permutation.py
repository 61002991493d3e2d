"""A keyed permutation that is evaluated position by position, in constant memory."""

import numpy as np

from gpuload import random

_ROUNDS = 8
_MIN_HALF_BITS = 4  # narrower halves make too few distinct permutations to be fair


def permute(positions: np.ndarray, length: int, key: np.ndarray) -> np.ndarray:
    """Where `positions` go under the permutation of `range(length)` that `key` chooses.

    A Feistel network permutes the numbers of some even bit width. A result that is too large goes
    through it again, which keeps the map one-to-one.
    """
    half = max(-(-(length - 1).bit_length() // 2), _MIN_HALF_BITS)
    round_keys = random.fold(key, np.arange(_ROUNDS))

    def network(values: np.ndarray) -> np.ndarray:
        left, right = np.divmod(values, 1 << half)
        for i in range(_ROUNDS):
            left, right = right, left ^ random.below(round_keys[i] + right, 1 << half)
        return left << half | right

    if half == _MIN_HALF_BITS:  # most results would be too large, so rank the first few instead
        return network(np.arange(length)).argsort()[positions]
    result = network(positions)
    while (outside := result >= length).any():
        result[outside] = network(result[outside])
    return result
