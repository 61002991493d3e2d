"""Check the options of a step when it is made, and describe the step."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Range = float | Sequence[float]
Names = str | Sequence[str] | None
Channels = int | Sequence[int] | None


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def number(option: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not is_number(value):
        raise TypeError(f"{option}={value!r} must be a number")
    if not (math.isfinite(value) and low <= value <= high):
        limits = f" from {low:g} to {high:g}" if math.isfinite(low) else ""
        raise ValueError(f"{option}={value!r} must be a finite number{limits}")
    return float(value)


def probability(p: Any) -> float:
    return number("p", p, 0, 1)


def interval(
    option: str,
    value: Any,
    *,
    symmetric: bool = False,
    least: float = -math.inf,
    positive: bool = False,
) -> tuple[float, float]:
    """A range to draw from. One number is that exact value, or ± that if `symmetric`."""
    if is_number(value):
        ends = [-abs(value), abs(value)] if symmetric else [value, value]
    elif isinstance(value, Iterable) and not isinstance(value, str):
        ends = list(value)
    else:
        raise TypeError(f"{option}={value!r} must be a number or (low, high)")
    if len(ends) != 2 or not all(is_number(end) and math.isfinite(end) for end in ends):
        raise ValueError(f"{option}={value!r} must be a finite number or (low, high)")
    if ends[0] > ends[1]:
        raise ValueError(f"{option}={value!r} must be (low, high), with the lower first")
    if ends[0] < least or (positive and ends[0] <= 0):
        raise ValueError(
            f"{option}={value!r} must be {'above 0' if positive else f'at least {least:g}'}"
        )
    return float(ends[0]), float(ends[1])


def integers(option: str, value: Any, least: float = -math.inf) -> tuple[int, ...]:
    items = list(value) if isinstance(value, Iterable) else [value]
    if not items or not all(is_number(i) and isinstance(i, numbers.Integral) for i in items):
        raise TypeError(f"{option}={value!r} must be an integer, or a sequence of integers")
    if min(items) < least:
        raise ValueError(f"{option}={value!r} must be at least {least}")
    return tuple(map(int, items))


def channels(value: Channels) -> tuple[int, ...] | None:
    return None if value is None else integers("channels", value)


def names(option: str, value: Names) -> tuple[str, ...] | None:
    if value is None:
        return None
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{option}={value!r} must be an entry's name, or a sequence of names")
    return tuple(dict.fromkeys(map(str, items)))


def name(option: str, value: str | None) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{option} must be the name of a batch entry, not a {type(value).__name__}")
    return value


def describe(factory: Callable[..., Any], values: dict[str, Any]) -> str:
    """The call that made a step, without the options that were left at their defaults."""
    shown = [
        f"{key}={getattr(values[key], '__name__', None) or repr(values[key])}"
        for key, parameter in inspect.signature(factory).parameters.items()
        if repr(values[key]) != repr(parameter.default)
    ]
    return f"{factory.__name__}({', '.join(shown)})"
