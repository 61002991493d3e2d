"""Zarr as its writers vary it: codecs, spellings, archives, consolidation and stores."""

import json
import pickle
import sys
import zipfile

import numpy as np
import pytest
import tensorstore as ts
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec, TransposeCodec
from zarr.storage import MemoryStore, ZipStore

import gpuload as gl
from tests import stores
from tests.stores import GENERAL, LAYOUTS, SHAPE, assert_reads, values, write, zip_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore:Duplicate name")


@pytest.mark.parametrize("layout", GENERAL)
def test_codecs_that_the_planner_lacks_are_right_and_as_loud(tmp_path, layout):
    try:
        write(tmp_path, **GENERAL[layout])
    except NotImplementedError:
        pytest.skip(f"zarr {zarr.__version__} cannot write this")
    array = pickle.loads(pickle.dumps(assert_reads(tmp_path, values())))
    assert array.layout is None
    file = tmp_path / ("c/0/0/0" if (tmp_path / "c").exists() else "0.0.0")
    whole = file.read_bytes()
    for kept in (len(whole) - 1, len(whole) // 2, 0):
        file.write_bytes(whole[:kept])
        with pytest.raises(gl.ReadError, match=str(file)):
            gl.read(array, [(0, 0, 0)], (1, 1, 1), "cpu")


def codec(name, **options):
    return {"name": name, "configuration": options}


def shards(codecs, chunks=(2, 8, 12), **options):
    return codec("sharding_indexed", chunk_shape=chunks, codecs=codecs, **options)


LITTLE, BIG = codec("bytes", endian="little"), codec("bytes", endian="big")
SNAPPY = {"cname": "snappy", "clevel": 5, "blocksize": 0}
TENSORSTORE = {
    "snappy": [LITTLE, codec("blosc", **SNAPPY, shuffle="shuffle", typesize=2)],
    "snappy-bits": [LITTLE, codec("blosc", **SNAPPY, shuffle="bitshuffle", typesize=2)],
    "blosclz": [BIG, codec("blosc", cname="blosclz", shuffle="noshuffle")],
    "big-endian-index": [shards([LITTLE], index_codecs=[BIG, {"name": "crc32c"}])],
    "transposed-index": [
        shards([LITTLE], index_codecs=[codec("transpose", order=[3, 0, 2, 1]), LITTLE])
    ],
    "two-checksums": [shards([LITTLE], index_codecs=[LITTLE, *[{"name": "crc32c"}] * 2])],
    "transpose-then-shard": [codec("transpose", order=[2, 0, 1]), shards([BIG], (12, 2, 8))],
    "three-deep": [shards([shards([shards([LITTLE, codec("gzip")], (1, 4, 3))], (2, 4, 6))])],
}


@pytest.mark.parametrize("layout", TENSORSTORE)
def test_what_tensorstore_writes(tmp_path, layout):
    data = values()
    data[:4, :20] = 7
    metadata = {
        "shape": SHAPE,
        "data_type": "uint16",
        "fill_value": 7,
        "chunk_grid": codec("regular", chunk_shape=stores.CHUNKS),
        "chunk_key_encoding": codec("v2", separator="/"),
        "codecs": TENSORSTORE[layout],
    }
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/", "metadata": metadata}
    ts.open(spec, create=True).result().write(data).result()
    assert_reads(tmp_path, data)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_short_and_early_spellings(tmp_path):
    data = values(dtype="uint8")
    write(tmp_path, data, filters=TransposeCodec(order=(2, 1, 0)), compressors=Crc32cCodec())
    edit(
        tmp_path / "zarr.json",
        codecs=[codec("transpose", order="F"), "bytes", "crc32c"],
        chunk_key_encoding="default",
        extra={"must_understand": False},
    )
    assert_reads(tmp_path, data)
    edit(tmp_path / "zarr.json", extra={"must_understand": True})
    with pytest.raises(gl.ReadError, match="extra"):
        gl.open_array(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "fill", "expected"),
    [
        ("float32", "NaN", np.nan),
        ("float64", "-Infinity", -np.inf),
        ("float32", "0x3f800000", 1),
        ("complex64", [1, "Infinity"], complex(1, np.inf)),
        ("uint64", 2**64 - 1, 2**64 - 1),
        ("bool", True, True),
    ],
)
def test_fill_values(tmp_path, dtype, fill, expected):
    zarr.create_array(tmp_path, shape=(3, 4), dtype=dtype, serializer=BytesCodec(endian="big"))
    edit(tmp_path / "zarr.json", fill_value=fill)
    assert_reads(tmp_path, np.full((3, 4), expected, dtype))


@pytest.mark.parametrize("separator", "./")
def test_a_separator_that_is_not_declared(tmp_path, separator):
    encoding = {"name": "v2", "separator": separator}
    write(tmp_path, np.ones((2, 3)), (2, 3), zarr_format=2, chunk_key_encoding=encoding)
    metadata = json.loads((tmp_path / ".zarray").read_text())
    del metadata["dimension_separator"]
    (tmp_path / ".zarray").write_text(json.dumps(metadata))
    assert gl.read(tmp_path, [(0, 0)], (2, 3), "cpu").sum() == 6


@pytest.mark.parametrize("layout", ["raw", "zstd", "blosc-lz4", "sharded-blosc"])
def test_stored_zips_take_every_route(tmp_path, way, layout):
    write(tmp_path / "a/b", **LAYOUTS[layout])
    assert_reads(zip_folder(tmp_path / "a", tmp_path / "a.zip"), values(), "b", **way)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_compressed_zips(tmp_path, device, method):
    write(tmp_path / "a", **LAYOUTS["sharded-blosc"])
    archive = zip_folder(tmp_path / "a", tmp_path / "a.zip", method, "from outside.zarr/")
    for where in (archive, archive / "from outside.zarr", archive / "from outside.zarr/zarr.json"):
        assert_reads(where, values(), device=device)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_damaged_zips(tmp_path, method):
    write(tmp_path / "a", **LAYOUTS["raw"])
    archive = zip_folder(tmp_path / "a", tmp_path / "a.zip", method)
    array, whole = gl.open_array(archive), bytearray(archive.read_bytes())
    with zipfile.ZipFile(archive) as listing:
        member = listing.getinfo("c/0/0/0")
    whole[member.header_offset + member.compress_size] ^= 1  # far from the window
    for content, named in ((whole, "a.zip/c/0/0/0"), (whole[:-200], "a.zip"), (None, "a.zip")):
        archive.write_bytes(content) if content else archive.unlink()
        with pytest.raises(gl.ReadError, match=named):
            gl.read(array, [(0, 0, 0)], (1, 1, 1), "cpu")


def test_an_open_array_on_any_store(tmp_path):
    assert_reads(write(MemoryStore(), **LAYOUTS["sharded-blosc"]), values())
    assert_reads(write(MemoryStore(), **GENERAL["bz2"]), values())
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        array = zarr.create_array(store, name="a", data=values(seed=1), chunks=stores.CHUNKS)
        array[...] = values()  # a second member of each name
        assert_reads(array, values())
    group = zarr.open_group(ZipStore(tmp_path / "a.zip", mode="r"), mode="r", zarr_format=3)
    assert assert_reads(group, values(), "a").anchor == str(tmp_path / "a.zip")


def test_an_empty_shard_in_any_store_is_damage():
    array = write(MemoryStore(content := {}), **LAYOUTS["sharded-zstd"])
    content["c/0/0/0"] = content["c/0/0/0"][:0]
    with pytest.raises(gl.ReadError, match="c/0/0/0"):
        gl.read(array, [(0, 0, 0)], (1, 1, 1), "cpu")


@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_serves_where_a_nodes_own_is_absent(tmp_path, version):
    group = zarr.create_group(tmp_path, zarr_format=version)
    group.create_array("a/b", data=values(seed=1), chunks=(2, 9, 9))
    zarr.consolidate_metadata(tmp_path)
    group.create_array("a/b", data=values(), chunks=stores.CHUNKS, overwrite=True)
    assert_reads(tmp_path, values(), "a/b")  # the stale copy is not believed
    zarr.consolidate_metadata(tmp_path)
    (tmp_path / "a/b" / (".zarray" if version == 2 else "zarr.json")).unlink()
    (tmp_path / "a/b/.zattrs").unlink(missing_ok=True)
    assert_reads(tmp_path / "a/b", values())
    with pytest.raises(ValueError, match="'a/b'"):
        gl.open_array(tmp_path)


def test_pickles_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    write(tmp_path / "a", **LAYOUTS["lz4"])
    edit(tmp_path / "a/.zarray", compressor={"id": "pickle"})
    (tmp_path / "a/0.0.0").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Trap()))
    np.save(tmp_path / "a.npy", np.array([Trap()]))
    np.savez(tmp_path / "a.npz", np.array([Trap()]))
    for name in ("a", "a.pkl", "a.npy", "a.npz"):
        with pytest.raises((gl.ReadError, TypeError, ValueError), match="never loaded"):
            gl.open_array(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["pcodec", "zfpy"])
def test_a_missing_codec_gives_the_install_command(tmp_path, name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    write(tmp_path, **LAYOUTS["lz4"])
    edit(tmp_path / ".zarray", compressor={"id": name})
    with pytest.raises(ImportError, match=f"pip install {name}"):
        gl.open_array(tmp_path)


def test_missing_chunks_are_counted_or_refused(tmp_path):
    write(tmp_path, fill_value=9)
    (tmp_path / "c/0/0/0").unlink()
    array, window = gl.open_array(tmp_path), ([(0, 0, 0), (1, 1, 1)], (1, 2, 2), "cpu")
    assert (stores.read(array, *window[:2], device="cpu") == 9).all()
    assert array.missing_chunks == 1
    with pytest.raises(gl.ReadError, match="c/0/0/0 is absent"):
        gl.read(gl.open_array(tmp_path, missing="error"), *window)
    with pytest.raises(gl.ReadError, match="c/0/0/0 is absent"):
        gl.read(array, *window, missing="error")
    assert array.missing == "fill"
    loader = gl.Loader(gl.patches(gl.images(array, axes="zyx"), SHAPE, gl.anywhere(1)), 1)
    list(loader)
    assert loader.explain().missing_chunks == 1


def test_an_array_that_is_rewritten_another_way_is_refused(tmp_path):
    writable = write(tmp_path, compressors=None)
    array = gl.open_array(tmp_path)
    writable[...] = values(seed=1)
    assert_reads(array, values(seed=1))
    write(tmp_path, values(dtype="float16"), compressors=None)
    with pytest.raises(gl.ReadError, match="open it again"):
        gl.read(array, [(0, 0, 0)], (1, 1, 1), "cpu")


def test_limits_are_named(tmp_path):
    write(tmp_path, **LAYOUTS["sharded-raw"])
    file = tmp_path / "zarr.json"
    good = file.read_text()
    nested = [LITTLE]
    for _ in range(10):
        nested = [shards(nested)]
    for change, limit in [
        ({"codecs": nested}, "8 levels"),
        ({"attributes": json.loads('{"a":' * 150 + "1" + "}" * 150)}, "100 levels"),
        ({"chunk_grid": codec("regular", chunk_shape=[4 << 9, 16 << 9, 24 << 9])}, "256 MiB"),
        ({"chunk_grid": codec("regular", chunk_shape=[0, 16, 24])}, "16 GiB"),
        ({"shape": [2**40, 2**40, 1]}, "limits"),
    ]:
        file.write_text(json.dumps(json.loads(good) | change))
        with pytest.raises(gl.ReadError, match=limit):
            gl.open_array(tmp_path)
    file.write_text("[" * 1_000_000)
    with pytest.raises(gl.ReadError, match="100 levels"):
        gl.open_array(tmp_path)
    with file.open("wb") as sparse:
        sparse.truncate(1 << 34)
    with pytest.raises(gl.ReadError, match="256 MiB"):
        gl.open_array(tmp_path)


def test_a_chunk_of_one_gibibyte_is_read_by_rows(tmp_path):
    zarr.create_array(
        tmp_path, shape=(2**15,) * 2, chunks=(2**15,) * 2, dtype="u1", compressors=None
    )
    (tmp_path / "c/0").mkdir(parents=True)
    with (tmp_path / "c/0/0").open("wb") as sparse:
        sparse.seek(2**30 - 1)
        sparse.write(b"\5")
    assert gl.read(tmp_path, [(2**15 - 2,) * 2], (2, 2), "cpu").tolist() == [[[0, 0], [0, 5]]]


@pytest.mark.parametrize("name", ["../secret", "0/../../secret", "/etc", "..\\secret", "file:///x"])
def test_names_in_metadata_cannot_lead_outside(tmp_path, name):
    write(tmp_path / "secret", np.ones((4, 4)), (4, 4))
    ome = {"multiscales": [{"axes": ["y", "x"], "datasets": [{"path": name}]}]}
    zarr.create_group(tmp_path / "image", attributes={"ome": ome})
    zarr.create_group(tmp_path / "plate", attributes={"plate": {"wells": [{"path": name}]}})
    for store in ("image", "plate"):
        with pytest.raises(gl.ReadError, match="inside"):
            gl.images(tmp_path / store)
