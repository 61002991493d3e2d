"""A user's own subclass of `gl.Source`, against plain indexing of its arrays."""

import json
import pickle

import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload import transforms as T
from tests.batches import column, samples

IMAGES = np.arange(24 * 6, dtype=np.float32).reshape(24, 1, 2, 3)
PATIENTS = np.array(list("abcdef")).repeat(4)


class Scans(gl.Source):
    """Only the two methods that are required."""

    def __len__(self):
        return len(IMAGES)

    def gather(self, indices, keys):
        return {
            "image": IMAGES[indices],
            "scan": indices,
            "patient": PATIENTS[indices],
            "noise": gl.random.uniform(keys),
        }


class Described(Scans):
    def __init__(self, version=1):
        self.version = version

    def column(self, name):
        return {"patient": PATIENTS, "rare": np.arange(24) < 2, "short": [1, 2]}.get(name)

    def identity(self):
        return {"version": self.version, "shape": (2, 3)}


class Returning(Scans):
    def __init__(self, function):
        self.function = function

    def gather(self, indices, keys):
        return self.function(indices)


def scans(found, view=""):
    """The samples' scan numbers, after checking that all their entries belong to those."""
    numbers = column(found, f"{view}scan")
    assert column(found, f"{view}image") == IMAGES[numbers].tolist()
    assert column(found, f"{view}patient") == PATIENTS[numbers].tolist()
    return numbers


def epoch(loader):
    return [(batch["scan"].tolist(), batch["noise"].tolist()) for batch in loader]


def test_it_is_shuffled_as_a_dataset_of_its_length_is(device):
    found = samples(Scans(), device, shuffle=True)
    order = torch.cat(list(gl.Loader(range(24), 7, shuffle=True, seed=0, device="cpu"))).tolist()
    assert scans(found) == column(found, "index") == order
    assert order != sorted(order) == list(range(24))


def test_its_keys_follow_the_seed_and_the_epoch_but_not_the_batch_size():
    noise = column(samples(Scans()), "noise")
    assert len(set(noise)) == 24
    assert column(samples(Scans(), batch_size=5), "noise") == noise
    assert not set(column(samples(Scans(), seed=1), "noise")) & set(noise)
    loader = gl.Loader(Scans(), 24, seed=0, device="cpu")
    assert epoch(loader)[0][1] == noise
    assert not set(epoch(loader)[0][1]) & set(noise)


def test_ranks_get_disjoint_samples():
    ranks = [samples(Scans(), batch_size=4, shuffle=True, rank=r, world_size=3) for r in range(3)]
    assert [len(found) for found in ranks] == [8, 8, 8]
    assert sorted(number for found in ranks for number in scans(found)) == list(range(24))


@pytest.mark.parametrize("kind", [Scans, Described])
def test_it_resumes_within_an_epoch(kind):
    def loader():
        return gl.Loader(kind(), 5, shuffle=True, seed=3, device="cpu")

    whole, stopped, resumed = loader(), loader(), loader()
    batches = iter(stopped)
    next(batches)
    next(batches)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert epoch(resumed) == epoch(whole)[2:]
    assert epoch(pickle.loads(pickle.dumps(resumed))) == epoch(whole)


def test_a_state_of_other_data_is_refused():
    state = gl.Loader(Described(1), 5, device="cpu").state_dict()
    with pytest.raises(ValueError, match="version"):
        gl.Loader(Described(2), 5, device="cpu").load_state_dict(state)


def test_it_splits_by_sample_or_by_its_column():
    train, test = (scans(samples(part)) for part in gl.split(Scans(), [3, 1]))
    assert (len(test), sorted(train + test)) == (6, list(range(24)))
    train, test = (scans(samples(part)) for part in gl.split(Described(), [2, 1], by="patient"))
    assert (len(test), sorted(train + test)) == (8, list(range(24)))
    assert not set(PATIENTS[train]) & set(PATIENTS[test])


def test_its_columns_serve_samplers_and_views():
    balanced = scans(samples(Described(), batch_size=8, sampler=gl.sampler(balance="rare")))
    assert sum(number < 2 for number in balanced) == 12
    found = samples(gl.views(Described(), other=gl.related(same="patient")))
    anchors, others = np.array(scans(found, "anchor_")), np.array(scans(found, "other_"))
    assert (anchors != others).all()
    assert (PATIENTS[anchors] == PATIENTS[others]).all()


def test_it_is_concatenated_with_its_own_kind_and_with_a_builtin_source(device):
    found = samples(gl.concat([Scans(), gl.subset(Scans(), [9, 2])]), device, shuffle=True)
    expected = [(0, number) for number in range(24)] + [(1, 2), (1, 9)]
    assert sorted(zip(column(found, "source_index"), scans(found), strict=True)) == expected
    own = Returning(lambda indices: {"image": IMAGES[indices], "file_index": 0 * indices})
    found = samples(gl.concat([own, gl.rows({"image": -IMAGES})]), device)
    assert column(found, "image") == np.concatenate([IMAGES, -IMAGES]).tolist()


def test_it_is_mapped_sample_by_sample():
    source = gl.map(Described(), lambda s: {"total": s["image"].sum(), "scan": s["scan"]})
    found = samples(gl.split(source, [1, 1], by="patient")[1], shuffle=True)
    numbers = column(found, "scan")
    assert column(found, "total") == IMAGES[numbers].sum(axis=(1, 2, 3)).tolist()
    assert (len(numbers), len(set(PATIENTS[numbers]))) == (12, 3)


def test_a_transform_gets_its_batches(device):
    found = samples(Scans(), device, transform=T.compose(T.center_crop((2, 1)), T.normalize(1, 2)))
    assert column(found, "image") == ((IMAGES[..., 1:2] - 1) / 2).tolist()


def test_one_sample_is_the_same_at_every_look():
    source = Scans()
    assert scans([source[5], source[-1]]) == [5, 23]
    assert source[5]["noise"] == source[5]["noise"] == gl.subset(source, range(9))[5]["noise"]
    assert scans(list(source)) == list(range(24))
    with pytest.raises(IndexError, match="there are 24"):
        source[24]


def test_a_buffer_that_it_reuses_does_not_alter_earlier_batches():
    buffer = np.zeros(6, ">i4")

    def fill(indices):
        buffer[:] = indices
        return {"scan": buffer}

    batches = list(gl.Loader(Returning(fill), 6, device="cpu"))
    assert torch.cat([batch["scan"] for batch in batches]).tolist() == list(range(24))


def test_a_source_with_set_epoch_is_not_loaded_early():
    class Changing(Scans):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def gather(self, indices, keys):
            return {"epoch": [self.epoch] * len(indices)}

    source = Changing()
    with gl.Loader(source, 24, device="cpu") as loader:
        for number in range(3):
            source.set_epoch(number)
            assert [batch["epoch"] for batch in loader] == [[number] * 24]


def test_its_own_attributes_collide_with_nothing():
    source = Scans()
    source.samples = source.load = source.start = source.members = source.title = None
    assert scans(samples(source)) == list(range(24))


def test_a_builtin_source_has_the_same_method():
    tiles = gl.patches(IMAGES[0, 0], (2, 1), gl.grid())

    class Reversed(gl.Source):
        def __len__(self):
            return len(tiles)

        def gather(self, indices, keys):
            return tiles.gather(len(tiles) - 1 - indices, keys)

    assert isinstance(tiles, gl.Source)
    assert np.squeeze(column(samples(Reversed()), "image")).tolist() == [[2, 5], [1, 4], [0, 3]]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda i: {"x": i[1:]}, ValueError, r"'x' from Returning\.gather has 6 items for 7"),
        (lambda i: {"x": ["a"]}, ValueError, "1 items for 7"),
        (lambda i: {"x": 3}, TypeError, "'x' .* is a single int"),
        (lambda i: [{"x": n} for n in i], TypeError, "returned a list, but must return one dict"),
        (lambda i: {"index": i}, ValueError, "named 'index'"),
        (lambda i: {}["gone"], KeyError, r"(?s)gone.*Returning\.gather.*\[0 1 2 3 4 5 6\]"),
    ],
)
def test_a_wrong_batch_is_named(function, error, message):
    with pytest.raises(error, match=message):
        samples(Returning(function))


def test_a_missing_or_wrong_method_is_named():
    methods = {"__len__": Scans.__len__, "gather": Scans.gather}
    for missing in methods:
        with pytest.raises(TypeError, match=missing):
            type("Half", (gl.Source,), {n: m for n, m in methods.items() if n != missing})()
    with pytest.raises(TypeError, match=r"Subclass gl\.Source"):
        gl.Loader(type("Unrelated", (), methods)(), 2)
    for source, name, message in [
        (Scans(), "patient", r"Scans has no column 'patient': define column\("),
        (Described(), "age", "returned None"),
        (Described(), "short", "one value for each of 24"),
    ]:
        with pytest.raises(ValueError, match=message):
            gl.split(source, [1, 1], by=name)
    with pytest.raises(TypeError, match=r"Described\.identity must return JSON"):
        gl.Loader(Described(object()), 2).state_dict()
    with pytest.raises(TypeError, match="collate_fn and threads are for datasets"):
        gl.Loader(Scans(), 2, collate_fn=list)


def test_a_source_shows_only_its_documented_names():
    patches = gl.patches(np.zeros((8, 8)), (4, 4), gl.grid())
    built = [
        patches,
        gl.rows({"x": np.zeros(3)}),
        gl.concat([patches]),
        gl.subset(patches, [0]),
        gl.views(patches, positive=gl.related()),
        gl.map(patches, len),
    ]
    shown = [{name for name in dir(source) if not name.startswith("_")} for source in built]
    usual = {"column", "gather", "identity"}
    assert shown == [usual] * 5 + [usual | {"failures"}]
