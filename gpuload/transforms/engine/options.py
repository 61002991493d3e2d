"""Check the options of a step when it is made, and describe the step."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gpuload.transforms.engine.step import Roles
from gpuload.transforms.functional.resampling import PADDINGS

Range = float | Sequence[float]
Ranges = Range | Sequence[Range]
Lengths = int | Sequence[int]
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


def intervals(option: str, value: Any, **rules: Any) -> tuple[int | None, list[float]]:
    """One range for all axes, or a list of them for the last axes.

    Returns the length of the list, or None, and the ends of every range. Two plain numbers are one
    range, so a list for two axes needs a (low, high) in it.
    """
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else []
    if len(listed) > 3:
        raise ValueError(f"{option}={value!r} has more values than an image has spatial axes")
    if listed and not (len(listed) == 2 and all(map(is_number, listed))):
        return len(listed), [end for each in listed for end in interval(option, each, **rules)]
    return None, list(interval(option, value, **rules))


def lengths(option: str, value: Any, least: int = 1) -> int | tuple[int, ...]:
    """One integer for all axes, or a sequence for the last axes."""
    items = integers(option, value, least)
    return items if isinstance(value, Iterable) else items[0]


def positives(option: str, value: Any) -> tuple[float, ...]:
    items = tuple(number(option, v) for v in (value if isinstance(value, Iterable) else [value]))
    if not items or min(items) <= 0:
        raise ValueError(f"{option}={value!r} must be above 0")
    return items


def spacing(value: Any) -> tuple[float, ...]:
    """Voxel sizes along Z, Y and X. If only two are given, Z is taken to be like Y."""
    sizes = (1.0, 1.0) if value is None else positives("spacing", value)
    if len(sizes) not in (2, 3):
        raise ValueError(f"spacing={value!r} must give the voxel size along two or three axes")
    return (sizes[0], *sizes)[-3:]


def choice(option: str, value: Any, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{option}={value!r} must be one of {list(allowed)}")
    return value


def fill(value: Any, option: str = "fill") -> float:
    """Unlike other numbers, it may be NaN or infinite."""
    if not is_number(value):
        raise TypeError(f"{option}={value!r} must be a number")
    return float(value)


class Padding(NamedTuple):
    mode: str
    mask_fill: float = 0
    revealing: bool = False  # it may show voxels that an earlier step would have discarded


def padding(mode: Any, mask_fill: Any, *, revealing: bool = True) -> Padding:
    aliases = {"edge": "border", "reflect": "reflection"}  # NumPy's names, which `gl.read` takes
    mode = choice("padding", aliases.get(str(mode), mode), PADDINGS)
    whole = fill(mask_fill, "mask_fill").is_integer()
    return Padding(mode, int(mask_fill) if whole else mask_fill, revealing and mode == "constant")


def names(option: str, value: Names) -> tuple[str, ...] | None:
    if value is None:
        return None
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{option}={value!r} must be an entry's name, or a sequence of names")
    return tuple(dict.fromkeys(map(str, items)))


def roles(images: Names, masks: Names, points: Names, valid: str | None) -> Roles:
    given = (images, masks, points, name("valid", valid))
    result = Roles(*map(names, Roles._fields, given))
    listed = [each for role in result for each in role or ()]
    if twice := sorted({each for each in listed if listed.count(each) > 1}):
        raise ValueError(f"{twice} cannot have two roles, such as both images= and masks=")
    return result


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
