"""`gl.read` gives zarr-python's bytes, on every route."""

import multiprocessing
import pickle
import warnings

import numcodecs
import numpy as np
import pytest
import torch
import zarr
from zarr.codecs import BytesCodec, GzipCodec, ShardingCodec, ZstdCodec

import gpuload as gl
from gpuload.reading import reader
from gpuload.reading.plan import planner
from gpuload.runtime.buffers import BufferPool
from tests import stores
from tests.stores import LAYOUTS, SHAPE, assert_same_bytes, random_origins, read, windows, write

WINDOW = (5, 20, 31)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_windows_equal_zarr_pythons(tmp_path, way, layout):
    array = write(tmp_path, **LAYOUTS[layout])
    origins = random_origins(SHAPE, WINDOW)
    assert gl.open_array(tmp_path).layout is not None
    assert_same_bytes(read(tmp_path, origins, WINDOW, **way), windows(array, origins, WINDOW))
    assert_same_bytes(read(tmp_path, [(0, 0, 0)], SHAPE, **way)[0], array[...])


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "float16", ">u2", ">f4", "uint32", "int64", ">f8"]
)
def test_dtypes_arrive_in_native_order(tmp_path, way, dtype):
    array = write(
        tmp_path, stores.values(dtype=dtype), **stores.v2(numcodecs.Blosc("zstd", 1, 2, 256))
    )
    origins = random_origins(SHAPE, WINDOW)
    assert gl.open_array(tmp_path).dtype.isnative
    assert_same_bytes(read(tmp_path, origins, WINDOW, **way), windows(array, origins, WINDOW))


def test_one_batch_may_mix_codecs_and_shapes(tmp_path, way):
    shapes = [(9 + i, 37, 53) for i in range(len(LAYOUTS))]
    arrays = [
        write(tmp_path / name, stores.values(shape, seed=shape[0]), **options)
        for (name, options), shape in zip(LAYOUTS.items(), shapes, strict=True)
    ]
    origins = random_origins(SHAPE, WINDOW, len(arrays))
    expected = [windows(a, [origin], WINDOW)[0] for a, origin in zip(arrays, origins, strict=True)]
    assert_same_bytes(read([tmp_path / name for name in LAYOUTS], origins, WINDOW, **way), expected)


@pytest.mark.parametrize("cname", ["lz4", "zlib", "zstd"])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
def test_blosc_frames_with_split_streams_and_a_short_last_block(tmp_path, way, cname, shuffle):
    data = stores.values((3, 333, 211), "uint32")
    array = write(tmp_path, data, data.shape, **stores.v2(numcodecs.Blosc(cname, 1, shuffle)))
    header = np.frombuffer((tmp_path / "0.0.0").read_bytes()[:16], "<u4")
    assert header[1] > header[2] and header[1] % header[2]
    for origins, shape in [([(2, 331, 5)], (1, 2, 200)), ([(0, 7, 9), (1, 300, 0)], (2, 33, 60))]:
        assert_same_bytes(read(tmp_path, origins, shape, **way), windows(array, origins, shape))


def test_blosc_blocks_in_any_order(tmp_path, way):
    array = write(tmp_path, chunks=SHAPE, compressors=stores.blosc())
    expected, file = array[...], tmp_path / "c/0/0/0"
    frame = file.read_bytes()
    count = -(-expected.nbytes // 512)
    offsets = np.frombuffer(frame, "<u4", count, 16).copy()
    blocks = np.split(np.frombuffer(frame, np.uint8), offsets)[1:]
    order = np.random.default_rng(0).permutation(count)
    offsets[order] = offsets[0] + np.cumsum([0, *[len(blocks[i]) for i in order[:-1]]])
    file.write_bytes(frame[:16] + offsets.tobytes() + b"".join(blocks[i].tobytes() for i in order))
    assert_same_bytes(array[...], expected)
    origins = random_origins(SHAPE, (2, 5, 9))
    assert_same_bytes(
        read(tmp_path, origins, (2, 5, 9), **way), windows(expected, origins, (2, 5, 9))
    )


@pytest.mark.parametrize("shards", [None, (8, 32, 48)])
def test_chunks_that_were_never_written_hold_the_fill_value(tmp_path, way, shards):
    array = zarr.create_array(
        tmp_path, shape=SHAPE, chunks=stores.CHUNKS, shards=shards, dtype="f4", fill_value=np.nan
    )
    assert np.isnan(read(tmp_path, [(0, 0, 0)], SHAPE, **way)).all()
    array[2:5, 10:20, 30:40] = 7
    assert_same_bytes(read(tmp_path, [(0, 0, 0)], SHAPE, **way)[0], array[...])


@pytest.mark.parametrize("pad", [9, "edge", "reflect", "symmetric", "wrap"])
def test_padding_equals_numpys(tmp_path, way, pad):
    data = stores.values((3, 1, 20, 30))
    write(tmp_path, data, (2, 1, 8, 16), compressors=stores.blosc())
    options = {"constant_values": pad} if pad == 9 else {"mode": pad}
    origins, shape = np.array([(-7, -1, -3, 20), (1, 0, 5, 5), (2, 3, 30, -40)]), (9, 2, 12, 17)
    expected = windows(np.pad(data, 50, **options), origins + 50, shape)
    assert_same_bytes(read(tmp_path, origins, shape, pad=pad, **way), expected)


@pytest.mark.parametrize(("dtype", "order"), [("<u2", "C"), (">f4", "C"), ("<i8", "F")])
def test_npy_is_read_by_range(tmp_path, way, dtype, order):
    data = np.asarray(stores.values(dtype=dtype), order=order)
    np.save(tmp_path / "a.npy", data)
    origins = random_origins(SHAPE, WINDOW)
    assert_same_bytes(
        read(tmp_path / "a.npy", origins, WINDOW, **way), windows(data, origins, WINDOW)
    )


def test_long_chains_of_overlapping_windows_are_cut(tmp_path, way, monkeypatch):
    monkeypatch.setattr(planner, "_COPY_BYTES", 700)
    monkeypatch.setattr(planner, "_SPAN_BYTES", 2000)
    array = write(tmp_path, chunks=SHAPE, compressors=stores.blosc())
    origins = random_origins(SHAPE, (8, 36, 53), 3)
    assert_same_bytes(
        read(tmp_path, origins, (8, 36, 53), **way), windows(array, origins, (8, 36, 53))
    )


def test_out_is_filled_and_returned(tmp_path, way):
    array = write(tmp_path)
    out = gl.read(tmp_path, [(0, 0, 0)], WINDOW, **way)
    assert gl.read(tmp_path, [(1, 2, 3)], WINDOW, out=out, **way) is out
    assert_same_bytes(out.cpu().numpy(), windows(array, [(1, 2, 3)], WINDOW))


def test_empty_and_zero_dimensional_reads(tmp_path, way):
    write(tmp_path / "a")
    assert read(tmp_path / "a", [], WINDOW, **way).shape == (0, *WINDOW)
    assert read(tmp_path / "a", [(0, 0, 0)], (1, 0, 2), **way).shape == (1, 1, 0, 2)
    write(tmp_path / "b", np.array(5, "i4"), ())
    assert read(tmp_path / "b", [(), ()], (), **way).tolist() == [5, 5]


NESTED = ShardingCodec(chunk_shape=(2, 16, 24), codecs=[ShardingCodec(chunk_shape=(1, 8, 12))])
OTHER_LAYOUTS = {
    "filter": stores.v2(numcodecs.Zstd(), filters=[numcodecs.Delta("<u2")]),
    "bz2": stores.v2(numcodecs.BZ2()),
    "blosclz": stores.v2(numcodecs.Blosc("blosclz")),
    "twice": {"compressors": [GzipCodec(), ZstdCodec()]},
    "nested-shards": {"serializer": NESTED, "compressors": None},
    "complex": {"data": stores.values() * (1 + 2j), "serializer": BytesCodec(endian="big")},
}


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_other_layouts_take_the_host_route(tmp_path, device, layout):
    write(tmp_path, **OTHER_LAYOUTS[layout])
    data = OTHER_LAYOUTS[layout].get("data", stores.values())
    origins = random_origins(SHAPE, WINDOW) - 2
    expected = windows(np.pad(data, 2, "reflect"), origins + 2, WINDOW)
    assert gl.explain_route(tmp_path, device).name == "host"
    assert_same_bytes(read(tmp_path, origins, WINDOW, device=device, pad="reflect"), expected)


def test_array_objects(tmp_path, device):
    data = stores.values()
    in_memory = write(zarr.storage.MemoryStore(), data)
    origins = random_origins(SHAPE, WINDOW)
    for source in (data, torch.from_numpy(data), in_memory, write(tmp_path, data)):
        assert_same_bytes(
            read(source, origins, WINDOW, device=device), windows(data, origins, WINDOW)
        )


def test_a_window_across_shards(tmp_path):
    write(tmp_path, np.arange(16), (2,), shards=(8,))
    assert read(tmp_path, [[3]], (8,)).tolist() == [list(range(3, 11))]


def test_open_array_describes_the_array(tmp_path):
    zarr.create_group(tmp_path).create_group("a").create_array(
        "b", shape=SHAPE, chunks=stores.CHUNKS, shards=(8, 32, 48), dtype="u2"
    )
    array = gl.open_array(str(tmp_path) + "/", key="a/b")
    assert (array.shape, array.chunks, array.dtype) == (SHAPE, stores.CHUNKS, np.uint16)


@pytest.mark.parametrize(
    ("options", "origins", "expected"),
    [
        # Rows are 1 KiB and blocks 4 KiB, so rows 6 to 13 of a plane lie in three blocks.
        ({"compressors": stores.blosc(blocksize=4096)}, [(1, 6, 100)], 2 * 3 * 4096),
        ({"compressors": stores.blosc(blocksize=4096)}, [(1, 6, 100), (1, 7, 300)], 2 * 3 * 4096),
        ({"compressors": None}, [(1, 6, 100)], 2 * (7 * 1024 + 20)),
        ({}, [(1, 6, 100), (2, 40, 0)], 4 * 64 * 1024),
    ],
)
def test_only_touched_blocks_are_decoded_and_each_once(
    tmp_path, monkeypatch, options, origins, expected
):
    data = np.random.default_rng(0).poisson(9, (4, 64, 512)).astype("u2")
    write(tmp_path, data, data.shape, **options)
    plans = []
    monkeypatch.setattr(
        reader, "make_plan", lambda *a: plans.append(planner.make_plan(*a)) or plans[0]
    )
    assert_same_bytes(
        read(tmp_path, origins, (2, 8, 10), device="cpu", pad=0), windows(data, origins, (2, 8, 10))
    )
    assert plans[0].decoded_nbytes() == expected


def test_output_memory_is_reused_only_when_nothing_refers_to_it(tmp_path):
    data = stores.values((8, 128, 128))
    array = gl.open_array(write(tmp_path, data))
    first = gl.read(array, [(0, 0, 0)], (4, 128, 128), "cpu")
    address, view = first.data_ptr(), first[0, 1].numpy()[5]
    del first
    second = gl.read(array, [(4, 0, 0)], (4, 128, 128), "cpu")
    assert second.data_ptr() != address
    assert_same_bytes(view, data[1, 5])
    del view
    assert gl.read(array, [(2, 0, 0)], (4, 128, 128), "cpu").data_ptr() == address


def test_the_pool_is_bounded():
    pool = BufferPool(max_idle_bytes=3 << 20)
    leases = [pool.take(1 << 20) for _ in range(8)]
    del leases
    assert 0 < sum(map(len, pool._idle)) <= 3 << 20


def test_arrays_survive_pickling_and_fork(tmp_path):
    expected = write(tmp_path, compressors=stores.blosc())[...]
    array = pickle.loads(pickle.dumps(gl.open_array(tmp_path)))
    assert_same_bytes(read(array, [(0, 0, 0)], SHAPE, device="cpu")[0], expected)
    with warnings.catch_warnings(), multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(read, (array, [(0, 0, 0)], SHAPE), {"device": "cpu"})
        assert_same_bytes(result.get(60)[0], expected)


def test_reading_changes_nothing_in_the_store(tmp_path, way):
    write(tmp_path)

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    before = snapshot()
    read(tmp_path, [(0, 0, 0)], SHAPE, **way)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"origins": [(5, 0, 0)]}, IndexError, r"\(5, 0, 0\).*\(9, 37, 53\).*pad="),
        ({"origins": [(0, -1, 0)]}, IndexError, "leaves"),
        ({"origins": np.full((1, 3), 2**64 - 1, np.uint64), "pad": 0}, IndexError, "beyond"),
        ({"origins": [0, 0, 0]}, ValueError, r"\(B, 3\)"),
        ({"origins": [(0.5, 0, 0)]}, TypeError, "integers"),
        ({"shape": (4, 4)}, ValueError, "2 axes.*has 3"),
        ({"shape": (4, -4, 4)}, ValueError, "negative"),
        ({"pad": -1}, ValueError, "uint16"),
        ({"pad": 0.5}, ValueError, "uint16"),
        ({"pad": "bounce"}, ValueError, "reflect"),
        ({"route": "fast"}, ValueError, "staged"),
        ({"route": "gds"}, gl.RouteError, "CUDA device"),
        ({"device": "meta"}, ValueError, "meta"),
        ({"device": "cuda:99"}, RuntimeError, "cuda:99"),
        ({"device_memory": "lots"}, ValueError, "device_memory"),
        ({"out": torch.empty(1, *WINDOW)}, ValueError, "float32.*uint16"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, error, message):
    write(tmp_path)
    with pytest.raises(error, match=message):
        gl.read(tmp_path, **{"origins": [(0, 0, 0)], "shape": WINDOW, "device": "cpu", **arguments})


def test_bad_stores_are_named(tmp_path):
    group = zarr.create_group(tmp_path / "group.zarr")
    group.create_array("raw/0", shape=(4,), dtype="u1")
    group.create_array("text", shape=(4,), dtype=str)
    with pytest.raises(FileNotFoundError, match=r"grup\.zarr.*group\.zarr"):
        gl.open_array(tmp_path / "grup.zarr")
    assert not (tmp_path / "grup.zarr").exists()
    with pytest.raises(ValueError, match=r"group\.zarr is a zarr group.*key=.*raw/0"):
        gl.open_array(tmp_path / "group.zarr")
    with pytest.raises(ValueError, match="not a zarr array"):
        gl.open_array(tmp_path)
    with pytest.raises(TypeError, match="text"):
        gl.open_array(tmp_path / "group.zarr", "text")
    with pytest.raises(TypeError, match=r"uint8.*float64"):
        gl.read([np.zeros(4, "u1"), np.zeros(4)], [[0], [0]], (2,))
    with pytest.raises(ValueError, match="2 arrays were given for 1 windows"):
        gl.read([np.zeros(4), np.zeros(4)], [[0]], (2,))
