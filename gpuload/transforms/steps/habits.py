"""Warn of options that other libraries read in another way. The step is made as written."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from gpuload.transforms.steps.options import as_list, is_number


def warn_of_options(step: str, given: Mapping[str, Any]) -> None:
    """`given` holds the options of a built-in step, which have been checked."""
    for option, value in given.items():
        if advice := next(_advice(step, option, value), None):
            warnings.warn(f"{step}({option}={value!r}) {advice}", stacklevel=3)


def _advice(step: str, option: str, value: Any) -> Iterator[str]:
    if value is None:
        return
    match option:
        case "gain" | "contrast" if step != "random_color_jitter":  # it follows torchvision
            yield from _factor(value)
        case "offset" if is_number(value) and value > 0:
            yield _exact(value, -value, value)
        case "gamma" if is_number(value) and value > 1:
            yield _exact(value, 0.5, value)
        case "scale" if step in ("random_affine", "random_zoom"):
            yield from _scale(value)
        case "degrees" | "shear":
            yield from _angle(option, value)
        case "translate" if 0 < _largest_plain(value) < 0.5:
            yield (
                "is in voxels, not a fraction of the image as in torchvision and kornia: multiply "
                "it by the image's size. To keep it, write a range around 0"
            )
        case "upper" if step == "percentile_normalize" and value <= 1:
            yield f"is a percentile, from 0 to 100: write upper={100 * value:g}, and lower alike"


def _exact(value: float, low: float, high: float) -> str:
    return (
        f"uses exactly {value:g} for every sample. For a range, as in MONAI or torchvision, write "
        f"({low:g}, {high:g}). To keep it, write ({value:g}, {value:g})"
    )


def _largest_plain(value: Any) -> float:
    """The largest of one or several plain numbers. It is 0 if any is negative, or is a range."""
    items = as_list(value)
    return max(items, default=0) if all(is_number(item) and item >= 0 for item in items) else 0


def _factor(value: Any) -> Iterator[str]:
    if is_number(value):
        if 0.01 <= value < 1:  # a smaller one, such as 1 / 255, converts units
            yield _exact(value, 1 - value, 1 + value)
    elif (ends := as_list(value)) and -1 < ends[0] < 0 < ends[1] < 1:
        yield (
            "multiplies by numbers around 0. MONAI adds 1 to them: write "
            f"({1 + ends[0]:g}, {1 + ends[1]:g})"
        )


def _scale(value: Any) -> Iterator[str]:
    largest = _largest_plain(value)
    if 0 < largest <= (0.5 if is_number(value) else 0.3):
        yield (
            f"shrinks every sample to {largest:.0%} of its size or less. MONAI adds 1 to it: write "
            f"({1 - largest:g}, {1 + largest:g}). To keep it, list a (low, high) for each axis"
        )


def _angle(option: str, value: Any) -> Iterator[str]:
    largest = max((abs(end) for item in as_list(value) for end in as_list(item)), default=0)
    degrees = math.degrees(largest)
    is_part_of_pi = abs(degrees - round(degrees)) < 1e-6 or round(largest, 2) in (1.57, 3.14, 6.28)
    if 0 < _largest_plain(value) < 1 or (0 < largest < 7 and is_part_of_pi):
        meant = degrees if option == "degrees" else math.degrees(math.atan(largest))
        unit = "radians" if option == "degrees" else "a slope"
        yield f"is in degrees. If {largest:g} is {unit}, as in MONAI, write {meant:.0f} for it"
