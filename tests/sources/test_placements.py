"""Tables, grids and foreground, against direct slices."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tifffile
from scipy import stats

import gpuload as gl
from gpuload.sources.images import scan
from gpuload.sources.patches import anywhere
from tests import stores
from tests.batches import box, column, samples
from tests.stores import assert_same_bytes

DATA = stores.values((3, 2, 6, 20, 30))
CELLS = {"t": [0, 2, 1, 1], "y": [10.4, 2.5, 1, 19], "x": [15, 26, 9, 29], "kind": list("abab")}


@pytest.fixture
def slides(tmp_path):
    """PathFlowAI's layout. The names sort differently with and without "_mask"."""
    found = {}
    for seed, name in enumerate(["007", "1", "10"]):
        image = stores.values((40 + seed, 31, 3), "uint8", seed)
        mask = (image[..., 0] > 100).astype("u1")
        stores.write(tmp_path / f"{name}.zarr", image, (16, 16, 3), zarr_format=2)
        np.save(tmp_path / f"{name}_mask.npy", mask)
        scipy.sparse.save_npz(tmp_path / f"{name}_mask.npz", scipy.sparse.csr_matrix(mask))
        found[name] = image.transpose(2, 1, 0), mask.T[None]
    return found


@pytest.mark.parametrize("kind", ["npy", "npz"])
def test_corners_on_slides_with_masks_beside_them(tmp_path, slides, kind, device):
    (tmp_path / "t.csv").write_text("id;X;Y;0\n10;33;0;0,5\n007;0;26,0;1\n1;5;6;0\n")
    fields = {
        "image": gl.images(tmp_path / "{ID}.zarr", axes="xyc"),
        "mask": gl.images(tmp_path / f"*_mask.{kind}", axes="xy"),
    }
    found = samples(gl.patches(fields, (5, 9), gl.corners(tmp_path / "t.csv")), device)
    assert column(found, "origin") == [[0, 33], [26, 0], [6, 5]]
    assert (column(found, "row"), column(found, "0")) == ([0, 1, 2], [0.5, 1, 0])
    for sample in found:
        for name, stored in zip(fields, slides[sample["id"]], strict=True):
            assert_same_bytes(sample[name], stored[:, *box(sample["origin"], (5, 9))])


def test_a_bare_mask_beside_a_transposed_slide_must_name_its_axes(tmp_path, slides):
    fields = {"image": gl.images(tmp_path / "*.zarr", axes="xyc"), "mask": tmp_path / "*.npy"}
    with pytest.raises(ValueError, match="axes='xy'"):
        gl.patches(fields, (2, 2), gl.grid())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"ID": ["1", "7"], "y": [0, 0], "x": [0, 0]}, r"row 1 .*'7'.*unknown"),
        ({"ID": ["1", None], "y": [0, 0], "x": [0, 0]}, "row 1 .* names no image"),
        ({"ID": ["1", "1"], "y": [0, None], "x": [0, 0]}, "row 1 .* no number for 'y'"),
        ({"ID": ["1", "1"], "y": [0, -1], "x": [0, 0]}, "row 1 .*border="),
        ({"ID": ["007"], "y": [0], "x": [99]}, "row 0 .*check the coordinates"),
        ({"ID": ["1"], "y": [0]}, "no column 'x'"),
        ({"name": ["1"], "y": [0], "x": [0]}, "image="),
        ({"image_index": [3], "y": [0], "x": [0]}, "from 0 to 2"),
    ],
)
def test_a_bad_row_is_named_before_training(tmp_path, slides, table, message):
    with pytest.raises((ValueError, IndexError), match=message):
        gl.patches(gl.images(tmp_path / "*.zarr", axes="xyc"), (2, 2), gl.corners(table))


def test_slides_open_only_when_their_rows_are_due(tmp_path, slides):
    (tmp_path / "1.zarr/.zarray").write_text("{")
    table = {"path": [str(tmp_path / "10.zarr"), "1.zarr"], "y": [0, 0], "x": [0, 0]}
    source = gl.patches(gl.images(tmp_path / "*.zarr", axes="xyc"), (2, 2), gl.corners(table))
    assert source[0]["image_index"] == 2
    with pytest.raises(gl.ReadError, match=r"1\.zarr"):
        source[1]


def test_a_level_of_a_tiff_pyramid_with_coordinates_from_the_finest(tmp_path):
    data = stores.values((64, 96, 3), "uint8")
    with tifffile.TiffWriter(tmp_path / "s.ome.tif") as file:
        file.write(data, tile=(16, 16), subifds=1, compression="zlib")
        file.write(data[::2, ::2], tile=(16, 16), subfiletype=1)
    at = gl.corners({"y": [20], "x": [50]}, downsample=2)
    sample = gl.patches(gl.images(tmp_path / "s.ome.tif", level=1), (7, 9), at)[0]
    assert_same_bytes(sample["image"].numpy(), data[20:34:2, 50:68:2].transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("border", "pad", "origins"),
    [
        ("drop", None, {0: [8, 11], 1: [1, 22]}),
        ("shift", None, {0: [8, 11], 1: [1, 22], 2: [0, 5], 3: [15, 22]}),
        (None, 7, {0: [8, 11], 1: [1, 22], 2: [-1, 5], 3: [17, 25]}),
    ],
)
def test_centres_and_each_rule_for_borders(border, pad, origins, device):
    at = gl.centers(pd.DataFrame(CELLS | {"z": [0, 5, 3, 1]}), border=border)
    found = samples(gl.patches(DATA, (3, 5, 8), at, within={"z": (2, 5)}, pad=pad), device)
    assert {sample["row"]: sample["origin"].tolist()[1:] for sample in found} == origins
    padded = np.pad(DATA, [(0, 0)] * 3 + [(9, 9)] * 2, constant_values=7)
    for sample in found:
        assert (sample["t"], sample["kind"]) == (CELLS["t"][sample["row"]], "abab"[sample["row"]])
        where = box(sample["origin"][1:] + 9, (5, 8))
        assert_same_bytes(sample["image"], padded[sample["t"], :, 2:5, *where])


def test_no_row_is_dropped_unless_border_says_so():
    with pytest.raises(ValueError, match=r"2 of 4 rows cross a border.*row 2.*border='drop'"):
        gl.patches(DATA, (6, 5, 8), gl.centers(CELLS))
    assert len(gl.patches(DATA, (6, 5, 8), gl.centers(CELLS), pad=0)) == 4
    within = {"x": (6, None)}  # the patch at x=9 would reach real data outside it
    with pytest.raises(ValueError, match="1 of 4 rows cross a border"):
        gl.patches(DATA, (6, 5, 8), gl.centers(CELLS), pad=0, within=within)
    told = gl.patches(DATA, (6, 5, 8), gl.centers(CELLS, border="pad"), pad=0, within=within)
    assert [sample["row"] for sample in samples(told)] == [0, 1, 3]


@pytest.mark.parametrize("place", [gl.centers, gl.corners])
def test_an_axis_with_no_column_is_refused_in_any_image(place):
    table = {"image_index": [0, 1], "y": [4, 4], "x": [4, 4]}
    images = gl.images([DATA[:1, :, :1], DATA[:1]])
    with pytest.raises(ValueError, match=r"no column 'z'.* 6 long.*coordinates=\{'z': None\}"):
        samples(gl.patches(images, (4, 4), place(table)))
    assert column(samples(gl.patches(images, (4, 4), place(table), within={"z": 0})), "z") == [0, 0]


def test_an_axis_is_drawn_where_coordinates_says_so():
    source = gl.patches(DATA, (5, 8), gl.centers(CELLS, border="drop", coordinates={"z": None}))
    drawn_z = {int(z) for seed in range(20) for z in column(samples(source, seed=seed), "z")}
    assert drawn_z == set(range(6))
    with pytest.raises(ValueError, match="coordinates="):
        gl.patches(DATA, (1, 1), gl.centers({"frame": [1], "y": [1], "x": [1]}))
    with pytest.raises(IndexError, match="row 0"):
        gl.patches(DATA, (1, 1), gl.centers({"t": [3], "z": [0], "y": [1], "x": [1]}))


@pytest.mark.parametrize("overlap", [0, 2, 0.5, {"z": 2}, (0, 3, 1)])
def test_a_grid_covers_every_pixel(overlap):
    arrays, size = [DATA[:2, :, :4, :9, :11], DATA[:1, :, :, :5, :4]], (3, 5, 4)
    found = samples(gl.patches(gl.images(arrays), size, gl.grid(overlap)), batch_size=64)
    rebuilt = [np.full(array.shape, -1) for array in arrays]
    for sample in found:
        rebuilt[sample["image_index"]][sample["t"], :, *box(sample["origin"], size)] = sample[
            "image"
        ]
    assert all(map(np.array_equal, rebuilt, arrays))
    assert len({(s["image_index"], s["t"], *s["origin"]) for s in found}) == len(found)


def test_tiles_shift_or_hang_over():
    for border, last in (("shift", 6), ("pad", 8)):
        source = gl.patches(np.ones((2, 10)), (4, 4), gl.grid(border=border), pad=0)
        assert column(samples(source), "origin") == [[0, 0], [0, 4], [0, last]]


@pytest.mark.parametrize("scale", [1, 4])
def test_background_is_skipped(scale, monkeypatch):
    monkeypatch.setattr(scan, "_BLOCK_VALUES", 100)
    coarse = np.random.default_rng(0).random((11, 15)) < 0.2
    fine = coarse.repeat(4, 0).repeat(4, 1)
    mask = np.where(coarse if scale == 4 else fine, 10, 240).astype("u1")
    options = {"mask": gl.images(mask), "min_share": 0.25, "test": lambda values: values < 200}
    every = column(samples(gl.patches(fine, (8, 12), gl.grid(4))), "origin")
    expected = [origin for origin in every if fine[box(origin, (8, 12))].mean() >= 0.25]
    assert 0 < len(expected) < len(every)
    assert column(samples(gl.patches(fine, (8, 12), gl.grid(4, **options))), "origin") == expected


def test_patches_with_too_little_foreground_are_drawn_again():
    masks = np.zeros((2, 30, 30), "u1")
    masks[1, 5:15, 12:25] = 3
    at = gl.anywhere(40, mask="mask", min_share=0.5)
    found = samples(gl.patches({"mask": list(masks)}, (6, 6), at))
    assert min((sample["mask"] > 0).mean() for sample in found) >= 0.5
    assert len(np.unique(column(found, "origin"), axis=0)) > 20
    with pytest.raises(ValueError, match="no scaled copy"):
        gl.patches(masks[0], (6, 6), gl.grid(mask=np.ones((3, 30))))


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_exactly_the_fraction_is_centred_on_foreground(share, device):
    masks = [np.zeros(shape, "i2") for shape in [(40, 900, 700), (9, 20, 20), (2, 800, 900)]]
    masks[0][20, 899, 300] = masks[2][1, 400, 2] = 5
    fields = {name: gl.images(masks, axes="zyx") for name in ("image", "mask")}
    at = gl.foreground("mask", 30, share=share)
    source = gl.patches(fields, (4, 5, 6), at, pad={"image": 9, "mask": -1})
    found = samples(source, device, shuffle=True)
    hits = [sample for sample in found if (sample["mask"] == 5).any()]
    assert len(hits) == 30 * share
    for sample in hits:
        assert sample["origin"].tolist() in ([18, 895, 297], [-1, 398, 0])
    for sample in found:
        assert ((sample["image"] == 9) == (sample["mask"] == -1)).all()
        assert (sample["mask"] == -1).mean() == 0.5 * (sample["image_index"] == 2)


def test_foreground_is_uniform_where_only_some_of_it_is_kept(monkeypatch):
    monkeypatch.setattr(anywhere, "_VOXELS_KEPT", 20_000)
    monkeypatch.setattr(scan, "_BLOCK_VALUES", 50_000)
    mask = np.zeros((1000, 400), bool)
    mask[100:900, 128:384] = True
    found = samples(gl.patches(mask, (1, 1), gl.foreground("image", 800, 1)), batch_size=800)
    y, x = np.array(column(found, "origin")).T
    assert stats.chisquare(np.bincount((y - 100) // 100)).pvalue > 0.001
    assert stats.chisquare(np.bincount(x % 8)).pvalue > 0.001
    with pytest.raises(ValueError, match="no foreground"):
        gl.patches(mask[:50], (1, 1), gl.foreground("image", 1, 1))[0]


def test_padding_must_fit_each_field():
    with pytest.raises(ValueError, match=r"'mask'.*-1.*uint16"):
        gl.patches({"image": DATA, "mask": DATA}, (2, 2), gl.grid(), pad={"image": 0, "mask": -1})


def test_each_image_decides_whether_a_rows_depth_counts():
    images = gl.images([np.ones((depth, 9, 9)) for depth in (4, 40)], axes="zyx")
    table = {"image_index": [0, 1], "z": [3, 20], "y": [4, 4], "x": np.array([4, 4], "f2")}
    found = samples(gl.patches(images, (4, 2, 2), gl.centers(table)))
    assert column(found, "origin") == [[0, 3, 3], [18, 3, 3]]


@pytest.mark.parametrize("border", ["pad", "shift", "drop"])
def test_no_patch_leaves_within(border):
    rows = np.arange(100).repeat(20).reshape(100, 20)
    at = gl.centers({"y": [2, 30, 47, 80], "x": [10] * 4}, border=border)
    options = {"within": {"y": (0, 50)}, "pad": -1}
    found = samples(gl.patches(rows, (16, 4), at, **options))
    assert column(found, "row") == {"pad": [0, 1], "shift": [0, 1, 2], "drop": [1]}[border]
    found += samples(gl.patches(rows, (16, 4), gl.grid(border="pad"), **options))
    assert max(sample["image"].max() for sample in found) == 49
