"""An open array whose file is replaced gives the new file's values, or says that it changed."""

import os
import shutil

import h5py
import nibabel
import numcodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr

import gpuload as gl
from gpuload.storage import files
from tests import stores
from tests.servers import serve

OLD, NEW = (stores.values((12, 20), "uint8", seed=seed) for seed in (0, 1))


def write_zarr(path, data, note=1, version=3):
    options = {"zarr_format": version, "attributes": {"scale_factor": note}, "overwrite": True}
    zarr.create_array(path, data=data, chunks=(8, 8), **options)


def write_zip(path, data, note=1):
    write_zarr(path.with_name("unpacked"), data, note)
    path.unlink(missing_ok=True)
    stores.zip_folder(path.with_name("unpacked"), path)


def write_hdf5(path, data, note=1):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=data, compression="gzip").attrs["scale_factor"] = note


def write_tiff(path, data, note=1):
    tifffile.imwrite(path, data, ome=True, compression="lzw", metadata={"PhysicalSizeX": note})


def write_nifti(path, data, note=1):
    nibabel.save(nibabel.Nifti1Image(data, np.diag([note, 1, 1, 1])), path)


def write_png(path, data, note=1):
    image = PIL.Image.fromarray(data)
    (image if note == 1 else image.convert("P")).save(path)


WRITERS = {
    "v3.zarr": write_zarr,
    "v2.zarr": lambda path, data, note=1: write_zarr(path, data, note, version=2),
    "a.zip": write_zip,
    "a.h5": write_hdf5,
    "a.tif": write_tiff,
    "a.nii": write_nifti,
    "a.nii.gz": write_nifti,
    "a.png": write_png,
    "a.npy": lambda path, data, note=1: np.save(path, data if note == 1 else data.view("int8")),
    "a.npz": lambda path, data, note=1: np.savez(path, data if note == 1 else data.view("int8")),
}


@pytest.fixture(params=["disk", "web"])
def root(request, tmp_path, monkeypatch):
    """Where `tmp_path` is read from. Files count as old at once, so everything is cached."""
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))
    with serve(tmp_path) as server:
        yield server.url if request.param == "web" else tmp_path


def settle(folder):
    for file in folder.rglob("*"):
        os.utime(file, ns=(0, file.stat().st_mtime_ns - 100 * 10**9))


def whole(array, **options):
    return gl.read(array, [[0] * array.ndim] * 2, array.shape, "cpu", **options)[0].squeeze()


@pytest.mark.parametrize("name", WRITERS)
def test_new_values_are_read_and_new_metadata_is_refused(tmp_path, root, name):
    def write(*arguments):
        WRITERS[name](tmp_path / name, *arguments)
        settle(tmp_path)

    write(OLD)
    array, cache = gl.open_array(f"{root}/{name}"), gl.Cache("1MB")
    assert whole(array, cache=cache).tolist() == OLD.tolist()
    write(NEW)
    assert whole(array, cache=cache).tolist() == whole(array).tolist() == NEW.tolist()
    for change in [(np.tile(NEW, (2, 1)),), (NEW[:8],), (NEW.astype("uint16"),), (NEW, 2)]:
        write(*change)
        for options in ({}, {"cache": cache}):
            with pytest.raises(gl.ReadError, match=f"{name}.* has changed since it was opened"):
                whole(array, **options)


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_array_that_is_edited_in_place(tmp_path, version, monkeypatch):
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))
    write_zarr(tmp_path, OLD, version=version)
    whole(array := gl.open_array(tmp_path))
    if version == 2:
        (tmp_path / ".zattrs").write_text('{"scale_factor": 20}')
    else:
        zarr.open_array(tmp_path).attrs["scale_factor"] = 20
    with pytest.raises(gl.ReadError, match="has changed"):
        whole(array)


def test_a_cache_does_not_serve_chunks_that_were_decoded_with_other_filters(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))
    filters = [numcodecs.FixedScaleOffset(0, 1, "<f4")]
    zarr.create_array(tmp_path, data=OLD.astype("f4"), zarr_format=2, filters=filters)
    cache, metadata = gl.Cache("1MB"), tmp_path / ".zarray"
    whole(gl.open_array(tmp_path), cache=cache)
    metadata.write_text(metadata.read_text().replace('"offset": 0', '"offset": 5'))
    assert whole(gl.open_array(tmp_path), cache=cache).tolist() == (OLD + 5.0).tolist()


def test_an_ome_image_that_is_written_again_with_its_channels_swapped(tmp_path):
    def write(channels):
        shutil.rmtree(tmp_path / "plate", ignore_errors=True)
        image = {"data": stores.values((1, 2, 1, 8, 8)), "channels": channels}
        stores.write_plate(tmp_path / "plate", {"A/1": image})

    write(["a", "b"])
    source = gl.patches(gl.images(tmp_path / "plate", channels="b"), (8, 8), gl.grid())
    before = source[0]["image"]
    write(["a", "b"])
    assert source[0]["image"].equal(before)
    write(["b", "a"])
    with pytest.raises(gl.ReadError, match="has changed"):
        source[0]
