"""Keys and draws. Every random value is a pure function of a sample's int64 key.

The generator is SplitMix64, applied to a counter. It is plain integer arithmetic, so it fuses into
the kernel that consumes it and gives the same bits on every device.
"""

import math
import operator
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from gpuload.common.inductor import materialize

__all__ = ["fold", "keys", "normal", "uniform"]

Shape = int | Sequence[int]
Int64 = TypeVar("Int64", Tensor, np.ndarray)

# SplitMix64's constants as signed numbers, since torch has no arithmetic on uint64.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
_MIX_2 = 0x94D049BB133111EB - 2**64
# Keeps the keys that `fold` makes apart from the bits that the draws use.
_FOLD = 0x5851F42D4C957F2D
_PRIVATE_BITS = 24  # of a key: the low bits, which `leading` leaves out


def _high_bits(x: Int64, count: int) -> Int64:
    """The highest `count` bits: a logical shift, which int64 lacks."""
    return (x >> (64 - count)) & ((1 << count) - 1)


def _hash(x: Int64) -> Int64:
    x = x * _GAMMA
    x = (x ^ _high_bits(x, 34)) * _MIX_1
    x = (x ^ _high_bits(x, 37)) * _MIX_2
    return x ^ _high_bits(x, 33)


def _hashed_keys(x: Int64) -> Int64:
    return materialize(_hash(x)) if isinstance(x, Tensor) else _hash(x)


def keys(n: int, seed_or_generator: int | torch.Generator | None = None) -> Tensor:
    """Make `n` keys: int64, (n,), on the CPU.

    A seed always gives the same keys, and fewer keys are a prefix of more. A generator is
    advanced. With neither, torch's global generator is used.
    """
    if seed_or_generator is None:
        return torch.randint(2**62, (n,), device="cpu")
    if isinstance(seed_or_generator, torch.Generator):
        return as_keys(seed_or_generator, n).cpu()
    return torch.from_numpy(fold(key_of(seed_or_generator), np.arange(n)))


def as_keys(rng: Tensor | torch.Generator | None, count: int) -> Tensor:
    """Keys as they are, or `count` new ones from a generator, on the generator's device.

    The generator is advanced. None stands for torch's global generator.
    """
    if rng is None:
        return keys(count)
    # Tensors go first, since Dynamo cannot ask whether one is a generator.
    if isinstance(rng, Tensor) or not isinstance(rng, torch.Generator):
        return rng
    return torch.randint(2**62, (count,), generator=rng, device=rng.device)


def keys_for(batch: Tensor, rng: Tensor | torch.Generator | None, name: str = "keys") -> Tensor:
    """`as_keys`, checked against a tensor of samples and on its device. Errors speak of `name`."""
    found = as_keys(rng, batch.shape[0])
    if not isinstance(found, Tensor) or found.dtype != torch.int64:
        kind = found.dtype if isinstance(found, Tensor) else type(found).__name__
        raise TypeError(
            f"{name} must be an int64 tensor or a torch.Generator, not {kind}: use "
            "gl.random.keys(B, seed)"
        )
    if found.shape != batch.shape[:1]:
        raise ValueError(
            f"{name} has shape {tuple(found.shape)}, but the batch is {tuple(batch.shape)}: give "
            "one key for each sample"
        )
    return found.to(batch.device, non_blocking=batch.device.type != "cpu")


def key_of(seed: int) -> np.ndarray:
    """The key, int64 of shape (1,), that stands for a seed."""
    return np.array([operator.index(seed) % 2**64], np.uint64).view(np.int64)


def fold(keys: Int64, n: int | Int64) -> Int64:
    """Derive keys that are independent of `keys`, and of those for any other integer `n`.

    The same keys always give the same draw, so a step that draws twice folds in 0, then 1.
    """
    return _hashed_keys(_hash(keys ^ _FOLD) + n)


def bits(keys: Tensor, shape: Shape = ()) -> Tensor:
    """Draw 64 random bits per element: int64, (B, *shape)."""
    return stream(_hashed_keys(keys), shape)


def stream(seeds: Tensor, shape: Shape) -> Tensor:
    """Like `bits`, for seeds that are random bits already."""
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    counter = torch.arange(1, math.prod(shape) + 1, device=seeds.device).view(shape)
    return _hash(seeds[(..., *[None] * len(shape))] + counter)


def below(keys: Int64, limit: int | Int64) -> Int64:
    """Draw one integer in [0, limit) per key."""
    return _high_bits(_hash(_hash(keys) + 1), 63) % limit


def fraction(keys: np.ndarray) -> np.ndarray:
    """Draw one float64 in [0, 1) per key."""
    return below(keys, 2**53) * 2.0**-53


def leading(keys: np.ndarray) -> np.ndarray:
    """The high bits of each key. A local shuffle makes them equal for patches of one chunk."""
    return keys & -(1 << _PRIVATE_BITS)


def to_uniform(random_bits: Tensor) -> Tensor:
    return _high_bits(random_bits, 24).to(torch.int32).float() * 2.0**-24


def to_normal(random_bits: Tensor) -> Tensor:
    # The Box-Muller transform. With 31 bits for the radius, the tails reach 6.6 deviations.
    area = (_high_bits(random_bits, 31).to(torch.int32).float() + 0.5) * 2.0**-31
    angle = ((random_bits & 0xFFFFFF).to(torch.int32).float() - 2.0**23) * (math.pi * 2.0**-23)
    return torch.sqrt(-2.0 * torch.log(area)) * torch.cos(angle)


def uniform(
    keys: Tensor | torch.Generator, shape: Shape = (), *, count: int | None = None
) -> Tensor:
    """Draw from [0, 1): float32, (B, *shape), on the device of `keys`.

    A generator needs `count`, which is B.
    """
    return to_uniform(bits(_given_keys(keys, count), shape))


def normal(
    keys: Tensor | torch.Generator, shape: Shape = (), *, count: int | None = None
) -> Tensor:
    """Draw from the standard normal. The arguments and the shape are as in `uniform`."""
    return to_normal(bits(_given_keys(keys, count), shape))


def _given_keys(keys: Tensor | torch.Generator, count: int | None) -> Tensor:
    if count is not None:
        return as_keys(keys, count)
    if not isinstance(keys, Tensor):
        raise TypeError(f"a draw needs keys, or a generator and count=, not only {keys!r}")
    return keys


def table(keys: Tensor) -> Tensor:
    """`bits(key, n)` for keys that are repeated n times along their last axis.

    With every operand of one shape, Inductor makes one kernel of this and the folds before it.
    """
    counter = torch.arange(1, keys.shape[-1] + 1, device=keys.device)
    return _hashed_keys(_hashed_keys(keys) + counter)
