"""`gl.centers` and `gl.corners`: a patch for each row of a table."""

import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuload import random
from gpuload.common.fingerprint import digest
from gpuload.common.options import as_names, check_choice
from gpuload.sources.images import match_names
from gpuload.sources.images.collection import axis_names
from gpuload.sources.patches.aligned import Scene
from gpuload.sources.patches.placement import RESERVED, Placement, Places, Spots
from gpuload.tables import opening
from gpuload.tables.column import Column
from gpuload.tables.table import Table

_BORDERS = (None, "drop", "shift", "pad", "error")
_LIKE_TIME = ("frame", "time", "timepoint", "time_index", "t_index")
_ROWS_AT_ONCE = 1 << 19
_FARTHEST = 2**31 - 1


class _Options(NamedTuple):
    centred: bool
    border: str | None
    image: str | Sequence[str] | None
    channel: str | None
    columns: Any
    coordinates: Mapping[str, str | None]
    downsample: float


class _Listed(Places):
    def __init__(self, scene: Scene, table: Table, options: _Options) -> None:
        self.scene, self._centred = scene, options.centred
        self._border = options.border or (
            "pad" if scene.padded else "drop" if options.centred else "error"
        )
        if self._border == "pad" and not scene.padded:
            raise ValueError("border='pad' needs a value: pass pad= to gl.patches")
        if not len(table):
            raise ValueError(f"{table} is empty")
        names = _coordinate_columns(scene, table, options.coordinates)
        self._given = np.array([scene.axes.index(axis) for axis in names])
        self._table, self._total = table, len(table)
        self._corner = np.column_stack(
            [self._read(a, n, options.downsample) for a, n in names.items()]
        )
        naming_columns = match_names.image_columns(table, scene.lead, options.image)
        self._image = match_names.image_numbers(table, scene.lead, naming_columns)
        self._select(warn=options.border is None)
        table = self._table
        self._channel = None if options.channel is None else table.column(options.channel)
        if self._channel is not None and (empty := np.flatnonzero(self._channel.absent())).size:
            raise ValueError(f"{table.describe(empty[0])} has no {options.channel!r}")
        delivered = _delivered(scene, table, options.columns, [*names.values()])
        self.columns = {"row": Column(table.rows)} | delivered

    def __len__(self) -> int:
        return len(self._image)

    def __repr__(self) -> str:
        kind = "centers" if self._centred else "corners"
        return f"{kind} of {len(self):,} of {self._total:,} rows (border={self._border!r})"

    def identity(self) -> Any:
        return {"rows": digest(self._image, self._corner), "border": self._border}

    def _read(self, axis: str, name: str, downsample: float) -> np.ndarray:
        """One coordinate of every corner. A half rounds up."""
        values, size = self._table.numbers(name), self.scene.size
        scale = downsample if axis in ("y", "x") else 1
        at = np.floor(values.astype(np.float64) / scale + 0.5)
        wrong = np.abs(at) > _FARTHEST - size.get(axis, 0)
        if (bad := np.flatnonzero(wrong | ((at != values) & (axis == "t")))).size:
            raise ValueError(
                f"{self._table.describe(bad[0])} has {name}={values[bad[0]]}, which is no position "
                f"along {axis!r}"
            )
        return at.astype(np.int32) - np.int32(size.get(axis, 0) // 2 * self._centred)

    def _select(self, *, warn: bool) -> None:
        """Leave out rows, and check those whose images are open, or have to be."""
        scene, keep, dropped = self.scene, np.ones(len(self), bool), 0
        for column, axis in enumerate(scene.axes[i] for i in self._given):
            if axis in scene.within:
                (low, high), length = scene.within[axis], scene.size.get(axis, 1)
                first = last = self._corner[:, column] + length // 2 * self._centred
                if self._border == "pad":  # what lies beyond `within` is data, and not padding
                    first, last = self._corner[:, column], self._corner[:, column] + length - 1
                keep &= ((first >= low) | (low == 0)) & (last < (high or _FARTHEST))
        for low in range(0, len(self), _ROWS_AT_ONCE):
            rows = low + np.flatnonzero(keep[low : low + _ROWS_AT_ONCE])
            if self._border == "drop":
                crossing = rows[self._crossing(rows)]
                keep[crossing], dropped = False, dropped + len(crossing)
            else:
                negative = (self._corner[rows] < 0).any(axis=1) & (self._border == "error")
                self._crossing(rows[scene.is_open(self._image[rows]) | negative])
        if not keep.any():
            raise ValueError(
                f"none of {len(self):,} rows has room for a patch of {scene.size} within "
                f"{scene.within or 'its image'}: check the coordinates, or pass border= or pad="
            )
        if dropped and warn:
            warnings.warn(
                f"{dropped:,} of {len(self):,} rows are left out, since their patches cross a "
                "border. Pass border='drop' to accept that, or 'shift' or 'pad' to keep them",
                stacklevel=5,
            )
        if not keep.all():
            self._table = self._table.take(np.flatnonzero(keep))
            self._image, self._corner = self._image[keep], self._corner[keep]

    def _corners(self, rows: np.ndarray) -> np.ndarray:
        """A patch that is as deep as its image takes all of it, wherever the row points."""
        scene, given = self.scene, self._given
        deep = [scene.axes[i] not in ("y", "x") and i < len(scene.size) for i in given.tolist()]
        if not any(deep):
            return self._corner[rows]
        whole = scene.lengths(self._image[rows])[:, given] == scene.extent[given]
        return np.where(whole & deep, 0, self._corner[rows])

    def _crossing(self, rows: np.ndarray) -> np.ndarray:
        """Whether each patch leaves its region. It raises where `border` cannot help."""
        scene, given = self.scene, self._given
        image, corner, extent = self._image[rows], self._corners(rows), scene.extent[given]
        low, high = (each[:, given] for each in scene.region(image))
        crosses = (corner < low) | (corner + extent > high)
        lengths = scene.lengths(image)
        apart = (corner >= lengths[:, given]) | (corner + extent <= 0)
        sized = given < len(scene.size)
        if self._border == "drop":
            apart &= ~sized
        if (
            bad := np.flatnonzero((crosses if self._border == "error" else apart).any(axis=1))
        ).size:
            first, axes = bad[0], [scene.axes[i] for i in given]
            origin = dict(zip(axes, corner[first].tolist(), strict=True))
            shape = dict(zip(scene.axes, lengths[first].tolist(), strict=True))
            remedy = "check the coordinates, the axes and the level"
            raise IndexError(
                f"{self._table.describe(rows[first])} puts a patch of {scene.size} at {origin}, "
                f"which leaves {scene.lead.names[image[first]]}, of {shape}"
                f"{f' within {scene.within}' * bool(scene.within)}: "
                + (remedy if apart[first].any() else "pass border='drop', 'shift' or 'pad'")
            )
        return crosses.any(axis=1)

    def place(self, indices: np.ndarray, keys: np.ndarray) -> Spots:
        image = self._image[indices]
        if self._border != "drop":
            self._crossing(indices)
        first, last = self.scene.limits(image)
        corner = first.copy()
        if len(self._given) < len(self.scene.axes):
            corner += random.below(
                random.fold(keys[:, None], np.arange(first.shape[1])), last - first + 1
            )
        corner[:, self._given] = self._corners(indices)
        if self._border == "shift":
            corner = corner.clip(first, last)
        channel = (
            None if self._channel is None else np.asarray(self._channel.take(indices)).tolist()
        )
        return Spots(image, corner, channel)

    def is_settled(self) -> bool:
        first, last = self.scene.limits(np.unique(self._image))
        return not np.delete(last - first, self._given, axis=1).any()

    def column(self, name: str) -> Column:
        if name == "image_index":
            return Column(self._image)
        if name in self.columns:
            return self.columns[name]
        axes = [self.scene.axes[i] for i in self._given]
        if name in axes and self._table.find(name) is None:
            return Column(self._corner[:, axes.index(name)])
        return self._table.column(name)


def _coordinate_columns(
    scene: Scene, table: Table, named: Mapping[str, str | None]
) -> dict[str, str]:
    if unknown := named.keys() - set(scene.axes):
        raise ValueError(
            f"coordinates names the axis {unknown.pop()!r}, but there are {scene.axes}"
        )
    found = {}
    for axis in scene.axes:
        low, high = scene.within.get(axis, (0, None))
        if axis in named:
            name = named[axis]
        elif axis in scene.size and high is not None and high - low == scene.size[axis]:
            name = None  # `within` has fixed it
        else:
            name = table.find(axis) or (axis if axis in ("y", "x") else None)
            like = next(filter(None, map(table.find, _LIKE_TIME)), None)
            if name is None and axis == "t" and like and high != low + 1:
                raise ValueError(
                    f"the table has no column 't', but {like!r}: pass "
                    f"coordinates={{'t': {like!r}}}, "
                    "or {'t': None} to draw timepoints at random"
                )
        if name is not None:
            found[axis] = name
    if not found:
        raise ValueError(
            f"{table} has no column for any of the axes {scene.axes}: pass coordinates="
        )
    return found


def _delivered(scene: Scene, table: Table, wanted: Any, used: list[str]) -> dict[str, Column]:
    """The columns that go into the batch, by the names that they have there."""
    statistics = [f"{n}_{s}" for n, field in scene.fields.items() for s in field.statistic_names]
    taken = {*RESERVED, *scene.fields, *scene.axes[len(scene.size) :], *statistics}
    if wanted is None:
        skipped = {table.find(name) for name in (*used, *taken)}
        wanted = [name for name in table.names if name not in skipped]
    names = wanted if isinstance(wanted, Mapping) else {n: n for n in as_names(wanted)}
    if clash := names.keys() & taken:
        name = min(clash)
        raise ValueError(
            f"the batch has an entry {name!r} already: pass columns={{'another name': {name!r}}}"
        )
    return {entry: table.column(name) for entry, name in names.items()}


def _placement(where: Any, options: _Options) -> Placement:
    check_choice("border", options.border, _BORDERS)
    if not isinstance(options.downsample, numbers.Real) or not options.downsample > 0:
        raise ValueError(f"downsample={options.downsample!r} must be a number above 0")
    named = dict(zip(axis_names(options.coordinates), options.coordinates.values(), strict=True))
    table, options = opening.table(where), options._replace(coordinates=named)
    text = f"{'centers' if options.centred else 'corners'}({table})"
    return Placement(
        text, lambda scene: _Listed(scene, table, options), options.channel is not None
    )


def centers(
    table: Any,
    *,
    border: str | None = None,
    image: str | Sequence[str] | None = None,
    channel: str | None = None,
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    coordinates: Mapping[str, str | None] | None = None,
    downsample: float = 1,
) -> Placement:
    """A patch around each row's point. Rounded, that is the patch's voxel `size // 2`.

    Columns that are named like the axes give the point, and an axis with no column is drawn at
    random. The batch gains the other columns, and `row`: the row's number before any filter.

    Args:
        table: Anything that `gl.table` takes.
        border: For a patch that would cross one: "drop" the row, "shift" it inward, "pad" it, or
            raise an "error". The default is "pad" if `gl.patches` has `pad=`, and else "drop" with
            a warning. Only "drop" opens the images before they are needed.
        image: The column that names each row's image, by the end of its path with or without the
            extension; or several, which are joined with "/". Usual names are found unasked.
        channel: A column that names the one channel which each row takes of the first field.
        columns: The columns for the batch, if not all; or a dict from entries to columns.
        coordinates: The column for an axis, where it has another name. None draws that axis.
        downsample: Divides y and x, for a table that was made at a finer level.
    """
    options = _Options(True, border, image, channel, columns, coordinates or {}, downsample)
    return _placement(table, options)


def corners(
    table: Any,
    *,
    border: str | None = None,
    image: str | Sequence[str] | None = None,
    channel: str | None = None,
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    coordinates: Mapping[str, str | None] | None = None,
    downsample: float = 1,
) -> Placement:
    """Like `gl.centers`, for rows that give a patch's first voxel.

    The default for `border` is "pad" if `gl.patches` has `pad=`, and else "error".
    """
    options = _Options(False, border, image, channel, columns, coordinates or {}, downsample)
    return _placement(table, options)
