"""OME-Zarr from iohub and ome-zarr-py reads as they read it, and labels lie where they say."""

import iohub
import numpy as np
import pytest
import zarr
from iohub.ngff import TransformationMeta
from ome_zarr import format as ome_format
from ome_zarr import io, reader, writer

import gpuload as gl
from tests import stores
from tests.batches import samples


def whole(images):
    size = images[0].lengths
    return [each["image"] for each in samples(gl.patches(images, size, gl.grid()))]


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("seed", range(2))
def test_random_plates_from_iohub(tmp_path, version, seed):
    rng = np.random.default_rng(seed)
    names = rng.permutation(["DAPI", "Phase 3D", "µ-tub"]).tolist()
    shape = (rng.integers(1, 3), 3, *rng.integers(1, 12, 3))
    scale = [1, 1, *rng.uniform(0.1, 3, 3).tolist()]
    path = tmp_path / "a.zarr"
    with iohub.open_ome_zarr(path, "hcs", "w", names, version=version) as plate:
        for place in [("B", "10", "0"), ("B", "2", "000001"), ("A", "1", "x")]:
            data = stores.values(shape, "uint16", rng.integers(99))
            transform = [TransformationMeta(type="scale", scale=scale)]
            plate.create_position(*place).create_image("0", data, transform=transform)
    images = gl.images(path)
    with iohub.open_ome_zarr(path) as plate:
        expected = dict(plate.positions())
        assert sorted(images.names) == sorted(expected)
        for name, image, found in zip(images.names, images, whole(images), strict=True):
            np.testing.assert_array_equal(found.swapaxes(0, 1), expected[name].data[:])
            assert list(image.channel_names) == expected[name].channel_names
            assert list(image.space.scale.values()) == expected[name].scale


@pytest.mark.parametrize("format", [ome_format.FormatV04(), ome_format.FormatV05()])
@pytest.mark.parametrize("axes", ["yx", "czyx"])
def test_pyramids_and_labels_from_ome_zarr_py(tmp_path, format, axes):
    rng = np.random.default_rng(len(axes))
    shape = (*rng.integers(2, 4, len(axes) - 2), *rng.integers(33, 70, 2))
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=format.zarr_format)
    writer.write_image(stores.values(shape), group, axes=axes, fmt=format)
    label_axes = axes.replace("c", "")
    cells = rng.integers(0, 9, shape[-len(label_axes) :], "i4")
    writer.write_labels(cells, group, "cells", axes=label_axes, fmt=format)
    image, *_, label = reader.Reader(io.parse_url(tmp_path / "a.zarr"))()
    for level in (0, 2):
        fields = {
            "image": gl.images(tmp_path / "a.zarr", level=level),
            "mask": gl.images(tmp_path / "a.zarr", label="cells", level=level),
        }
        found = gl.patches(fields, fields["image"][0].lengths, gl.grid())[0]
        np.testing.assert_array_equal(found["image"].squeeze(0), image.data[level])
        np.testing.assert_array_equal(found["mask"][0], label.data[level])


def write(path, data, axes="yx", scale=None, translation=None, more=()):
    steps = [{"type": "scale", "scale": scale or [1] * len(axes)}, *more]
    steps += [{"type": "translation", "translation": translation}] if translation else []
    group = zarr.open_group(path, mode="a", zarr_format=2)
    datasets = [{"path": "0", "coordinateTransformations": steps}]
    group.attrs["multiscales"] = [{"axes": [{"name": a} for a in axes], "datasets": datasets}]
    group.create_array("0", data=data)


def labelled(path):
    return {"image": gl.images(path), "mask": gl.images(path, label="m")}


def test_a_translated_label_lies_where_it_says(tmp_path, device):
    image = np.arange(1, 241, dtype="i2").reshape(12, 20)
    write(tmp_path, image, scale=[2, 2], translation=[100, 50])
    write(tmp_path / "labels/m", image[3:9, 8:15], scale=[2, 2], translation=[106, 66])
    expected = np.zeros_like(image)
    expected[3:9, 8:15] = image[3:9, 8:15]
    fields = labelled(tmp_path)
    for at in (gl.grid(), gl.foreground("mask", 9, share=1)):
        for each in samples(gl.patches(fields, (4, 5), at), device):
            y, x = each["origin"]
            np.testing.assert_array_equal(each["mask"][0], expected[y : y + 4, x : x + 5])
    assert len(gl.patches(fields, (3, 5), gl.grid(mask="mask"))) == 4


def test_a_label_of_length_one_holds_along_its_axis(tmp_path, device):
    cells = np.arange(16, dtype="u1").reshape(1, 1, 4, 4)
    write(tmp_path, np.ones((3, 5, 4, 4), "u2"), "tzyx")
    write(tmp_path / "labels/m", cells, "tzyx")
    found = samples(gl.patches(labelled(tmp_path), (2, 4, 4), gl.grid()), device)
    assert len(found) == 9
    assert all(np.array_equal(each["mask"], cells.repeat(2, 1)) for each in found)


def test_a_transformation_that_is_not_applied_is_refused(tmp_path):
    write(tmp_path, np.ones((4, 4), "u2"))
    turn = {"type": "rotation", "rotation": [[0, 1], [-1, 0]]}
    write(tmp_path / "labels/m", np.ones((4, 4), "u1"), more=[turn])
    with pytest.raises(ValueError, match=r"does not apply.*rotation"):
        gl.patches(labelled(tmp_path), (2, 2), gl.grid())


def test_label_levels_pair_by_size_before_scale(tmp_path):
    data = np.arange(64).reshape(8, 8)
    label = {1: data, 2: data[::2, ::2]}  # its writer left the image's scale out
    stores.write_image(tmp_path, {0.5: data, 1: data[::2, ::2]}, "yx", labels={"m": (label, "yx")})
    assert [gl.images(tmp_path, label="m", level=n)[0].array.shape[0] for n in (0, 1)] == [8, 4]


def test_axes_of_version_0_6(tmp_path):
    system = {"name": "physical", "axes": [{"name": axis} for axis in "tcxyz"]}
    step = {"type": "scale", "scale": [1] * 5, "output": {"name": "physical"}}
    datasets = [{"path": "0", "coordinateTransformations": [step]}]
    ome = {"multiscales": [{"coordinateSystems": [system], "datasets": datasets}]}
    zarr.create_group(tmp_path, attributes={"ome": ome}).create_array(
        "0", shape=[2] * 5, dtype="u1"
    )
    assert gl.images(tmp_path)[0].axes == tuple("tcxyz")


def test_staining_cycles_do_not_share_a_batch_unannounced(tmp_path):
    def cycle(*stains):
        data = np.zeros((2, 4, 4), "u1")
        return stores.write_image(tmp_path / "-".join(stains), data, "cyx", stains)

    first = cycle("DAPI", "Lamin")
    with pytest.raises(ValueError, match="channels="):
        gl.images([first, cycle("Actin", "DAPI")])[1]
    with pytest.raises(ValueError, match="channels="):
        gl.images([first, cycle("DAPI", "CD3")])[1]
