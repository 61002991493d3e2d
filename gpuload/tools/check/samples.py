"""Small stores for `gpuload check` to read when it is given none."""

from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec

_LAYOUTS: dict[str, dict[str, Any]] = {
    "raw": {"compressors": None},
    "zstd": {"compressors": [ZstdCodec(checksum=True), Crc32cCodec()], "shards": (8, 128, 128)},
    "gzip": {"compressors": GzipCodec(level=1)},
    "lz4": {"compressors": numcodecs.LZ4(), "zarr_format": 2, "order": "F"},
    "zlib": {"compressors": numcodecs.Zlib(), "zarr_format": 2},
    "blosc-lz4": {"compressors": numcodecs.Blosc("lz4"), "zarr_format": 2},
    "blosc-zlib": {"compressors": BloscCodec(cname="zlib", clevel=1, shuffle="shuffle")},
}


def write_samples(folder: Path) -> list[Path]:
    """First a volume in iohub's codec, which is the one to time, then one per other codec."""
    rng = np.random.default_rng(0)
    wave = np.sin(np.arange(1024) / 40)
    data = rng.poisson(1500 + 1200 * np.outer(wave, wave), (16, 1024, 1024)).astype(np.float32)
    codec = BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle")
    zarr.create_array(folder / "blosc-zstd", data=data, chunks=(16, 512, 512), compressors=codec)
    small = data[:12, :150, :170].astype(np.uint16)
    for name, options in _LAYOUTS.items():
        zarr.create_array(folder / name, data=small, chunks=(8, 64, 64), **options)
    return [folder / name for name in ("blosc-zstd", *_LAYOUTS)]
