"""What a format's own reader opens is read, or refused by the name of its feature."""

import json

import numpy as np
import pytest
import tifffile
import zarr
from numcodecs import Blosc

import gpuload as gl
from gpuload import cli
from gpuload import transforms as T
from gpuload.storage import archive
from tests import stores
from tests.stores import assert_reads, values


@pytest.mark.parametrize("level", [0, 5])
def test_spare_bytes_after_a_blosc_frame(tmp_path, way, level):
    codec = Blosc("lz4", level, blocksize=256)
    path = tmp_path / "a"
    zarr.create_array(path, data=values(), chunks=values().shape, compressors=codec, zarr_format=2)
    (chunk,) = path.glob("0*")
    chunk.write_bytes(chunk.read_bytes() + bytes(16))
    assert_reads(path, values(), **way)


@pytest.mark.parametrize("dtype", ["<i1", "<u1", ">u1"])
def test_a_byte_order_on_bytes(tmp_path, dtype):
    data = np.arange(6, dtype=dtype).reshape(2, 3)
    zarr.create_array(tmp_path, data=data, zarr_format=2)
    document = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps(document | {"dtype": dtype}))
    assert_reads(tmp_path, data)


def test_a_rectilinear_grid_is_refused_by_name(tmp_path):
    zarr.create_array(tmp_path, shape=(4,), dtype="u1")
    grid = {"name": "rectilinear", "configuration": {"chunk_shapes": [[1, 3]]}}
    document = json.loads((tmp_path / "zarr.json").read_text())
    (tmp_path / "zarr.json").write_text(json.dumps(document | {"chunk_grid": grid}))
    with pytest.raises(gl.ReadError, match="'rectilinear' chunk grid"):
        gl.open_array(tmp_path)


def test_tifffile_s_store_and_uint64(tmp_path):
    data = values()[0].astype("u8")
    tifffile.imwrite(path := tmp_path / "a.tif", data, compression="lzw", byteorder=">")
    assert_reads(path, data)
    assert_reads(zarr.open(tifffile.imread(path, aszarr=True), mode="r"), data)


def test_slices_that_differ_from_the_declared_dtype():
    class Rescaled:
        shape, dtype = (2,), np.dtype("u2")

        def __getitem__(self, window):
            return np.array([5.0, -1000.0])[window]

    assert gl.read(Rescaled(), [[0]], (1,)).tolist() == [[5]]
    with pytest.raises(TypeError, match="declares the dtype uint16"):
        gl.read(Rescaled(), [[0]], (2,))


def test_opening_a_member_does_not_list_its_archive(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", x=values(), y=[1])
    monkeypatch.setattr(archive, "_folders", lambda paths: pytest.fail("it was listed"))
    monkeypatch.setattr(archive.ZipPath, "children", lambda self: [])
    assert_reads(tmp_path / "a.npz/x", values())


def test_stored_text_does_not_steer_the_terminal(tmp_path, capsys):
    image = {"data": values((1, 1, 1, 8, 8)), "channels": ["\x1b[2Jred"]}
    stores.write_plate(tmp_path / "plate", {"A/1": image})
    assert cli.main(["info", str(tmp_path / "plate")]) == 0
    assert "\x1b" not in (shown := capsys.readouterr().out)
    assert "[2Jred" in shown


@pytest.mark.parametrize("spellings", [("edge", "border", "replicate"), ("reflect", "reflection")])
def test_reading_and_transforms_take_the_same_paddings(spellings):
    data = np.arange(12.0).reshape(3, 4)
    expected = np.pad(data, 2, spellings[0])
    for name in spellings:
        np.testing.assert_array_equal(gl.read(data, [(-2, -2)], (7, 8), pad=name)[0], expected)
        image = gl.read(data, [(0, 0)], (3, 4))[None]
        np.testing.assert_array_equal(T.pad((7, 8), padding=name)(image)[0, 0], expected)
