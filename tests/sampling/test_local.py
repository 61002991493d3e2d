"""`gl.sampler(local=)`: diverse batches from runs that share a chunk, with unchanged chances."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import gpuload as gl
from tests import stores

RELEASED = Path(__file__).parents[1] / "fixtures/60f4ece/local_states.json"
SIDE, CHUNK, PATCH = 512, 32, 8
ROWS = np.random.default_rng(0).integers(0, SIDE - PATCH, (2, 8192))
TABLE = {"y": ROWS[0], "x": ROWS[1], "rare": ROWS[0] % 4 == 0, "half": ROWS[1] // 256}
TABLE["w"] = 1.0 + ROWS[1] % 3


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    path = tmp_path_factory.mktemp("local") / "a.zarr"
    data = (np.arange(SIDE**2) % 251).astype("u1").reshape(SIDE, SIDE)
    stores.write(path, data, (CHUNK, CHUNK), dimension_names=["y", "x"], shards=(SIDE, SIDE))
    return path


def loader(source, batch_size, rule, **options):
    options = {"shuffle": True, "seed": 0, "device": "cpu", "head_start": False} | options
    return gl.Loader(source, batch_size, sampler=gl.sampler(**rule), **options)


def patches(image, at):
    return gl.patches(image, (PATCH, PATCH), at)


def homes(batches):
    """The chunk under each patch's centre: (steps, batch)."""
    chunk = (np.stack([batch["origin"].numpy() for batch in batches]) + PATCH // 2) // CHUNK
    return chunk @ [SIDE // CHUNK, 1]


def diversity(homes):
    return np.mean([len(set(batch)) for batch in homes.tolist()])


@pytest.mark.parametrize(
    ("at", "rule"),
    [
        (gl.anywhere(2048), {}),
        (gl.grid(), {}),
        (gl.corners(TABLE), {"weights": "w"}),
        (gl.corners(TABLE), {"balance": "rare"}),
        (gl.corners(TABLE), {"group": "half"}),
        (gl.corners(TABLE), {"group": "half", "balance": "rare", "mix": 0.25}),
    ],
    ids=["anywhere", "grid", "weights", "balance", "group", "everything"],
)
def test_batches_are_as_diverse_as_a_plain_shuffles_and_decode_far_less(image, at, rule):
    local = loader(patches(image, at), 16, rule | {"steps": 48, "local": 16})
    plain = loader(patches(image, at), 16, rule | {"steps": 48})
    assert diversity(homes(local)) > 0.95 * diversity(homes(plain))
    saved = 1 - local.explain().decoded_bytes / plain.explain().decoded_bytes
    assert saved > 0.6
    assert local.explain().local_saving == pytest.approx(saved, abs=0.05)
    assert "local shuffle: saves" in str(local.explain())


def test_ranks_and_neighbouring_batches_have_different_chunks(image):
    source = patches(image, gl.anywhere(4096))
    rule = {"local": 64, "steps": 32}
    first, second = (homes(loader(source, 2, rule, rank=r, world_size=2)) for r in range(2))
    assert len(np.intersect1d(first, second)) <= 2  # of 256 chunks, by chance
    assert len(np.unique(first)) <= 16  # for 64 samples
    assert (first[1:] != first[:-1]).all()


@pytest.mark.parametrize("rule", [{}, {"group": np.arange(1000) % 3}], ids=["plain", "group"])
@pytest.mark.parametrize("local", [1, 7, 64, 5000])
def test_each_sample_comes_once_and_in_new_company(rule, local):
    made = loader(range(1000), 6, rule | {"local": local})
    first, second = ([batch.tolist() for batch in made] for _ in range(2))
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == [*range(1000)]
    assert first != second
    assert not rule or all(len({i % 3 for i in batch}) == 1 for batch in first)


def test_a_sample_keeps_its_chance_at_every_point_of_a_run():
    weights = np.array([0, 1, 2, 0, 5, 0, 1, 3])
    for rule in ({"weights": weights}, {"weights": weights, "balance": np.arange(8) < 4}):
        made = loader(range(8), 2000, rule | {"local": 5, "steps": 20})
        expected = weights / (np.where(np.arange(8) < 4, 6, 18) if "balance" in rule else 12)
        for batch in made:  # its samples belong to different runs, so they are independent
            drawn = np.bincount(batch, minlength=8)
            assert not drawn[weights == 0].any()
            assert stats.chisquare(drawn[weights > 0], 2000 * expected[weights > 0]).pvalue > 1e-4


def test_every_batch_is_balanced_in_every_epoch():
    made = loader(range(1001), 6, {"balance": np.arange(1001) < 50, "local": 8}, drop_last=True)
    assert {int((batch < 50).sum()) for _ in range(3) for batch in made} == {3}


def test_places_stay_uniform(image):
    made = loader(patches(image, gl.anywhere(2**20)), 2000, {"local": 3, "steps": 9})
    for batch in itertools.islice(made, 0, None, 4):
        corners = batch["origin"].numpy().ravel()
        assert stats.chisquare(np.bincount(corners, minlength=SIDE - PATCH + 1)).pvalue > 1e-3


def origins(made):
    return [corner for batch in made for corner in batch["origin"].tolist()]


@pytest.mark.parametrize("name", ["anywhere", "grid", "steps"])
def test_a_released_state_finishes_its_epoch_as_it_began(image, name):
    """60f4ece wrote these states, after three batches, and went on with these origins."""
    recorded = json.loads(RELEASED.read_text())[name]
    at = gl.grid() if name == "grid" else gl.anywhere(60)
    source = gl.patches(image, (PATCH, PATCH), at, within={"y": (0, 64), "x": (0, 64)})
    rule = {"local": 5, "steps": 9} if name == "steps" else {"local": 5}
    first, second, fresh = (loader(source, 4, rule) for _ in range(3))
    first.load_state_dict(recorded["state"])
    assert origins(pickle.loads(pickle.dumps(first))) == recorded["rest"]
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())  # interrupted once more
    assert origins(batches) == origins(second) == recorded["rest"][4:]
    fresh.set_epoch(recorded["state"]["epoch"] + 1)
    assert origins(first) == origins(fresh)


def test_a_damaged_count_of_runs_is_refused():
    made = loader(range(100), 4, {"local": 4})
    state = made.state_dict()
    state["sampler"]["open_runs"] = 0
    with pytest.raises(ValueError, match="open_runs=0"):
        made.load_state_dict(state)
