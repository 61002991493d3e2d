"""Random HDF5 files read as h5py reads them, with their attributes and axis names."""

import json

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest

import gpuload as gl
from gpuload.storage.files import LocalFile
from tests import stores

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf"},
    {"shuffle": True},
    {"fletcher32": True},
    dict(hdf5plugin.Zstd()),
    dict(hdf5plugin.Blosc("lz4")),
]
DTYPES = ["u1", "<i2", ">u2", "<i4", ">i8", "<f2", ">f4", "<f8"]


def whole(array, **options):
    return gl.read(array, [[0] * array.ndim], array.shape, "cpu", **options)[0].numpy()


def write_random(file, name, rng):
    shape = tuple(rng.integers(2, 9, rng.integers(1, 5)).tolist())
    options = {"dtype": rng.choice(DTYPES), "fillvalue": rng.choice([None, 7])}
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout = rng.choice(["chunked", "early", "contiguous", "compact"], p=[0.7, 0.1, 0.1, 0.1])
    if layout == "compact":
        properties.set_layout(h5py.h5d.COMPACT)
    elif layout == "early":
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    if layout in ("chunked", "early"):
        options |= rng.choice(FILTERS)
        options["chunks"] = tuple(int(rng.integers(2, n + 1)) for n in shape)
        options["maxshape"] = tuple(rng.choice([n, n, n + 5, None]) for n in shape)
    dataset = file.create_dataset(name, shape, dcpl=properties, **options)
    for _ in range(rng.integers(4)):  # so it may be whole, sparse or unwritten
        box = tuple(slice(rng.choice([0, rng.integers(n)]), n) for n in shape)
        dataset[box] = rng.integers(1, 100, dataset[box].shape)
    if layout == "chunked" and rng.random() < 0.3:
        dataset.resize([rng.integers(1, (most or 12) + 1) for most in dataset.maxshape])


@pytest.mark.parametrize("userblock", [0, 1024])
@pytest.mark.parametrize("libver", ["earliest", "v108", "v110", "latest"])
def test_random_datasets(tmp_path, libver, userblock):
    rng = np.random.default_rng([userblock, *libver.encode()])
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver=(libver, "latest"), userblock_size=userblock) as file:
        for number in range(25):
            write_random(file, str(number), rng)
    with h5py.File(path) as file:
        for name, dataset in file.items():
            np.testing.assert_array_equal(whole(gl.open_array(path, name)), dataset[...], name)


@pytest.mark.parametrize("maxshape", [(4, None, 6), (4, 6, None), (9, None, 8), (None, None, 6)])
def test_a_later_unlimited_axis(tmp_path, monkeypatch, maxshape, device):
    data = np.arange(144).reshape(4, 6, 6)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=data, chunks=(2, 2, 3), maxshape=maxshape)
    array = stores.assert_reads(tmp_path / "a.h5/x", data)
    monkeypatch.setattr("gpuload.storage.files.SETTLING_NS", 0)
    cache = gl.Cache("1MiB", device)
    for _ in range(2):
        np.testing.assert_array_equal(
            gl.read(array, [[0, 0, 0]], data.shape, device, cache=cache)[0].cpu(), data
        )


def test_opening_reads_no_chunk_and_keeps_the_fast_path(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((4, 2**18), "u1"), chunks=(1, 2**18))
    sizes = []
    read_ranges = LocalFile.read_ranges

    def counted(file, rows, buffer):
        sizes.append(len(buffer))
        read_ranges(file, rows, buffer)

    monkeypatch.setattr(LocalFile, "read_ranges", counted)
    assert gl.open_array(tmp_path / "a.h5/x").layout is not None
    assert 0 < sum(sizes) < 2**16


def test_virtual_and_external_datasets_through_h5py(tmp_path):
    data = np.arange(24, dtype="i2").reshape(4, 6)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", data=data, external=[(str(tmp_path / "raw"), 0, data.nbytes)])
        layout = h5py.VirtualLayout((5, 6), "i2")
        layout[1:] = h5py.VirtualSource(file.create_dataset("x", data=data))
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
    with h5py.File(tmp_path / "a.h5") as file:
        for name in ("raw", "virtual"):
            np.testing.assert_array_equal(whole(gl.open_array(file[name])), file[name][...])


TAGS = json.dumps({"axes": [{"key": key} for key in "txyzc"]})


@pytest.mark.parametrize(
    "attrs",
    [
        {"axistags": TAGS},
        {"axistags": np.bytes_(TAGS)},
        {"DIMENSION_LABELS": list("txyzc")},
        {"_ARRAY_DIMENSIONS": list("txyzc")},
        {"axes": "TXYZC"},
        {"axes": np.bytes_("t:x:y:z:c")},
        {"dims": np.array(list("txyzc"), "S1")},
    ],
)
def test_attributes_name_the_axes(tmp_path, attrs):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2, 3, 4, 5, 6), "u1").attrs.update(attrs)
    assert gl.images(tmp_path / "a.h5")[0].axes == tuple("txyzc")


@pytest.mark.parametrize("tags", [TAGS, "{"])
def test_axistags_that_do_not_fit_are_not_guessed_at(tmp_path, tags):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2, 3), "u1").attrs["axistags"] = tags
    with pytest.raises(ValueError, match="axes="):
        gl.images(tmp_path / "a.h5")
    assert gl.images(tmp_path / "a.h5", axes="xy")[0].axes == ("x", "y")


def test_netcdf_text_attributes_and_older_formats(tmp_path):
    attrs = {"units": "°C", "long_name": "heat", "flags": ["low", "high"]}
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 2)
        file.createVariable("v", "f4", ["x"]).setncatts(attrs)
    assert attrs.items() <= gl.open_array(tmp_path / "a.nc/v").attrs.items()
    with netCDF4.Dataset(tmp_path / "b.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("x", 2)
    with pytest.raises(gl.ReadError, match=r"netCDF-3.*nccopy"):
        gl.open_array(tmp_path / "b.nc/v")
