"""Write real stores with zarr-python, and read the expected values with it."""

import os
import time
import warnings
import zipfile

import numcodecs
import numpy as np
import zarr
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)

import gpuload as gl


def blosc(cname="zstd", shuffle="bitshuffle", blocksize=512, **options):
    return BloscCodec(cname=cname, shuffle=shuffle, blocksize=blocksize, **options)


def v2(compressor, **options):
    return {"zarr_format": 2, "compressors": compressor, **options}


# Arguments for `write`, for each layout that every route decodes.
LAYOUTS = {
    "raw": {"compressors": None},
    "zstd": {"compressors": ZstdCodec(level=3)},
    "zstd-checksum": {"compressors": ZstdCodec(checksum=True)},
    "gzip": {"compressors": GzipCodec()},
    "zlib": v2(numcodecs.Zlib()),
    "lz4": v2(numcodecs.LZ4()),
    "blosc-zstd-bitshuffle": {"compressors": blosc()},
    "blosc-zstd-shuffle": {"compressors": blosc(shuffle="shuffle")},
    "blosc-lz4": v2(numcodecs.Blosc("lz4")),
    "blosc-zlib": {"compressors": blosc("zlib", "shuffle")},
    "blosc-stored": {"compressors": blosc(clevel=0)},
    "raw-crc32c": {"compressors": Crc32cCodec()},
    "zstd-crc32c": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "blosc-crc32c": {"compressors": [blosc(), Crc32cCodec()]},
    "big-endian": {"compressors": blosc(), "serializer": BytesCodec(endian="big")},
    "fortran": v2(numcodecs.Zstd(), order="F"),
    "transposed": {"compressors": blosc(), "filters": TransposeCodec(order=(2, 0, 1))},
    "sharded-raw": {"compressors": None, "shards": (8, 32, 48)},
    "sharded-zstd": {"shards": (8, 32, 48)},
    "sharded-blosc": {
        "compressors": blosc(),
        "shards": {"shape": (8, 32, 48), "index_location": "start"},
    },
}
SHAPE, CHUNKS = (9, 37, 53), (4, 16, 24)


def values(shape=SHAPE, dtype="uint16", seed=0):
    """Half compressible and half not, so that blosc stores some of its streams as they are."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    data = rng.poisson(20, shape).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu" and data.ndim:
        noise = data.reshape(-1)[data.size // 2 :]
        noise[:] = np.frombuffer(rng.bytes(noise.nbytes), dtype)
    return data


def write(path, data=None, chunks=CHUNKS, **options):
    data = values() if data is None else data
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        array = zarr.create_array(
            path, shape=data.shape, dtype=data.dtype, chunks=chunks, overwrite=True, **options
        )
        array[...] = data
    return array


def random_origins(full, shape, count=6, seed=0):
    return np.random.default_rng(seed).integers(
        np.subtract(full, shape) + 1, size=(count, len(full))
    )


def windows(array, origins, shape):
    return np.stack([array[tuple(map(slice, o, np.add(o, shape)))] for o in np.array(origins)])


def read(array, origins, shape, **options):
    return gl.read(array, origins, shape, **options).cpu().numpy()


def assert_same_bytes(actual, expected):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(actual, expected)
    assert actual.tobytes() == expected.astype(actual.dtype).tobytes()


def write_image(path, data, axes="tczyx", channels=(), labels=None, zarr_format=3):
    """An OME-Zarr image. `data` is an array or {scale: array}; `labels` is {name: (data, axes)}."""
    levels = data if isinstance(data, dict) else {1.0: data}
    datasets = [
        {
            "path": str(i),
            "coordinateTransformations": [
                {"type": "scale", "scale": [s if a in "yx" else 1 for a in axes]}
            ],
        }
        for i, s in enumerate(levels)
    ]
    ome = {"multiscales": [{"axes": [{"name": a} for a in axes], "datasets": datasets}]}
    ome["omero"] = {"channels": [{"label": name} for name in channels]}
    _group(path, ome, zarr_format)
    for i, level in enumerate(levels.values()):
        chunks = tuple(
            min(n, 16) if a in "zyx" else 1 for a, n in zip(axes.lower(), level.shape, strict=True)
        )
        write(path / str(i), level, chunks, zarr_format=zarr_format)
    if labels:
        _group(path / "labels", {"labels": list(labels)}, zarr_format)
        for name, (label, label_axes) in labels.items():
            write_image(path / "labels" / name, label, label_axes, zarr_format=zarr_format)
    return path


def write_plate(path, wells, zarr_format=3):
    """`wells` maps a well's path to the arguments of `write_image` for its one image."""
    _group(path, {"plate": {"wells": [{"path": well} for well in wells]}}, zarr_format)
    for well, image in wells.items():
        _group(path / well, {"well": {"images": [{"path": "0"}]}}, zarr_format)
        write_image(path / well / "0", zarr_format=zarr_format, **image)
    return path


def _group(path, ome, zarr_format):
    zarr.create_group(
        path, zarr_format=zarr_format, attributes={"ome": ome} if zarr_format == 3 else ome
    )


def assert_reads(where, expected, key=None, **way):
    """The whole array and random windows of it are `expected`. Returns the open array."""
    array = gl.open_array(where, key)
    way = way or {"device": "cpu"}
    assert_same_bytes(read(array, [[0] * array.ndim], array.shape, **way)[0], expected)
    shape = [max(1, n // 3) for n in array.shape]
    origins = random_origins(array.shape, shape)
    assert_same_bytes(read(array, origins, shape, **way), windows(expected, origins, shape))
    return array


def zip_folder(folder, archive, method=zipfile.ZIP_STORED, prefix=""):
    with zipfile.ZipFile(archive, "w", method) as target:
        for file in sorted(folder.rglob("*")):
            target.write(file, prefix + str(file.relative_to(folder)))
    return archive


def backdate(path):
    """A server's files count as settled by the time of their last change."""
    os.utime(path, (0, time.time() - 60))


# Layouts whose codecs the planner does not know.
GENERAL = {
    "bz2": v2(numcodecs.BZ2()),
    "lzma-fortran": v2(numcodecs.LZMA(), order="F"),
    "delta-blosc": v2(numcodecs.Blosc(), filters=[numcodecs.Delta("u2")]),
    "shuffle-crc32": v2(numcodecs.CRC32(), filters=[numcodecs.Shuffle(2)]),
    "v3-filter": {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "u2"}}]},
    "two-compressors": {"compressors": [blosc(), GzipCodec(), Crc32cCodec()]},
    "sharded-two-compressors": {
        "compressors": [ZstdCodec(), blosc()],
        "shards": (8, 32, 48),
    },
    "nested-shards": {
        "serializer": ShardingCodec(chunk_shape=(2, 8, 12)),
        "compressors": None,
        "shards": (8, 32, 48),
    },
    "compressed-shard": {"serializer": ShardingCodec(chunk_shape=(2, 8, 12))},
}
