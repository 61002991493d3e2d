"""Questions about a source together with all those that it is built on."""

from collections.abc import Iterator

import numpy as np

from gpuload import random
from gpuload.reading.reader import Reader
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.sources.core.details import SAMPLES_PROBED, evenly_spaced, hash_details, hash_values
from gpuload.sources.core.streams import Stream
from gpuload.sources.core.unread import ReadCost, cost_of, read_all, version_of


def walk(source: BuiltinSource) -> Iterator[BuiltinSource]:
    yield source
    for member in source._members:
        yield from walk(member)


def depth(source: BuiltinSource, stream: Stream) -> int:
    """The most users of this stream that a key can meet, from `source` inward."""
    inside = max((depth(member, stream) for member in source._members), default=0)
    return inside + source._draws_from(stream)


def hashed_details(source: BuiltinSource) -> dict[str, str]:
    return hash_details(each._details() for each in walk(source))


def read_cost(source: BuiltinSource, indices: np.ndarray, keys: np.ndarray) -> ReadCost:
    """What loading these samples would decode and deliver. Nothing is decoded."""
    return cost_of(source._patches_to_read(indices, keys))


def has_versions(source: BuiltinSource) -> bool:
    """Whether `version` covers all that can change in its samples."""
    if source._members:
        return not source._runs_user_code and all(map(has_versions, source._members))
    return source._reads_only_patches


def version(source: BuiltinSource, indices: np.ndarray, keys: np.ndarray) -> int | None:
    """A number that differs once the files under these samples have changed. None if unknown."""
    versions = tuple(map(version_of, source._patches_to_read(indices, keys)))
    return None if None in versions else hash(versions)


def probe_voxels(source: BuiltinSource) -> list[str]:
    """A hash of the stored voxels of a few samples. A user's own array is not asked."""
    hashes = []
    for index in evenly_spaced(len(source), SAMPLES_PROBED)[:, None]:
        entries = source._patches_to_read(index, random.fold(random.key_of(0), index))
        parts = [part for entry in entries for _, part in entry.as_stored()]
        parts = [p for p in parts if not any(array.runs_user_code for array, _ in p.inputs)]
        hashes += sorted(hash_values(each.numpy()) for each in read_all(parts, Reader(None)))
    return hashes
