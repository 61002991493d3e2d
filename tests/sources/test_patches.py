"""`gl.images` and `gl.patches` against direct slices."""

import itertools

import numpy as np
import pytest
from scipy import stats

import gpuload as gl
from tests import stores
from tests.batches import box, samples
from tests.stores import assert_same_bytes, write_image, write_plate

SIZE = {"z": 3, "y": 10, "x": 13}


def volume(seed, shape=(2, 3, 5, 20, 30), dtype="uint16"):
    return stores.values(shape, dtype, seed)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_plate_with_named_channels_and_labels(tmp_path, device, zarr_format):
    images = [volume(0), volume(1, (3, 3, 4, 25, 17))]
    masks = [volume(2, (2, 5, 20, 30), "uint32"), volume(3, (3, 4, 25, 17), "uint32")]
    names = [["Phase3D", "raw GFP", "RFP"], ["RFP", "Phase3D", "raw GFP"]]
    wells = {
        well: {"data": images[i], "channels": names[i], "labels": {"nuclei": (masks[i], "tzyx")}}
        for i, well in enumerate(["A/1", "B/2"])
    }
    plate = write_plate(tmp_path / "plate.zarr", wells, zarr_format)
    fields = {
        "image": gl.images(plate, ["raw GFP", "Phase3D"]),
        "mask": gl.images(plate, label="nuclei"),
    }
    assert fields["image"].names == ["A/1/0", "B/2/0"]
    found = samples(gl.patches(fields, SIZE, gl.anywhere(20)), device)
    assert [sample["index"] for sample in found] == list(range(20))
    assert {sample["image_index"] for sample in found} == {0, 1}
    for sample in found:
        i, t = sample["image_index"], sample["t"]
        assert_same_bytes(
            sample["image"], images[i][t][[[1, 0], [2, 1]][i], *box(sample["origin"], SIZE)]
        )
        assert_same_bytes(sample["mask"], masks[i][t][None, *box(sample["origin"], SIZE)])


@pytest.mark.parametrize("axes", ["".join(order) for order in itertools.permutations("CYX")])
def test_any_stored_axis_order_gives_channels_then_size(tmp_path, device, axes):
    data, size = volume(0, (3, 20, 30)), {"X": 9, "y": 4}
    stored = data.transpose(["CYX".index(axis) for axis in axes])
    stores.write(tmp_path, stored, (3, 8, 8), compressors=stores.blosc())
    for sample in samples(
        gl.patches(gl.images(tmp_path, [1, 2, 0, 0], axes=axes), size, gl.anywhere(7)), device
    ):
        assert_same_bytes(
            sample["image"], data.transpose(0, 2, 1)[[1, 2, 0, 0], *box(sample["origin"], size)]
        )


def test_axes_that_size_leaves_out_are_sampled(tmp_path):
    data, mask, size = volume(0), volume(1, (20, 30)), {"y": 4, "x": 6}
    write_image(tmp_path, data, "TCZYX", labels={"well": (mask, "yx")})
    source = gl.patches(
        {"image": tmp_path, "mask": gl.images(tmp_path, label="well")}, (4, 6), gl.anywhere(120)
    )
    found = samples(source)
    assert {(sample["t"], sample["z"]) for sample in found} == set(np.ndindex(2, 5))
    for sample in found:
        assert_same_bytes(
            sample["image"], data[sample["t"], :, sample["z"], *box(sample["origin"], size)]
        )
        assert_same_bytes(sample["mask"][0], mask[box(sample["origin"], size)])


def test_labels_pair_with_the_image_by_scale(tmp_path):
    levels = {s: volume(s, (32 // s, 48 // s)) for s in (1, 2, 4)}
    write_image(tmp_path, {2: levels[2], 4: levels[4]}, "yx", labels={"cells": (levels, "yx")})
    for level, shape in [(None, (16, 24)), (1, (8, 12)), ("1", (8, 12))]:
        assert gl.images(tmp_path, label="cells", level=level)[0].array.shape == shape


def test_plates_pair_by_well(tmp_path):
    wells = {f"A/{i}": {"data": np.full((4, 4), i, "u1"), "axes": "yx"} for i in (1, 2)}
    fields = {
        "a": write_plate(tmp_path / "a", wells),
        "b": write_plate(tmp_path / "b", dict(reversed(wells.items()))),
    }
    assert all(
        (s["a"] == s["b"]).all() for s in samples(gl.patches(fields, (2, 2), gl.anywhere(9)))
    )
    fields["b"] = write_plate(tmp_path / "c", {"A/1": wells["A/1"], "C/9": wells["A/2"]})
    with pytest.raises(ValueError, match="different wells"):
        gl.patches(fields, (2, 2), gl.anywhere(9))


def test_globs_and_lists_are_lazy(tmp_path):
    for i in range(3):
        np.save(tmp_path / f"{i}.npy", np.full((6, 6), i))
    (tmp_path / "3.npy").write_text("not an array")
    images = gl.images([tmp_path / "*.npy", np.full((5, 5), 9)])
    assert len(images) == 5
    assert [gl.read(images[i].array, [(0, 0)], (1, 1), "cpu").item() for i in (0, 2, 4)] == [
        0,
        2,
        9,
    ]
    with pytest.raises(gl.ReadError, match=r"3\.npy"):
        images[3]


def test_images_and_positions_are_equally_likely():
    source = gl.patches(
        gl.images([np.zeros((4, 5)), np.zeros((40, 50))]), (2, 2), gl.anywhere(3000)
    )
    batch = next(iter(gl.Loader(source, 3000, seed=0, device="cpu")))
    small = batch["origin"][batch["image_index"] == 0]
    assert stats.binomtest(len(small), 3000).pvalue > 0.001
    counts = np.bincount(small[:, 0] * 4 + small[:, 1])
    assert len(counts) == 12
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("fixed", [False, True])
def test_only_fixed_patches_repeat(fixed):
    source = gl.patches(gl.images(np.zeros((90, 90))), (2, 2), gl.anywhere(6, fixed=fixed))
    loader = gl.Loader(source, 6, shuffle=True, device="cpu")
    first, second = (b["origin"][b["index"].argsort()].tolist() for _ in range(2) for b in loader)
    assert (first == second) == fixed


def test_mistakes_name_the_culprit_and_the_remedy(tmp_path):
    path = write_image(
        tmp_path / "a.zarr",
        volume(0),
        channels=["DAPI", "GFP", "GFP"],
        labels={"nuclei": (volume(0, (5, 20, 31)), "zyx")},
    )
    swapped = write_image(tmp_path / "b.zarr", volume(0), channels=["GFP", "DAPI", "GFP"])

    def patches(fields=path, size=SIZE):
        return gl.patches(fields, size, gl.anywhere(1))

    for make, message in [
        (lambda: gl.images(tmp_path / "c.zarr"), r"c\.zarr does not exist.*a\.zarr"),
        (lambda: gl.images(path, "gfp"), r"a\.zarr.*no channel 'gfp'.*DAPI"),
        (lambda: gl.images(path, "GFP"), "more than one channel"),
        (lambda: gl.images(path, 3), "from 0 to 2"),
        (lambda: gl.images(path, label="cells"), r"no label 'cells'.*nuclei"),
        (lambda: gl.images(path, level=2), r"level=2.*\['0'\]"),
        (lambda: gl.images(path / "labels"), "no OME-Zarr image"),
        (lambda: gl.images(np.zeros((3, 4, 5))), "axes="),
        (lambda: gl.images([path, swapped])[1], "channels="),
        (
            lambda: patches(size={"z": 6, "y": 2, "x": 2}),
            r"larger than 'image'.*a\.zarr.*'z' at most 5",
        ),
        (lambda: patches(size={"depth": 2}), "'depth'.*'z'"),
        (
            lambda: patches({"image": path, "mask": gl.images(path, label="nuclei")}),
            r"'mask'.*'x': 30.*'x': 31",
        ),
        (lambda: patches({"image": path, "mask": [path, path]}), "1 images.*'mask' has 2"),
        (lambda: patches({"t": path}), "cannot be named 't'"),
        (lambda: gl.patches(path, SIZE, 100), "gl.anywhere"),
    ]:
        with pytest.raises((FileNotFoundError, TypeError, ValueError), match=message):
            make()
