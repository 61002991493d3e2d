"""`gl.map` and `gl.indexed`."""

import itertools
import multiprocessing
import os
import random
import threading

import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload.sources.combine.map import close_workers
from tests.batches import column, samples

TABLE = {"smiles": ["C" * n for n in range(1, 31)], "weight": np.arange(30.0)}
QUIET = pytest.mark.filterwarnings("ignore:.*another takes its place")


def fragile(row):
    if row["weight"] % 4 == 1:
        raise ArithmeticError(row["smiles"])
    return {"length": len(row["smiles"])}


@pytest.mark.parametrize("processes", [False, True])
def test_filtered_rows_are_mapped(processes, device):
    def describe(row, seed):
        bits = np.full(3, len(row["smiles"]))[::-1]
        return {"bits": bits, "text": row["smiles"], "mesh": {1}, "pid": os.getpid(), "seed": seed}

    table = gl.table(TABLE).filter(lambda t: t["weight"] >= 20)
    found = samples(gl.map(table, describe, workers=2, processes=processes), device, shuffle=True)
    assert sorted(column(found, "index")) == list(range(10))
    for sample in found:
        assert sample["bits"].tolist() == [len(sample["text"])] * 3 == [21 + sample["index"]] * 3
        assert (sample["mesh"], sample["pid"] != os.getpid()) == ({1}, processes)
    again = samples(gl.map(table, describe, workers=1), batch_size=3, shuffle=True)
    assert column(again, "seed") == column(found, "seed")
    assert len(set(column(found, "seed"))) == 10
    assert not multiprocessing.active_children()


def test_each_sample_in_a_worker_has_random_state_of_its_own():
    def draw(sample):
        drawn = [np.random.rand(), random.random(), torch.rand((), dtype=torch.float64).item()]
        return {"drawn": np.append(sample["drawn"] if sample else [], drawn)}

    def two_epochs(workers):
        inner = gl.map([None] * 6, draw, workers=workers, processes=True)
        source = gl.map(inner, draw, workers=workers, processes=True)
        with gl.Loader(source, 3, seed=0, device="cpu") as loader:
            return torch.cat([batch["drawn"] for _ in range(2) for batch in loader])

    drawn = two_epochs(2)
    assert len(drawn.unique()) == 2 * 6 * 6
    assert drawn.equal(two_epochs(1))


def test_a_rank_maps_only_its_own_samples_and_on_several_threads():
    calls, together = [], threading.Barrier(3, timeout=30)
    source = gl.map(range(12), lambda n: (calls.append(n), together.wait(), n)[2], workers=3)
    found = samples(source, batch_size=3, shuffle=True, rank=1, world_size=2, head_start=False)
    assert sorted(calls) == sorted(column(found, "value")) == sorted(column(found, "index"))
    assert len(calls) == 6


@pytest.mark.parametrize("processes", [False, True])
def test_a_failure_raises_with_its_row(processes):
    with pytest.raises(ArithmeticError, match=r"(?s)CC.*row 1 of the table"):
        samples(gl.map(TABLE, fragile, processes=processes))


@QUIET
def test_replacements_are_deterministic_counted_and_stay_within_a_split():
    source = gl.map(TABLE, fragile, on_error="replace")
    part = gl.subset(gl.map(source, lambda sample: sample), np.arange(10, 22))
    found = samples(part, batch_size=5)
    assert column(found, "length") == [11 + index for index in column(found, "index")]
    assert column(found, "index") == column(samples(part, batch_size=12), "index")
    assert (len(found), sorted(source.failures)) == (12, [13, 17, 21])
    assert gl.Loader(part, 1).explain().failures == 3
    with pytest.raises(RuntimeError, match="more than max_failures=3"):
        samples(gl.map(TABLE, fragile, on_error="replace", max_failures=0.1))


@QUIET
def test_a_worker_that_dies_is_a_failure_like_any_other():
    def crash(n):
        return os._exit(3) if n == 2 else n

    with pytest.raises(RuntimeError, match=r"(?s)exit code 3.*sample 2"):
        samples(gl.map(range(6), crash, processes=True))
    values = column(samples(gl.map(range(6), crash, processes=True, on_error="replace")), "value")
    assert (len(values), 2 in values) == (6, False)


def test_none_is_a_failure():
    with pytest.raises(ValueError, match=r"(?s)returned None.*sample 1"):
        samples(gl.map(range(2), {0: "a"}.get))


def test_patches_and_results_of_differing_length():
    data = np.arange(12).reshape(2, 6)
    tiles = gl.patches(data, (2, 2), gl.grid())
    source = gl.map(tiles, lambda s: {"large": s["image"][s["image"] > 2]}, ragged="large")
    batch = gl.Loader(source, 3, device="cpu").peek()
    assert batch["large"].tolist() == [6, 7, 3, 8, 9, 4, 5, 10, 11]
    assert (batch["ptr"].tolist(), batch["batch"].bincount().tolist()) == ([0, 2, 5, 9], [2, 3, 4])
    with pytest.raises(ValueError, match="ragged="):
        samples(gl.map(range(3), np.ones))


def test_an_iterator_is_consumed_once_and_only_as_far_as_asked():
    counter = itertools.count()
    items = gl.indexed(counter, length=10**9)
    assert (items[3], items[1], items[3]) == (3, 1, 3)
    assert gl.Loader(gl.map(items, str, processes=True), 6).peek()["value"] == list("012345")
    assert next(counter) == 6
    assert list(gl.indexed(iter("abc"))) == ["a", "b", "c"]
    assert gl.indexed(iter("abc"))[-1] == "c"
    broken = gl.indexed(1 // n for n in (1, 0, 1))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            broken[2]
    with pytest.raises(ValueError, match="ended after 3"):
        gl.indexed("abc", 5)[4]


def test_a_data_loaders_workers_do_not_share_ours():
    source = gl.map(range(60), abs, processes=True, workers=1)
    assert source[3]["value"] == 3
    batches = torch.utils.data.DataLoader(source, 4, num_workers=2, multiprocessing_context="fork")
    assert torch.cat([batch["value"] for batch in batches]).tolist() == list(range(60))
    close_workers(source)


@QUIET
def test_a_failure_deep_inside_is_replaced_within_the_outermost_source():
    inner = gl.concat([gl.map(TABLE, fragile, on_error="replace")])
    found = samples(gl.subset(gl.map(inner, dict), np.arange(10, 22)))
    assert column(found, "length") == [11 + index for index in column(found, "index")]
