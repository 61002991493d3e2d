"""`gl.images`: a lazy, named collection of images."""

import contextlib
import copy
import math
import numbers
import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.common.options import DTypeLike, as_names, check_choice
from gpuload.formats import meaning
from gpuload.formats.array import Missing
from gpuload.formats.open import target_of
from gpuload.formats.registry import FOLDER
from gpuload.formats.space import Unit, check_unit
from gpuload.formats.zarr import ome
from gpuload.runtime import threads
from gpuload.sources.core.details import describe_array, evenly_spaced
from gpuload.sources.images import cohort, dtypes, stored_stats
from gpuload.sources.images.discover import ImageRef, ImagesLike, find_images
from gpuload.sources.images.image import Image, axis_names
from gpuload.sources.images.opening import Options, level_count, open_image
from gpuload.sources.images.paths import ImagePaths
from gpuload.storage import pairing
from gpuload.tables import opening as tables
from gpuload.tables.column import Column
from gpuload.tables.table import Table

_WIDENING = threading.Lock()
_IMAGES_DESCRIBED = 1024
_PALETTE_HINT = ". If its palette stands for labels, list the field in masks="


class Images:
    """See `gl.images`. Each image is opened when it is first needed.

    A number gives one `Image`. A slice, a list of numbers or a boolean mask gives a collection.

    Attributes:
        table: A row for each image, in their order, or None.
        names: For a plate, each image's place in it, such as "A/1/0"; otherwise its path.
        statistic_names: The stored statistics that come with each sample, such as "mean".
    """

    table: Table | None = None
    _naming_columns: Sequence[str] = ()
    _taken_from: "tuple[Images, np.ndarray] | None" = None  # a whole collection, and numbers in it
    _widened: np.dtype | None = None  # a dtype for all images so far, once they have differed
    _first_named: Image | None = None  # the first to be opened that names its channels

    def __init__(
        self, refs: list[ImageRef], options: Options, table: Table | None, image: Sequence[str]
    ) -> None:
        self._options = options
        self._aligned = True  # whether all images must have the same channels
        self.statistics = options.statistics
        self.statistic_names: tuple[str, ...] = ()
        self._list(refs)
        if table is not None:
            self.table, self._naming_columns = cohort.rows_for(self.image_paths, table, image)
        first = self[0].array  # so that mistakes show at once
        may_widen = options.dtype is None and first.dtype.itemsize > 1 and first.dtype != np.float32
        if may_widen and dtypes.is_scan(first):  # so that all batches have one dtype
            threads.map_lookups(self._try_to_open, range(len(self)))

    def _try_to_open(self, index: int) -> None:
        with contextlib.suppress(Exception):  # it is raised again for the batch that needs it
            self[index]

    def _list(self, refs: list[ImageRef]) -> None:
        self._refs = refs
        self._opened: dict[int, Image] = {}
        self.names = [ref.name for ref in refs]
        self.places = [ref.place for ref in refs]
        self.keys = ["/".join(filter(None, [ref.key, ref.place])) or None for ref in refs]
        self.paths = [ref.path for ref in refs]

    def _take(self, chosen: Any) -> "Images":
        if not isinstance(chosen, slice) and np.size(chosen) == 0:
            chosen = slice(0)
        if not isinstance(chosen, slice) and np.asarray(chosen).dtype.kind not in "biu":
            raise TypeError(f"images are chosen by numbers, a slice or a mask, not by {chosen!r}")
        rows = np.arange(len(self))[chosen if isinstance(chosen, slice) else np.asarray(chosen)]
        if not len(rows):
            raise ValueError(f"that chooses none of the {len(self):,} images")
        whole, numbers = self.taken_from
        result = copy.copy(self)
        result._list([self._refs[row] for row in rows.tolist()])
        result._taken_from = whole, numbers[rows]
        result.table = self.table and self.table.take(rows)
        result._check_channels(result[0], self[0])  # the others are compared with the first
        return result

    @property
    def taken_from(self) -> "tuple[Images, np.ndarray]":
        """The collection that this one was sliced or split from, and its images' numbers there."""
        return self._taken_from or (self, np.arange(len(self)))

    def column(self, name: str) -> Column | None:
        """A value for each image: from the table, or its "image", "well" or "plate"."""
        if name == "image":
            return Column.of_objects(self.identities().tolist())
        if self.table is not None and self.table.find(name):
            return self.table.column(name)
        if name not in ("well", "plate") or not all(p and "/" in p for p in self.places):
            return None
        depth = 1 if name == "well" else 3
        return Column.of_objects([_above(str(path), depth) for path in self.paths])

    def table_entries(self) -> dict[str, Column]:
        """The table's columns. Those that name the images stay text."""
        if (table := self.table) is None:
            return {}
        naming = set(map(table.find, self._naming_columns))
        return {n: table.text(n) if n in naming else table.column(n) for n in table.names}

    @property
    def naming_columns(self) -> set[str | None]:
        return set(map(self.table.find, self._naming_columns)) if self.table else set()

    @property
    def image_paths(self) -> ImagePaths:
        return ImagePaths(self.paths, self.places, self.keys)

    @property
    def dtype(self) -> np.dtype:
        """What batches hold."""
        known = (self._options.dtype, self._widened, self[0].array.dtype)
        return next(dtype for dtype in known if dtype is not None)

    def partners(self, name: str, other: "Images", other_name: str) -> Sequence[int]:
        """Which image of `other` goes with each of these. A slice pairs as its whole does."""
        (ours, numbers), (theirs, taken) = self.taken_from, other.taken_from
        if (ours is self and theirs is other) or len(ours) != len(theirs):
            return self._pair(name, other, other_name)
        positions = {number: at for at, number in enumerate(taken.tolist())}
        wanted = np.asarray(ours._pair(name, theirs, other_name))[numbers].tolist()
        for own, number in zip(self.names, wanted, strict=True):
            if number not in positions:
                raise ValueError(
                    f"{name!r} has {own}, but its partner {theirs.names[number]} is not in this "
                    f"part of {other_name!r}: pass the whole collection for {other_name!r}"
                )
        return [positions[number] for number in wanted]

    def _pair(self, name: str, other: "Images", other_name: str) -> Sequence[int]:
        if all(other.places) and all(self.places) and set(other.places) != set(self.places):
            unmatched = min(map(str, set(other.places) ^ set(self.places)))
            raise ValueError(
                f"{name!r} and {other_name!r} hold different wells, such as {unmatched}: to "
                "pair them in order anyway, give lists of image paths"
            )
        return pairing.pair(self.listing(name), other.listing(other_name), "images")

    def listing(self, field: str) -> pairing.Listing:
        return pairing.Listing(field, self.keys, self.paths)

    @property
    def ordered_by_store(self) -> bool:
        """Whether the order of a batch's channels is simply the stored one."""
        return self._options.channels is None and self._aligned

    def unaligned(self) -> "Images":
        """A copy whose images may differ in their channels, for samples that each name one."""
        result = copy.copy(self)
        result._aligned = False
        result._opened = {0: self[0]}
        return result

    def as_masks(self) -> "Images":
        """A copy in which a palette gives indices, and labels with a slope are whole."""
        result = copy.copy(self)
        result._options = self._options._replace(is_mask=True)
        result._opened = {
            index: image
            for index, image in self._opened.copy().items()
            if not (meaning.has_palette(image.array) or meaning.has_slope(image.array))
        }
        return result

    def identities(self) -> np.ndarray:
        """For each image, something that is equal in any collection that has it."""
        return np.array([ref.path or str(id(ref.where)) for ref in self._refs], object)

    def identity(self) -> dict[str, Any]:
        """What a saved state records. It leaves out the common folder, so the data may move."""
        names = self.image_paths.endings()
        return {
            "images": f"{len(self)} from {names[0]} on ({digest(names)})",
            "shape": list(self[0].array.shape),
            "channels": _shown_channels(self[0]),
            "label": self._options.label,
        }

    def describe(self) -> list[Any]:
        """Each image's file, shape and channels, for a saved state. Of very many, only some."""
        numbers = evenly_spaced(len(self), _IMAGES_DESCRIBED).tolist()
        found = threads.map_lookups(self.__getitem__, numbers)
        return [(describe_array(each.array), each.axes, each.channels) for each in found]

    def __iter__(self) -> Iterator[Image]:
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        return len(self._refs)

    @overload
    def __getitem__(self, index: int) -> Image: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Images": ...
    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int and (isinstance(index, slice) or np.ndim(index)):
            return self._take(index)
        index = range(len(self))[operator.index(index)]
        if index not in self._opened:
            image = self._with_given_spacing(self._open(self._refs[index]), index)
            if self._options.dtype is not None:
                dtypes.check_conversion(image.array, self._options.dtype)
            if index:
                self._check_channels(image, self[0])
                self._widen(image, self[0])
            self._opened[index] = image
        return self._opened[index]

    @property
    def labels(self) -> list[str]:
        """The values that `label=` can take for the first image."""
        target = target_of(self._refs[0].where, options=self._options.storage)
        return ome.label_names(target.location) if target and target.format is FOLDER else []

    def __repr__(self) -> str:
        first = self[0]
        return (
            f"<Images: {len(self)}; the first, {self.names[0]}, is {first.array.dtype} "
            f"{first.lengths} with channels {_shown_channels(first)}>"
        )

    def _open(self, ref: ImageRef) -> Image:
        options = self._options
        image, group = open_image(ref, options)
        if (scope := self.statistics) is None:
            return image
        values = stored_stats.in_store(group, image.array, scope)
        where = ref.name
        if (file := options.side_file) is not None:
            values = values | file.of(ref.path or "", image, scope)
            where += f" in {file.name}"
        self.statistic_names, statistics = stored_stats.as_array(
            values, scope, image.channel_keys, self.statistic_names or None, where
        )
        return image._replace(statistics=statistics, by_timepoint=scope == "timepoint")

    def _with_given_spacing(self, image: Image, index: int) -> Image:
        sizes: dict[str, float] = {}
        for axis, size in (self._options.spacing or {}).items():
            if axis not in image.lengths:
                raise ValueError(
                    f"spacing names {axis!r}, but {image.array.name} is {image.lengths}"
                )
            if isinstance(size, str) and self.table is not None:
                row = self.table.take(np.array([index]))
                if row.column(size).absent()[0]:
                    continue
                size = float(row.numbers(size)[0])
            if not isinstance(size, numbers.Real) or not 0 < float(size) < math.inf:
                raise ValueError(
                    f"spacing[{axis!r}] is {size!r} for {image.array.name}, but must be a number "
                    "above 0, or a column of table="
                )
            sizes[axis] = float(size)
        if (unit := self._options.unit) is None:
            image.space.check_micrometres(sizes, image.array.name)
        return image._replace(space=image.space.with_sizes(sizes, unit or "um")) if sizes else image

    def coarser_levels(self, index: int) -> list[Image]:
        """The rest of an image's pyramid, with its statistics. None if `level=` has chosen one."""
        ref, finest, found = self._refs[index], self[index], []
        count = level_count(ref, finest, self._options) if self._options.level is None else 1
        for level in range(1, count):
            # A label may lack a level, and a store may list one that was left out of a copy.
            with contextlib.suppress(ValueError, FileNotFoundError):
                image, _ = open_image(ref, self._options._replace(level=level))
                if (image.axes, image.array.dtype) == (finest.axes, finest.array.dtype):
                    found.append(finest._replace(array=image.array, space=image.space))
        return found

    def _check_channels(self, image: Image, first: Image) -> None:
        if any(image.channel_names) and not any(first.channel_names):
            self._first_named = self._first_named or image
        for other in filter(None, [first, self._first_named]):
            names = zip(image.channel_names, other.channel_names, strict=False)
            other_names = any(a and b and a != b for a, b in names)
            other_count = len(image.channels) != len(other.channels)
            if (self._aligned and other_count) or (self.ordered_by_store and other_names):
                raise ValueError(
                    f"{image.array.name} has the channels {_shown_channels(image)}, but "
                    f"{other.array.name} has {_shown_channels(other)}: choose with channels=, by "
                    "name, or by number if the same stains have other names"
                    + (_PALETTE_HINT if meaning.has_palette(image.array) else "")
                )

    def _widen(self, image: Image, first: Image) -> None:
        if self._options.dtype is None and image.array.dtype != self.dtype:
            with _WIDENING:
                self._widened = dtypes.widen(self.dtype, image.array, first.array, image.is_label)


def _above(path: str, levels: int) -> str:
    return path.replace(os.sep, "/").rsplit("/", levels)[0]


def _shown_channels(image: Image) -> list[Any]:
    return list(image.channel_names or image.channels)


def images(
    where: ImagesLike,
    channels: str | int | Sequence[str | int] | None = None,
    label: str | None = None,
    level: int | str | None = None,
    axes: str | Sequence[str] | None = None,
    *,
    table: tables.TableLike | None = None,
    image: str | Sequence[str] | None = None,
    spacing: Mapping[str, float | str] | None = None,
    unit: Unit | None = None,
    statistics: stored_stats.Scope | None = None,
    statistics_file: str | os.PathLike[str] | None = None,
    dtype: DTypeLike | None = None,
    missing: Missing | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Images:
    """A lazy collection of images. The first is opened now, so that mistakes show at once.

    Args:
        where: An OME-Zarr image, well or plate; anything that `open_array` takes; a glob or a
            template, such as "slides/{ID}.zarr"; or a list of these. A dict of them gives a
            channel each, for modalities in separate files: {"t1": "*_t1.nii.gz", "t2": ...}.
        channels: Names or numbers, in output order. Names are looked up in each image.
        label: Take this label image instead of the image itself.
        level: The pyramid level, by position (0 is the finest) or, as text, by path. For a label
            it still means the image's level: the label's is paired with it by size and scale.
        axes: Axis names for arrays that have none, such as "zyx". Letter case is ignored.
        table: Anything that `gl.table` takes, with a row for each image. A column names the image
            by the end of its path. The columns come with every sample.
        image: That column, as in `gl.centers`. Several are joined with "/". By default it is the
            one with a usual name, such as "slide", or else the only one that fits.
        spacing: The voxel size by axis, in place of what the files say. The name of a column gives
            each image its own, and an empty cell there leaves it to the file.
        unit: Of `spacing`: "um", "nm" or "mm". It is needed if the file is not in micrometres.
        statistics: Add stored statistics to each batch, such as "image_mean" of shape (B, C).
            Choose those of the "dataset", the "image" (also called "fov") or the "timepoint".
        statistics_file: A file that `gl.stats` wrote, to take them from. The default is
            STORE.stats.json. What the file lacks comes from the store's `normalization` attributes.
        dtype: Deliver this dtype in place of the stored one, converted on the device. For example,
            torch cannot compare uint16 labels, but can compare "int32" or "int64".
        missing, storage_options: As in `open_array`.
    """
    chosen: Any = None
    if channels is not None:
        several = isinstance(channels, Iterable) and not isinstance(channels, str)
        chosen = tuple(channels) if several else (channels,)  # type: ignore[arg-type]
        if not chosen or not all(isinstance(each, str | numbers.Integral) for each in chosen):
            raise TypeError(f"channels={channels!r} must be one or more names or numbers")
    if image is not None and table is None:
        raise TypeError(f"image={image!r} names a column, so it needs table=")
    if not (refs := find_images(where, storage_options)):
        raise ValueError(f"there are no images in {where!r}")
    scope = check_choice("statistics", statistics, (None, *stored_stats.SCOPES))
    if scope and not statistics_file:
        beside = stored_stats.default_file(where)
        statistics_file = beside if beside and os.path.exists(beside) else None
    file = stored_stats.SideFile(statistics_file) if statistics_file else None
    scope = scope or ("dataset" if file else None)
    label = None if label is None else str(label)
    axes = None if axes is None else axis_names(axes)
    dtype = None if dtype is None else dtypes.checked_dtype(dtype)
    check_unit(unit or "um")
    if not isinstance(spacing, Mapping | None):
        raise TypeError(f"spacing={spacing!r} must name its axes, such as {{'y': 0.5, 'x': 0.5}}")
    sizes = spacing and dict(zip(axis_names(spacing), spacing.values(), strict=True))
    options = Options(
        chosen, label, level, axes, missing, storage_options, scope, file, dtype, sizes, unit
    )
    return Images(refs, options, None if table is None else tables.table(table), as_names(image))
