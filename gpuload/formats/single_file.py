"""Arrays that lie in one file, such as .npy, HDF5 and TIFF. A format supplies only a parser."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.common.lazy import lazy_property
from gpuload.formats.array import Array, Finder, chunk_counts, replaced
from gpuload.formats.codecs.layout import Codec, Layout, axis_order
from gpuload.formats.memory import IndexedArray
from gpuload.formats.space import UNKNOWN, Space
from gpuload.runtime.lru import Lru
from gpuload.storage.files import Extent, File, damaged, extents_in
from gpuload.storage.location import Hint, Location

_HEADER_HINT = Hint(16 << 10)
_CONTENTS_BYTES = 8 << 10  # roughly, without the arrays


@dataclass
class Contents:
    """What one version of a file says about one array in it. It must not refer to that `File`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None  # None for one uncompressed run of bytes
    layout: Layout | None  # None if the reader lacks the codec, so that `decode` is needed
    offsets: np.ndarray  # of the chunks, in C order
    sizes: np.ndarray  # 0 for a chunk that was never written
    slots: np.ndarray | None = None  # the ascending numbers of the chunks listed, if not all are
    decode: Callable[[Extent, tuple[int, ...]], np.ndarray] | None = None  # as `read_chunk`
    axes: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    fill_value: Any = 0
    # For an array that continues in other files: their relative paths, and each chunk's file.
    file_names: tuple[str, ...] = ()
    file_numbers: np.ndarray | None = None
    files: tuple[Any, ...] = ()  # those files, as they were when they were parsed
    young: bool = False  # whether one could have changed since then, with no sign of it
    space: Space = UNKNOWN
    unscanned: bool = False  # whether the chunks that were never written are so for that reason
    one_stream: bool = False  # as in `Array`
    located: bool = True  # if false, no chunk is listed, and `decode` finds each in the file
    decode_colours: Callable[..., np.ndarray] | None = None  # with a palette: `decode`, but to RGB

    @classmethod
    def uncompressed(
        cls, extent: Extent, shape: Sequence[int], dtype: Any, offset: int, *, fortran: bool = False
    ) -> "Contents":
        """An array whose values lie one after another in `extent`, from `offset` on."""
        shape = tuple(map(int, shape))
        dtype = np.dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        available = extent.nbytes - offset
        if nbytes > available or min(shape, default=0) < 0:
            raise damaged(extent.name, f"{available} bytes are too few for {shape} {dtype}")
        layout = Layout(dtype, axis_order(len(shape), fortran), Codec.RAW)
        return cls(shape, dtype, None, layout, np.array([offset]), np.array([nbytes]))

    @lazy_property
    def signature(self) -> tuple[Any, ...]:
        """What must stay the same when the file of an open array is rewritten."""
        described = digest(self.axes, self.attrs, self.space, str(self.fill_value))
        return self.shape, self.dtype, self.chunks, self.layout, described

    def check_within(self, extent: Extent, rows: Any = slice(None)) -> None:
        """Refuse a truncated file, whichever chunk is wanted."""
        offsets, sizes = self.offsets[rows].astype(np.uint64), self.sizes[rows].astype(np.uint64)
        outside = (offsets > extent.nbytes) | (sizes > extent.nbytes - offsets)
        if (outside & (sizes > 0)).any():
            raise damaged(extent.name, f"its data goes on past its {extent.nbytes} bytes")


Parser = Callable[[Extent, Any], Contents]  # takes the file's bytes, and the array's key


def compact(values: Any) -> np.ndarray:
    """Unsigned integers, in four bytes each if they fit."""
    values = np.asarray(values, np.uint64).reshape(-1)
    return values.astype(np.uint32) if values.max(initial=0) < 2**32 else values


def _parse(file: File, span: tuple[int, int, str], parser: Parser, key: Any) -> tuple[Any, int]:
    extent = Extent(file, *span)
    contents = parser(extent, key)
    if contents.file_numbers is None:
        contents.check_within(extent)
    contents.young = any(each.version is None for each in contents.files)
    arrays = (contents.offsets, contents.sizes, contents.slots, contents.file_numbers)
    return contents, _CONTENTS_BYTES + sum(each.nbytes for each in arrays if each is not None)


class _ByChunk:
    """A value for each chunk of an array, sliced as if each voxel had it."""

    def __init__(self, values: np.ndarray, array: Array) -> None:
        self._values, self._steps = values, array.chunks
        self.shape, self.dtype = array.shape, values.dtype

    def __getitem__(self, window: tuple[slice, ...]) -> np.ndarray:
        axes = zip(window, self._steps, strict=True)
        return self._values[np.ix_(*[np.arange(at.start, at.stop) // n for at, n in axes])]


class SingleFileArray(Array):
    """Its `Contents` are kept in `INDEX_CACHE`, not here, so an idle array takes little memory."""

    def __init__(self, location: Location, parser: Parser, key: Hashable = None) -> None:
        self._location = location
        self._parser = parser
        self._key = key
        if (extent := location.find(_HEADER_HINT)) is None:
            raise location.not_found()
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
        self.grid = chunk_counts(self.shape, self.chunks)
        self.space = contents.space
        self.one_stream = contents.one_stream
        self.remote = location.remote
        self.anchor = location.local_path()
        self._signature = contents.signature
        self._decode = contents.decode

    def parsed_by(self, wrap: Callable[[Parser], Parser]) -> "SingleFileArray":
        """The same bytes with other values. `wrap` returns a parser that can be hashed."""
        parser = wrap(self._parser)
        array = SingleFileArray(self._location, parser, self._key)
        array.encoding, array.missing = (array.encoding, parser), self.missing
        return array

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decode": None}  # a closure; the next `finder` brings it back

    def _contents(self, extent: Extent) -> Contents:
        contents = extent.file.parsed(_parse, extent[1:], self._parser, self._key)
        if contents.young:
            self._forget(extent)
        return contents

    def _forget(self, extent: Extent) -> None:
        extent.file.forget(_parse, extent[1:], self._parser, self._key)

    def _current(self, known: Lru | None = None) -> tuple[Extent, Contents]:
        """The file as it is now. Its values may be new, but not what the array says of them."""
        extent = self._find_file(self._location, _HEADER_HINT, (0,) * self.ndim, known)
        extent = extent or self._location.find_again(_HEADER_HINT)
        contents = self._contents(extent)
        if contents.signature != self._signature:
            raise replaced(self.name)
        return extent, contents

    def scanned(self) -> Array | None:
        _, contents = self._current()
        if not contents.unscanned:
            return None
        return IndexedArray(_ByChunk((contents.sizes > 0).reshape(self.grid), self))

    def finder(self, *, sparing: bool = False, known: Lru | None = None) -> Finder:
        extent, contents = self._current(known)
        self._decode = contents.decode
        return lambda index, slots: self._find(extent, contents, np.array(slots))

    def _find(self, extent: Extent, contents: Contents, slots: np.ndarray) -> list[Extent | None]:
        if not contents.located:
            # One byte, so that nothing is fetched ahead. Caches tell the chunks apart by name.
            return [extent._replace(nbytes=1, name=f"{self.name}, chunk {n}") for n in slots]
        if len(contents.sizes) == 0:
            return [None] * len(slots)
        rows = slots
        listed = True
        if contents.slots is not None:
            rows = np.minimum(contents.slots.searchsorted(slots), len(contents.slots) - 1)
            listed = contents.slots[rows] == slots
        containers = [extent] * len(rows)
        if contents.file_numbers is not None:
            numbers = contents.file_numbers[rows].tolist()
            found = {number: self._other_file(extent, contents, number) for number in set(numbers)}
            containers = [found[number] for number in numbers]
        files, starts, _, names = zip(*containers, strict=True)
        offsets = contents.offsets[rows].astype(np.int64) + starts
        sizes = contents.sizes[rows].astype(np.int64)
        return extents_in(files, offsets, np.where(listed & (sizes > 0), sizes, -1), names)

    def _other_file(self, own: Extent, contents: Contents, number: int) -> Extent:
        folder = self._location.parent() or self._location
        extent = (folder / contents.file_names[number]).find_again(_HEADER_HINT)
        if getattr(extent.file, "stamp", None) != contents.files[number].stamp:
            self._forget(own)
            raise extent.file.changed()  # so the reader plans again
        contents.check_within(extent, contents.file_numbers == number)
        return extent

    def read_chunk(self, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        assert self._decode is not None
        return self._decode(extent, index)
