"""Which images a path, a pattern or a list stands for, with as few opened as can be."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.open import is_group, open_array, target_of
from gpuload.formats.zarr import ome
from gpuload.storage import paths, patterns
from gpuload.storage.location import Location
from gpuload.storage.urls import without_secrets

# Of a longer list only the first is looked at, to tell whether it lists plates or single images.
_LIST_EXAMINED = 32


class Entry(NamedTuple):
    name: str
    where: Any
    place: str | None = None  # the path within its plate or well
    key: str | None = None  # what a pattern's wildcards stood for


def path_of(entry: Entry) -> str | None:
    """The whole path or URL. An array in memory has none."""
    if isinstance(entry.where, Location):
        return entry.where.name
    stored = isinstance(entry.where, str) or getattr(entry.where, "anchor", None)
    return entry.name if stored else None


def _listed(where: Any) -> list[Entry]:
    """One entry for each item or match. Nothing is opened but array objects."""
    if isinstance(where, list | tuple):
        return [entry for item in where for entry in _listed(item)]
    if not isinstance(where, str | os.PathLike):
        target = target_of(where)
        item: Location | Array = target.location if target else open_array(where)
        return [Entry(item.name, item)]
    if paths.is_url(where):
        return [Entry(without_secrets(str(where)), where)]
    path = paths.local_path(where)
    if os.path.exists(path):
        return [Entry(path, path)]
    if matches := patterns.expand(where):
        return [Entry(match.path, match.path, key=match.key) for match in matches]
    paths.resolve(path)  # it raises, unless the path leads into a file
    return [Entry(path, path)]


def find_entries(where: Any, options: Mapping[str, Any] | None) -> list[Entry]:
    if getattr(getattr(where, "dtype", None), "kind", "f") in "OUT":  # a column of paths
        where = list(where)
    listed = _listed(where)
    alone = len(listed) == 1 and not isinstance(where, list | tuple)
    entries: list[Entry] = []
    for number, entry in enumerate(listed):
        if entries and entries[0].place is None and len(listed) > _LIST_EXAMINED:
            return listed
        try:
            target = target_of(entry.where, options=options)
            group = target is not None and is_group(target)
            places = ome.find_images(target.location) if target and group else {}
        except ReadError:
            if number == 0 or entries[0].place is not None:
                raise
            places = {}  # the error comes again when this image is needed
        entries += [
            Entry(place if alone else image.name, image, place, None if alone else entry.key)
            for place, image in places.items()
            if place
        ] or [entry]
    return entries
