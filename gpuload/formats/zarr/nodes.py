"""The metadata of zarr arrays and groups, from their own files or from a consolidated one."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuload.errors import ReadError
from gpuload.storage.files import File
from gpuload.storage.limits import MAX_JSON_DEPTH, MAX_METADATA_BYTES
from gpuload.storage.location import Hint, Location

Document = dict[str, Any]
_HINT = Hint(1 << 20)
_LEVELS_SEARCHED = 8  # above a node, for consolidated metadata
_PARSED_BYTES_PER_BYTE = 8


class Node(NamedTuple):
    kind: str  # "array" or "group"
    metadata: Document  # with "attributes" in either version
    anchor: Location  # the file that it came from

    @property
    def attributes(self) -> Document:
        found = self.metadata.get("attributes")
        return found if isinstance(found, dict) else {}


def read_json(location: Location, *, cached: bool = False) -> Document | None:
    """A metadata file's content, or None if there is no such file."""
    extent = location.find(_HINT)
    if extent is None:
        return None
    if extent.nbytes > MAX_METADATA_BYTES:
        raise ReadError(
            f"{extent.name} has {extent.nbytes:,} bytes, but the limit for metadata is "
            f"{MAX_METADATA_BYTES >> 20} MiB"
        )
    return extent.file.parsed(_parse, *extent[1:]) if cached else _parse(*extent)[0]


def _parse(file: File, offset: int, nbytes: int, name: str) -> tuple[Document, int]:
    text = file.read(offset, nbytes).tobytes()
    try:
        content = json.loads(text)
        deep = text.count(b"{") + text.count(b"[") > MAX_JSON_DEPTH and _too_deep(content)
    except RecursionError:
        deep = True
    except ValueError as error:
        raise ReadError(f"{name} is not valid JSON: {error}") from error
    if deep:
        raise ReadError(f"{name} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    if not isinstance(content, dict):
        raise ReadError(f"{name} must hold a JSON object, not a {type(content).__name__}")
    return content, nbytes * _PARSED_BYTES_PER_BYTE


def _too_deep(content: Any) -> bool:
    level = [content] if isinstance(content, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        members = (m for each in level for m in (each.values() if type(each) is dict else each))
        level = [member for member in members if type(member) in (dict, list)]
    return bool(level)


def read_node(location: Location) -> Node | None:
    """The array or group at a place.

    Its own files come first, since consolidated metadata goes stale when a store is edited.
    """
    refusal = None
    for attempt in (_own_v3, _own_v2, _consolidated):
        try:
            if (node := attempt(location)) is not None:
                return node
        except ReadError as error:
            # A bucket that cannot be listed answers 403 for a file that it does not have.
            if "HTTP 403" not in str(error):
                raise
            refusal = refusal or error
    if refusal is not None:
        raise refusal
    return None


def _v3(metadata: Any, anchor: Location) -> Node:
    if not isinstance(metadata, dict) or metadata.get("node_type") not in ("array", "group"):
        raise ReadError(f"{anchor.name} does not say whether it is an array or a group")
    return Node(metadata["node_type"], metadata, anchor)


def _own_v3(location: Location) -> Node | None:
    metadata = read_json(anchor := location.child("zarr.json"))
    return None if metadata is None else _v3(metadata, anchor)


def _optional(location: Location) -> Document | None:
    try:
        return read_json(location)
    except ReadError as error:
        if "HTTP 403" not in str(error):
            raise
        return None


def _own_v2(location: Location) -> Node | None:
    array, attributes = (_optional(location.child(name)) for name in (".zarray", ".zattrs"))
    metadata = (array or {}) | {"attributes": attributes or {}}
    if array is not None:
        return Node("array", metadata, location.child(".zarray"))
    if attributes is None and read_json(location.child(".zgroup")) is None:
        return None
    return Node("group", metadata, location.child(".zgroup"))


def _listings(location: Location) -> Iterator[tuple[Document, str, Location]]:
    """Consolidated files at or above a place: their entries, the place's prefix, and the file."""
    above: Location | None = location
    for _ in range(_LEVELS_SEARCHED):
        if above is None:
            return
        prefix = location.name[len(above.name) :].replace("\\", "/").strip("/")
        for name in (".zmetadata", "zarr.json"):
            try:
                content = read_json(anchor := above.child(name), cached=True) or {}
            except ReadError:  # it may belong to something else altogether
                continue
            holder = content.get("consolidated_metadata") or content
            if isinstance(holder, dict) and isinstance(holder.get("metadata"), dict):
                yield holder["metadata"], prefix, anchor
        above = above.parent()


def _consolidated(location: Location) -> Node | None:
    for entries, prefix, anchor in _listings(location):
        if anchor.name.endswith("zarr.json"):
            if prefix in entries:
                return _v3(entries[prefix], anchor)
            continue
        array, group, attributes = (
            entries.get(f"{prefix}/{name}".lstrip("/"))
            for name in (".zarray", ".zgroup", ".zattrs")
        )
        if isinstance(array, dict) or group is not None:
            kind, metadata = ("array", array) if isinstance(array, dict) else ("group", {})
            return Node(kind, metadata | {"attributes": attributes or {}}, anchor)
    return None


def members(location: Location) -> list[str]:
    """The names in a group: by listing or, on a web server, from consolidated metadata."""
    names = location.children()
    if names is None or ".zmetadata" in names:
        for entries, prefix, _ in _listings(location):
            start = f"{prefix}/".lstrip("/")
            below = {
                key[len(start) :].partition("/")[0] for key in entries if key.startswith(start)
            }
            names = sorted(below.union(names or ()))
            break
    return [name for name in names or () if not name.startswith(".") and name != "zarr.json"]
