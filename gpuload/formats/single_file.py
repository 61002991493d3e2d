"""Arrays whose chunks lie in one file with a table of contents: .npy, HDF5 and TIFF."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import Array, Finder
from gpuload.formats.codecs.layout import Layout
from gpuload.storage.files import Extent, File, damaged, extents_in
from gpuload.storage.location import Hint, Location
from gpuload.storage.paths import missing

_HINT = Hint(16 << 10)
_CONTENTS_BYTES = 8 << 10  # beside the table


@dataclass
class Contents:
    """What one version of a file says about one array in it. It must not refer to that `File`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None  # None for plain bytes in one piece
    layout: Layout | None
    offsets: np.ndarray  # of the chunks, in C order
    sizes: np.ndarray  # 0 for a chunk that was never written
    slots: np.ndarray | None = None  # the chunks that the table lists, if not all
    decode: Callable[[Extent, tuple[int, ...]], np.ndarray] | None = None
    axes: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    fill_value: Any = 0
    owners: np.ndarray | None = None  # each chunk's place in `neighbours`, for a set of files
    neighbours: tuple[str, ...] = ()

    def check_within(self, extent: Extent, rows: Any = slice(None)) -> None:
        """Refuse a truncated file, whichever chunk is wanted."""
        offsets, sizes = self.offsets[rows].astype(np.uint64), self.sizes[rows].astype(np.uint64)
        if ((sizes > 0) & ((offsets > extent.nbytes) | (sizes > extent.nbytes - offsets))).any():
            raise damaged(extent.name, f"its data goes on past its {extent.nbytes} bytes")


Parser = Callable[[Extent, Hashable], Contents]


def compact(values: Any) -> np.ndarray:
    """Whole numbers, in four bytes each if they fit."""
    values = np.asarray(values, np.uint64).reshape(-1)
    return values.astype(np.uint32) if values.max(initial=0) < 2**32 else values


def _parse(
    file: File, place: tuple[int, int, str], parser: Parser, key: Any
) -> tuple[Contents, int]:
    extent = Extent(file, *place)
    contents = parser(extent, key)
    if contents.owners is None:
        contents.check_within(extent)
    tables = (contents.offsets, contents.sizes, contents.slots, contents.owners)
    return contents, _CONTENTS_BYTES + sum(each.nbytes for each in tables if each is not None)


class PackedArray(Array):
    """The table is kept in the shared cache, not here, so an idle array takes little memory."""

    def __init__(self, location: Location, parser: Parser, key: Hashable = None) -> None:
        self._location, self._parser, self._key = location, parser, key
        extent = location.find(_HINT)
        if extent is None:
            raise missing(location)
        contents = self._contents(extent)
        super().__init__(
            f"{location.name}/{key}" if key and str(key) else location.name,
            contents.shape,
            contents.dtype,
            contents.chunks,
            axes=contents.axes,
            attrs=contents.attrs,
            fill_value=contents.fill_value,
            layout=contents.layout,
        )
        self.grid = tuple(max(-(-n // c), 1) for n, c in zip(self.shape, self.chunks, strict=True))
        self.remote, self.anchor = location.remote, location.local_path()
        self._signature = _signature(contents)
        self._decode = contents.decode

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decode": None}  # a closure; the next `finder` brings it back

    def _contents(self, extent: Extent) -> Contents:
        return extent.file.parsed(_parse, extent[1:], self._parser, self._key)

    def finder(self, *, sparing: bool = False) -> Finder:
        extent = self._location.find(_HINT)
        if extent is None:
            raise ReadError(f"{self._location.name} has vanished since it was opened")
        contents = self._contents(extent)
        if _signature(contents) != self._signature:
            raise ReadError(
                f"{self.name} was replaced by an array of another shape, type or encoding "
                f"({contents.shape} {contents.dtype}): open it again"
            )
        self._decode = contents.decode
        return lambda index, slots: self._find(extent, contents, np.array(slots))

    def _find(self, extent: Extent, contents: Contents, slots: np.ndarray) -> list[Extent | None]:
        if len(contents.sizes) == 0:
            return [None] * len(slots)
        rows, listed = slots, True
        if contents.slots is not None:
            rows = np.minimum(contents.slots.searchsorted(slots), len(contents.slots) - 1)
            listed = contents.slots[rows] == slots
        homes = [extent] * len(rows)
        if contents.owners is not None:
            owners = contents.owners[rows].tolist()
            found = {n: self._neighbour(contents, n) for n in set(owners)}
            homes = [found[n] for n in owners]
        files, bases, _, names = zip(*homes, strict=True)
        offsets = contents.offsets[rows].astype(np.int64) + bases
        sizes = contents.sizes[rows].astype(np.int64) * listed
        return extents_in(files, offsets, np.where(sizes > 0, sizes, -1), names)

    def _neighbour(self, contents: Contents, number: int) -> Extent:
        location = (self._location.parent() or self._location) / contents.neighbours[number]
        extent = location.find(_HINT)
        if extent is None:
            raise ReadError(f"{location.name}, a part of {self.name}, has vanished")
        contents.check_within(extent, contents.owners == number)
        return extent

    def read_chunk(self, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        assert self._decode is not None
        return self._decode(extent, index)


def _signature(contents: Contents) -> tuple[Any, ...]:
    return contents.shape, contents.dtype, contents.chunks, contents.layout
