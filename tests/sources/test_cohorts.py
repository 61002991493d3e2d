"""Collections with a table: slices, splits, columns and samplers."""

import collections

import numpy as np
import pytest
import torch

import gpuload as gl
from tests import stores

ROWS = [f"{n:03},p{n // 2},{'rare' if n < 2 else 'common'},{40 + n}" for n in range(13)]


@pytest.fixture
def images(tmp_path):
    for number in range(12):
        np.save(tmp_path / f"{number:03}.image.npy", np.full((8, 10), number, "u1"))
        np.save(tmp_path / f"{number}_mask.npy", np.full((8, 10), number, "u1"))
    (tmp_path / "cohort.csv").write_text("\n".join(["case,patient,kind,age", *ROWS[::-1]]))
    return gl.images(tmp_path / "*.image.npy", table=tmp_path / "cohort.csv")


def numbers(images):
    return [int(np.asarray(image)[0, 0]) for image in images]


def seen(source):
    return {n for batch in gl.Loader(source, 64) for n in batch["image"][:, 0, 0, 0].tolist()}


def test_slices_are_collections_that_keep_their_rows_and_partners(images, tmp_path):
    assert numbers(images[2:8:2][[2, 0]]) == [6, 2]
    assert numbers(images[images.table["age"] > 49]) == [10, 11]
    masks = gl.images(tmp_path / "*_mask.npy")
    batch = gl.Loader(
        gl.patches({"image": images[[10, 3]], "mask": masks}, (8, 10), gl.grid()), 2
    ).peek()
    assert batch["mask"].equal(batch["image"])
    assert (batch["case"], batch["age"].tolist()) == (["010", "003"], [50, 43])
    with pytest.raises(ValueError, match="its partner"):
        gl.patches({"image": images[:4], "mask": masks[:4]}, (2, 2), gl.grid())


def test_a_patient_is_on_one_side_however_the_images_are_sampled(images):
    train, test = gl.split(images, [0.7, 0.3], by="patient", seed=3)
    assert sorted(numbers(train) + numbers(test)) == list(range(12))
    assert set(train.table["patient"]).isdisjoint(test.table["patient"])
    for at in (gl.grid(), gl.anywhere(600)):
        parts = gl.split(gl.patches(images, (4, 4), at), [0.7, 0.3], by="patient", seed=3)
        assert list(map(seen, parts)) == [set(numbers(train)), set(numbers(test))]


def test_plates_split_by_well_and_by_plate(tmp_path):
    wells = {well: {"data": stores.values((1, 1, 1, 4, 4))} for well in ("A/1", "A/2")}
    for name in "ab":
        stores.write_plate(tmp_path / f"{name}.zarr", wells)
    images = gl.images(tmp_path / "*.zarr")
    assert [len(part) for part in gl.split(images, [3, 1], by="well")] == [3, 1]
    for part in gl.split(images, [3, 1], by="plate"):
        assert len({path.split(".zarr")[0] for path in part.paths}) == 1
    with pytest.raises(ValueError, match="table="):
        gl.split(images, [1, 1], by="patient")


@pytest.mark.parametrize("at", [gl.grid(), gl.anywhere(96), gl.foreground("image", 96)])
def test_samplers_use_the_columns(images, at):
    source = gl.patches(images, (4, 4), at)
    batches = list(gl.Loader(source, 8, sampler=gl.sampler(balance="kind", steps=40), seed=0))
    assert all(collections.Counter(b["kind"]) == {"rare": 4, "common": 4} for b in batches)
    assert {age for batch in batches for age in batch["age"].tolist()} == set(range(40, 52))
    for batch in gl.Loader(source, 4, shuffle=True, sampler=gl.sampler(group="patient")):
        assert len(set(batch["patient"])) == 1
        assert batch["image"][:, 0, 0, 0].equal((batch["age"] - 40).to(torch.uint8))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[1:], "no row has '000"),
        ([*ROWS, ROWS[3]], "both name '003"),
        (["x,p,k,1.5"], "no column"),
    ],
)
def test_each_image_needs_one_row(images, tmp_path, rows, message):
    (tmp_path / "cohort.csv").write_text("\n".join(["case,patient,kind,age", *rows]))
    with pytest.raises(ValueError, match=message):
        gl.images(tmp_path / "*.image.npy", table=tmp_path / "cohort.csv")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"grade": [2, 3, 1], "case": [1, 2, 3]}, "'grade' and 'case' could both.*image="),
        ({"ID": [2, 3, 1], "case": [1, 2, 3]}, "'ID' and 'case' could both.*image="),
        ({"rank": [3, 1, 2], "case": [1, 2, 33]}, "'rank' and 'case' could both.*image="),
        ({"rank": [3, 1, 2], "slide": [1, 22, 33]}, "no row has '2_mask.*in slide.*image="),
    ],
)
def test_the_column_that_names_the_images_is_not_guessed(images, tmp_path, table, message):
    with pytest.raises(ValueError, match=message):
        gl.images(tmp_path / "[123]_mask.npy", table=table)


@pytest.mark.parametrize(
    ("others", "image"),
    [
        ({"grade": [2, 3, 1]}, "case"),
        ({"grade": [1, 1, 2], "ID": [7, 8, 9]}, None),
        ({"scan": ["3_mask.npy", "1_mask.npy", "2_mask.npy"]}, None),
        ({"slide": [3, 1, 2], "grade": [2, 3, 1]}, None),
    ],
)
def test_a_column_that_is_named_or_has_no_rival_is_taken(images, tmp_path, others, image):
    table = others | {"case": [3, 1, 2]}
    found = gl.images(tmp_path / "[123]_mask.npy", table=table, image=image)
    assert found.table["case"].tolist() == numbers(found) == [1, 2, 3]


def test_image_needs_a_table_that_has_it(images):
    with pytest.raises(TypeError, match="needs table="):
        gl.images(images.paths, image="case")
    with pytest.raises(ValueError, match="no column 'cases'"):
        gl.images(images.paths, table=images.table, image="cases")


def test_an_unknown_patient_is_not_split(images):
    table = {"file": images.paths, "patient": [None, *"abcdefghijk"]}
    with pytest.raises(ValueError, match="has no 'patient'"):
        gl.split(gl.images(images.paths, table=table), [1, 1], by="patient")


def test_a_whole_image_keeps_its_axes():
    data = stores.values((4, 5, 3))
    np.testing.assert_array_equal(gl.images(data, [2, 0], axes="xyc")[0], data[..., [2, 0]])


def test_a_grid_drops_its_edge_tiles():
    small, large = np.ones((3, 9)), np.ones((9, 11))
    at = gl.grid(border="drop", mask=[small, large])
    batch = gl.Loader(gl.patches([small, large], (4, 4), at, pad=0), 9).peek()
    assert batch["origin"].tolist() == [[0, 0], [0, 4], [4, 0], [4, 4]]
    assert batch["image_index"].tolist() == [1] * 4


def test_a_collection_is_shown_as_whole_images(tmp_path):
    ramp = np.add.outer(np.arange(600), np.arange(300)).astype("u2")
    fields = {"image": gl.images([ramp, ramp.T]), "mask": gl.images([ramp > 400, ramp.T > 400])}
    first, second = (axis.images[0].get_array() for axis in gl.show(fields).axes)
    np.testing.assert_allclose(first, second.T)
    assert first[255, 127] == first.max() > first[128, 64] > first[255, 128] == 0
