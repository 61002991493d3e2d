"""`gl.concat`, `gl.views`, `gl.split` and stored statistics, on plates of tracked cells."""

import collections
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
import zarr

import gpuload as gl
from gpuload import transforms as T
from gpuload.reading import reader
from gpuload.reading.plan import planner
from tests import stores
from tests.batches import box, column, samples
from tests.stores import assert_same_bytes

SIZE, WELLS = (2, 5, 6), ["A/1", "A/2", "B/1"]
TRIPLET = {
    "positive": gl.related(same="track_id", offset={"t": 1}),
    "negative": gl.related(same="t", different="track_id"),
}


def mark(well, t, channel):
    return 100 * WELLS.index(well) + 10 * t + ["Phase3D", "raw GFP"].index(channel)


def plate(path, names, seed, **options):
    """Its source, and its data with the channels as the source gives them."""
    data = {
        well: stores.values((4, 2, 4, 20, 24), "float32", seed + i) for i, well in enumerate(WELLS)
    }
    stores.write_plate(path, {well: {"data": data[well], "channels": names} for well in WELLS})
    zarr.open_group(path).attrs["normalization"] = {
        name: {"dataset_statistics": {"mean": -1, "std": len(name)}} for name in names
    }
    for well in WELLS:
        zarr.open_group(path / well / "0").attrs["normalization"] = {
            name: {
                "fov_statistics": {"mean": mark(well, 9, name), "std": 2},
                "timepoint_statistics": {
                    str(t): {"mean": mark(well, t, name), "std": 2} for t in range(4)
                },
            }
            for name in names
        }
    rows = [
        (f"/{well}/0", track, t, 5 + 3 * track + t, 18 - 4 * track, names[track % 2])
        for well, track, t in itertools.product(WELLS, range(3), range(4))
    ]
    table = pd.DataFrame(rows, columns=["fov_name", "track_id", "t", "y", "x", "marker"])
    at = gl.centers(table, channel=options.pop("channel", None))
    images = gl.images(path, ["Phase3D", "raw GFP"], **options)
    order = [names.index("Phase3D"), names.index("raw GFP")]
    return gl.patches(images, SIZE, at, within={"z": (1, 3)}), [d[:, order] for d in data.values()]


@pytest.fixture
def plates(tmp_path):
    first = plate(tmp_path / "a.zarr", ["Phase3D", "raw GFP"], 0, statistics="timepoint")
    second = plate(tmp_path / "b.zarr", ["raw GFP", "Phase3D"], 5, statistics="timepoint")
    return gl.concat([first[0], second[0]]), [first[1], second[1]]


def test_triplets_from_two_plates_come_from_one_plan(plates, device, monkeypatch):
    cells, data = plates
    plans = []
    monkeypatch.setattr(reader, "make_plan", lambda *a: plans.append(1) or planner.make_plan(*a))
    found = samples(gl.views(cells, **TRIPLET), device, 18, shuffle=True, head_start=False)
    assert len(plans) == 3
    assert sorted(column(found, "index")) == list(range(2 * 3 * 3 * 3))
    for sample in found:
        a, p, n = (
            {name.removeprefix(view): v for name, v in sample.items() if name.startswith(view)}
            for view in ("anchor_", "positive_", "negative_")
        )
        assert (p["track_id"], p["t"], n["t"]) == (a["track_id"], a["t"] + 1, a["t"])
        assert n["track_id"] != a["track_id"]
        for view in (a, p, n):
            assert view["image_index"] == a["image_index"]
            stored = data[a["source_index"]][a["image_index"]]
            assert_same_bytes(view["image"], stored[view["t"], :, *box(view["origin"], SIZE)])
            well = WELLS[a["image_index"]]
            assert view["image_mean"].tolist() == [
                mark(well, view["t"], "Phase3D") + c for c in (0, 1)
            ]


def test_each_view_has_its_own_statistics_and_draws(plates):
    source = gl.views(plates[0], positive=TRIPLET["positive"], twin=gl.related())
    raw = next(iter(gl.Loader(source, 4, seed=0, device="cpu")))
    each = T.compose(T.normalize("image_mean", "image_std"), T.random_offset((-0.1, 0.1)))
    augment = T.views(anchor=each, positive=each, twin=each)
    for transform in (augment, T.compile(augment, backend="eager")):
        batch = transform(raw)
        assert batch.keys() == raw.keys()
        for view in ("anchor", "positive", "twin"):
            expected = (raw[f"{view}_image"] - raw[f"{view}_image_mean"][..., None, None, None]) / 2
            torch.testing.assert_close(batch[f"{view}_image"], expected, atol=0.11, rtol=0)
        assert raw["twin_image"].equal(raw["anchor_image"])
        assert (batch["twin_image"] != batch["anchor_image"]).all()


def test_statistics_by_scope_and_one_channel_for_each_row(tmp_path):
    names = ["raw GFP", "Phase3D"]
    source, data = plate(tmp_path / "a", names, 0, statistics="fov", channel="marker")
    for sample in samples(source):
        i, channel = sample["image_index"], int(sample["marker"] == "raw GFP")
        expected = data[i][sample["t"], [channel], *box(sample["origin"], SIZE)]
        assert_same_bytes(sample["image"], expected)
        assert sample["image_mean"].tolist() == [mark(WELLS[i], 9, sample["marker"])]
    assert plate(tmp_path / "b", names, 0, statistics="dataset")[0][0]["image_std"].tolist() == [
        7,
        7,
    ]
    with pytest.raises(ValueError, match=r"no fov_statistics.*gpuload stats"):
        gl.images(np.ones((2, 2)), statistics="fov")


@pytest.mark.parametrize(
    ("rule", "holds"),
    [
        ({"same": "a"}, lambda x, y: x.a == y.a and x.Index != y.Index),
        ({"different": ["a", "b"]}, lambda x, y: (x.a, x.b) != (y.a, y.b)),
        ({"offset": {"h": 0.1}}, lambda x, y: round(y.h - x.h, 5) == 0.1),
        (
            {"same": "a", "different": "b", "offset": {"h": (-0.1, 0.3)}},
            lambda x, y: x.a == y.a and x.b != y.b and -0.1 <= round(y.h - x.h, 5) <= 0.3,
        ),
    ],
)
def test_partners_are_all_and_only_those_that_meet_the_rule(rule, holds):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.choice(list("pqr"), 16), "b": rng.integers(3, size=16)})
    frame["h"] = rng.integers(8, size=16) * 0.1
    source = gl.views(frame, other=gl.related(**rule))
    loader = gl.Loader(source, 9000, seed=0, device="cpu", sampler=gl.sampler(steps=1))
    batch = loader.peek()
    seen = set(zip(batch["anchor_row"].tolist(), batch["other_row"].tolist(), strict=True))
    pairs = itertools.product(frame.itertuples(), repeat=2)
    assert seen == {(x.Index, y.Index) for x, y in pairs if holds(x, y)}


def test_a_split_keeps_each_field_of_view_on_one_side(plates):
    def fovs(source, view=""):
        found = samples(source)
        return set(
            zip(
                column(found, f"{view}source_index"),
                column(found, f"{view}image_index"),
                strict=True,
            )
        )

    train, test = gl.split(plates[0], [0.7, 0.3])
    assert (len(fovs(train)), len(fovs(test)), len(fovs(train) | fovs(test))) == (4, 2, 6)
    assert fovs(gl.split(plates[0], [0.7, 0.3])[1]) == fovs(test)
    assert fovs(gl.split(plates[0], [0.7, 0.3], seed=1)[1]) != fovs(test)
    anyone = gl.views(plates[0], other=gl.related(different="t", across_images=True))
    assert fovs(gl.split(anyone, [0.7, 0.3])[1], "other_") == fovs(test)


def test_drawn_patches_and_tables_split_too():
    source = gl.patches([np.full((4, 4), i) for i in range(5)], (2, 2), gl.anywhere(100))
    parts = [set(column(samples(part), "image_index")) for part in gl.split(source, (4, 1))]
    assert (len(parts[0]), len(parts[1]), len(parts[0] | parts[1])) == (4, 1, 5)
    train, test = gl.split({"patient": list("aabbccdd"), "n": range(8)}, (3, 1), by="patient")
    assert (len(train), len(set(test["patient"]))) == (6, 1)
    with pytest.raises(ValueError, match=r"1 values of \['image'\] cannot be split into 2"):
        gl.split(gl.patches(np.ones((4, 4)), (2, 2), gl.anywhere(9)), (4, 1))


def test_sources_with_other_axes_and_padding_share_a_batch(device):
    flat, deep = stores.values((3, 3)), stores.values((5, 3, 1))
    sources = [
        gl.patches(flat, (4, 4), gl.grid(), pad=1),
        gl.patches(gl.images(deep, axes="xyc"), (4, 4), gl.grid(), pad=2),
    ]
    found = samples(gl.concat([gl.concat(sources), sources[0]]), device)
    assert (column(found, "source_index"), column(found, "index")) == ([0, 0, 0, 1], [0, 1, 2, 3])
    assert_same_bytes(found[3]["image"][0], np.pad(flat, (0, 1), constant_values=1))
    assert_same_bytes(
        found[2]["image"][0], np.pad(deep.T[0, :, 1:], [(0, 1), (0, 0)], constant_values=2)
    )
    with pytest.raises(ValueError, match=r"sources 0 and 1.*\(1, 4, 4\).*\(1, 2, 2\)"):
        samples(gl.concat([sources[0], gl.patches(flat, (2, 2), gl.grid())]))


def test_weights_give_exact_fractions_and_reach_every_sample():
    source = gl.concat([{"n": range(3)}, {"n": range(100, 117)}], weights=[1, 1])
    loader, seen = gl.Loader(source, 20, seed=0, device="cpu"), set()
    for batch in (batch for _ in range(20) for batch in loader):
        assert batch["source_index"].tolist() == [0] * 10 + [1] * 10
        assert sorted(collections.Counter(batch["n"][:10].tolist()).values()) == [3, 3, 4]
        seen |= set(batch["n"].tolist())
    assert len(seen) == 20


def test_several_crops_from_each_read():
    image = torch.arange(2 * 81.0).view(2, 1, 9, 9)
    batch = {"image": image, "mask": image.long(), "name": ["a", "b"]}
    crops = T.repeat(T.compose(T.random_crop((3, 3)), masks=["mask"]), 4)
    result = T.compile(crops, backend="eager")(batch, gl.random.keys(2, 0))
    assert result["name"] == list("aaaabbbb")
    assert result["image"].equal(result["mask"].float())
    assert (result["mask"][:, 0, 0, 0] // 81).tolist() == [0] * 4 + [1] * 4
    assert len(result["mask"][:, 0, 0, 0].unique()) > 5


def test_a_split_holds_across_joined_sources(plates):
    halves = [gl.subset(plates[0], np.arange(start, len(plates[0]), 2)) for start in (0, 1)]
    sides = [
        set(part.column("image").take(slice(None))) for part in gl.split(gl.concat(halves), [2, 1])
    ]
    assert (len(sides[0]), len(sides[1]), len(sides[0] | sides[1])) == (4, 2, 6)
    tables = [{"patient": np.arange(low, low + 16) // 2} for low in (0, 6)]
    pairs = gl.concat([gl.views(table, other=gl.related("patient")) for table in tables], [1, 2])
    train, test = (
        set(column(samples(p), "other_patient")) for p in gl.split(pairs, [2, 1], "patient")
    )
    assert train and test and not train & test
    with pytest.raises(ValueError, match="split first"):
        gl.split(gl.subset(pairs, range(9)), [1, 1])


def test_joined_sources_agree_in_types_and_channels(tmp_path):
    source = gl.concat([{"n": [1, 2]}, {"n": [0.5, 1.5]}])
    assert {batch["n"].dtype for batch in gl.Loader(source, 2)} == {torch.float64}
    with pytest.raises(ValueError, match=r"int64 in one and .*float32"):
        samples(gl.concat([gl.rows({"x": np.ones(2, dtype)}) for dtype in ("i8", "f4")]))
    paths = [stores.write_image(tmp_path / n, np.ones((2, 3, 3)), "cyx", n) for n in ("AB", "BA")]
    with pytest.raises(ValueError, match="channels="):
        gl.concat([gl.patches(path, (2, 2), gl.grid()) for path in paths])


def test_an_index_names_a_channel_that_only_its_own_plate_has(tmp_path):
    data = np.arange(3).repeat(4).reshape(3, 2, 2)
    for name, channels in {"a": "PGR", "b": "GP"}.items():
        image = {"data": data[: len(channels)], "axes": "cyx", "channels": channels}
        stores.write_plate(tmp_path / name, {"A/1": image})
    index = pd.DataFrame(
        {"store_path": [str(tmp_path / n) for n in "aabb"], "marker": list("RGGP")}
    )
    index = index.assign(fov_name="A/1/0", y=0, x=0)
    source = gl.patches(
        gl.images(index.store_path.unique()), (1, 1), gl.corners(index, channel="marker")
    )
    assert np.ravel(column(samples(source), "image")).tolist() == [2, 1, 0, 1]
    assert sorted(part.rows.tolist() for part in gl.split(index, [1, 1])) == [[0, 1], [2, 3]]
