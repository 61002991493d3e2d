"""Damaged or vanished data raises `ReadError` with the file's name, on every route."""

import json
import re
import shutil

import numcodecs
import numpy as np
import pytest

import gpuload as gl
from gpuload.reading import reader
from gpuload.storage import files
from tests import stores
from tests.stores import LAYOUTS, SHAPE, assert_same_bytes, read, write

CORNER = [(0, 0, 0)], (1, 2, 2)


def first_file(root):
    return root / ("c/0/0/0" if (root / "c").exists() else "0.0.0")


def skip_on_real_nvcomp(request, way):
    if request.node.get_closest_marker("gpu") and way["route"] != "host":
        pytest.skip("this would hand nvCOMP corrupt input, for which its behaviour is undefined")


def assert_refused(array, file, way):
    """For a small window in the intact part as for a whole chunk, and in the host's own words."""
    for shape in (CORNER[1], stores.CHUNKS):
        with pytest.raises(gl.ReadError, match=re.escape(str(file))) as on_host:
            read(array, CORNER[0], shape, device="cpu")
        with pytest.raises(gl.ReadError) as here:
            read(array, CORNER[0], shape, **way)
        assert str(here.value) == str(on_host.value)


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x10
    file.write_bytes(data)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_truncated_or_empty_file(tmp_path, way, layout, request):
    if layout == "zlib":
        skip_on_real_nvcomp(request, way)
    write(tmp_path, **LAYOUTS[layout])
    file = first_file(tmp_path)
    whole = file.read_bytes()
    for kept in (len(whole) - 1, len(whole) * 3 // 4, 5, 0):
        file.write_bytes(whole[:kept])
        assert_refused(tmp_path, file, way)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "sharded" not in name])
@pytest.mark.parametrize("rows", [15, 17])
def test_chunk_that_decodes_to_another_size(tmp_path, way, layout, rows):
    write(tmp_path / "a", **LAYOUTS[layout])
    write(tmp_path / "b", chunks=(4, rows, 24), **LAYOUTS[layout])
    shutil.copy(first_file(tmp_path / "b"), first_file(tmp_path / "a"))
    assert_refused(tmp_path / "a", first_file(tmp_path / "a"), way)


@pytest.mark.parametrize(
    ("layout", "at"),
    [
        ("raw-crc32c", -9),
        ("zstd-crc32c", -9),
        ("blosc-crc32c", -9),  # in a block that the small window does not touch
        ("sharded-zstd", -9),
        ("zstd-checksum", -1),
        ("gzip", -6),
        ("zlib", -1),
    ],
)
def test_a_checksum_is_always_verified(tmp_path, way, layout, at):
    write(tmp_path, **LAYOUTS[layout])
    read(tmp_path, *CORNER, **way)  # so that the first-use check cannot be what finds it
    flip(first_file(tmp_path), at)
    assert_refused(tmp_path, first_file(tmp_path), way)


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("route", ["gds", "staged"])
@pytest.mark.parametrize("layout", ["zstd", "zstd-crc32c", "gzip", "blosc-zstd-shuffle"])
def test_nvcomp_never_sees_bad_framing_or_a_bad_crc32c(tmp_path, machine, route, layout):
    write(tmp_path, **LAYOUTS[layout])
    file = first_file(tmp_path)
    if "crc32c" in layout:
        flip(file, 12)
    elif "blosc" in layout:
        flip(file, int.from_bytes(file.read_bytes()[16:20], "little") + 2)  # a stream's length
    else:
        file.write_bytes(file.read_bytes()[:-20])
    assert_refused(tmp_path, file, {"device": "cuda", "route": route})
    assert machine.nvcomp.corrupt_streams == 0


@pytest.mark.parametrize(
    "layout", ["blosc-zstd-bitshuffle", "blosc-zlib", "blosc-lz4", "zstd", "gzip"]
)
def test_random_damage_to_framing_gives_data_or_a_read_error(tmp_path, way, layout, request):
    skip_on_real_nvcomp(request, way)
    write(tmp_path, **LAYOUTS[layout])
    array, file, rng = gl.open_array(tmp_path), first_file(tmp_path), np.random.default_rng(0)
    whole, refused = np.frombuffer(file.read_bytes(), np.uint8), 0
    for _ in range(60):
        damaged = whole.copy()
        damaged[rng.integers(60, size=2)] = rng.integers(256, size=2)
        file.write_bytes(damaged)
        try:
            result = read(array, CORNER[0], stores.CHUNKS, **way)
        except (gl.ReadError, gl.RouteError):
            refused += 1
        else:
            assert_same_bytes(result, read(array, CORNER[0], stores.CHUNKS, device="cpu"))
    assert refused > 10


def test_store_that_vanishes_never_gives_fill_values(tmp_path, way):
    write(tmp_path / "a")
    array = gl.open_array(tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "b")
    assert_refused(array, tmp_path / "a", way)


@pytest.mark.parametrize("link", ["c/0/0/0", "c/0"])
def test_dangling_link(tmp_path, way, link):
    write(tmp_path)
    (tmp_path / link).rename(tmp_path / "moved")
    (tmp_path / link).symlink_to(tmp_path / "nowhere")
    assert_refused(tmp_path, tmp_path / link, way)


def test_layouts_that_zarr_python_decodes_are_as_loud(tmp_path):
    write(tmp_path / "a", **stores.v2(numcodecs.BZ2()))
    array, file = gl.open_array(tmp_path / "a"), first_file(tmp_path / "a")
    for content in (file.read_bytes()[:-9], b""):
        file.write_bytes(content)
        assert_refused(array, file, {"device": "cpu"})
    shutil.rmtree(tmp_path / "a")
    assert_refused(array, file.parent, {"device": "cpu"})


@pytest.mark.parametrize("settled", [False, True])
@pytest.mark.parametrize("layout", ["blosc-zstd-bitshuffle", "sharded-blosc"])
def test_replaced_chunk_gives_the_new_data(tmp_path, way, layout, settled, monkeypatch):
    monkeypatch.setattr(
        files, "SETTLING_NS", -(10**9) if settled else 10**12
    )  # whether its tables are cached
    writable = write(tmp_path, **LAYOUTS[layout])
    array = gl.open_array(tmp_path)
    for seed in range(3):
        writable[...] = data = stores.values(seed=seed)
        assert_same_bytes(read(array, [(0, 0, 0)], SHAPE, **way)[0], data)


def test_chunk_replaced_between_planning_and_reading(tmp_path, way, monkeypatch):
    writable = write(tmp_path, compressors=stores.blosc())
    make_plan, new = reader.make_plan, [stores.values(seed=1)]

    def plan_then_replace(*arguments):
        plan = make_plan(*arguments)
        if new:
            writable[...] = new.pop()
        return plan

    monkeypatch.setattr(reader, "make_plan", plan_then_replace)
    assert_same_bytes(read(tmp_path, [(0, 0, 0)], SHAPE, **way)[0], stores.values(seed=1))


@pytest.mark.parametrize("chunks", [[0, 1, 1], [1, 2**20, 2**20]])
def test_impossible_chunk_shapes_are_refused(tmp_path, chunks):
    write(tmp_path, **LAYOUTS["lz4"])
    metadata = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps(metadata | {"chunks": chunks}))
    with pytest.raises(gl.ReadError, match="chunk"):
        gl.open_array(tmp_path)


def test_damaged_metadata_and_npy(tmp_path):
    write(tmp_path / "a")
    (tmp_path / "a/zarr.json").write_text("{")
    with pytest.raises(gl.ReadError, match=r"zarr\.json"):
        gl.open_array(tmp_path / "a")
    file = tmp_path / "a.npy"
    np.save(file, stores.values())
    file.write_bytes(file.read_bytes()[:-1])
    assert_refused(file, file, {"device": "cpu"})
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(gl.ReadError, match=r"a\.npy"):
        gl.open_array(file)


@pytest.mark.parametrize("checksum", [False, True])
def test_a_large_zstd_chunk_is_checked_though_only_its_start_is_decoded(tmp_path, checksum):
    data = stores.values((8, 256, 256))
    write(tmp_path / "a", data, data.shape, **stores.v2(numcodecs.Zstd(checksum=checksum)))
    stores.assert_reads(tmp_path / "a", data)
    file = first_file(tmp_path / "a")
    whole, longer = file.read_bytes(), numcodecs.Zstd().encode(np.append(data, data[0]))
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    for content in (whole[:-1], whole[: len(whole) // 2], whole * 2, longer, *[flipped] * checksum):
        file.write_bytes(content)
        assert_refused(tmp_path / "a", file, {"device": "cpu"})
