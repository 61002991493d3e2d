"""List the images that a path, a pattern or a list stands for, opening as few as possible."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.open import ArrayLike, open_array, target_of
from gpuload.formats.zarr import ome
from gpuload.storage import pairing, paths, patterns
from gpuload.storage.location import UNFINISHED, Location, unfinished

# Of a longer list only the first is looked at, to tell whether it lists plates or single images.
_LIST_EXAMINED = 32

ImagesLike = ArrayLike | Sequence[ArrayLike]  # a dict of them is among the mappings


class ImageRef(NamedTuple):
    """An image that has been listed, but not yet opened."""

    name: str
    where: Any  # a path or URL, a `Location` or an `Array`
    place: str | None = None  # the path within its plate or well
    key: str | None = None  # what a pattern's wildcards stood for
    channels: tuple[tuple[str, "ImageRef"], ...] = ()  # by name, if each has a file of its own

    @property
    def path(self) -> str | None:
        """The whole path or URL. An array in memory has none."""
        if isinstance(self.where, Location):
            return self.where.name
        is_stored = isinstance(self.where, str) or getattr(self.where, "anchor", None)
        return self.name if is_stored else None


def find_images(where: Any, options: Mapping[str, Any] | None) -> list[ImageRef]:
    """Expand lists and patterns, and then plates and wells."""
    if isinstance(where, dict) and where:
        return _by_channel({str(name): find_images(each, options) for name, each in where.items()})
    if getattr(getattr(where, "dtype", None), "kind", "f") in "OUT":  # a column of paths
        where = list(where)
    items = _expand(where)
    alone = len(items) == 1 and not isinstance(where, list | tuple)
    found: list[ImageRef] = []
    for item in items:
        single_images = bool(found) and found[0].place is None
        if single_images and len(items) > _LIST_EXAMINED:
            return items
        try:
            target = target_of(item.where, options=options)
            inside = ome.find_images(target.location) if target and target.is_group() else {}
        except ReadError:
            if not single_images:
                raise
            inside = {}  # the error comes again when this image is needed
        found += [
            ImageRef(place if alone else image.name, image, place, None if alone else item.key)
            for place, image in inside.items()
            if place
        ] or [item]
    return found


def _by_channel(found: dict[str, list[ImageRef]]) -> list[ImageRef]:
    """Pair the files of the channels. An image goes by the name of its first."""
    listings = [
        pairing.Listing(name, [ref.key for ref in refs], [ref.path for ref in refs])
        for name, refs in found.items()
    ]
    paired = [
        [(each.field, found[each.field][i]) for i in pairing.pair(listings[0], each, "files")]
        for each in listings
    ]
    return [parts[0][1]._replace(channels=parts) for parts in zip(*paired, strict=True)]


def _expand(where: Any) -> list[ImageRef]:
    """One for each item or match. Nothing is opened but array objects."""
    if isinstance(where, list | tuple):
        return [ref for item in where for ref in _expand(item)]
    if not isinstance(where, str | os.PathLike):
        target = target_of(where)
        item: Location | Array = target.location if target else open_array(where)
        return [ImageRef(item.name, item)]
    if paths.is_url(where):
        return [ImageRef(paths.without_secrets(str(where)), where)]
    path = paths.local_path(where)
    if not os.path.exists(path):
        matches = patterns.expand(where)
        if not matches or os.path.isdir(matches[0].path):  # they may be zarr stores
            _check_finished(Path(where))
        if matches:
            return [ImageRef(match.path, match.path, key=match.key) for match in matches]
        target_of(path)  # it raises, unless the path leads into a file
    return [ImageRef(path, path)]


def _check_finished(pattern: Path) -> None:
    """A pattern must not pass over a result that a killed `gl.stitch` has left missing."""
    before, after = UNFINISHED.split("{}")
    for part in (pattern, *pattern.parents):
        if part.name and patterns.is_pattern(str(part)):
            for match in patterns.expand(part.with_name(UNFINISHED.format(part.name))):
                folder, marker = os.path.split(match.path)
                path = os.path.join(folder, marker.removeprefix(before).removesuffix(after))
                if not os.path.exists(path):
                    raise unfinished(path)
