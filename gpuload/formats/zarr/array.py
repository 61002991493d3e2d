"""Zarr v2 and v3 arrays: which file holds a chunk, and where in that file."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.common.lazy import lazy_property
from gpuload.errors import ReadError
from gpuload.formats.array import Array, ChunkFiles, Finder, bad_chunks, replaced
from gpuload.formats.codecs import headers
from gpuload.formats.codecs.layout import Codec, Sharding
from gpuload.formats.zarr.codecs import decode_chunk
from gpuload.formats.zarr.layout import layout_of, sharding_of
from gpuload.formats.zarr.metadata import parse_metadata
from gpuload.formats.zarr.nodes import Document, Node, read_node
from gpuload.runtime.lru import Lru
from gpuload.storage.files import Extent, File, damaged, extents_in
from gpuload.storage.limits import MAX_SHARD_INDEX_BYTES
from gpuload.storage.location import WHOLE_FILE, Hint, LocalPath, Location
from gpuload.storage.remote import KeyRefused

# A remote chunk up to this size is fetched whole, since a second request would take longer.
_WHOLE_BYTES = 1 << 20


class ZarrArray(Array):
    def __init__(self, location: Location, node: Node) -> None:
        self._metadata = metadata = parse_metadata(node.metadata, location.name)
        document: Document = metadata.to_dict()
        dtype = metadata.dtype.to_native_dtype()
        self._sharding = sharding = sharding_of(document)
        axes = document.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS")
        super().__init__(
            location.name,
            tuple(metadata.shape),
            dtype,
            _chunk_shape(document, sharding, location.name),
            grid=sharding.grid if sharding else (),
            axes=tuple(map(str, axes)) if isinstance(axes, list | tuple) and all(axes) else None,
            attrs=node.attributes,
            fill_value=0 if metadata.fill_value is None else metadata.fill_value,
            layout=layout_of(document, dtype, sharding),
        )
        is_v2 = metadata.zarr_format == 2
        self.declared_fill = metadata.fill_value if is_v2 else None
        self.remote = location.remote
        self.anchor = node.file.local_path()
        self._location = location
        self.encoding = _encoding(metadata)
        self._described = _description(metadata, node)
        # The files that show a change. A new array always has a new `.zarray`, so a server is
        # spared the second request for each batch.
        self._watched = [node.file]
        if is_v2 and not self.remote:
            self._watched.append(location.child(".zattrs"))
        self._checked: list[Any] = [node.version]  # their last versions that agreed
        # Before v2 had a field for the separator, some writers used "/" without saying so.
        undeclared = node.metadata.get("dimension_separator") is None
        self._may_nest = is_v2 and self.ndim > 1 and undeclared

    @property
    def codecs(self) -> str:
        if self.layout is not None:
            return super().codecs
        document = self._metadata.to_dict()
        v2_codecs = [*(document.get("filters") or ()), document.get("compressor")]
        return ", ".join(_codec_names(document.get("codecs") or v2_codecs))

    def finder(self, *, sparing: bool = False, known: Lru | None = None) -> Finder:
        root = self._location.pinned()
        # An absent chunk means the fill value only if the array is still there afterwards.
        recheck: Callable[[], None] = self.check_unchanged
        if self.remote:  # each check is a round trip, so the planner makes it beside the others
            recheck = functools.cache(recheck)
        else:
            self.check_unchanged()
        hint = self._hint(sparing)
        known = None if hint == WHOLE_FILE else known  # then one request finds it and fetches it

        def find(index: tuple[int, ...], slots: list[int]) -> list[Extent | None]:
            key = self._metadata.encode_chunk_key(index)
            extent = self._find_file(location := root.child(key), hint, index, known)
            if extent is None and self._may_nest:
                with contextlib.suppress(KeyRefused):  # that key is only a guess
                    extent = self._find_file(root.child(key.replace(".", "/")), hint, index, known)
            if extent is None:
                recheck()
                location.check_absent()
                return [None] * len(slots)
            if extent.nbytes == 0:
                raise ReadError(f"{extent.name} is empty")
            if self._sharding is None:
                return [extent]
            file, base, _, name = extent
            offsets, sizes = file.parsed(_read_shard_index, *extent[1:], self._sharding)[slots].T
            return extents_in(itertools.repeat(file), base + offsets, sizes, itertools.repeat(name))

        return find

    def chunk_files(self) -> ChunkFiles | None:
        if not isinstance(self._location, LocalPath):
            return None
        return ChunkFiles(*self._patterns, self._sharding, self.check_unchanged)

    @lazy_property
    def _patterns(self) -> tuple[str, str | None]:
        folder = self._location.name.replace("%", "%%")
        key = self._metadata.encode_chunk_key(("%d",) * self.ndim)  # type: ignore[arg-type]
        return f"{folder}/{key}", f"{folder}/{key.replace('.', '/')}" if self._may_nest else None

    def file_name(self, index: tuple[int, ...]) -> str:
        return self._location.child(self._metadata.encode_chunk_key(index)).name

    def _hint(self, sparing: bool) -> Hint:
        """What the first request for a remote file fetches: an index, a header, all or none."""
        if (sharding := self._sharding) is not None:
            return Hint(min(sharding.index_nbytes, _WHOLE_BYTES), from_end=not sharding.index_first)
        if sparing:
            return Hint(0)
        layout = self.layout
        divisible = layout and not layout.checksum and (layout.blosc or layout.codec == Codec.RAW)
        header_only = divisible and self.chunk_nbytes > _WHOLE_BYTES
        return Hint(headers.BLOSC_FIRST_READ_BYTES) if header_only else WHOLE_FILE

    def check_unchanged(self) -> None:
        """Raise if the array has vanished, or if its metadata is no longer what was opened."""
        extents = [file.find(Hint(1)) for file in self._watched]
        versions = [extent.file.version if extent else "absent" for extent in extents]
        if extents[0] and versions == self._checked and None not in versions:
            return
        if (node := read_node(self._location)) is None:
            raise ReadError(f"{self.name} is gone: it was removed or renamed after it was opened")
        if _description(parse_metadata(node.metadata, self.name), node) != self._described:
            raise replaced(self.name)
        if self.check_group is not None:
            self.check_group()
        self._checked = versions

    def read_chunk(self, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        data = extent.read()
        try:
            return decode_chunk(self._metadata, self._sharding is not None, self.chunks, data)
        except ImportError:
            raise
        except Exception as fault:  # each codec has its own exception types
            raise damaged(extent.name, f"it cannot be decoded: {fault!r}") from fault


def _chunk_shape(document: Document, sharding: Sharding | None, name: str) -> tuple[int, ...]:
    """For a sharded array, that of the inner chunks."""
    chunks = document.get("chunks")
    if chunks is None:
        chunks = document["chunk_grid"]["configuration"]["chunk_shape"]
    if sharding is not None:
        chunks = [n // count for n, count in zip(chunks, sharding.grid, strict=True)]
        if sharding.index_nbytes > MAX_SHARD_INDEX_BYTES:
            raise ReadError(
                f"{name} has {math.prod(sharding.grid):,} chunks in a shard, but the limit "
                f"for a shard's index is {MAX_SHARD_INDEX_BYTES >> 20} MiB"
            )
    if len(chunks) != len(document["shape"]):
        raise bad_chunks(name, chunks)
    return tuple(chunks)


def _codec_names(codecs: list[Any]) -> Iterator[str]:
    for codec in filter(None, codecs):
        codec = codec if isinstance(codec, dict) else codec.get_config()
        yield from _codec_names(codec.get("configuration", {}).get("codecs", []))
        yield codec.get("name") or codec["id"]


def _encoding(metadata: Any) -> str:
    """A digest of all that decides what the stored bytes mean. In it, NaN equals NaN."""
    descriptive = ("attributes", "dimension_names", "shape")
    return digest({k: value for k, value in metadata.to_dict().items() if k not in descriptive})


def _description(metadata: Any, node: Node) -> str:
    """A digest of all that an open array says of itself."""
    return digest(metadata.to_dict(), json.dumps(node.attributes, sort_keys=True))


def _read_shard_index(
    file: File, offset: int, nbytes: int, name: str, sharding: Sharding
) -> tuple[np.ndarray, int]:
    size = sharding.index_nbytes
    if nbytes < size:
        raise damaged(name, f"its {nbytes} bytes are too few for its shard index of {size}")
    data = file.read(offset if sharding.index_first else offset + nbytes - size, size)
    try:
        return headers.parse_shard_indexes(data[None], sharding, np.array([nbytes]))[0], size
    except ValueError as fault:
        raise damaged(name, fault) from None
