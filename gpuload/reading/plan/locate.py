"""Find where each chunk's stored bytes lie: in which file, and where in it."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuload.common.segments import changes, heads_of
from gpuload.errors import ReadError
from gpuload.formats.array import Array, ChunkFiles
from gpuload.formats.codecs import headers
from gpuload.formats.codecs.layout import Sharding
from gpuload.reading.files import Files
from gpuload.reading.native import library
from gpuload.reading.plan.on_disk import ABSENT, DISK_READS, UNSTORED, DiskReads
from gpuload.runtime import threads
from gpuload.runtime.lru import Lru
from gpuload.storage.files import INDEX_CACHE, Extent
from gpuload.storage.remote import map_requests

# Remote files as they were last found. A download shows whether one is still the same, so a read
# that downloads all its chunks need not look for their files again.
LAST_FOUND = Lru(32 << 20)


@dataclass
class ChunkRequest:
    """Chunks, grouped by their index in their array's grid of files."""

    array: np.ndarray  # for each file
    index: np.ndarray  # (files, ndim)
    bounds: np.ndarray  # file i has the chunks from `bounds[i]` to `bounds[i + 1]`
    slot: np.ndarray  # for each chunk, its number within its file

    def chunk_files(self) -> np.ndarray:
        """Each chunk's file."""
        return np.arange(len(self.array)).repeat(self.bounds[1:] - self.bounds[:-1])

    def only(self, chunks: list[int]) -> "ChunkRequest":
        file = self.chunk_files()[chunks]
        is_first = changes(file)
        files = file[is_first]
        return ChunkRequest(
            self.array[files], self.index[files], heads_of(is_first), self.slot[chunks]
        )


@dataclass
class Locations:
    """A row for each chunk."""

    files: Files
    file: np.ndarray
    offset: np.ndarray
    nbytes: np.ndarray
    names: Sequence[str] | None = None  # where they are not those of the files, as in an archive
    unchecked: Sequence[Array] = ()  # whose metadata is to be checked beside the download

    def extent(self, chunk: int) -> Extent | None:
        if (number := int(self.file[chunk])) < 0:
            return None
        return Extent(
            self.files[number], int(self.offset[chunk]), int(self.nbytes[chunk]), self.name(chunk)
        )

    def name(self, chunk: int) -> str:
        return self.files.names[self.file[chunk]] if self.names is None else self.names[chunk]


def locate(
    arrays: Sequence[Array], request: ChunkRequest, *, sparing: bool, known: Lru | None = None
) -> Locations:
    """If `sparing`, looking for a remote chunk does not download it as well.

    `known` keeps the remote files that were found, and their servers are not asked again.
    """
    if locations := _all_at_once(arrays, request):
        return locations
    if (reads := DISK_READS.get()) and len(request.slot) and any(each.remote for each in arrays):
        return _tabulate(_through_disk(arrays, request, reads))
    if known is not None:
        return _tabulate(_file_by_file(arrays, request, sparing, known)[0])
    extents, unchecked = _file_by_file(arrays, request, sparing, None if sparing else LAST_FOUND)
    return _tabulate(extents, unchecked)


def _through_disk(arrays: Sequence[Array], request: ChunkRequest, reads: DiskReads) -> list[Any]:
    def find(chunks: list[int], known: Lru) -> list[Any]:
        return _file_by_file(arrays, request.only(chunks), True, known)[0]

    file = request.chunk_files()
    places = np.column_stack([request.index[file], request.slot])
    return reads.locate(arrays, request.array[file], np.ascontiguousarray(places), find)


def _file_by_file(
    arrays: Sequence[Array], request: ChunkRequest, sparing: bool, known: Lru | None
) -> tuple[list[Any], list[Array]]:
    """Ask each array's finder. This serves every format and store, and names every fault.

    Returns:
        Each chunk's extent, and the remote arrays whose files were all `known`.
    """
    owners = [arrays[number] for number in request.array.tolist()]
    rows = zip(owners, request.index.tolist(), strict=True)
    indices = [tuple(index[len(index) - array.ndim :]) for array, index in rows]
    bounds, all_slots = request.bounds.tolist(), request.slot.tolist()
    distinct = list(dict.fromkeys(owners))
    remote = [array for array in distinct if array.remote]
    is_known: list[Any] = [None] * len(owners)
    if remote and known is not None:
        is_known = known.get_all(list(zip(map(weakref.ref, owners), indices, strict=True)))
    asking = {array for array, found in zip(owners, is_known, strict=True) if not found}
    # The checks of remote arrays go out with the look-ups, so they add no round trip.
    checks = [array for array in remote if array in asking]
    each_of: Callable[..., list[Any]] = map_requests if checks else threads.map_lookups
    made = each_of(lambda array: array.finder(sparing=sparing, known=known), distinct)
    finders = dict(zip(distinct, made, strict=True))

    def in_file(number: int) -> list[Any]:
        array, slots = owners[number], all_slots[bounds[number] : bounds[number + 1]]
        if (finder := finders[array]) is None:
            return [(UNSTORED, 0, 0, "")] * len(slots)
        extents = finder(index := indices[number], slots)
        refused = array.missing == "error" and None in extents
        if is_known[number] and (refused or not (sparing or any(extents))):
            finder = array.finder()  # no download would show that these were written since
            extents = finder(index, slots) if finder else extents
        if array.missing == "error" and None in extents:
            part = f"chunk {slots[extents.index(None)]} of " if array.grid else ""
            raise ReadError(f"{part}{array.file_name(index)} is absent, and missing='error'")
        return [extent or (ABSENT, 0, 0, "") for extent in extents]

    def check_or_find(task: Array | int) -> list[Any]:
        if isinstance(task, int):
            return in_file(task)
        task.check_unchanged()
        return []

    found = each_of(check_or_find if checks else in_file, [*checks, *range(len(owners))])
    return list(itertools.chain.from_iterable(found)), [a for a in remote if a not in asking]


def _tabulate(extents: list[Any], unchecked: Sequence[Array] = ()) -> Locations:
    sources, offsets, sizes, names = list(zip(*extents, strict=True)) or [()] * 4
    files = [each for each in dict.fromkeys(sources) if each not in (ABSENT, UNSTORED)]
    numbers = {ABSENT: ABSENT, UNSTORED: UNSTORED} | {f: i for i, f in enumerate(files)}
    file, offset, nbytes = np.array([[numbers[each] for each in sources], offsets, sizes], np.int64)
    return Locations(Files.of(files), file, offset, nbytes, names, unchecked)


def _all_at_once(arrays: Sequence[Array], request: ChunkRequest) -> Locations | None:
    """For zarr in local folders, with no Python call for each file.

    None for anything else, and after any fault: `_file_by_file` then names it.
    """
    array_ids = request.array.tolist()
    named: dict[int, Any] = {number: arrays[number].chunk_files() for number in set(array_ids)}
    if not named or None in named.values() or library.load() is None:
        return None
    files = _look_up(arrays, named, request)
    for each in named.values():  # afterwards, so that what was found or absent is this array's
        each.check()
    if files is None or not files.sizes.all():
        return None
    file = request.chunk_files()
    locations = Locations(files, file, np.zeros(len(file), np.int64), files.sizes[file])
    for sharding in {each.sharding for each in named.values()} - {None}:
        alike = np.zeros(len(arrays), bool)
        alike[[number for number, each in named.items() if each.sharding == sharding]] = True
        if not _enter_shards(
            locations, request, alike[request.array] & (files.sizes > 0), sharding
        ):
            return None
    if (absent := locations.nbytes < 0).any():
        for number in set(request.array[file[absent]].tolist()):
            if arrays[number].missing == "error":
                return None
        locations.file[absent] = ABSENT
    return locations


def _look_up(
    arrays: Sequence[Array], named: dict[int, ChunkFiles], request: ChunkRequest
) -> Files | None:
    def paths(patterns: dict[int, Any], rows: Any) -> list[str]:
        # "%.0s" swallows the index on an axis that the array lacks.
        ndim = request.index.shape[1]
        padded = {n: p and "%.0s" * (ndim - arrays[n].ndim) + p for n, p in patterns.items()}
        indices = zip(*request.index[rows].T.tolist(), strict=True)
        return [padded[n] % i for n, i in zip(request.array[rows].tolist(), indices, strict=True)]

    files = Files.look_up(paths({n: each.pattern for n, each in named.items()}, slice(None)))
    others = {n: each.alternative for n, each in named.items() if each.alternative}
    if files is None or not others or files.sizes.min() >= 0:
        return files
    rows = np.flatnonzero((files.sizes < 0) & np.isin(request.array, list(others)))
    if (second := Files.look_up(paths(others, rows))) is None:
        return None
    names, stamps = np.array(files.names, object), files.stamps.copy()
    names[rows], stamps[rows] = second.names, second.stamps
    return Files(names.tolist(), stamps)


def _enter_shards(
    locations: Locations, request: ChunkRequest, chosen: np.ndarray, sharding: Sharding
) -> bool:
    """Fill in the chunks' offsets within the chosen files. False if an index is damaged."""
    files = locations.files
    rows = chosen.nonzero()[0]
    size = sharding.index_nbytes
    if not len(rows):
        return True
    cache_keys = files.cache_keys(rows, hash(sharding))
    indexes = INDEX_CACHE.get_all(cache_keys)
    if unknown := [i for i, index in enumerate(indexes) if index is None]:
        sizes = files.sizes[rows[unknown]]
        if sizes.min() < size:
            return False
        offsets = (sizes - size) * (not sharding.index_first)
        data = files.read(rows[unknown], offsets, np.full_like(sizes, size))
        try:
            parsed = headers.parse_shard_indexes(data.reshape(-1, size), sharding, sizes)
        except ValueError:
            return False
        for i, index in zip(unknown, map(np.ndarray.copy, parsed), strict=True):
            indexes[i] = index
        fresh = [(cache_keys[i], indexes[i], size) for i in unknown]
        INDEX_CACHE.put_all(itertools.compress(fresh, files.settled[rows[unknown]].tolist()))
    parts = map(slice, request.bounds[rows].tolist(), request.bounds[rows + 1].tolist())
    slots = [request.slot[part] for part in parts]
    pairs: Iterable[np.ndarray] = map(np.ndarray.take, indexes, slots, itertools.repeat(0))
    inside = chosen[locations.file]
    locations.offset[inside], locations.nbytes[inside] = np.concatenate(list(pairs)).T
    return True
