"""NumPy's files, HDF5, TIFF and array objects, and paths as people type them."""

import pickle
import sys
import unicodedata

import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.sparse
import tensorstore as ts
import tifffile
import torch

import gpuload as gl
from tests import stores
from tests.stores import CHUNKS, assert_reads, values


def refused(array, match):
    with pytest.raises(gl.ReadError, match=match):
        array = gl.open_array(array)
        gl.read(array, [[0] * array.ndim], [1] * array.ndim, "cpu")


def test_npz_takes_every_route(tmp_path, way):
    np.savez(tmp_path / "a.npz", first=values(), second=np.asfortranarray(values(seed=1), ">u2"))
    assert_reads(tmp_path / "a.npz", values(), "first", **way)
    assert_reads(tmp_path / "a.npz/second", values(seed=1), **way)


def test_npz_compressed_single_or_sparse(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", values())
    assert_reads(tmp_path / "a.npz", values())
    np.savez(tmp_path / "b.npz", x=[1], y=[2])
    with pytest.raises(ValueError, match=r"key= with one of \['x', 'y'\]"):
        gl.open_array(tmp_path / "b.npz")
    with pytest.raises(FileNotFoundError, match=r"x\.npy, y\.npy"):
        gl.open_array(tmp_path / "b.npz", "z")
    mask = values((40, 50), "uint8") * (values((40, 50), "bool"))
    scipy.sparse.save_npz(tmp_path / "c.npz", scipy.sparse.coo_matrix(mask))
    assert_reads(tmp_path / "c.npz", mask)


def test_a_replaced_npy_gives_its_new_data_or_an_error(tmp_path):
    np.save(file := tmp_path / "a.npy", values())
    array = assert_reads(file, values())
    np.save(file, values(seed=1))
    assert_reads(array, values(seed=1))
    np.save(file, values().reshape(37, 9, 53))
    refused(array, "open it again")
    file.unlink()
    refused(array, r"a\.npy")


PLANNED = {
    "contiguous": {},
    "big-endian": {"dtype": ">u2"},
    "chunked": {"chunks": CHUNKS},
    "gzip": {"chunks": CHUNKS, "compression": "gzip"},
    "zstd": {"chunks": CHUNKS, **hdf5plugin.Zstd()},
    "blosc": {"chunks": CHUNKS, **hdf5plugin.Blosc("zstd")},
}
OTHER = {
    "shuffle": {"chunks": CHUNKS, "compression": "gzip", "shuffle": True},
    "lzf": {"chunks": CHUNKS, "compression": "lzf"},
    "fletcher32": {"chunks": CHUNKS, "fletcher32": True},
    "bitshuffle": {"chunks": CHUNKS, **hdf5plugin.Bitshuffle()},
}
SMOOTH = values() % 16


def write_hdf5(path, data=SMOOTH, userblock_size=None, **options):
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        file.create_dataset("group/data", data=data, **options)
    return path


@pytest.mark.parametrize("layout", PLANNED)
def test_hdf5_takes_every_route(tmp_path, way, layout):
    assert_reads(write_hdf5(tmp_path / "a.h5", **PLANNED[layout]), SMOOTH, "group/data", **way)


@pytest.mark.parametrize("layout", PLANNED | OTHER)
def test_hdf5_with_any_filter_and_when_truncated(tmp_path, layout):
    file = write_hdf5(tmp_path / "a.mat", values(), 512, **(PLANNED | OTHER)[layout])
    array = assert_reads(file / "group/data", values())
    assert_reads(pickle.loads(pickle.dumps(array)), values())
    with h5py.File(file) as opened:
        assert_reads(opened["group/data"], values())
        assert_reads(opened, values(), "group/data")
    file.write_bytes(file.read_bytes()[:-50])
    refused(array, r"a\.mat")


@pytest.mark.parametrize("layout", ["gzip", "shuffle", "fletcher32"])
def test_hdf5_checksums_are_verified(tmp_path, layout):
    file = write_hdf5(tmp_path / "a.h5", **(PLANNED | OTHER)[layout])
    with h5py.File(file) as opened:
        chunk = opened["group/data"].id.get_chunk_info_by_coord((0, 0, 0))
    content = bytearray(file.read_bytes())
    content[chunk.byte_offset + chunk.size - 1] ^= 1
    file.write_bytes(content)
    refused(file, r"a\.h5")


def test_hdf5_that_is_sparse_linked_or_being_written(tmp_path):
    other = write_hdf5(tmp_path / "other.h5")
    with h5py.File(file := tmp_path / "a.h5", "w") as opened:
        vast = opened.create_dataset("vast", (2**25, 2**25), "i2", chunks=(4, 4), fillvalue=-3)
        vast[8:10, 8:10] = 1
        opened["soft"] = h5py.SoftLink("/vast")
        opened["external"] = h5py.ExternalLink(other, "group/data")
        opened["indirect"] = h5py.SoftLink("external")
        opened.create_dataset("raw", (4,), "u1", external=[(str(other), 0, 4)])
        layout = h5py.VirtualLayout(SMOOTH.shape, SMOOTH.dtype)
        layout[...] = h5py.VirtualSource(str(other), "group/data", SMOOTH.shape)
        opened.create_virtual_dataset("virtual", layout)
        assert gl.read(vast, [(7, 8)], (2, 1), "cpu").tolist() == [[[-3], [1]]]
    array = gl.open_array(file, "soft")
    assert gl.read(array, [(7, 8)], (2, 1), "cpu").tolist() == [[[-3], [1]]]
    assert array.missing_chunks == 1
    for key in ("external", "indirect", "raw", "virtual"):
        refused(file / key, "outside its file")
    with h5py.File(file) as opened:
        assert_reads(opened["virtual"], SMOOTH)
        assert_reads(opened["external"], SMOOTH)
    with pytest.raises(ValueError, match="'vast'"):
        gl.open_array(file)
    with pytest.raises(FileNotFoundError, match="'vast'"):
        gl.open_array(file, "fast")


GREY = {"photometric": "minisblack"}
PLANNED_TIFF = {
    "contiguous": GREY,
    "big-endian": GREY | {"byteorder": ">", "bigtiff": True, "tile": (16, 32)},
    "deflate": GREY | {"tile": (16, 32), "compression": "zlib"},
    "zstd-volume": GREY | {"tile": (2, 16, 32), "compression": "zstd", "volumetric": True},
}
OTHER_TIFF = {
    "strips": GREY | {"rowsperstrip": 5, "compression": "zlib"},
    "lzw": GREY | {"tile": (16, 32), "compression": "lzw", "predictor": True},
    "planar": GREY | {"planarconfig": "separate", "rowsperstrip": 8, "compression": "packbits"},
    "samples": GREY | {"planarconfig": "contig", "tile": (16, 16), "compression": "lzma"},
    "imagej": {"imagej": True, "truncate": True},
}


@pytest.mark.parametrize("layout", PLANNED_TIFF)
def test_tiff_takes_every_route(tmp_path, way, layout):
    tifffile.imwrite(tmp_path / "a.tif", values(), **PLANNED_TIFF[layout])
    assert_reads(tmp_path / "a.tif", values(), **way)


@pytest.mark.parametrize("layout", PLANNED_TIFF | OTHER_TIFF)
def test_tiff_with_any_codec_and_when_truncated(tmp_path, layout):
    tifffile.imwrite(file := tmp_path / "a.tif", values(), **(PLANNED_TIFF | OTHER_TIFF)[layout])
    array = assert_reads(file, values())
    assert_reads(pickle.loads(pickle.dumps(array)), values())
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    refused(array, r"a\.tif")
    refused(file, r"a\.tif")


def test_a_pyramid_of_jpeg_tiles(tmp_path):
    rgb = values((100, 130, 3), "uint8")
    with tifffile.TiffWriter(file := tmp_path / "a.ome.tif") as writer:
        options = {"tile": (32, 32), "compression": "jpeg", "photometric": "rgb"}
        writer.write(rgb, subifds=1, **options)
        writer.write(rgb[::2, ::2], subfiletype=1, **options)
        writer.write(rgb[:9, :9, 0])
    assert assert_reads(file, tifffile.imread(file)).axes == ("y", "x", "c")
    assert_reads(file, tifffile.imread(file, level=1), 1)
    assert_reads(file, rgb[:9, :9, 0], "1/0")
    assert gl.images(file, level="0/1")[0].array.shape == (50, 65, 3)
    with pytest.raises(ValueError, match=r"\[2, 1\] levels"):
        gl.open_array(file, 2)
    with tifffile.TiffFile(file, mode="r+") as opened:
        counts = opened.pages[0].tags["TileByteCounts"]
        counts.overwrite((counts.value[0] // 2, *counts.value[1:]))
    refused(file, "premature end")


def test_ome_tiff_in_several_files(tmp_path):
    def write(other):
        for i in range(2):
            planes = "".join(
                f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1"><UUID FileName="{name}">'
                f"urn:uuid:{c}</UUID></TiffData>"
                for c, name in enumerate(["0.ome.tif", other])
            )
            xml = (
                f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
                f' UUID="urn:uuid:{i}"><Image ID="Image:0"><Pixels DimensionOrder="XYCZT" '
                'Type="uint16" SizeX="53" SizeY="37" SizeC="2" SizeZ="1" SizeT="1"><Channel '
                f'Name="DAPI"/><Channel Name="GFP"/>{planes}</Pixels></Image></OME>'
            )
            tifffile.imwrite(tmp_path / f"{i}.ome.tif", values()[i], description=xml, metadata=None)

    write("1.ome.tif")
    array = assert_reads(tmp_path / "0.ome.tif", values()[:2])
    assert gl.images(tmp_path / "0.ome.tif", channels="GFP")[0].channels == (1,)
    (tmp_path / "1.ome.tif").unlink()
    with pytest.raises(gl.ReadError, match=r"\.ome\.tif"):
        gl.read(array, [(1, 0, 0)], (1, 1, 1), "cpu")
    write(f"../{tmp_path.name}/1.ome.tif")
    refused(tmp_path / "0.ome.tif", "inside")


@pytest.mark.parametrize(("package", "name"), [("h5py", "a.h5"), ("tifffile", "a.tif")])
def test_a_missing_package_gives_the_install_command(tmp_path, monkeypatch, package, name):
    (tmp_path / name).write_bytes(b"anything")
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        gl.open_array(tmp_path / name)


def test_array_objects(tmp_path):
    np.save(tmp_path / "a.npy", values())
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    for each in (mapped, torch.from_numpy(values()), ts.array(values()), values().astype(">u2")):
        assert_reads(each, values())
    with pytest.raises(TypeError, match="filled"):
        gl.open_array(np.ma.masked_equal(values(), 20))


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    store = tmp_path / "my données #1" / "50% a.zarr"
    stores.write(store)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(store.parent)
    typed = [
        "~/my données #1/50% a.zarr",
        "50% a.zarr/",
        "./50% a.zarr/zarr.json",
        unicodedata.normalize("NFD", str(store)),
        store.as_uri(),
        f"file://{store}",
    ]
    arrays = [gl.open_array(each) for each in typed]
    assert len(gl.images(typed, axes="zyx")) == len(typed)
    monkeypatch.chdir("/")
    for array in arrays:
        assert_reads(array, values())
