"""Read the metadata of zarr arrays and groups, from their own files or from a consolidated one."""

import json
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from gpuload.errors import AccessDenied, ReadError
from gpuload.storage.files import File
from gpuload.storage.limits import MAX_JSON_DEPTH, MAX_METADATA_BYTES
from gpuload.storage.location import Hint, Location

Document = dict[str, Any]
_Versioned = tuple[Document | None, Hashable | None]  # with the version of its file
METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_HINT = Hint(1 << 20)
_LEVELS_SEARCHED = 8  # above a node, for consolidated metadata
_NODES_SEARCHED = 64  # below a group, for arrays to suggest
_PARSED_BYTES_PER_BYTE = 8


class Node(NamedTuple):
    kind: str  # "array" or "group"
    metadata: Document  # with "attributes" in either version
    file: Location  # that it came from
    version: Hashable | None = None  # of that file, where it is known

    @property
    def attributes(self) -> Document:
        found = self.metadata.get("attributes")
        return found if isinstance(found, dict) else {}


def read_json(location: Location, *, cached: bool = False) -> Document | None:
    """A metadata file's content, or None if there is no such file."""
    return _read_versioned(location, cached)[0]


def _read_versioned(location: Location, cached: bool = False) -> _Versioned:
    extent = location.find(_HINT)
    if extent is None:
        return None, None
    if extent.nbytes > MAX_METADATA_BYTES:
        raise ReadError(
            f"{extent.name} has {extent.nbytes:,} bytes, but the limit for metadata is "
            f"{MAX_METADATA_BYTES >> 20} MiB"
        )
    version = extent.file.version
    return extent.file.parsed(_parse, *extent[1:]) if cached else _parse(*extent)[0], version


def _parse(file: File, offset: int, nbytes: int, name: str) -> tuple[Document, int]:
    text = file.read(offset, nbytes).tobytes()
    try:
        content = json.loads(text)
        too_deep = text.count(b"{") + text.count(b"[") > MAX_JSON_DEPTH and _is_too_deep(content)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise ReadError(f"{name} is not valid JSON: {error}") from error
    if too_deep:
        raise ReadError(f"{name} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    if not isinstance(content, dict):
        raise ReadError(f"{name} must hold a JSON object, not a {type(content).__name__}")
    return content, nbytes * _PARSED_BYTES_PER_BYTE


def _is_too_deep(content: Any) -> bool:
    level = [content] if isinstance(content, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        members = (m for each in level for m in (each.values() if type(each) is dict else each))
        level = [member for member in members if type(member) in (dict, list)]
    return bool(level)


def read_node(location: Location) -> Node | None:
    """The array or group at a location. Consolidated metadata comes last, since it goes stale."""
    refusal = None
    for read in (_read_v3, _read_v2, _read_consolidated):
        try:
            if (node := read(location)) is not None:
                return node
        except AccessDenied as error:  # the file may only be absent, so try the next
            refusal = refusal or error
    if refusal is not None:
        raise refusal
    return None


def _v3_node(metadata: Any, file: Location) -> Node:
    if not isinstance(metadata, dict) or metadata.get("node_type") not in ("array", "group"):
        raise ReadError(f"{file.name} does not say whether it is an array or a group")
    return Node(metadata["node_type"], metadata, file)


def _read_v3(location: Location) -> Node | None:
    metadata, version = _read_versioned(file := location.child("zarr.json"))
    return None if metadata is None else _v3_node(metadata, file)._replace(version=version)


def _read_optional(location: Location) -> _Versioned:
    try:
        return _read_versioned(location)
    except AccessDenied:
        return None, None


def _read_v2(location: Location) -> Node | None:
    array, version = _read_optional(location.child(".zarray"))
    attributes, _ = _read_optional(location.child(".zattrs"))
    metadata = (array or {}) | {"attributes": attributes or {}}
    if array is not None:
        return Node("array", metadata, location.child(".zarray"), version)
    if attributes is None and read_json(location.child(".zgroup")) is None:
        return None
    return Node("group", metadata, location.child(".zgroup"))


def _consolidated_above(location: Location) -> Iterator[tuple[Document, str, Location]]:
    """Each consolidated file at or above a location: its content, the location's key, the file."""
    above: Location | None = location
    for _ in range(_LEVELS_SEARCHED):
        if above is None:
            return
        key = location.name[len(above.name) :].replace("\\", "/").strip("/")
        for name in (".zmetadata", "zarr.json"):
            try:
                content = read_json(file := above.child(name), cached=True) or {}
            except ReadError:  # it may belong to something else altogether
                continue
            content = content.get("consolidated_metadata") or content
            if isinstance(content, dict) and isinstance(content.get("metadata"), dict):
                yield content["metadata"], key, file
        above = above.parent()


def _read_consolidated(location: Location) -> Node | None:
    for documents, key, file in _consolidated_above(location):
        if file.name.endswith("zarr.json"):
            if key in documents:
                return _v3_node(documents[key], file)
            continue
        prefix = f"{key}/" if key else ""
        attributes = {"attributes": documents.get(f"{prefix}.zattrs") or {}}
        if isinstance(array := documents.get(f"{prefix}.zarray"), dict):
            return Node("array", array | attributes, file)
        if documents.get(f"{prefix}.zgroup") is not None:
            return Node("group", attributes, file)
    return None


def members(location: Location) -> list[str]:
    """The names in a group: by listing or, on a web server, from consolidated metadata."""
    names = location.children()
    incomplete = names is None or ".zmetadata" in names
    if incomplete and (found := next(_consolidated_above(location), None)):
        documents, key, _ = found
        prefix = f"{key}/" if key else ""
        below = [each.removeprefix(prefix) for each in documents if each.startswith(prefix)]
        names = sorted({each.partition("/")[0] for each in below}.union(names or ()))
    return [name for name in names or () if not name.startswith(".") and name != "zarr.json"]


def arrays_below(group: Location) -> Iterator[str]:
    """The keys of a group's first arrays, depth first."""
    waiting = members(group)
    for _ in range(_NODES_SEARCHED):
        if not waiting:
            return
        node = read_node(group.child(key := waiting.pop(0)))
        if node is not None and node.kind == "array":
            yield key
        elif node is not None:
            waiting[:0] = [f"{key}/{name}" for name in members(group.child(key))]
