"""Scale, shear, rotate and translate about the centre. Axes are in array order."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from torch import Tensor

from gpuload.common.options import check_choice
from gpuload.common.padding import WarpPadMode
from gpuload.transforms.functional.arguments import (
    Axes,
    Value,
    by_axis,
    check_image,
    check_positive,
    per_sample,
)
from gpuload.transforms.functional.coordinates import rotate_coords, shear_coords
from gpuload.transforms.functional.resampling import grid, resample, resample_nearest
from gpuload.transforms.functional.tensors import append_axes

Interpolation = Literal["linear", "nearest"]
ORDER = ("scale", "shear", "degrees", "translate")  # in which the options act
ANGLES = ("shear", "degrees")  # they act in a plane, and the others along an axis
_INTERPOLATIONS = get_args(Interpolation)


class Operation(NamedTuple):
    option: str
    axes: tuple[int, ...]  # two for an angle, and else one
    value: Tensor  # (B or 1,)


def affine(
    image: Tensor,
    *,
    degrees: Axes = 0,
    scale: Axes = 1,
    shear: Axes = 0,
    translate: Axes = 0,
    spacing: Sequence[float] | None = None,
    interpolation: Interpolation = "linear",
    padding: WarpPadMode = "constant",
    fill: float = 0,
) -> Tensor:
    """Scale, shear, rotate and translate, in that order, about the centre. The shape stays.

    Each value is a number, or a (B,) tensor. A tuple of them goes by axis, and is never a range.

    Args:
        image: Any real dtype, (B, C, *spatial).
        degrees: In the plane of the last two axes, with the sign of `scipy.ndimage.rotate`. A tuple
            of three rotates about Z, then Y, then X.
        scale: For all axes, or a tuple for the last axes. Above 1 enlarges. Nothing is smoothed.
        shear: In degrees, given like `degrees`. X slides in proportion to Y; in a tuple of three,
            also X to Z, and Y to Z.
        translate: In voxels, given like `scale`.
        spacing: The voxel size along each axis, so that angles are true in anisotropic stacks.
        interpolation: "linear" gives float32. "nearest" keeps the dtype, and so suits masks.
        padding: What surrounds the image: the "constant" `fill`, its "border", or its "reflection".
    """
    check_image(image)
    check_choice("interpolation", interpolation, _INTERPOLATIONS)
    shape = image.shape[2:]
    sizes = [1.0] * len(shape) if spacing is None else spacing
    if not isinstance(sizes, (tuple, list)) or len(sizes) != len(shape) or min(sizes) <= 0:
        raise ValueError(f"spacing={spacing!r} must list {len(shape)} voxel sizes, each above 0")
    given = {"scale": scale, "shear": shear, "degrees": degrees, "translate": translate}
    operations = [each for option in ORDER for each in _operations(option, given[option], image)]
    coords = move(grid(shape, image.device), shape, operations, sizes, forward=False)
    if interpolation == "nearest":
        return resample_nearest(image, coords, padding, fill)
    return resample(image, coords, padding, fill)


def _operations(option: str, given: Axes, image: Tensor) -> list[Operation]:
    ndim = image.ndim - 2
    values: list[tuple[tuple[int, ...], Any]]
    if option not in ANGLES:
        values = [((axis,), value) for axis, value in by_axis(option, given, image).items()]
    elif not isinstance(given, (tuple, list)):
        values = [((ndim - 2, ndim - 1), given)]
    elif len(given) == ndim == 3:
        values = [(plane_about(axis), value) for axis, value in enumerate(given)]
    else:
        raise ValueError(
            f"{option}={given!r} must be one angle, or for a volume three: about Z, Y and X. To "
            "draw from a range, use T.random_affine"
        )
    result = []
    for axes, value in values:
        operation = Operation(option, axes, per_sample(option, value, image))
        if option == "scale":
            check_positive(option, value)
        if isinstance(value, Tensor):
            result.append(operation)
        elif option == "shear" and abs(value) >= 90:
            raise ValueError(f"shear={given!r} must be under 90 degrees")
        elif value != (1 if option == "scale" else 0):  # an axis that stays is not interpolated
            result.append(operation)
    return result


def plane_about(axis: int) -> tuple[int, ...]:
    """The other two axes of a volume."""
    return tuple([other for other in range(3) if other != axis])


def move(
    coords: Sequence[Tensor],
    shape: Sequence[int],
    operations: Sequence[Operation],
    spacing: Sequence[Value],
    forward: bool,
) -> list[Tensor]:
    """Map positions in an image of `shape` to the result's if `forward`, or else back."""
    sign = 1 if forward else -1
    moving = sorted({axis for operation in operations for axis in operation.axes})
    at = list(coords)  # from the centre, in the unit of `spacing`
    for axis in moving:
        at[axis] = (coords[axis].float() - (shape[axis] - 1) / 2) * spacing[axis]
    for option, axes, value in operations[::sign]:
        axis, last = axes[0], axes[-1]
        if option == "degrees":
            at = rotate_coords(at, (axis, last), sign * value)
        elif option == "shear":
            at = shear_coords(at, (axis, last), sign * value)
        elif option == "scale":
            at[axis] = at[axis] * append_axes(value if forward else 1 / value, len(shape) + 1)
        else:
            at[axis] = at[axis] + append_axes(sign * value * spacing[axis], len(shape) + 1)
    for axis in moving:
        at[axis] = at[axis] / spacing[axis] + (shape[axis] - 1) / 2
    return at
