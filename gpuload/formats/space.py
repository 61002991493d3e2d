"""`Space`: the map from an image's voxels to the world, as its file states it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

_PREFIXES = {"pico": "p", "nano": "n", "micro": "u", "milli": "m", "centi": "c", "kilo": "k"}
_MICROMETRES = {"pm": 1e-6, "nm": 1e-3, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6, "km": 1e9}
_MICROMETRES |= {"angstrom": 1e-4, "å": 1e-4, "micron": 1, "inch": 25_400, "in": 25_400}
Unit = Literal["um", "nm", "mm"]


def micrometres_in(unit: str | None) -> float | None:
    """None for anything but a unit of length."""
    name = str(unit).strip().lower().replace("\u00b5", "u").replace("\u03bc", "u")
    if name.endswith(("meter", "metre", "meters", "metres")):
        prefix = name.removesuffix("s")[: -len("meter")]
        name = _PREFIXES.get(prefix, prefix) + "m"
    return _MICROMETRES.get("micron" if name == "microns" else name)


def check_unit(unit: str) -> float:
    """The micrometres in a unit that a user has given."""
    if (factor := micrometres_in(unit)) is None:
        raise ValueError(f"unit={unit!r} is no unit of length: use 'um', 'nm' or 'mm'")
    return factor


def level_factor(finest: int, length: int, stated: float | None = None) -> float:
    """How many of the finest level's voxels make one of a level that has this length.

    Lengths are rounded, so their ratio is the last resort, after a stated and a whole factor.
    """
    for factor in (stated, max(round(finest / length), 1)):
        if factor and abs(finest / factor - length) <= 1:
            return factor
    return finest / length


class Space(NamedTuple):
    """The centre of voxel `i` lies at `translation + i * scale`. Each is a dict by axis.

    Attributes:
        translation: Empty if the file leaves it out, and None if its format has none.
        units: As the file spells them.
        further: Any other transformation of OME-Zarr, such as a rotation, as text.
        position: Like `translation`, but only as exact as a stage, so it aligns nothing.
        directions: Each axis as a unit vector in the world, if the file has an affine.
        stored: For each axis of a NIfTI file, its name in the file, and whether it was flipped.
    """

    scale: Mapping[str, float]
    translation: Mapping[str, float] | None
    units: Mapping[str, str]
    further: str = ""
    position: Mapping[str, float] | None = None
    directions: Mapping[str, tuple[float, ...]] = {}
    stored: Mapping[str, tuple[str, bool]] = {}

    def locate(
        self, other: "Space", lengths: Mapping[str, int]
    ) -> tuple[list[float], list[float], float]:
        """Find the grid of `other` in this one, which has these lengths and the same units.

        Returns:
            For each axis, the other's outer corner and its voxel size, in this one's voxels. Then
            the most voxels by which that is off anywhere, because one is rotated against the other.
        """
        axes, shape = list(lengths), np.array(list(lengths.values()))
        affine = np.linalg.solve(self._affine(axes), other._affine(axes))
        matrix, shift = affine[:-1, :-1], affine[:-1, -1]
        ratios = matrix.diagonal()
        mixing = matrix - np.diag(ratios)
        middle = np.linalg.solve(matrix, (shape - 1) / 2 - shift)  # in the other's voxels
        error = abs(mixing) @ (shape / 2 / abs(ratios))
        starts = shift + mixing @ middle + (1 - ratios) / 2
        return starts.tolist(), ratios.tolist(), float(error.max(initial=0))

    def _affine(self, axes: list[str]) -> np.ndarray:
        affine = np.diag([*[self.scale[axis] for axis in axes], 1.0])
        affine[:-1, -1] = [(self.translation or {}).get(axis, 0) for axis in axes]
        if self.directions and self.directions.keys() <= set(axes):
            rows = [axes.index(axis) for axis in self.directions]
            affine[rows] = np.transpose(list(self.directions.values())) @ affine[rows]
        return affine

    def in_micrometres(self, values: Mapping[str, float]) -> dict[str, float]:
        """Those of the values whose axes have a unit of length."""
        factors = {axis: micrometres_in(self.units.get(axis)) for axis in values}
        return {axis: values[axis] * factor for axis, factor in factors.items() if factor}

    def check_micrometres(self, axes: Iterable[str], name: str) -> None:
        """For a `spacing=` with no `unit=`, which a user may mean in the file's own unit."""
        for axis in axes:
            if micrometres_in(unit := self.units.get(axis)) not in (None, 1):
                raise ValueError(
                    f"{name} gives its voxel size in {unit}, so spacing= needs unit=: "
                    "pass unit='mm', 'um' or 'nm'"
                )

    def with_sizes(self, sizes: Mapping[str, float], unit: str) -> "Space":
        """With these voxel sizes. The image starts as many voxels from the origin as before."""
        factors = {a: size / (self.scale.get(a) or size) for a, size in sizes.items()}

        def convert(starts: Any) -> Any:
            return starts and {a: start * factors.get(a, 1) for a, start in starts.items()}

        scale = {**self.scale, **sizes}
        units = {**self.units, **dict.fromkeys(sizes, unit)}
        translation, position = convert(self.translation), convert(self.position)
        return self._replace(scale=scale, translation=translation, units=units, position=position)

    def renamed(self, names: Mapping[str, str]) -> "Space":
        def rename(values: Any) -> Any:
            return values and {names.get(axis, axis): value for axis, value in values.items()}

        by_axis = ("scale", "translation", "units", "position", "directions", "stored")
        return self._replace(**{name: rename(getattr(self, name)) for name in by_axis})

    def in_units_of(self, other: "Space") -> "Space":
        """An axis that lacks a unit on either side is taken to have the same on both."""

        def convert(values: Mapping[str, float]) -> dict[str, float]:
            ours = self.in_micrometres(dict.fromkeys(values, 1))
            theirs = other.in_micrometres(dict.fromkeys(values, 1))
            ratios = {axis: ours[axis] / theirs[axis] for axis in ours.keys() & theirs.keys()}
            return {axis: value * ratios.get(axis, 1) for axis, value in values.items()}

        translation = self.translation and convert(self.translation)
        return self._replace(scale=convert(self.scale), translation=translation, units=other.units)


UNKNOWN = Space({}, None, {})
