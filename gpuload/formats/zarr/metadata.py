"""Check an array's metadata, normalize its spelling, and have zarr-python parse it."""

import re
from typing import Any

import numcodecs.errors
import zarr.errors
from zarr.core.array import parse_array_metadata

from gpuload.common.optional import require
from gpuload.errors import ReadError
from gpuload.formats.array import bad_chunks, check_dtype
from gpuload.formats.codecs.layout import axis_order
from gpuload.formats.zarr.nodes import Document
from gpuload.storage.limits import MAX_SHARD_DEPTH

_V2_FIELDS = {"zarr_format", "shape", "chunks", "dtype", "compressor", "filters", "fill_value"}
_V2_FIELDS |= {"order", "dimension_separator"}
_INDEX_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_PACKAGES = {"pcodec": "pcodec", "zfpy": "zfpy", "msgpack2": "msgpack"}  # by codec
_UNKNOWN_CODEC = (numcodecs.errors.UnknownCodecError, zarr.errors.UnknownCodecError)


def parse_metadata(document: Document, name: str) -> Any:
    """zarr's `ArrayV2Metadata` or `ArrayV3Metadata`, with no attributes."""
    normalize = _normalize_v3 if "node_type" in document else _normalize_v2
    try:
        metadata = parse_array_metadata(normalize(document, name) | {"attributes": {}})
    except (ReadError, ImportError):
        raise
    except Exception as error:
        hint = ". Install the package that provides it" if isinstance(error, _UNKNOWN_CODEC) else ""
        raise ReadError(f"the metadata of {name} cannot be used: {error!r}{hint}") from error
    check_dtype(name, metadata.dtype.to_native_dtype())
    return metadata


def _check_codec(codec: str, name: str) -> None:
    codec = codec.removeprefix("numcodecs.")
    if "pickle" in codec.lower():
        raise ReadError(f"{name} uses the codec {codec!r}, and pickled data is never loaded")
    if codec in _PACKAGES:
        require(_PACKAGES[codec], f"decode the codec {codec!r} of {name}")
    elif codec.startswith("imagecodecs_") and codec not in numcodecs.registry.codec_registry:
        module = require("imagecodecs.numcodecs", f"decode the codec {codec!r} of {name}")
        module.register_codecs(codecs=[codec], verbose=False)


def _check_chunks(chunks: Any, name: str) -> None:
    if min(chunks, default=1) < 1:
        raise bad_chunks(name, chunks)


def _normalize_v2(document: Document, name: str) -> Document:
    for codec in filter(None, [document.get("compressor"), *(document.get("filters") or ())]):
        _check_codec(codec["id"], name)
    _check_chunks(document["chunks"], name)
    fill = document.get("fill_value")
    if isinstance(fill, str) and re.fullmatch(r"-?\d+(\.\d*)?", fill):  # bioformats2raw wrote "0"
        fill = float(fill) if "." in fill else int(fill)
    dtype = document["dtype"]
    if isinstance(dtype, str) and re.fullmatch(r"[<>][iub]1", dtype):  # as NCZarr writes them
        dtype = f"|{dtype[1:]}"
    return {key: document[key] for key in _V2_FIELDS if key in document} | {
        "dtype": dtype,
        "fill_value": fill,
        "compressor": document.get("compressor"),
        "filters": document.get("filters") or None,
        "dimension_separator": document.get("dimension_separator") or ".",
    }


def _normalize_v3(document: Document, name: str) -> Document:
    if document.get("storage_transformers"):
        raise ReadError(f"{name} uses storage transformers, which cannot be read")
    if (grid := _named(document["chunk_grid"])["name"]) != "regular":
        raise ReadError(
            f"{name} has a {grid!r} chunk grid, and only regular ones can be read: rewrite it with "
            "chunks of one shape"
        )
    _check_chunks(document["chunk_grid"]["configuration"].get("chunk_shape", ()), name)
    return {key: value for key, value in document.items() if not _is_optional(value)} | {
        "chunk_key_encoding": _named(document["chunk_key_encoding"]),
        "codecs": _normalize_codecs(document["codecs"], len(document["shape"]), name, depth=0),
    }


def _is_optional(extension: Any) -> bool:
    return isinstance(extension, dict) and extension.get("must_understand") is False


def _named(value: Any) -> Document:
    return {"name": value} if isinstance(value, str) else dict(value)


def _normalize_codecs(codecs: Any, ndim: int, name: str, depth: int) -> list[Document]:
    """Write out the short and the early spellings, which tensorstore accepts and zarr does not."""
    if depth > MAX_SHARD_DEPTH:
        raise ReadError(f"{name} nests shards deeper than the limit of {MAX_SHARD_DEPTH} levels")
    result: list[Document] = []
    for codec in map(_named, codecs):
        _check_codec(codec["name"], name)
        options = dict(codec.get("configuration") or {})
        if codec["name"] == "transpose" and options["order"] in ("C", "F"):
            options["order"] = list(axis_order(ndim, options["order"] == "F"))
        elif codec["name"] == "sharding_indexed":
            _check_chunks(options["chunk_shape"], name)
            options.setdefault("index_codecs", _INDEX_CODECS)
            while result and result[-1]["name"] == "transpose":
                options = _transpose_inside(options, list(result.pop()["configuration"]["order"]))
            for key, axes in (("codecs", ndim), ("index_codecs", ndim + 1)):
                options[key] = _normalize_codecs(options[key], axes, name, depth + 1)
        result.append(codec | {"configuration": options})
    return result


def _transpose_inside(sharding: Document, order: list[int]) -> Document:
    """A transposed shard is a shard of transposed chunks, which can be read one by one."""

    def transpose(axes: list[int]) -> Document:
        return {"name": "transpose", "configuration": {"order": axes}}

    return sharding | {
        "chunk_shape": [sharding["chunk_shape"][order.index(axis)] for axis in range(len(order))],
        "codecs": [transpose(order), *sharding["codecs"]],
        "index_codecs": [transpose([*order, len(order)]), *sharding["index_codecs"]],
    }
