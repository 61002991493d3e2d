"""Predictors, shuffle, JPEG and LZW without Python for each tile, against their own libraries."""

import h5py
import hdf5plugin
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import gpuload as gl
from gpuload.reading.host import by_chunk
from tests.stores import assert_reads

pytestmark = pytest.mark.filterwarnings("error::gpuload.FallbackWarning")
RGB = ndimage.zoom(np.random.default_rng(0).integers(0, 256, (15, 18, 3), "u1"), (5, 5, 1), order=1)
TILES, STRIPS = {"tile": (32, 48)}, {"rowsperstrip": 16}  # neither divides 75 x 90 pixels


def noise(shape, dtype):
    """Differences of such integers wrap around."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "fc":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(0, 256, (*shape, dtype.itemsize), "u1").view(dtype)[..., 0]


@pytest.fixture
def only_the_core(monkeypatch):
    monkeypatch.setattr(by_chunk, "execute", lambda *_: pytest.fail("Python decoded the tiles"))
    monkeypatch.setattr("gpuload.reading.host.whole._FEW_CHUNKS", 0)


@pytest.mark.parametrize(
    ("dtype", "samples", "options"),
    [
        ("u1", 3, TILES),
        ("u2", 1, STRIPS),
        ("i2", 3, TILES | {"byteorder": ">"}),
        ("u4", 1, TILES | {"compression": "zstd"}),
        ("i4", 1, STRIPS | {"byteorder": ">", "compression": "zstd"}),
        ("f2", 1, TILES),
        ("f4", 3, STRIPS),
        ("f8", 1, TILES | {"byteorder": ">"}),
        ("u2", 1, STRIPS | {"predictor": False}),
    ],
)
def test_predictors_and_short_strips_on_every_route(tmp_path, way, dtype, samples, options):
    data = noise((2, 75, 90, 3) if samples == 3 else (2, 75, 90), dtype)
    photometric = "rgb" if samples == 3 else "minisblack"
    options = {"compression": "zlib", "predictor": True, "photometric": photometric} | options
    tifffile.imwrite(path := tmp_path / "a.tif", data, **options)
    assert assert_reads(path, tifffile.imread(path), **way).layout is not None


@pytest.mark.parametrize(
    ("dtype", "compression"),
    [("u1", "gzip"), ("u2", "gzip"), (">i4", "gzip"), ("f8", hdf5plugin.Zstd())],
)
def test_the_shuffle_of_hdf5_on_every_route(tmp_path, way, dtype, compression):
    data = noise((7, 45, 50), dtype)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        options = {"chunks": (3, 20, 33), "compression": compression, "shuffle": True}
        file.create_dataset("a", data=data, **options)
    native = data.astype(data.dtype.name)
    assert assert_reads(path, native, **way).layout is not None


def test_only_the_top_of_a_large_zstd_tile_is_wanted(tmp_path, only_the_core):
    data = (noise((512, 512), "u2") % 64).astype("f4")
    options = {"tile": (512, 512), "compression": "zstd", "predictor": True}
    tifffile.imwrite(path := tmp_path / "a.tif", data, **options)
    np.testing.assert_array_equal(gl.read(path, [[3, 5]], (4, 6), "cpu")[0], data[3:7, 5:11])


@pytest.mark.parametrize("cut", [TILES, STRIPS])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (RGB, {"compression": "jpeg"}),
        (RGB, {"compression": "jpeg", "subsampling": (2, 1)}),
        (RGB, {"compression": "jpeg", "subsampling": (1, 1)}),
        (RGB, {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}}),
        (RGB[..., 0], {"compression": "jpeg"}),
        (RGB, {"compression": "lzw", "predictor": True}),
        (noise((75, 90), "u2"), {"compression": "lzw", "byteorder": ">"}),
        (noise((75, 90), "f4"), {"compression": "lzw", "predictor": True}),
    ],
)
def test_the_core_decodes_jpeg_and_lzw(tmp_path, only_the_core, cut, data, options):
    tifffile.imwrite(path := tmp_path / "a.tif", data, **cut, **options)
    assert assert_reads(path, tifffile.imread(path)).layout is not None


@pytest.mark.parametrize("compression", ["jpeg", "lzw"])
def test_jpeg_and_lzw_through_a_cache_and_without_the_core(tmp_path, monkeypatch, compression):
    options = STRIPS | {"compression": compression, "predictor": compression == "lzw"}
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, **options)
    monkeypatch.setattr("gpuload.storage.files.SETTLING_NS", 0)
    assert_reads(path, tifffile.imread(path), device="cpu", cache=gl.Cache("1MB"))
    monkeypatch.setattr("gpuload.reading.native.library.load", lambda: None)
    assert_reads(path, tifffile.imread(path))


@pytest.mark.parametrize("mode", ["RGB", "YCbCr", "L"])
def test_jpeg_strips_that_share_their_tables(tmp_path, only_the_core, mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save(path := tmp_path / "a.tif", compression="jpeg", strip_size=2000)
    assert assert_reads(path, tifffile.imread(path)).layout is not None


def test_a_jpeg_that_is_smaller_than_its_tile(tmp_path):
    tiles = [imagecodecs.jpeg_encode(RGB[:32, x : x + 48].copy()) for x in (0, 48)]
    options = TILES | {"shape": (32, 90, 3), "dtype": "u1", "compression": "jpeg"}
    tifffile.imwrite(path := tmp_path / "a.tif", iter(tiles), **options)
    assert_reads(path, tifffile.imread(path))


def test_rgb_streams_in_a_file_that_says_ycbcr(tmp_path):
    tile = imagecodecs.jpeg_encode(RGB[:32, :48].copy(), level=95, outcolorspace="rgb")
    options = TILES | {"shape": (32, 48, 3), "dtype": "u1", "compression": "jpeg"}
    tifffile.imwrite(path := tmp_path / "a.tif", iter([tile]), subsampling=(1, 1), **options)
    with tifffile.TiffFile(path) as file:
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.YCBCR
    assert_reads(path, imagecodecs.jpeg_decode(tile))


def test_a_last_strip_that_is_padded(tmp_path):
    data = noise((32, 20), "u2")
    strips = [imagecodecs.lzw_encode(data[y : y + 16].tobytes()) for y in (0, 16)]
    options = STRIPS | {"shape": (21, 20), "dtype": "u2", "compression": "lzw"}
    tifffile.imwrite(path := tmp_path / "a.tif", iter(strips), **options)
    assert_reads(path, data[:21])


@pytest.mark.parametrize("cache", [None, "1MB"])
@pytest.mark.parametrize("compression", ["jpeg", "lzw", "zlib"])
@pytest.mark.parametrize("damage", ["start", "middle", "end"])
def test_a_damaged_tile_names_its_file(tmp_path, monkeypatch, compression, damage, cache):
    monkeypatch.setattr("gpuload.storage.files.SETTLING_NS", 0)
    options = TILES | {"compression": compression, "predictor": compression != "jpeg"}
    tifffile.imwrite(path := tmp_path / "spoilt.tif", RGB, **options)
    with tifffile.TiffFile(path) as file:
        start, nbytes = file.pages[0].dataoffsets[0], file.pages[0].databytecounts[0]
    spoilt = {
        "start": (0, b"\xff" * 30),
        "middle": (nbytes - 300, b"\xff\xd3" * 20),
        "end": (nbytes - 200, bytes(200)),
    }
    at, junk = spoilt[damage]
    with path.open("r+b") as file:
        file.seek(start + at)
        file.write(junk)
    for shape in (32, 48, 3), RGB.shape:
        with pytest.raises(gl.ReadError, match=r"spoilt\.tif"):
            gl.read(path, [[0, 0, 0]], shape, "cpu", cache=cache)


def test_a_gpu_route_refuses_jpeg_by_name(tmp_path, cuda):
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, compression="jpeg")
    with pytest.raises(gl.RouteError, match="uses JPEG"):
        gl.read(path, [[0, 0, 0]], RGB.shape, cuda, route="staged")
    assert_reads(path, tifffile.imread(path), device=cuda)
