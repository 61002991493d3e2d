"""`gl.centers` and `gl.corners`: a patch for each row of a table."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from gpuload import random
from gpuload.common.fingerprint import digest
from gpuload.common.options import as_names, check_choice
from gpuload.runtime.turns import Turn
from gpuload.sources.core.details import Details, hash_columns
from gpuload.sources.images import match_names
from gpuload.sources.patches import stored_order
from gpuload.sources.patches.aligned import AlignedImages, by_axis
from gpuload.sources.patches.placement import RESERVED, PatchCorners, Placement, Places
from gpuload.tables import opening
from gpuload.tables.column import Column
from gpuload.tables.opening import TableLike
from gpuload.tables.table import Table

Border = Literal["drop", "shift", "pad", "error"]
_ROWS_AT_ONCE = 1 << 19
_MAX_COORDINATE = 2**53  # up to here, float64 holds every integer


class _Options(NamedTuple):
    centred: bool
    border: str | None
    image: str | Sequence[str] | None
    channel: str | None
    columns: Any
    coordinates: Mapping[str, str | None]
    downsample: float


class TablePlaces(Places):
    """The table gives the coordinates on some axes. The others are drawn, if the user says so."""

    _whole_table: Table | None = None  # before any row was left out
    _image_columns: Sequence[str] = ()

    def __init__(self, aligned: AlignedImages, table: Table, options: _Options) -> None:
        self.aligned = aligned
        self._centred = options.centred
        default = "drop" if options.centred else "error"
        self._border = options.border or ("pad" if aligned.padded else default)
        if self._border == "pad" and not aligned.padded:
            raise ValueError("border='pad' needs a value: pass pad= to gl.patches")
        if not len(table):
            raise ValueError(f"{table} is empty")
        self._table = self._whole_table = table
        self._total = len(table)
        names = _coordinate_columns(aligned, table, options.coordinates)
        self._given = np.array([aligned.axes.index(axis) for axis in names])  # those axes
        told = {*names, *options.coordinates}
        self._untold = [i for i, axis in enumerate(aligned.axes) if axis not in told]
        images = aligned.lead.image_paths
        self._image_columns = match_names.image_columns(table, images, options.image)
        self._image = match_names.image_numbers(table, images, self._image_columns)
        self._corner = self._read_corners(names, options.downsample)
        self._select_rows(may_drop=options.border is not None)
        table = self._table
        self._channel = None if options.channel is None else table.column(options.channel)
        if self._channel is not None and (empty := np.flatnonzero(self._channel.absent())).size:
            raise ValueError(f"{table.describe(empty[0])} has no {options.channel!r}")
        entries = _batch_columns(aligned, table, options.columns, [*names.values()])
        self.columns = {"row": Column(table.rows)} | entries

    def __len__(self) -> int:
        return len(self._image)

    def __repr__(self) -> str:
        kind = "centers" if self._centred else "corners"
        return f"{kind} of {len(self):,} of {self._total:,} rows (border={self._border!r})"

    def identity(self) -> Any:
        return {"rows": digest(self._image, self._corner), "border": self._border}

    def details(self) -> Details:
        """Without the images' names, which change when the data moves."""
        naming = set(map(self._table.find, self._image_columns))
        columns = {name: each for name, each in self.columns.items() if name not in naming}
        channels = {} if self._channel is None else {"": self._channel}
        return {"table values": lambda: (hash_columns(columns | channels), self._given_axes)}

    def _read_corners(self, names: dict[str, str], downsample: float) -> np.ndarray:
        """(rows, given axes). A half rounds up, but `t` must be an integer."""
        aligned, axes = self.aligned, list(names)
        values = np.column_stack([self._table.numbers(name) for name in names.values()])
        positions = values / [downsample if axis in ("y", "x") else 1.0 for axis in axes]
        positions = stored_order.on_grid(aligned, self._image, axes, positions, self._centred)
        rounded = np.floor(positions + 0.5)
        sizes = np.array([aligned.size.get(axis, 0) for axis in axes])
        too_far = np.abs(rounded) > _MAX_COORDINATE - sizes
        for row, at in np.argwhere(too_far | ((rounded != values) & np.equal(axes, "t")))[:1]:
            raise ValueError(
                f"{self._table.describe(row)} has {names[axes[at]]}={values[row, at]}, which is no "
                f"position along {axes[at]!r}"
            )
        dtype = np.int32 if (np.abs(rounded) < 2**31 - sizes).all() else np.int64
        return (rounded - sizes // 2 * self._centred).astype(dtype)

    def _is_within(self, *, whole_patch: bool) -> np.ndarray:
        """Whether each row's point, or its whole patch, lies in the ranges of `within`."""
        aligned = self.aligned
        result = np.ones(len(self), bool)
        for corner, axis in zip(self._corner.T, self._given_axes, strict=True):
            if axis in aligned.within:
                low, high = aligned.within[axis]
                length = aligned.size.get(axis, 1)
                first = last = corner + length // 2 if self._centred else corner
                if whole_patch:
                    first, last = corner, corner + length - 1
                result &= ((first >= low) | (low == 0)) & (last < (high or _MAX_COORDINATE))
        return result

    def _select_rows(self, *, may_drop: bool) -> None:
        """Apply `within` and `border="drop"`. Other borders check only the rows that are cheap."""
        aligned = self.aligned
        wanted = self._is_within(whole_patch=False)
        # Beyond `within` lies real data, which padding must not replace.
        keep = wanted & self._is_within(whole_patch=self._border == "pad")
        for low in range(0, len(self), _ROWS_AT_ONCE):
            rows = low + np.flatnonzero(keep[low : low + _ROWS_AT_ONCE])
            if self._border == "drop":
                keep[rows[self._check_borders(rows)]] = False
            else:
                will_raise = (self._corner[rows] < 0).any(axis=1) & (self._border == "error")
                self._check_borders(rows[aligned.is_open(self._image[rows]) | will_raise])
        if not keep.any():
            raise ValueError(
                f"none of {len(self):,} rows has room for a patch of {aligned.size} within "
                f"{aligned.within or 'its image'}: check the coordinates, or pass border= or pad="
            )
        if not may_drop and (crossing := np.flatnonzero(wanted & ~keep)).size:
            padding = "" if aligned.padded else ". To pad them, pass pad= to gl.patches"
            raise ValueError(
                f"the patches of {len(crossing):,} of {len(self):,} rows cross a border, the first "
                f"at {self._table.describe(crossing[0])}: pass border='drop' to leave them out, "
                f"or border='shift' to move them inward{padding}"
            )
        if not keep.all():
            self._table = self._table.take(np.flatnonzero(keep))
            self._image, self._corner = self._image[keep], self._corner[keep]

    @property
    def _given_axes(self) -> list[str]:
        return [self.aligned.axes[i] for i in self._given.tolist()]

    def _given_corners(self, rows: np.ndarray) -> np.ndarray:
        """A patch that is as deep as its image takes all of it, wherever the row points."""
        aligned, given = self.aligned, self._given
        is_depth = [axis in aligned.size and axis not in ("y", "x") for axis in self._given_axes]
        if not any(is_depth):
            return self._corner[rows]
        fills_image = aligned.lengths(self._image[rows])[:, given] == aligned.extent[given]
        return np.where(fills_image & is_depth, 0, self._corner[rows])

    def _check_untold_axes(self, image: np.ndarray, room: np.ndarray) -> None:
        """An axis with no column must leave a patch only one place."""
        aligned = self.aligned
        for at in self._untold:
            if (free := np.flatnonzero(room[:, at] > aligned.extent[at])).size:
                axis, name = aligned.axes[at], aligned.lead.names[image[free[0]]]
                raise ValueError(
                    f"the table has no column {axis!r}, and {name} is {room[free[0], at]} long "
                    f"there: pass coordinates={{{axis!r}: column}} with one of "
                    f"{list(self._table.names)}, or coordinates={{{axis!r}: None}} to draw it"
                )

    def _check_borders(self, rows: np.ndarray) -> np.ndarray:
        """Whether each patch crosses a border. It raises for one that `border` cannot handle."""
        aligned, given = self.aligned, self._given
        image = self._image[rows]
        corner = self._given_corners(rows)
        end = corner + aligned.extent[given]
        low, high = aligned.bounds(image)
        self._check_untold_axes(image, high - low)
        low, high = low[:, given], high[:, given]
        lengths = aligned.lengths(image)
        crosses = (corner < low) | (end > high)
        misses = (corner >= lengths[:, given]) | (end <= 0)  # it lies wholly outside the image
        if self._border == "drop":  # which drops those too, except on an axis such as `t`
            misses &= given >= len(aligned.size)
        fatal = crosses if self._border == "error" else misses
        if (bad := np.flatnonzero(fatal.any(axis=1))).size:
            first = bad[0]
            origin = dict(zip(self._given_axes, corner[first].tolist(), strict=True))
            shape = dict(zip(aligned.axes, lengths[first].tolist(), strict=True))
            within = f" within {aligned.within}" if aligned.within else ""
            remedy = "pass border='drop', 'shift' or 'pad'"
            if misses[first].any():
                remedy = "check the coordinates, the axes and the level"
            raise IndexError(
                f"{self._table.describe(rows[first])} puts a patch of {aligned.size} at {origin}, "
                f"which leaves {aligned.lead.names[image[first]]}, of {shape}{within}: {remedy}"
            )
        return crosses.any(axis=1)

    def corners(self, indices: np.ndarray, keys: np.ndarray, turn: Turn) -> PatchCorners:
        image = self._image[indices]
        if self._border != "drop":
            self._check_borders(indices)
        first, last = self.aligned.corner_limits(image)
        corner = first.copy()
        if len(self._given) < len(self.aligned.axes):
            axis_keys = random.fold(keys[:, None], np.arange(first.shape[1]))
            corner += random.below(axis_keys, last - first + 1)
        corner[:, self._given] = self._given_corners(indices)
        if self._border == "shift":
            corner = corner.clip(first, last)
        if self._channel is None:
            return PatchCorners(image, corner)
        return PatchCorners(image, corner, np.asarray(self._channel.take(indices)).tolist())

    def is_fixed(self) -> bool:
        first, last = self.aligned.corner_limits(np.unique(self._image))
        return not np.delete(last - first, self._given, axis=1).any()

    def column(self, name: str) -> Column:
        if name == "image_index":
            return Column(self._image)
        if name in self.columns:
            return self.columns[name]
        if name in self._given_axes and self._table.find(name) is None:
            return Column(self._corner[:, self._given_axes.index(name)])
        return self._table.column(name)

    @property
    def table(self) -> Table:
        return self._table

    def has_column(self, name: str) -> bool:
        return name != "image" and (name in self.columns or self._table.find(name) is not None)

    def all_rows(self, names: tuple[str, ...]) -> list[Column] | None:
        table = self._whole_table
        if table is None or "image" in names or not all(map(table.find, names)):
            return None
        return [table.column(name) for name in names]


def _coordinate_columns(
    aligned: AlignedImages, table: Table, named: Mapping[str, str | None]
) -> dict[str, str]:
    """The table's column for each axis that has one."""
    axes = aligned.axes
    if unknown := named.keys() - set(axes):
        raise ValueError(f"coordinates names the axis {unknown.pop()!r}, but there are {axes}")
    names = {a: named[a] if a in named else _default_column(aligned, table, a) for a in axes}
    columns = {axis: name for axis, name in names.items() if name is not None}
    if not columns:
        raise ValueError(f"{table} has no column for any of the axes {axes}: pass coordinates=")
    return columns


def _default_column(aligned: AlignedImages, table: Table, axis: str) -> str | None:
    low, high = aligned.within.get(axis, (0, None))
    if high is not None and high - low == aligned.size.get(axis):
        return None  # `within` leaves one place
    return table.find(axis) or (axis if axis in ("y", "x") else None)


def _batch_columns(
    aligned: AlignedImages, table: Table, wanted: Any, used: list[str]
) -> dict[str, Column]:
    """The columns that go into the batch, by the names that they have there."""
    statistics = [f"{n}_{s}" for n, field in aligned.fields.items() for s in field.statistic_names]
    taken = {*RESERVED, *aligned.fields, *aligned.axes[len(aligned.size) :], *statistics}
    if wanted is None:
        skipped = {table.find(name) for name in (*used, *taken)}
        wanted = [name for name in table.names if name not in skipped]
    names = wanted if isinstance(wanted, Mapping) else {n: n for n in as_names(wanted)}
    if clashes := names.keys() & taken:
        name = min(clashes)
        raise ValueError(
            f"the batch has an entry {name!r} already: pass columns={{'another name': {name!r}}}"
        )
    return {entry: table.column(name) for entry, name in names.items()}


def _placement(where: Any, options: _Options) -> Placement:
    check_choice("border", options.border, (None, *get_args(Border)))
    if not isinstance(options.downsample, numbers.Real) or not options.downsample > 0:
        raise ValueError(f"downsample={options.downsample!r} must be a number above 0")
    options = options._replace(coordinates=by_axis(options.coordinates))
    table = opening.table(where)
    text = f"{'centers' if options.centred else 'corners'}({table})"
    picks_channel = options.channel is not None
    return Placement(text, lambda aligned: TablePlaces(aligned, table, options), picks_channel)


def centers(
    table: TableLike,
    *,
    border: Border | None = None,
    image: str | Sequence[str] | None = None,
    channel: str | None = None,
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    coordinates: Mapping[str, str | None] | None = None,
    downsample: float = 1,
) -> Placement:
    """A patch around each row's point. The point, rounded, is the patch's voxel `size // 2`.

    Columns that are named like the axes give the point. The batch gains the other columns, and
    `row`: the row's number before any filter.

    Args:
        table: Anything that `gl.table` takes.
        border: What to do if a patch crosses a border: "drop" the row, "shift" the patch inward,
            "pad" it, or raise an "error". The default is "pad" if `gl.patches` has `pad=`.
            Otherwise all patches must fit. That, and "drop", open the images at once.
        image: The column that names each row's image, by the end of its path, with or without the
            extension. Several columns are joined with "/". By default the usual names are tried.
        channel: A column that names the one channel which each row takes of the first field.
        columns: The columns for the batch, if not all. A dict maps entries' names to columns.
        coordinates: The column for an axis, where it has another name. None draws that axis at
            random. Every axis on which a patch has several places needs one or the other.
        downsample: Divides y and x, for a table that was made at a finer level.
    """
    options = _Options(True, border, image, channel, columns, coordinates or {}, downsample)
    return _placement(table, options)


def corners(
    table: TableLike,
    *,
    border: Border | None = None,
    image: str | Sequence[str] | None = None,
    channel: str | None = None,
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    coordinates: Mapping[str, str | None] | None = None,
    downsample: float = 1,
) -> Placement:
    """Like `gl.centers`, for rows that give a patch's first voxel.

    The default for `border` is "pad" if `gl.patches` has `pad=`, and otherwise "error".
    """
    options = _Options(False, border, image, channel, columns, coordinates or {}, downsample)
    return _placement(table, options)
