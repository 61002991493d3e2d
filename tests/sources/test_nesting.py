"""Sources within sources draw independently, and keep their columns' values."""

import collections
import itertools

import numpy as np
import pytest
import tifffile

import gpuload as gl


def whole_epoch(source):
    return gl.Loader(source, len(source), seed=0, device="cpu").peek()


def test_nested_weights_reach_every_sample_equally():
    joined = gl.rows({"x": np.arange(12)})
    for other in (2, 14, 28):  # each level takes a random part of the one inside it
        joined = gl.concat([joined, gl.rows({"x": np.full(other, -1)})], weights=[2, 3])
    drawn = whole_epoch(gl.subset(joined, np.zeros(60_000, int)))["x"].numpy()
    counts = np.bincount(drawn[drawn >= 0], minlength=12)
    np.testing.assert_allclose(counts, 60_000 * (11 / 28) * (6 / 14) / 12, rtol=0.15)


def test_views_of_views_choose_their_partners_independently():
    inner = gl.views(gl.table({"group": [0] * 4}), near=gl.related("group"))
    outer = gl.views(inner, far=gl.related("group"))
    batch = whole_epoch(gl.subset(outer, np.zeros(900, int)))
    pairs = zip(batch["anchor_near_row"].tolist(), batch["far_anchor_row"].tolist(), strict=True)
    counts = collections.Counter(pairs)
    assert counts.keys() == set(itertools.product([1, 2, 3], repeat=2))
    assert min(counts.values()) > 60


def test_each_map_gets_a_seed_of_its_own():
    inner = gl.map(range(50), lambda _, seed: {"first": seed})
    batch = whole_epoch(gl.map(inner, lambda sample, seed: sample | {"second": seed}))
    assert batch["first"].tolist() == whole_epoch(inner)["first"].tolist()
    assert (batch["first"] != batch["second"]).all()


def test_only_the_column_that_differs_is_promoted():
    ids = [2**60 + 1, 2**60 + 3]
    tables = [{"id": [1], "track_id": ids[:1]}, {"id": [0.5], "track_id": ids[1:]}]
    batch = whole_epoch(gl.concat(tables))
    assert (batch["id"].tolist(), batch["track_id"].tolist()) == ([1, 0.5], ids)
    batch = whole_epoch(gl.concat([gl.views(each, track=gl.related()) for each in tables]))
    assert (batch["track_id"].tolist(), batch["track_track_id"].tolist()) == ([1, 0.5], ids)


@pytest.mark.parametrize("ids", [(2**63 + 1, 2**60 + 1), (2**60 + 1, -1)])
def test_unsigned_and_signed_columns_stay_integers(ids):
    joined = gl.concat([{"id": np.array(ids[:1], "u8")}, {"id": np.array(ids[1:], "i8")}])
    assert whole_epoch(joined)["id"].tolist() == joined.column("id").values.tolist() == list(ids)


@pytest.mark.parametrize("ids", [(2**60 + 1, np.nan), (2**63 + 1, -1)])
def test_integers_that_would_be_rounded_are_refused(ids):
    with pytest.raises(ValueError, match=f"'id' holds the integer {ids[0]}"):
        gl.concat([{"id": np.array([each])} for each in ids])
    with pytest.raises(ValueError, match=f"'id' holds the integer {ids[0]}"):
        whole_epoch(gl.map(ids, lambda each: {"id": each}))


def test_other_stains_share_a_batch_only_if_they_were_chosen(tmp_path):
    def stained(*names, **options):
        metadata = {"axes": "CYX", "Channel": {"Name": list(names)}}
        path = tmp_path / f"{names[1]}.ome.tif"
        tifffile.imwrite(path, np.zeros((2, 8, 8), "u1"), metadata=metadata)
        return gl.patches(gl.images(path, **options), (4, 4), gl.anywhere(2))

    chosen = [stained("DAPI", stain, channels=[0, 1]) for stain in ("CD3", "CD8")]
    assert whole_epoch(gl.concat(chosen))["image"].shape == (4, 2, 4, 4)
    with pytest.raises(ValueError, match=r"'CD3'\] in one source and .*'CD8'\].*channels="):
        gl.concat([stained("DAPI", "CD3"), stained("DAPI", "CD8")])


def test_stains_are_compared_though_the_first_image_names_none(tmp_path):
    paths = [np.zeros((8, 8), "u1")]
    for stain in ("DAPI", "GFP"):
        paths.append(tmp_path / f"{stain}.ome.tif")
        tifffile.imwrite(paths[-1], paths[0], metadata={"Channel": {"Name": [stain]}})
    with pytest.raises(ValueError, match=r"GFP.*DAPI.*channels="):
        list(gl.images(paths))
    assert len(list(gl.images(paths, channels=0))) == 3


def test_a_tables_partners_come_from_the_anchors_image():
    table = {"fov": list("aabb"), "track_id": [1] * 4, "t": [0, 1, 0, 1]}
    rule = {"same": "track_id", "offset": {"t": 1}}
    for options, partners in [({}, {1}), ({"across_images": True}, {1, 3})]:
        views = gl.views(table, later=gl.related(**rule, **options))
        assert set(whole_epoch(gl.subset(views, [0] * 40))["later_row"].tolist()) == partners
    photos = {"path": list("abcd"), "kind": [0, 0, 1, 1]}
    assert whole_epoch(gl.views(photos, kin=gl.related("kind")))["kin_path"] == list("badc")
