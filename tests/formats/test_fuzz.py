"""Whatever is done to a file's framing, a read gives data or a `ReadError`, in little memory."""

import os
import tracemalloc

import h5py
import numpy as np
import pytest
import zarr
from zarr.codecs import BytesCodec, ShardingCodec

import gpuload as gl
from tests import stores

ROUNDS = 2 * int(os.environ.get("GPULOAD_TEST_EXAMPLES", 150))
EXTREMES = [0, 1, 3, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]
DATA = stores.values(stores.CHUNKS)


def mutated(whole, region, rng):
    data = bytearray(whole)
    for _ in range(rng.integers(1, 4)):
        at, kind = int(rng.choice(region)), rng.integers(5)
        if kind < 2:
            data[at] = data[at] ^ 1 << rng.integers(8) if kind else rng.integers(256)
        elif kind < 4:
            width = 4 * int(kind - 1)
            at -= at % width
            value = EXTREMES[rng.integers(len(EXTREMES))] % 256**width
            data[at : at + width] = value.to_bytes(width, "little")
        else:
            data[at : at + 1] = rng.choice([b"9" * 12, b"-", b"(", b"'", b"1e9", b"(" * 300])
    return data


def blosc(path, **options):
    stores.write(path, DATA, compressors=stores.blosc(**options))
    return path, path / "c/0/0/0", range(80)


def joined_blocks(path):
    """Blocks that take the path on which zstd frames are joined in place."""
    stores.write(path, DATA % 9, compressors=stores.blosc(blocksize=384))
    return path, path / "c/0/0/0", range(200)


def shard_index(path):
    """With no checksum, which would catch nearly everything before the parser."""
    inner = [BytesCodec(), stores.blosc()]
    sharding = ShardingCodec(chunk_shape=(2, 8, 12), codecs=inner, index_codecs=[BytesCodec()])
    zarr.create_array(path, data=DATA, chunks=DATA.shape, serializer=sharding, compressors=None)
    size = (path / "c/0/0/0").stat().st_size
    return path, path / "c/0/0/0", range(size - 128, size)


def npy(path):
    np.save(path / "a.npy", DATA)
    return path / "a.npy", path / "a.npy", range(80)


def zip_directory(path):
    np.savez_compressed(path / "a.npz", DATA)
    size = (path / "a.npz").stat().st_size
    return path / "a.npz", path / "a.npz", [*range(60), *range(size - 77, size - 8)]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        blosc,
        lambda path: blosc(path, cname="lz4", shuffle="shuffle"),
        joined_blocks,
        shard_index,
        npy,
        zip_directory,
    ],
)
def test_parsers(tmp_path, make):
    where, file, region = make(tmp_path)
    whole, rng, refused = file.read_bytes(), np.random.default_rng(0), 0
    # A header may come to name another kind of array, or another member, and that is said so.
    faults = (gl.ReadError,) if where.is_dir() else (gl.ReadError, TypeError, ValueError, OSError)
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            file.write_bytes(mutated(whole, region, rng))
            try:
                array = gl.open_array(where)
                gl.read(array, [[0] * array.ndim], array.shape, "cpu")
            except faults as error:
                assert where.name in str(error)
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert refused > ROUNDS / 3


def test_a_flipped_bit_in_an_hdf5_superblock_does_no_harm_or_names_the_file(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = DATA
    whole = path.read_bytes()
    for byte in range(8, 96):
        path.write_bytes(whole[:byte] + bytes([whole[byte] ^ 1]) + whole[byte + 1 :])
        try:
            stores.assert_reads(f"{path}/x", DATA)
        except gl.ReadError as error:
            assert "a.h5" in str(error)
