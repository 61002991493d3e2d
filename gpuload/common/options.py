"""Check and convert the options that many functions share, such as sizes in bytes."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

DTypeLike = npt.DTypeLike | torch.dtype


def check_int(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name}={value!r} must be an integer, at least {least}")
    return int(value)


def check_fraction(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name}={value!r} must be a fraction, from 0 to 1")
    return float(value)


def check_choice(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    if value not in allowed:
        raise ValueError(f"{name}={value!r} is not one of {tuple(allowed)}")
    return value


def as_names(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """None, one name or several, as a tuple."""
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else tuple(value)


def as_dtype(value: Any) -> np.dtype | None:
    """The NumPy dtype for a name, or for a dtype of NumPy or torch. None stays None."""
    if str(value).startswith("torch."):
        value = str(value).removeprefix("torch.")
    return None if value is None else np.dtype(value)


def check_weights(name: str, values: Any, count: int, each: str) -> np.ndarray:
    """`count` weights, scaled to add up to 1."""
    weights = np.asarray(values, np.float64)
    if weights.shape != (count,):
        raise ValueError(f"{name} has shape {weights.shape}: give one for each of {count:,} {each}")
    if (bad := np.flatnonzero(~(weights >= 0) | np.isinf(weights))).size:
        raise ValueError(f"{name}[{bad[0]}] is {weights[bad[0]]}: it must be finite and at least 0")
    if not 0 < (total := weights.sum()) < math.inf:
        raise ValueError(f"{name} add up to {total}: at least one must be above 0")
    return weights / total


def apportion(total: int, fractions: np.ndarray) -> np.ndarray:
    """Split `total` into integers. Each fraction above 0 gets at least one, if there are enough."""
    counts = np.floor(fractions * total).astype(np.int64)
    counts[np.argsort(counts - fractions * total, kind="stable")[: total - counts.sum()]] += 1
    for starved in np.flatnonzero((counts == 0) & (fractions > 0)):
        if counts.max() > 1:
            counts[counts.argmax()] -= 1
            counts[starved] += 1
    return counts


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A hint to append to the error for a mistyped name. It is empty if no name is near."""
    near = difflib.get_close_matches(wrong, list(known), 1, 0.5)
    return f" (the nearest is {near[0]!r})" if near else ""


def parse_bytes(size: int | float | str, option: str, *, zero: bool = False) -> int:
    """A size such as 4096, "500MB" or "1.5 GiB", in bytes."""
    text = f"{size:f}" if isinstance(size, numbers.Real) else str(size).lower()
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", text)
    if match is None or isinstance(size, bool) or (float(match[1]) == 0 and not zero):
        raise ValueError(f"{option}={size!r} is not a size: give bytes, or text such as '2GB'")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def format_bytes(nbytes: float) -> str:
    """A size as text, such as "1.5 GB"."""
    power = min(max(len(str(int(nbytes))) - 1, 0) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {' kMGT'[power].strip()}B"
