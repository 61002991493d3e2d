"""Zarr v2 and v3 arrays: which file holds a chunk, and where in that file."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from gpuload.common.lazy import lazy_property
from gpuload.errors import ReadError
from gpuload.formats.array import Array, ChunkFiles, Finder, bad_chunks
from gpuload.formats.codecs import headers
from gpuload.formats.codecs.layout import Codec, Sharding
from gpuload.formats.zarr.codecs import decode_chunk
from gpuload.formats.zarr.layout import layout_of, sharding_of
from gpuload.formats.zarr.metadata import parse_metadata
from gpuload.formats.zarr.nodes import Document, Node, read_node
from gpuload.storage.files import Extent, File, damaged, extents_in
from gpuload.storage.limits import MAX_SHARD_INDEX_BYTES
from gpuload.storage.location import Hint, LocalPath, Location

# A remote chunk up to this size is fetched whole, since a second request would take longer.
_WHOLE_BYTES = 1 << 20
_DESCRIPTIVE = ("attributes", "dimension_names", "shape")


class ZarrArray(Array):
    def __init__(self, location: Location, node: Node) -> None:
        name = location.name
        self._metadata = metadata = parse_metadata(node.metadata, name)
        described: Document = metadata.to_dict()
        dtype = metadata.dtype.to_native_dtype()
        self._sharding = sharding = sharding_of(described)
        chunks = described.get("chunks")
        if chunks is None:
            chunks = described["chunk_grid"]["configuration"]["chunk_shape"]
        if sharding is not None:
            chunks = [n // count for n, count in zip(chunks, sharding.grid, strict=True)]
            if sharding.index_nbytes > MAX_SHARD_INDEX_BYTES:
                raise ReadError(
                    f"{name} has {math.prod(sharding.grid):,} chunks in a shard, but the limit "
                    f"for a shard's index is {MAX_SHARD_INDEX_BYTES >> 20} MiB"
                )
        if len(chunks) != len(metadata.shape):
            raise bad_chunks(name, chunks)
        names = described.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS")
        super().__init__(
            name,
            tuple(metadata.shape),
            dtype,
            tuple(chunks),
            grid=sharding.grid if sharding else (),
            axes=tuple(map(str, names)) if isinstance(names, list | tuple) and all(names) else None,
            attrs=node.attributes,
            fill_value=0 if metadata.fill_value is None else metadata.fill_value,
            layout=layout_of(described, dtype, sharding),
        )
        self.declared_fill = metadata.fill_value if metadata.zarr_format == 2 else None
        self.remote, self.anchor = location.remote, node.anchor.local_path()
        self._location, self._anchor = location, node.anchor
        self._checked: Hashable | None = None  # the last version of the metadata that agreed
        # Before the field existed, some writers nested chunks in folders without saying so.
        self._may_nest = metadata.zarr_format == 2 and self.ndim > 1
        self._may_nest &= node.metadata.get("dimension_separator") is None

    @property
    def codecs(self) -> str:
        if self.layout is not None:
            return super().codecs
        stored = self._metadata.to_dict()
        return ", ".join(
            _codec_names(
                [
                    *(stored.get("filters") or ()),
                    stored.get("compressor"),
                    *stored.get("codecs", ()),
                ]
            )
        )

    def finder(self, *, sparing: bool = False) -> Finder:
        root = self._location.pinned()
        # An absent chunk means the fill value only if the array is still there afterwards.
        recheck: Callable[[], None] = self._check_metadata
        if self.remote:  # each check is a round trip
            recheck = functools.cache(recheck)
        else:
            self._check_metadata()
        hint, sharding = self._hint(sparing), self._sharding

        def find(index: tuple[int, ...], slots: list[int]) -> list[Extent | None]:
            key = self._metadata.encode_chunk_key(index)
            extent = (place := root.child(key)).find(hint)
            if extent is None and self._may_nest:
                extent = root.child(key.replace(".", "/")).find(hint)
            if extent is None:
                recheck()
                place.check_absent()
                return [None] * len(slots)
            if extent.nbytes == 0:
                raise ReadError(f"{extent.name} is empty")
            if sharding is None:
                return [extent]
            file, base, _, name = extent
            offsets, sizes = file.parsed(_read_index, *extent[1:], sharding)[slots].T
            return extents_in(itertools.repeat(file), base + offsets, sizes, itertools.repeat(name))

        return find

    def chunk_files(self) -> ChunkFiles | None:
        if not isinstance(self._location, LocalPath):
            return None
        return ChunkFiles(*self._patterns, self._sharding, self._check_metadata)

    @lazy_property
    def _patterns(self) -> tuple[str, str | None]:
        folder = self._location.name.replace("%", "%%")
        key = self._metadata.encode_chunk_key(("%d",) * self.ndim)  # type: ignore[arg-type]
        return f"{folder}/{key}", f"{folder}/{key.replace('.', '/')}" if self._may_nest else None

    def file_name(self, index: tuple[int, ...]) -> str:
        return self._location.child(self._metadata.encode_chunk_key(index)).name

    def _hint(self, sparing: bool) -> Hint:
        if (sharding := self._sharding) is not None:
            return Hint(min(sharding.index_nbytes, _WHOLE_BYTES), not sharding.index_first)
        layout = self.layout
        divisible = layout and not layout.checksum and (layout.blosc or layout.codec == Codec.RAW)
        if sparing or (divisible and self.chunk_nbytes > _WHOLE_BYTES):
            return Hint(headers.BLOSC_FIRST_READ_BYTES)
        return Hint()

    def _check_metadata(self) -> None:
        """Raise if the array has vanished, or another one has taken its place."""
        extent = self._anchor.find(Hint(1))
        version = extent and extent.file.version
        if version is not None and version == self._checked:
            return
        node = read_node(self._location)
        if node is None:
            raise ReadError(f"{self.name} is gone: it was removed or renamed after it was opened")
        now = parse_metadata(node.metadata, self.name)
        grown = all(map(operator.le, self.shape, now.shape))
        if _encoding(now) != _encoding(self._metadata) or not grown:
            raise ReadError(
                f"{self.name} was replaced by an array of another shape, type or encoding: open "
                "it again"
            )
        self._checked = version

    def read_chunk(self, extent: Extent, index: tuple[int, ...]) -> np.ndarray:
        data = extent.read()
        try:
            return decode_chunk(self._metadata, self._sharding is not None, self.chunks, data)
        except ImportError:
            raise
        except Exception as fault:  # each codec has its own exception types
            raise damaged(extent.name, f"it cannot be decoded: {fault!r}") from fault


def _codec_names(codecs: list[Any]) -> Iterator[str]:
    for codec in filter(None, codecs):
        codec = codec if isinstance(codec, dict) else codec.get_config()
        yield from _codec_names(codec.get("configuration", {}).get("codecs", []))
        yield codec.get("name") or codec["id"]


def _encoding(metadata: Any) -> str:
    """All that decides what the stored bytes mean. It is text, so that NaN equals NaN."""
    return repr({k: v for k, v in metadata.to_dict().items() if k not in _DESCRIPTIVE})


def _read_index(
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
