"""Translate zarr metadata into a `Layout`, where the planner knows the codecs."""

import dataclasses
from typing import Any

import numpy as np

from gpuload.formats.codecs.layout import Codec, Layout, Sharding

_PLAIN = {"zstd": Codec.ZSTD, "lz4": Codec.LZ4, "zlib": Codec.ZLIB, "gzip": Codec.GZIP}
_IN_BLOSC = {"zstd": Codec.ZSTD, "lz4": Codec.LZ4, "lz4hc": Codec.LZ4, "zlib": Codec.ZLIB}
_SHUFFLES = {0: "noshuffle", 1: "shuffle", 2: "bitshuffle", -1: "autoshuffle"}

Step = tuple[str, dict[str, Any]]


def sharding_of(metadata: dict[str, Any]) -> Sharding | None:
    """How chunks can be found within a file. With None, a file is decoded as one chunk."""
    steps = _steps(metadata.get("codecs") or ())
    if [name for name, _ in steps] != ["sharding_indexed"]:
        return None
    options = steps[0][1]
    shard = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    index = _chunk_layout(_steps(options["index_codecs"]), np.dtype("<i8"), len(shard) + 1)
    if index is None or index.codec != Codec.RAW:
        return None
    grid = tuple(s // c for s, c in zip(shard, options["chunk_shape"], strict=True))
    first = _text(options.get("index_location", "end")) == "start"
    return Sharding(grid, first, index.checksum, index.stored_dtype.str, index.order)


def layout_of(
    metadata: dict[str, Any], dtype: np.dtype, sharding: Sharding | None
) -> Layout | None:
    """The layout that `metadata` describes, or None if the planner cannot decode it."""
    ndim = len(metadata["shape"])
    if metadata["zarr_format"] == 2:
        if metadata.get("filters"):
            return None
        order = tuple(range(ndim))[:: -1 if metadata["order"] == "F" else 1]
        compressor = metadata.get("compressor")
        steps = [(compressor["id"], compressor)] if compressor else []
        return _with_compression(Layout(dtype, order, Codec.RAW), steps)
    steps = _steps(metadata["codecs"])
    layout = _chunk_layout(_steps(steps[0][1]["codecs"]) if sharding else steps, dtype, ndim)
    return layout and dataclasses.replace(layout, sharding=sharding)


def _steps(codecs: Any) -> list[Step]:
    return [(c["name"].removeprefix("numcodecs."), c.get("configuration") or {}) for c in codecs]


def _text(value: Any) -> Any:
    return getattr(value, "value", value)  # some zarr versions leave enums in their dicts


def _chunk_layout(steps: list[Step], dtype: np.dtype, ndim: int) -> Layout | None:
    order = tuple(range(ndim))
    while steps[0][0] == "transpose":
        order = tuple(order[axis] for axis in steps[0][1]["order"])
        steps = steps[1:]
    name, options = steps[0]
    if name != "bytes":
        return None
    stored = dtype.newbyteorder(">" if _text(options.get("endian")) == "big" else "<")
    # numcodecs' crc32c can be told to come first; zarr's own has no options.
    checksum = steps[-1] in (("crc32c", {}), ("crc32c", {"location": "end"}))
    layout = Layout(stored, order, Codec.RAW, checksum=checksum)
    return _with_compression(layout, steps[1 : len(steps) - checksum])


def _with_compression(layout: Layout, steps: list[Step]) -> Layout | None:
    if not steps:
        return layout
    if len(steps) > 1:
        return None
    name, options = steps[0]
    if name == "blosc":
        codec = _IN_BLOSC.get(_text(options.get("cname", "lz4")), Codec.OTHER)
        shuffle = _text(options.get("shuffle", ""))
        return dataclasses.replace(
            layout, codec=codec, blosc=True, shuffle=_SHUFFLES.get(shuffle, shuffle)
        )
    return dataclasses.replace(layout, codec=_PLAIN[name]) if name in _PLAIN else None
