"""`gl.sampler`: what each rule promises, and what all promise for ranks and resuming."""

import collections
import itertools
import json
import warnings

import numpy as np
import pytest
from scipy import stats

import gpuload as gl
from gpuload import random
from gpuload.sampling.permutation import permute

GROUP = np.repeat([0, 1, 2], [26, 13, 2])
TABLE = {
    "group": GROUP,
    "label": ["rare" if i % 10 == 0 else "usual" for i in range(41)],
    "w": GROUP + 1.0,
}
RULES = {
    "none": {},
    "steps": {"steps": 3},
    "weights": {"weights": "w"},
    "balance": {"balance": "label"},
    "group": {"group": "group"},
    "group and steps": {"group": "group", "steps": 4},
    "everything": {"group": "group", "balance": "label", "weights": "w", "mix": 0.25},
    "local": {"local": 3},
    "local and steps": {"local": 3, "steps": 4},
    "local and weights": {"local": 3, "weights": "w"},
    "local and group": {"local": 3, "group": "group"},
    "local and everything": {"local": 3, "group": "group", "balance": "label", "mix": 0.25},
}


def loader(batch_size, rule, source=TABLE, **options):
    options = {"shuffle": True, "seed": 0, "device": "cpu"} | options
    return gl.Loader(source, batch_size, sampler=gl.sampler(**rule), **options)


def epoch(loader):
    return [batch["index"].tolist() for batch in loader]


def across_ranks(batch_size, world, rule, state=None):
    """Each step's samples, with the keys that their transform gets."""

    def transform(batch, keys):
        return list(zip(batch["index"].tolist(), keys.tolist(), strict=True))

    ranks = [
        loader(batch_size, rule, transform=transform, rank=r, world_size=world)
        for r in range(world)
    ]
    for each in ranks if state else ():
        each.load_state_dict(json.loads(json.dumps(state)))
    with warnings.catch_warnings(action="ignore"):
        epochs = [list(each) for each in ranks]
    assert state or {len(each) for each in epochs} == {len(each) for each in ranks}
    assert all(0 < len(batch) <= batch_size for each in epochs for batch in each)
    assert len({json.dumps(each.state_dict()) for each in ranks}) == 1
    return [[pair for batch in step for pair in batch] for step in zip(*epochs, strict=True)]


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_any_rule_gives_the_same_on_other_ranks_and_resumes_exactly(rule):
    whole = across_ranks(8, 1, rule)
    assert list(itertools.chain(*across_ranks(4, 2, rule))) == list(itertools.chain(*whole))
    first = loader(8, rule)
    assert len(list(itertools.islice(first, 2))) == 2
    rest = across_ranks(4, 2, rule, first.state_dict())
    assert list(itertools.chain(*rest)) == list(itertools.chain(*whole[2:]))
    if rule.keys() & {"group", "steps"}:
        with pytest.raises(ValueError, match="global batch size of 8"):
            loader(5, rule).load_state_dict(first.state_dict())
    else:
        rest = across_ranks(3, 3, rule, first.state_dict())
        assert list(itertools.chain(*rest)) == list(itertools.chain(*whole[2:]))
    with pytest.raises(ValueError, match="sampler="):
        loader(8, {"weights": np.arange(41)}).load_state_dict(first.state_dict())


def test_weights():
    weights = np.array([0, 1, 2, 0, 5, 0])
    drawn = np.bincount(
        loader(8000, {"weights": weights, "steps": 1}, range(6)).peek(), minlength=6
    )
    assert not drawn[weights == 0].any()
    assert stats.chisquare(drawn[weights > 0], weights[weights > 0] * 1000).pvalue > 0.001


def test_every_batch_is_balanced_and_classes_have_no_fixed_place():
    labels = [batch["label"] for batch in loader(6, {"balance": "label", "steps": 30})]
    assert {each.count("rare") for each in labels} == {3}
    assert {each[0] for each in labels} == {"rare", "usual"}


@pytest.mark.parametrize("drop_last", [False, True])
def test_groups_give_each_sample_once(drop_last):
    batches = loader(6, {"group": "group"}, drop_last=drop_last)
    first, second = epoch(batches), epoch(batches)
    assert first != second
    assert all(len(set(GROUP[batch])) == 1 for batch in first)
    seen = list(itertools.chain(*first))
    assert len(set(seen)) == len(seen) == (36 if drop_last else 41)
    assert sorted(map(len, first)) == ([6] * 6 if drop_last else [2, 3, 4, 4, 4, 6, 6, 6, 6])


def test_a_group_smaller_than_the_world_repeats_the_fewest():
    with pytest.warns(UserWarning, match="^2 samples are repeated"):
        epoch(loader(2, {"group": "group"}, rank=0, world_size=4))
    seen = [index for step in across_ranks(2, 4, {"group": "group"}) for index, _ in step]
    assert (len(seen), len(set(seen))) == (43, 41)


def test_groups_mix_and_balance_together():
    for batch in loader(8, {"group": "group", "mix": 0.25, "steps": 40}):
        assert collections.Counter(batch["group"].tolist()).most_common(1)[0][1] == 6
    balanced = loader(4, {"group": "group", "balance": "label"})
    for batch in itertools.chain(balanced, balanced, balanced):  # 4 does not divide 41
        assert (len(batch["group"].unique()), batch["label"].count("rare")) == (1, 2)


def test_short_epochs_go_on_through_the_data():
    batches = loader(4, {"steps": 3})
    seen = [index for _ in range(7) for batch in epoch(batches) for index in batch]
    assert sorted(seen[:41]) == sorted(seen[41:82]) == list(range(41))
    assert seen[:41] != seen[41:82]


@pytest.mark.parametrize("length", [300, 70_000, 10**9])
def test_a_shuffle_has_no_favourite_place_or_neighbour(length):
    keys = random.fold(random.key_of(0), np.arange(600))[:, None]
    first, second = np.array([permute(np.array([0, 1]), length, key) for key in keys]).T
    for values in (first, (second - first) % length):
        assert stats.chisquare(np.bincount(values * 10 // length)).pvalue > 0.001
    many = np.arange(min(length, 70_000))
    assert permute(many, length, keys[0])[:2].tolist() == [first[0], second[0]]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"weights": [1, 2]}, "41 samples"),
        ({"weights": -np.ones(41)}, r"weights\[0\] is -1"),
        ({"weights": "label"}, "balance="),
        ({"balance": "lable"}, "nearest is 'label'"),
        ({"group": [None, *"a" * 40]}, "sample 0 has no value"),
        ({"mix": 0.5}, "group="),
    ],
)
def test_a_bad_rule_is_named(rule, message):
    with pytest.raises(ValueError, match=message):
        loader(4, rule)
