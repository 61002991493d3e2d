"""A split does not leak, ignores the order of files and rows, and stays as it was released."""

import contextlib

import numpy as np
import pytest

import gpuload as gl
from tests import stores

NAMES = ["s1", "s10", "s2", "S3", "s1-b", "a", "s20", "z", "m", "s4"]
PATIENTS = ["q", "b", "q", "z", "a", "k", "b", "m", "c", "d"]
WELLS = ["B/2", "A/2", "A/10", "A/1", "C/3"]  # not in sorted order


def write(folder):
    """Each image is filled with a number of its own."""
    for number, name in enumerate(NAMES):
        np.save(folder / f"{name}.npy", np.full((2, 2), number, "u1"))
    for start, name in [(10, "p"), (20, "p.zarr"), (30, "p-2")]:
        data = [np.full((1, 1, 1, 2, 2), start + i, "u1") for i in range(len(WELLS))]
        wells = {well: {"data": each} for well, each in zip(WELLS, data, strict=True)}
        stores.write_plate(folder / "plates" / name, wells)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write(path := tmp_path_factory.mktemp("splits"))
    return path


@pytest.fixture(autouse=True)
def in_folder(folder):
    with contextlib.chdir(folder):
        yield


def tiles(images):
    return gl.patches(images, (2, 2), gl.grid())


def values(source, name="image"):
    source = tiles(source) if hasattr(source, "paths") else source
    entry = gl.Loader(source, len(source), seed=0, device="cpu").peek()[name]
    return sorted(set(entry if isinstance(entry, list) else entry.flatten().tolist()))


def held_out(source, by=None, name="image"):
    """The values in the smaller part, for three seeds."""
    return [values(gl.split(source, [0.65, 0.35], by, seed=seed)[1], name) for seed in range(3)]


def cohort(where="*.npy", patients=PATIENTS):
    return gl.images(where, table={"slide": NAMES, "patient": patients})


def plates():
    return gl.concat([tiles(f"plates/{name}") for name in ("p.zarr", "p", "p-2")])


RELEASED = {
    "glob": lambda: held_out(gl.images("*.npy")),
    "glob's slice": lambda: held_out(gl.images("*.npy")[2:]),
    "glob's random patches": lambda: held_out(gl.patches("*.npy", (2, 2), gl.anywhere(400))),
    "glob's rows": lambda: held_out(gl.rows({"image": "*.npy"})),
    "glob's files of rows": lambda: held_out(gl.rows({"image": "*.npy"}), "file_index"),
    "cohort": lambda: held_out(cohort(), "patient"),
    "cohort's tiles": lambda: held_out(tiles(cohort()), "patient"),
    "plate": lambda: held_out(gl.images("plates/p")),
    "plate's tiles": lambda: held_out(tiles("plates/p"), "well"),
    "plate's part": lambda: held_out(gl.split(tiles("plates/p"), [4, 1])[0]),
    "plate's part by index": lambda: held_out(gl.split(tiles("plates/p"), [4, 1], "index")[0]),
    "glob of plates": lambda: held_out(gl.images("plates/*")),
    "glob of plates by plate": lambda: held_out(gl.images("plates/*"), "plate"),
    "joined plates": lambda: held_out(plates()),
    "joined plates by plate": lambda: held_out(plates(), "plate"),
    "joined plates by index": lambda: held_out(plates(), "index"),
}
# What commit 60f4ece gives. People have trained on these splits, so they must never change.
RECORDED = {
    "glob": [[2, 3, 5], [2, 3, 4], [0, 3, 6]],
    "glob's slice": [[0, 1, 8], [2, 8, 9], [4, 6, 8]],
    "glob's random patches": [[2, 3, 5], [2, 3, 4], [0, 3, 6]],
    "glob's rows": [[0, 1, 4, 5, 7, 8], [0, 2, 3, 4, 8, 9], [1, 2, 3, 5, 6, 9]],
    "glob's files of rows": [[2, 3, 5], [2, 3, 4], [0, 3, 6]],
    "cohort": [[3, 4, 8], [0, 2, 3, 9], [1, 3, 5, 6]],
    "cohort's tiles": [[3, 4, 8], [0, 2, 3, 9], [1, 3, 5, 6]],
    "plate": [[10, 12], [10, 11], [11, 13]],
    "plate's tiles": [[10, 12], [10, 11], [11, 13]],
    "plate's part": [[10], [10], [11]],
    "plate's part by index": [[10], [10], [11]],
    "glob of plates": [[11, 24, 30, 31, 33], [21, 22, 24, 30, 33], [11, 12, 13, 14, 24]],
    "glob of plates by plate": [[20, 21, 22, 23, 24], [30, 31, 32, 33, 34], [30, 31, 32, 33, 34]],
    "joined plates": [[10, 12, 20, 22, 30, 32], [10, 11, 20, 21, 30, 31], [11, 13, 21, 23, 31, 33]],
    "joined plates by plate": [[30, 31, 32, 33, 34], [10, 11, 12, 13, 14], [10, 11, 12, 13, 14]],
    "joined plates by index": [[10, 11, 13, 21, 34], [10, 13, 31, 32, 34], [21, 22, 23, 24, 34]],
}


@pytest.mark.parametrize("name", RELEASED)
def test_globs_and_plates_split_as_they_did(name):
    assert RELEASED[name]() == RECORDED[name]


@pytest.mark.parametrize(
    ("make", "by"),
    [
        (gl.images, None),
        (tiles, None),
        (cohort, "patient"),
        (lambda paths: tiles(cohort(paths)), "patient"),
        (lambda paths: gl.concat(map(tiles, gl.images(paths).paths)), None),
        (lambda paths: gl.rows({"image": paths}), None),
        (lambda paths: gl.rows({"image": paths}), "file_index"),
    ],
)
def test_listed_files_split_as_their_glob_does(make, by):
    assert held_out(make([f"{name}.npy" for name in NAMES]), by) == held_out(make("*.npy"), by)


def test_the_order_of_plates_and_of_a_slice_does_not_matter():
    listed = gl.images(["plates/p.zarr", "plates/p", "plates/p-2"])
    assert held_out(listed) == held_out(listed[::-1]) == RECORDED["glob of plates"]


@pytest.mark.parametrize("by", [None, "patient", ["patient", "slide"]])
@pytest.mark.parametrize(
    "make",
    [
        lambda table: table,
        lambda table: gl.concat([gl.subset(table, range(4)), gl.subset(table, range(4, 10))]),
        lambda table: gl.patches("*.npy", (2, 2), gl.corners(table)),
    ],
)
def test_the_order_of_rows_does_not_matter(make, by):
    def split(step):
        table = {"slide": NAMES[::step], "patient": PATIENTS[::step], "y": [0] * 10, "x": [0] * 10}
        return held_out(make(gl.table(table)), by, "slide")

    assert split(1) == split(-1)


def test_a_cohort_with_further_columns_needs_by():
    masked = gl.patches({"image": "*.npy", "mask": cohort()}, (2, 2), gl.anywhere(9))
    for source in (cohort(), tiles(cohort()), masked, gl.concat([tiles(cohort())])):
        with pytest.raises(ValueError, match=r"\['patient'\].*by="):
            gl.split(source, [1, 1])
    only_names = gl.images("*.npy", table={"slide": NAMES})
    assert held_out(only_names) == held_out(cohort(), "image") == RECORDED["glob"]


def assert_disjoint(source, name, **options):
    for seed in range(4):
        train, test = (values(p, name) for p in gl.split(source, [1, 1], seed=seed, **options))
        assert train and test and set(train).isdisjoint(test)


def test_tables_split_by_image_inside_other_sources():
    first, second = gl.table({"fov": list("aabbcc")}), gl.table({"fov": list("ccddee")})
    assert_disjoint(gl.concat([first, second]), "fov")
    assert_disjoint(gl.concat([first, second], weights=[1, 1]), "fov")
    assert_disjoint(gl.map(first, dict), "fov")
    assert_disjoint(gl.views(first, twin=gl.related()), "twin_fov")
    with pytest.raises(ValueError, match=r"\['fov'\], and another does not.*by="):
        gl.split(gl.concat([first, {"slide": list("ab")}]), [1, 1])


@pytest.mark.parametrize("by", [None, "index"])
@pytest.mark.parametrize(
    "source",
    [gl.rows({"x": np.arange(6)}), gl.table({"x": range(6)}), [{"x": x} for x in range(6)]],
)
def test_copies_of_a_sample_stay_together(source, by):
    repeated = gl.subset(source, [0, 1, 2, 3, 4, 5] * 3)
    assert_disjoint(repeated, "x", by=by)
    assert_disjoint(gl.subset(gl.map(repeated, dict), range(2, 18)), "x", by=by)
    assert_disjoint(gl.concat([source, gl.subset(source, [4, 1, 2]), source]), "x", by=by)
    with pytest.raises(ValueError, match="split first"):
        gl.split(gl.subset(gl.concat([source, repeated], [3, 1]), range(20)), [1, 1], by)


@pytest.mark.parametrize(
    ("patient", "message"),
    [
        (None, "no 'patient'|'patient' is empty"),
        (" ", "for some samples|has no"),
        ("NA", "'patient' is 'NA'"),
        ("#N/A", "'patient' is '#N/A'"),
        ("p1", "both 'P1' and 'p1'|both 'p1' and 'P1'"),
        ("P 1", "holds both"),
        ("007", "holds both"),
    ],
)
def test_doubtful_groups_are_refused(patient, message):
    patients = ["P1", "7", *"abcdefg", patient]
    joined = gl.concat([{"patient": patients[:2]}, {"patient": patients[2:]}])
    images = cohort(patients=patients)
    drawn = gl.patches(images, (2, 2), gl.anywhere(9))
    for source in ({"patient": patients}, joined, images, tiles(images), drawn):
        with pytest.raises(ValueError, match=message):
            gl.split(source, [1, 1], by="patient")


def test_a_missing_number_is_no_group():
    with pytest.raises(ValueError, match="'patient' is empty"):
        gl.split({"patient": [1, 2, np.nan]}, [1, 1], by="patient")


def test_a_part_with_no_samples_is_not_dealt_anew():
    train = gl.split(gl.images("*.npy"), [1, 1])[0]
    at = gl.corners({"path": train.paths, "y": [0] * 5, "x": [0] * 5})
    with pytest.raises(ValueError, match=r"part 1 would be empty.*seed="):
        gl.split(gl.patches("*.npy", (2, 2), at), [1, 1])
