"""Decode a whole zarr chunk whose codecs have no `Layout`, with numcodecs or zarr-python."""

from typing import Any

import numcodecs
import numpy as np
from numcodecs.compat import ensure_ndarray_like
from zarr.core.array_spec import ArrayConfig, ArraySpec
from zarr.core.buffer import cpu
from zarr.core.sync import sync

from gpuload.formats.codecs import decoders, headers

_FILTERS = [f"numcodecs.{name}" for name in ("delta", "fixedscaleoffset", "quantize", "astype")]

Chain = list[tuple[Any, ArraySpec]]  # v3 codecs in the order of encoding, each with its input


def decode_chunk(
    metadata: Any, sharded: bool, shape: tuple[int, ...], data: np.ndarray
) -> np.ndarray:
    """With `sharded`, `data` is one inner chunk. Raises whatever a codec raises."""
    if metadata.zarr_format == 2:
        for codec in filter(None, [metadata.compressor, *reversed(metadata.filters or ())]):
            blosc = isinstance(codec, numcodecs.Blosc)
            data = decoders.blosc_chunk(_bytes(data)) if blosc else codec.decode(data)
        dtype = metadata.dtype.to_native_dtype()
        return _bytes(data).view(dtype).reshape(shape, order=metadata.order)

    config = ArrayConfig.from_dict({"order": "C"})
    spec = ArraySpec(shape, metadata.dtype, metadata.fill_value, config, cpu.buffer_prototype)
    chain: Chain = []
    for codec in metadata.codecs[0].codecs if sharded else metadata.codecs:
        chain.append((codec, spec))
        spec = codec.resolve_metadata(spec)
    # The outer layers are decoded here: more strictly, and without a trip to zarr's event loop.
    while (decoded := _decode_bytes(chain[-1][0].to_dict(), data)) is not None:
        data = decoded
        chain.pop()
    result = _decode_filters(chain, data)
    if result is None:
        result = sync(_decode_with_zarr(chain, data))
    if result.shape != shape:
        raise ValueError(f"it decodes to the shape {result.shape} instead of {shape}")
    return result


def _bytes(data: Any) -> np.ndarray:
    return ensure_ndarray_like(data).reshape(-1, order="A").view(np.uint8)  # type: ignore[return-value]


def _decode_bytes(codec: dict[str, Any], data: np.ndarray) -> np.ndarray | None:
    """Undo a known compressor or checksum. None for any other codec."""
    name = codec["name"].removeprefix("numcodecs.")
    if name == "blosc":
        return decoders.blosc_chunk(data)
    if codec["name"] == "crc32c":
        headers.check_crc32c(data)
        return data[:-4]
    if name in ("zstd", "gzip", "zlib", "lz4", "bz2"):
        return _bytes(numcodecs.get_codec({"id": name}).decode(data))
    return None


def _decode_filters(chain: Chain, data: np.ndarray) -> np.ndarray | None:
    """Decode raw values under filters that keep the shape. None for any other chain."""
    *filters, serializer = [codec.to_dict() for codec, _ in chain]
    if serializer["name"] != "bytes" or any(each["name"] not in _FILTERS for each in filters):
        return None
    _, spec = chain[-1]
    big_endian = serializer.get("configuration", {}).get("endian") == "big"
    result = data.view(spec.dtype.to_native_dtype().newbyteorder(">" if big_endian else "<"))
    for each in reversed(filters):
        codec = {**each["configuration"], "id": each["name"].removeprefix("numcodecs.")}
        result = numcodecs.get_codec(codec).decode(result)
    return result.reshape(spec.shape)


async def _decode_with_zarr(chain: Chain, data: np.ndarray) -> np.ndarray:
    value: Any = cpu.Buffer.from_array_like(data.view("B"))
    for codec, spec in reversed(chain):
        (value,) = await codec.decode([(value, spec)])
    return value.as_numpy_array()
