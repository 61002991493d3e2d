"""`T.warp`: a geometric step from a user's map of coordinates."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.common.padding import WarpPadMode
from gpuload.transforms.running import user_function
from gpuload.transforms.running.factory import Spec, bind, factory
from gpuload.transforms.running.user_function import UserFunction
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Names
from gpuload.transforms.steps.step import Draws, Shape
from gpuload.transforms.warping.geometric import Coords, Geometric, Values

Map = Callable[..., Sequence[Tensor]]
_OPTIONS = ("to_input", "to_output", "axes", "static", "padding", "fill", "mask_fill", "p", "on")


@dataclass(frozen=True)
class _Warp(Geometric):
    to_input: UserFunction
    to_output: UserFunction | None
    axes: tuple[int, ...] | None

    def move(self, coords: Coords, shape: Shape, draws: Draws, forward: bool) -> Coords:
        function = self._forward_map("move points or boxes") if forward else self.to_input
        axes = self.spatial_axes(self.axes, shape)
        centre = [(length - 1) / 2 for length in shape]
        centred = tuple([coords[axis].float() - centre[axis] for axis in axes])
        lengths = tuple([shape[axis] for axis in axes])
        moved = function.call(centred, draws, len(shape) + 1, shape=lengths)
        spatial = [max([c.shape[axis + 1] for c in coords]) for axis in range(len(shape))]
        _check_result(function.name, moved, len(axes), (draws.keys.shape[0], *spatial))
        result = list(coords)
        for i, axis in enumerate(axes):
            result[axis] = materialize(moved[i].float() + centre[axis])
        return result

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        return self.spatial_axes(self.axes, shape)

    def bends(self) -> bool:
        return True

    def reach(self, half: list[float], values: Values) -> list[float]:
        raise ValueError(
            f"read_size cannot tell how far {self.to_input.name} reads: give it the other steps, "
            "and add a margin of your own"
        )

    def inverse(self, shape: Shape | None) -> Geometric:
        self._forward_map("be inverted")
        return super().inverse(shape)

    def _forward_map(self, purpose: str) -> UserFunction:
        if self.to_output is None:
            raise ValueError(
                f"warp({self.to_input.name}) cannot {purpose} without to_output=, the map from "
                "input to output coordinates"
            )
        return self.to_output


def _check_result(name: str, moved: Any, count: int, shape: Shape) -> None:
    is_sequence = isinstance(moved, (tuple, list))
    if not is_sequence or len(moved) != count:
        found = f"{len(moved)} values" if is_sequence else f"a {type(moved).__name__}"
        raise TypeError(
            f"{name} must return a tuple with a tensor for each of its {count} axes, not {found}. "
            "To warp only some axes, pass axes="
        )
    for each in moved:
        if not isinstance(each, Tensor):
            raise TypeError(f"{name} must return tensors, not a {type(each).__name__}")
        if each.ndim != len(shape) or any(
            [n != 1 and n != full for n, full in zip(each.shape, shape, strict=True)]
        ):
            raise ValueError(
                f"{name} returned coordinates of shape {tuple(each.shape)}, but they must "
                f"broadcast to {shape} and have as many axes"
            )


def _arguments(function: Map, given: dict[str, Any]) -> dict[str, Any]:
    parameters = user_function.open_parameters(function, ("shape", "keys"), _OPTIONS)
    return bind(user_function.name_of(function), inspect.Signature(parameters), (), given)


@factory
def warp(
    to_input: Map,
    to_output: Map | None = None,
    *,
    axes: int | Sequence[int] | None = None,
    static: Names = None,
    padding: WarpPadMode = "constant",
    fill: float = 0.0,
    mask_fill: float = 0,
    p: float = 1.0,
    on: Names = None,
    **parameters: Any,
) -> Spec:
    """Make a geometric step from a map of coordinates. The shape stays.

    It moves images, masks, points and boxes. With its geometric neighbours it resamples only once.

    A map is called as `f(coords, **parameters)`, and returns a tuple like `coords`. That holds a
    float32 tensor for each of `axes`, in voxels from the image's centre. The tensors broadcast
    against each other and against the parameters, so use elementwise operations. The coordinates
    need not be a grid, and may lie outside the image. A map that has an argument `shape` gets the
    lengths of `axes`. One that has `keys` gets random keys, as in `T.step`.

    Args:
        to_input: Maps coordinates in the output to those in the input that they show.
        to_output: Its inverse, with the same parameters. Without it, points and `T.invert` raise
            an error. That it is the inverse is not checked.
        axes: The spatial axes that the maps take and return. None is all. With `(-2, -1)`, one map
            serves images and volumes, and Z is not interpolated.
        static, parameters: As in `T.step`. A number or a `(low, high)` range arrives as a tensor
            with a draw for each sample.
        padding, fill, mask_fill: As in `random_affine`.
    """
    arguments = _arguments(to_input, parameters)
    static = user_function.check_static(to_input, static, list(arguments))
    backward, ranges = user_function.prepare(to_input, arguments, static)
    forward = None
    if to_output is not None:
        _arguments(to_output, arguments)
        forward, _ = user_function.prepare(to_output, arguments, static)
    chosen = options.optional_integers("axes", axes)
    step = _Warp(backward, forward, chosen, padding=options.padding(padding, mask_fill))
    return step, {**ranges, "fill": options.real("fill", fill)}
