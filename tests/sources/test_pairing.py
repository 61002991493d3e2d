"""Files pair by identity, images keep their side of a split, and a collection has one dtype."""

import numpy as np
import pytest
import tifffile
import torch

import gpuload as gl
from tests.batches import column, samples

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NUMBERS = range(1, 13)


def numbered(folder, template, numbers=NUMBERS):
    """A file for each number, filled with that number. Returns a glob for them."""
    for number in numbers:
        path = folder / template.format(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.full((2, 2), number))
    return str(folder.joinpath(*["*"] * len(template.split("/"))))


def paired(kind, images, masks):
    if kind == "rows":
        source = gl.rows({"image": images, "mask": masks})
    else:
        source = gl.patches({"image": images, "mask": masks}, (2, 2), gl.grid())
    return {(each["image"].max(), each["mask"].max()) for each in samples(source)}


@pytest.mark.parametrize("kind", ["patches", "rows"])
@pytest.mark.parametrize(
    "names",
    [
        ("case-{}_0000.npy", "case-{}.npy"),
        ("img{}.npy", "img{}_masks.npy"),
        ("raw_{}.npy", "Seg_{:03}.npy"),
        ("p{0}/p{0}_t1.npy", "{}_seg.npy"),
    ],
)
def test_files_pair_by_what_their_names_share(tmp_path, kind, names):
    images, masks = numbered(tmp_path / "a", names[0]), numbered(tmp_path / "b", names[1])
    assert paired(kind, images, masks) == {(n, n) for n in NUMBERS}


@pytest.mark.parametrize("kind", ["patches", "rows"])
def test_doubtful_pairs_are_refused(tmp_path, kind):
    images = numbered(tmp_path / "a", "img{}.npy")
    with pytest.raises(ValueError, match=r"'img1\.npy' and '21\.npy'.*give lists"):
        paired(kind, images, numbered(tmp_path / "b", "{}.npy", range(21, 33)))
    with pytest.raises(ValueError, match="only 'image' has 'img12"):
        paired(kind, images, numbered(tmp_path / "c", "img{}_masks.npy", range(1, 12)))
    numbered(tmp_path / "d", "img{}_masks.npy")
    with pytest.raises(ValueError, match="suggest another order"):
        paired(kind, sorted(tmp_path.glob("a/*")), sorted(tmp_path.glob("d/*")))
    lists = [tmp_path / f"a/img{n}.npy" for n in (1, 2)], sorted(tmp_path.glob("b/*"))[:2]
    assert paired(kind, *lists) == {(1, 21), (2, 22)}


def test_numbers_do_not_choose_between_7_and_007(tmp_path):
    images = gl.images(
        [numbered(tmp_path / f"in{zeros}", zeros + "{}.npy", [7]) for zeros in ("", "00")]
    )
    table = {"image": [7], "y": [0], "x": [0]}
    with pytest.raises(ValueError, match=r"'7' or '007'.*text='image'"):
        gl.patches(images, (2, 2), gl.corners(table))
    with pytest.raises(ValueError, match="text='image'"):
        gl.images(images.paths, table=table)
    found = samples(gl.patches(images, (2, 2), gl.corners(gl.table(table, text="image"))))
    assert column(found, "image_index") == [0]


def test_a_table_names_images_without_their_shared_ending(tmp_path):
    images = numbered(tmp_path, "case-{}_0000.npy")
    table = {"image": ["case-10", "case-1"], "y": [0, 0], "x": [0, 0]}
    found = samples(gl.patches(images, (2, 2), gl.corners(table)))
    assert [each["image"].max() for each in found] == [10, 1]


@pytest.mark.parametrize("seed", range(3))
def test_an_images_side_depends_only_on_its_collection(tmp_path, seed):
    images = gl.images(numbered(tmp_path / "a", "{:02}.npy", range(20)))  # the first is empty
    others = gl.patches(numbered(tmp_path / "b", "{}.npy", range(50, 57)), (2, 2), gl.grid())
    some = {"image_index": range(3, 20), "y": [0] * 17, "x": [0] * 17}

    def tested(source):
        found = samples(gl.split(source, [0.7, 0.3], seed=seed)[1], batch_size=99)
        return {each["image"].max() for each in found} & set(range(3, 20))

    tiles = gl.patches(images, (2, 2), gl.grid())
    for source in [
        gl.patches(images, (2, 2), gl.anywhere(900)),
        gl.patches(images, (2, 2), gl.grid(mask="image")),
        gl.patches(images, (2, 2), gl.corners(some)),
        gl.subset(tiles, np.flatnonzero(np.arange(20) != 1)),
        gl.concat([others, tiles]),
    ]:
        assert tested(source) == tested(tiles)


def test_masks_get_the_dtype_that_holds_them_all(tmp_path, device):
    for name, dtype, top in [("a", "u2", 900), ("b", "u4", 70_000), ("c", "u2", 65_535)]:
        tifffile.imwrite(tmp_path / f"{name}.tif", np.full((2, 2), top, dtype))
    for dtype, expected in [(None, np.uint32), (torch.int64, np.int64)]:
        tiles = gl.patches(gl.images(tmp_path / "*.tif", dtype=dtype), (2, 2), gl.grid())
        found = samples(tiles, device)
        assert [each["image"].max() for each in found] == [900, 70_000, 65_535]
        assert found[0]["image"].dtype == expected
    median = gl.stats(tmp_path / "*.tif", tmp_path / "stats.json")["dataset"]["0"]["median"]
    assert median == 65_535


def test_dtypes_that_would_change_values_are_refused():
    with pytest.raises(TypeError, match="dtype='uint16'"):
        gl.images([np.ones((2, 2), "u1"), np.ones((2, 2), "u2")])[1]
    with pytest.raises(TypeError, match="use 'int32'"):
        gl.images(np.ones((2, 2), "u2"), dtype="int16")


@pytest.mark.parametrize("place", [gl.grid, lambda **mask: gl.anywhere(40, True, **mask)])
def test_a_test_for_foreground_sees_the_whole_mask(monkeypatch, place):
    monkeypatch.setattr("gpuload.sources.images.scan._BLOCK_VALUES", 200)
    ramp = np.arange(64.0)[:, None].repeat(16, 1)

    def origins(test):
        at = place(mask="image", min_share=1, test=test)
        return column(samples(gl.patches(ramp, (4, 4), at)), "origin")

    assert origins(lambda values: values < values.mean()) == origins(lambda values: values < 31.5)
