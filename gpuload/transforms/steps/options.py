"""Check a step's options when it is made. A wrong type is a TypeError here."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpuload.common.options import check_fraction, check_int
from gpuload.transforms.functional.resampling import check_padding
from gpuload.transforms.steps.step import Roles
from gpuload.transforms.steps.tuples import item_name

Range = float | Sequence[float]
Ranges = Range | Sequence[Range]
Lengths = int | Sequence[int]
Names = str | int | Sequence[str | int] | None
Channels = int | Sequence[int] | None
Interval = tuple[float, float]


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def as_list(value: Any) -> list[Any]:
    return list(value) if is_collection(value) else [value]


def real(option: str, value: Any) -> float:
    """Any number, even NaN or an infinity."""
    if not is_number(value):
        raise TypeError(f"{option}={value!r} must be a number")
    return float(value)


def number(option: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not (math.isfinite(real(option, value)) and low <= value <= high):
        limits = f" from {low:g} to {high:g}" if math.isfinite(low) else ""
        raise ValueError(f"{option}={value!r} must be a finite number{limits}")
    return float(value)


def fraction(option: str, value: Any) -> float:
    real(option, value)
    return check_fraction(option, value)


def positives(option: str, value: Any) -> tuple[float, ...]:
    items = tuple(number(option, item) for item in as_list(value))
    if not items or min(items) <= 0:
        raise ValueError(f"{option}={value!r} must be above 0")
    return items


def interval(
    option: str,
    value: Any,
    *,
    symmetric: bool = False,
    least: float = -math.inf,
    positive: bool = False,
) -> Interval:
    """A range to draw from. One number is that exact value, or ± that if `symmetric`."""
    if is_number(value):
        ends = [-abs(value), abs(value)] if symmetric else [value, value]
    elif is_collection(value):
        ends = list(value)
    else:
        raise TypeError(f"{option}={value!r} must be a number or (low, high)")
    if len(ends) != 2 or not all(is_number(end) and math.isfinite(end) for end in ends):
        raise ValueError(f"{option}={value!r} must be a finite number or (low, high)")
    low, high = ends
    if low > high:
        raise ValueError(f"{option}={value!r} must be (low, high), with the lower first")
    if positive and low <= 0:
        raise ValueError(f"{option}={value!r} must be above 0")
    if low < least:
        raise ValueError(f"{option}={value!r} must be at least {least:g}")
    return float(low), float(high)


def intervals(option: str, value: Any, **rules: Any) -> dict[str, Interval]:
    """One range for all axes, named "sigma", or a list for the last axes: "sigma_y", "sigma_x".

    Two plain numbers are one range, so a list for two axes needs a (low, high) in it.
    """
    listed = list(value) if is_collection(value) else []
    if len(listed) > 3:
        raise ValueError(f"{option}={value!r} has more values than an image has spatial axes")
    is_one_range = len(listed) == 2 and all(map(is_number, listed))
    if is_one_range or not listed:
        return {option: interval(option, value, **rules)}
    return {
        f"{option}_{letter}": interval(option, each, **rules)
        for letter, each in zip("zyx"[-len(listed) :], listed, strict=True)
    }


def fraction_intervals(option: str, value: Any) -> dict[str, Interval]:
    """`intervals` that lie above 0, and end at 1 or before."""
    ranges = intervals(option, value, positive=True)
    check_fraction(option, max(high for _, high in ranges.values()))
    return ranges


def integers(option: str, value: Any, least: int | None = None) -> tuple[int, ...]:
    items = as_list(value)
    if not items or not all(is_number(i) and isinstance(i, numbers.Integral) for i in items):
        raise TypeError(f"{option}={value!r} must be an integer, or a sequence of integers")
    if least is not None:
        check_int(option, min(items), least)
    return tuple(map(int, items))


def optional_integers(option: str, value: Any) -> tuple[int, ...] | None:
    return None if value is None else integers(option, value)


def lengths(option: str, value: Any, least: int = 1) -> int | tuple[int, ...]:
    """One integer for all axes, or a sequence for the last axes."""
    items = integers(option, value, least)
    return items if is_collection(value) else items[0]


def spacing(value: Any) -> dict[str, float]:
    """The voxel size along each axis. If only two are given, Z is taken to be like Y."""
    sizes = (1.0, 1.0) if value is None else positives("spacing", value)
    if len(sizes) not in (2, 3):
        raise ValueError(f"spacing={value!r} must give the voxel size along two or three axes")
    return {"spacing_z": sizes[0], "spacing_y": sizes[-2], "spacing_x": sizes[-1]}


class Padding(NamedTuple):
    mode: str
    mask_fill: float = 0
    revealing: bool = False  # it may show voxels that an earlier step would have discarded


def padding(mode: Any, mask_fill: Any, *, revealing: bool = True) -> Padding:
    mode = check_padding(mode)
    if real("mask_fill", mask_fill).is_integer():
        mask_fill = int(mask_fill)
    return Padding(mode, mask_fill, revealing and mode == "constant")


def name(option: str, value: str | None) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{option} must be the name of a batch entry, not a {type(value).__name__}")
    return value


def names(option: str, value: Names) -> tuple[str, ...] | None:
    """Distinct names. A number names an item of a tuple. None stays None: the default."""
    if value is None:
        return None
    items = [item_name(i) if type(i) is int and i >= 0 else i for i in as_list(value)]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{option}={value!r} must be an entry's name, or a sequence of names")
    return tuple(dict.fromkeys(map(str, items)))


def roles(valid: str | None, **given: Names) -> Roles:
    lists = {option: names(option, value) for option, value in given.items()}
    result = Roles(valid=names("valid", name("valid", valid)), **lists)
    listed = result.listed()
    if twice := sorted({each for each in listed if listed.count(each) > 1}):
        raise ValueError(f"{twice} cannot have two roles, such as both images= and masks=")
    if whole := [n for n in result.ragged or () if n in listed and n not in result.positions()]:
        raise ValueError(
            f"ragged= lists {whole}, but images and masks need one row for each sample"
        )
    return result
