"""Pixel sizes, palettes, markers and scaled values, in files as programs save them."""

import json
import pickle

import h5py
import nibabel as nib
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import gpuload as gl

RNG = np.random.default_rng(0)
INDICES = RNG.integers(0, 13, (40, 48), "uint8")
COLOURS = RNG.integers(0, 256, (256, 3), "uint8")
LABELS = RNG.integers(0, 13, (6, 5, 4))


def whole(fields, size=(40, 48), **options):
    source = gl.patches(fields, size, gl.grid(), **options)
    return gl.Loader(source, len(source), device="cpu").peek()


def nifti(path, values, stored=None, time_unit=None):
    image = nib.Nifti1Image(values, np.diag([-1, 1, 1, 1]), dtype=stored)
    image.header.set_xyzt_units("mm", time_unit)
    image.to_filename(path)
    return path


def spacing_of(tmp_path, **options):
    tifffile.imwrite(path := tmp_path / "a.tif", INDICES, **{"metadata": None} | options)
    return gl.images(path)[0].spacing


@pytest.mark.parametrize("dpi", [1, 25.4, 72, 96, 150, 300, 600])
@pytest.mark.parametrize(("unit", "inches"), [("inch", 1), ("centimeter", 1 / 2.54)])
def test_a_placeholder_is_no_pixel_size(tmp_path, dpi, unit, inches):
    assert spacing_of(tmp_path, resolution=(dpi * inches,) * 2, resolutionunit=unit) == {}


@pytest.mark.parametrize("unit", ["um", "micron", "\\u00B5m", "\\u00b5m", "\\u03BCm", "&#181;m"])
def test_imagej_spells_micrometres_in_many_ways(tmp_path, unit):
    options = {"imagej": True, "resolution": (4, 2), "metadata": {"unit": unit}}
    assert spacing_of(tmp_path, **options) == {"y": 0.5, "x": 0.25}


def metaseries(state):
    values = [("state", "bool", state), ("x", "float", 0.25), ("y", "float", 0.5)]
    props = "".join(
        f'<prop id="spatial-calibration-{name}" type="{kind}" value="{value}"/>'
        for name, kind, value in [*values, ("units", "string", "um")]
    )
    text = f"<MetaData><PlaneInfo>{props}</PlaneInfo></MetaData>"
    return {"description": text, "software": "MetaSeries"}


def micromanager(size):
    text = json.dumps({"PixelSizeUm": size, "Camera": "any"})
    return {"extratags": [(51123, "s", 0, text, True)]}


LEICA = (
    '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
    '<collection><image><pixels><dimension r="0" ifd="0"/></pixels>'
    '<view sizeX="12000" sizeY="20000"/></image></collection></scn>'
)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resolution": (40_000, 20_000), "resolutionunit": "centimeter"}, {"y": 0.5, "x": 0.25}),
        ({"resolution": (200, 200), "resolutionunit": "centimeter"}, {"y": 50, "x": 50}),
        ({"resolution": (4, 2), "resolutionunit": "none"}, {}),
        ({"description": LEICA}, {"y": 0.5, "x": 0.25}),
        (metaseries("on"), {"y": 0.5, "x": 0.25}),
        (metaseries("off"), {}),
        (micromanager(0.65), {"y": 0.65, "x": 0.65}),
        (micromanager(0), {}),
    ],
)
def test_pixel_sizes_of_tiff_dialects(tmp_path, options, expected):
    assert spacing_of(tmp_path, **options) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("dpi", "expected"), [((101_600, 50_800), {"y": 0.5, "x": 0.25}), ((96, 96), {}), (None, {})]
)
def test_pixel_size_of_a_png(tmp_path, dpi, expected):
    Image.fromarray(INDICES).save(tmp_path / "a.png", dpi=dpi)
    assert gl.images(tmp_path / "a.png")[0].spacing == expected


def test_voxel_sizes_in_attributes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", data=LABELS[..., None]).attrs["element_size_um"] = [2, 0.5, 0.25]
    assert gl.images(tmp_path / "a.h5", axes="zyxc")[0].spacing == {"z": 2, "y": 0.5, "x": 0.25}
    array = zarr.create_array(
        tmp_path / "a.zarr", data=LABELS, attributes={"resolution": [40, 4, 8]}
    )
    assert gl.images(tmp_path / "a.zarr", axes="zyx")[0].spacing == {}
    array.attrs["units"] = ["nm"] * 3
    expected = {"z": 0.04, "y": 0.004, "x": 0.008}
    assert gl.images(tmp_path / "a.zarr", axes="zyx")[0].spacing == pytest.approx(expected)


@pytest.fixture(params=["png", "raw", "strips", "tiles"])
def indexed(request, tmp_path):
    picture = Image.fromarray(INDICES)
    picture.putpalette(COLOURS.tobytes())
    path = tmp_path / ("a.png" if request.param == "png" else "a.tif")
    if request.param in ("png", "raw"):
        picture.save(path)
    else:
        layout = {"tile": (16, 32)} if request.param == "tiles" else {"rowsperstrip": 16}
        colormap = COLOURS.T.astype("uint16") * 257
        tifffile.imwrite(path, INDICES, colormap=colormap, compression="zlib", **layout)
    return path


def test_a_palette_gives_a_picture_colours_and_a_mask_indices(indexed):
    images = gl.images(indexed, axes="yx")
    np.testing.assert_array_equal(images[0], Image.open(indexed).convert("RGB"))
    source = gl.patches({"image": images, "mask": images}, (40, 48), gl.grid())
    for each in (source, pickle.loads(pickle.dumps(source))):
        batch = gl.Loader(each, 1, device="cpu", cache=gl.Cache("1MB")).peek()
        np.testing.assert_array_equal(batch["image"][0].permute(1, 2, 0), COLOURS[INDICES])
        np.testing.assert_array_equal(batch["mask"][0, 0], INDICES)


def test_a_further_field_with_a_palette_asks_for_its_role(indexed):
    fields = {"image": INDICES, "cells": indexed}
    with pytest.raises(ValueError, match=r"palette.*masks=\['cells'\]"):
        whole(fields)
    assert whole(fields, masks="cells")["cells"].shape == (1, 1, 40, 48)
    assert whole(fields, masks=[])["cells"].shape == (1, 3, 40, 48)


def test_the_background_of_a_grid_is_the_index_0(indexed):
    assert len(gl.patches(INDICES, (1, 1), gl.grid(mask=indexed))) == np.count_nonzero(INDICES)


def test_the_lookup_table_of_imagej_leaves_intensities_alone(tmp_path):
    colormap = COLOURS.T.astype("uint16") * 256
    tifffile.imwrite(tmp_path / "a.tif", INDICES, imagej=True, colormap=colormap)
    np.testing.assert_array_equal(gl.images(tmp_path / "a.tif")[0], INDICES)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_tiff_is_read_only_as_an_array(tmp_path, orientation):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, INDICES, extratags=[(274, "H", 1, orientation, True)])
    with pytest.raises(ValueError, match=f"orientation {orientation}.*gl.open_array"):
        gl.images(path)
    np.testing.assert_array_equal(gl.images(gl.open_array(path))[0], INDICES)


def test_markers_of_a_qptiff_are_channel_names(tmp_path):
    pages = ["<Name>DAPI</Name>", "<Name>Opal 520</Name><Biomarker>CD8</Biomarker>"]
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as file:
        for number, inner in enumerate(pages):
            text = f'<?xml version="1.0" encoding="utf-16"?><Description>{inner}</Description>'
            options = {"software": "PerkinElmer-QPI", "metadata": None}
            file.write(INDICES + number, description=text, **options)
    image = gl.images(tmp_path / "a.qptiff", channels=["CD8", "DAPI"])[0]
    np.testing.assert_array_equal(image, [INDICES + 1, INDICES])


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("letters", ["RGB", "RGBA"])
def test_nifti_in_colour(tmp_path, suffix, letters):
    colours = RNG.integers(0, 256, (6, 5, 4, len(letters)), "uint8")
    path = nifti(tmp_path / f"a{suffix}", colours.view([(each, "u1") for each in letters])[..., 0])
    np.testing.assert_array_equal(whole(path, (4, 5, 6))["image"][0], colours[::-1].T)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("stored", ["uint8", "int16"])
def test_labels_with_a_slope_are_whole_and_fractions_stay(tmp_path, suffix, stored):
    path = nifti(tmp_path / f"a{suffix}", LABELS.astype(float), stored)
    np.testing.assert_array_equal(whole({"mask": path}, (4, 5, 6))["mask"][0, 0], LABELS[::-1].T)
    np.testing.assert_array_equal(gl.images(path, dtype="int64")[0], LABELS[::-1])
    soft = nifti(tmp_path / f"b{suffix}", LABELS / 12, stored)
    mask = whole({"mask": soft}, (4, 5, 6))["mask"][0, 0]
    np.testing.assert_allclose(mask, LABELS[::-1].T / 12, atol=0.003)
    with pytest.raises(gl.ReadError, match="dtype='int64' cannot hold"):
        np.asarray(gl.images(soft, dtype="int64")[0])


@pytest.mark.parametrize("order", [("i2", "i2", "f4"), ("f4", "i2", "f8"), ("f8", "f8", "i2")])
def test_every_batch_of_a_mixed_cohort_is_float32(tmp_path, order):
    for number, dtype in enumerate(order):
        nifti(tmp_path / f"{number}.nii.gz", (LABELS - number).astype(dtype))
    source = gl.patches(tmp_path / "*.nii.gz", (4, 5, 6), gl.grid())
    for number in range(3):
        expected = (LABELS[::-1].T - number).astype("f4")
        np.testing.assert_array_equal(source[number]["image"][0].numpy(), expected, strict=True)
    assert gl.images(tmp_path / "*.nii.gz")[:1].dtype == np.float32


def test_a_fourth_axis_with_a_unit_of_time_asks_for_its_name(tmp_path):
    path = nifti(tmp_path / "a.nii", np.stack([LABELS] * 2, -1).astype("i2"), time_unit="sec")
    with pytest.raises(ValueError, match="axes='xyzt' or axes='xyzc'"):
        gl.images(path)
    assert whole(gl.images(path, axes="xyzc"), (4, 5, 6))["image"].shape[:2] == (1, 2)
    assert whole(gl.images(path, axes="xyzt"), (4, 5, 6))["image"].shape[:2] == (2, 1)
