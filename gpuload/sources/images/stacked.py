"""Arrays in separate files as the channels of one array, such as the modalities of an MRI scan."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from gpuload.formats.array import Array, Finder, ReadMode
from gpuload.formats.single_file import SingleFileArray
from gpuload.reading.read import read
from gpuload.runtime.lru import Lru
from gpuload.sources.images.maps import HALF_VOXEL
from gpuload.storage.files import Extent
from gpuload.storage.remote import map_requests


class StackedArray(Array):
    """The first axis chooses the member. Files that are encoded alike are read as one array is."""

    def __init__(self, members: Sequence[Array]) -> None:
        first = members[0]
        for other in members:
            _check_same_grid(first, other)
        self._members = members
        encodings = {(each.chunks, each.chunked, each.layout) for each in members}
        self._alike = len(encodings) == 1 and all(isinstance(m, SingleFileArray) for m in members)
        layout = first.layout if self._alike else None
        if layout is not None:
            layout = dataclasses.replace(layout, order=(0, *[axis + 1 for axis in layout.order]))
        super().__init__(
            " + ".join(each.name for each in members),
            (len(members), *first.shape),
            np.result_type(*[each.dtype for each in members]),
            (1, *(first.chunks if self._alike else first.shape)),
            grid=(1, *first.grid) if self._alike else (),
            attrs=first.attrs,
            fill_value=first.fill_value,
            layout=layout,
        )
        self.chunked = self._alike
        self.space = first.space
        self.remote = any(each.remote for each in members)
        self.one_stream = self._alike and first.one_stream
        self.runs_user_code = any(each.runs_user_code for each in members)
        self.anchor = first.anchor if all(each.anchor for each in members) else None

    @property
    def mode(self) -> ReadMode:
        return super().mode if self._alike else ReadMode.BY_WINDOW

    def finder(self, *, sparing: bool = False, known: Lru | None = None) -> Finder | None:
        def find(index: tuple[int, ...], slots: list[int]) -> list[Extent | None]:
            finder = self._members[index[0]].finder(sparing=sparing)
            assert finder is not None
            return finder(index[1:], slots)

        return find if self._alike else None

    def check_unchanged(self) -> None:
        map_requests(lambda member: member.check_unchanged(), self._members)

    def read_chunk(self, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        return self._members[index[0]].read_chunk(extent, index[1:])[None]

    def read_window(self, window: tuple[slice, ...]) -> np.ndarray:
        origin = [each.start for each in window[1:]]
        shape = [each.stop - each.start for each in window[1:]]
        return np.concatenate([read(m, [origin], shape, "cpu") for m in self._members[window[0]]])


def _check_same_grid(first: Array, other: Array) -> None:
    ours, theirs = first.space, other.space.in_units_of(first.space)
    same_place = ours.further == theirs.further
    sized = zip(first.axes or (), first.shape, strict=False)
    if lengths := {a: n for a, n in sized if ours.scale.get(a) and theirs.scale.get(a)}:
        starts, ratios, error = ours.locate(theirs, lengths)
        drift = np.abs(np.subtract(ratios, 1)) * list(lengths.values())
        same_place &= max(error, *np.abs(starts), *drift) <= HALF_VOXEL
    if (first.shape, first.axes) != (other.shape, other.axes) or not same_place:
        raise ValueError(
            f"{first.name} and {other.name} cannot be channels of one image: their shapes are "
            f"{first.shape} and {other.shape}, their voxel sizes {ours.scale} and {theirs.scale}, "
            f"and their positions {ours.translation} and {theirs.translation}. Register them first"
        )
