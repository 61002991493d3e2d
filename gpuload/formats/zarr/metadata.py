"""Vet an array's metadata, and have zarr-python parse it."""

import re
from typing import Any

import numcodecs
from zarr.core.array import parse_array_metadata

from gpuload.common.optional import require
from gpuload.errors import ReadError
from gpuload.formats.array import bad_chunks, check_dtype
from gpuload.formats.zarr.nodes import Document
from gpuload.storage.limits import MAX_SHARD_DEPTH

_V2_FIELDS = {"zarr_format", "shape", "chunks", "dtype", "compressor", "filters", "fill_value"}
_V2_FIELDS |= {"order", "dimension_separator"}
_INDEX_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_PACKAGES = {"pcodec": "pcodec", "zfpy": "zfpy", "msgpack2": "msgpack"}


def parse_metadata(document: Document, name: str) -> Any:
    """zarr's `ArrayV2Metadata` or `ArrayV3Metadata`, with no attributes."""
    try:
        vetted = _v3(document, name) if "node_type" in document else _v2(document, name)
        metadata = parse_array_metadata(vetted | {"attributes": {}})
    except (ReadError, ImportError):
        raise
    except Exception as error:
        hint = ". Install the package that provides it" * ("UnknownCodec" in repr(error))
        raise ReadError(f"the metadata of {name} cannot be used: {error!r}{hint}") from error
    check_dtype(name, metadata.dtype.to_native_dtype())
    return metadata


def _vet_codec(codec: str, name: str) -> None:
    codec = codec.removeprefix("numcodecs.")
    if "pickle" in codec.lower():
        raise ReadError(f"{name} uses the codec {codec!r}, and pickled data is never loaded")
    if codec in _PACKAGES:
        require(_PACKAGES[codec], f"decode the codec {codec!r} of {name}")
    elif codec.startswith("imagecodecs_") and codec not in numcodecs.registry.codec_registry:
        module = require("imagecodecs.numcodecs", f"decode the codec {codec!r} of {name}")
        module.register_codecs(codecs=[codec], verbose=False)


def _vet_chunks(chunks: Any, name: str) -> None:
    if min(chunks, default=1) < 1:
        raise bad_chunks(name, chunks)


def _v2(document: Document, name: str) -> Document:
    for codec in [document.get("compressor"), *(document.get("filters") or ())]:
        if codec:
            _vet_codec(codec["id"], name)
    _vet_chunks(document["chunks"], name)
    vetted = {"compressor": None, "fill_value": None}
    vetted |= {key: value for key, value in document.items() if key in _V2_FIELDS}
    fill = vetted["fill_value"]
    if isinstance(fill, str) and re.fullmatch(r"-?\d+(\.\d*)?", fill):  # bioformats2raw wrote "0"
        vetted["fill_value"] = float(fill) if "." in fill else int(fill)  # type: ignore[assignment]
    separator = vetted.get("dimension_separator") or "."
    return vetted | {"filters": vetted.get("filters") or None, "dimension_separator": separator}


def _v3(document: Document, name: str) -> Document:
    if document.get("storage_transformers"):
        raise ReadError(f"{name} uses storage transformers, which cannot be read")
    _vet_chunks(document["chunk_grid"]["configuration"].get("chunk_shape", ()), name)
    ignorable = {
        key
        for key, value in document.items()
        if isinstance(value, dict) and value.get("must_understand") is False
    }
    vetted = {key: value for key, value in document.items() if key not in ignorable}
    vetted["chunk_key_encoding"] = _named(document["chunk_key_encoding"])
    return vetted | {"codecs": _codecs(document["codecs"], len(document["shape"]), name, 0)}


def _named(entry: Any) -> Document:
    return {"name": entry} if isinstance(entry, str) else dict(entry)


def _codecs(codecs: Any, ndim: int, name: str, depth: int) -> list[Document]:
    """The same codecs, with the short and the early spellings that tensorstore takes made full."""
    if depth > MAX_SHARD_DEPTH:
        raise ReadError(f"{name} nests shards deeper than the limit of {MAX_SHARD_DEPTH} levels")
    vetted: list[Document] = []
    for codec in map(_named, codecs):
        _vet_codec(codec["name"], name)
        options = dict(codec.get("configuration") or {})
        if codec["name"] == "transpose" and options["order"] in ("C", "F"):
            options["order"] = list(range(ndim))[:: -1 if options["order"] == "F" else 1]
        elif codec["name"] == "sharding_indexed":
            _vet_chunks(options["chunk_shape"], name)
            options.setdefault("index_codecs", _INDEX_CODECS)
            while vetted and vetted[-1]["name"] == "transpose":
                options = _transposed_within(options, list(vetted.pop()["configuration"]["order"]))
            for key, axes in (("codecs", ndim), ("index_codecs", ndim + 1)):
                options[key] = _codecs(options[key], axes, name, depth + 1)
        vetted.append(codec | {"configuration": options})
    return vetted


def _transposed_within(sharding: Document, order: list[int]) -> Document:
    """A transposed shard is a shard of transposed chunks, which can be read one by one."""

    def transpose(axes: list[int]) -> Document:
        return {"name": "transpose", "configuration": {"order": axes}}

    return sharding | {
        "chunk_shape": [sharding["chunk_shape"][order.index(axis)] for axis in range(len(order))],
        "codecs": [transpose(order), *sharding["codecs"]],
        "index_codecs": [transpose([*order, len(order)]), *sharding["index_codecs"]],
    }
