"""Translate zarr metadata into a `Layout`, where the reader has the codecs."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuload.formats.codecs.layout import Codec, Layout, Sharding, axis_order
from gpuload.formats.zarr.nodes import Document

_CODECS = {"zstd": Codec.ZSTD, "lz4": Codec.LZ4, "zlib": Codec.ZLIB, "gzip": Codec.GZIP}
_BLOSC_CODECS = {"zstd": Codec.ZSTD, "lz4": Codec.LZ4, "lz4hc": Codec.LZ4, "zlib": Codec.ZLIB}
_SHUFFLES = {0: "noshuffle", 1: "shuffle", 2: "bitshuffle", -1: "autoshuffle"}

Chain = list[tuple[str, Document]]  # each codec's name and options, in the order of encoding


def sharding_of(metadata: Document) -> Sharding | None:
    """How chunks can be found within a file. With None, a file is decoded as one chunk."""
    chain = _chain(metadata.get("codecs") or ())
    if [name for name, _ in chain] != ["sharding_indexed"]:
        return None
    _, options = chain[0]
    shard = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    index = _v3_layout(_chain(options["index_codecs"]), np.dtype("<i8"), len(shard) + 1)
    if index is None or index.codec != Codec.RAW:
        return None
    grid = tuple(n // step for n, step in zip(shard, options["chunk_shape"], strict=True))
    index_first = _text(options.get("index_location", "end")) == "start"
    return Sharding(grid, index_first, index.checksum, index.stored_dtype.str, index.order)


def layout_of(metadata: Document, dtype: np.dtype, sharding: Sharding | None) -> Layout | None:
    """The layout that `metadata` describes, or None if the reader cannot decode it."""
    ndim = len(metadata["shape"])
    if metadata["zarr_format"] == 2:
        if metadata.get("filters"):
            return None
        raw = Layout(dtype, axis_order(ndim, metadata["order"] == "F"), Codec.RAW)
        compressor = metadata.get("compressor")
        return _compressed(raw, compressor["id"], compressor) if compressor else raw
    codecs = metadata["codecs"][0]["configuration"]["codecs"] if sharding else metadata["codecs"]
    layout = _v3_layout(_chain(codecs), dtype, ndim)
    return layout and replace(layout, sharding=sharding)


def _chain(codecs: Any) -> Chain:
    return [(c["name"].removeprefix("numcodecs."), c.get("configuration") or {}) for c in codecs]


def _text(value: Any) -> Any:
    return getattr(value, "value", value)  # some zarr versions leave enums in their dicts


def _v3_layout(chain: Chain, dtype: np.dtype, ndim: int) -> Layout | None:
    """The reader knows any transposes, then "bytes", at most one compressor, and a crc32c."""
    order = axis_order(ndim)
    name, options = chain.pop(0)
    while name == "transpose":
        order = tuple(order[axis] for axis in options["order"])
        name, options = chain.pop(0)
    # numcodecs' crc32c can be told to come first; zarr's own has no options.
    checksum = bool(chain) and chain[-1] in (("crc32c", {}), ("crc32c", {"location": "end"}))
    compressors = chain[:-1] if checksum else chain
    if name != "bytes" or len(compressors) > 1:
        return None
    stored_dtype = dtype.newbyteorder(">" if _text(options.get("endian")) == "big" else "<")
    raw = Layout(stored_dtype, order, Codec.RAW, checksum=checksum)
    return _compressed(raw, *compressors[0]) if compressors else raw


def _compressed(raw: Layout, name: str, options: Document) -> Layout | None:
    if name == "blosc":
        codec = _BLOSC_CODECS.get(_text(options.get("cname", "lz4")), Codec.OTHER)
        shuffle = _text(options.get("shuffle", ""))
        return replace(raw, codec=codec, blosc=True, shuffle=_SHUFFLES.get(shuffle, shuffle))
    return replace(raw, codec=_CODECS[name]) if name in _CODECS else None
