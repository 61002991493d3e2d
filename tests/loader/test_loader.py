"""`gl.Loader`: order, epochs, ranks, state, and the whole job on a device."""

import json
import pickle
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from gpuload.runtime import device as devices
from tests import stores
from tests.batches import prefetch_threads

AUGMENT = T.compose(
    T.random_affine(180), T.random_flip(), T.center_crop((3, 8, 8)), T.random_noise(9)
)


@pytest.fixture
def source(tmp_path):
    stores.write(tmp_path, compressors=stores.blosc())
    return gl.patches(gl.images(tmp_path, axes="zyx"), (4, 12, 12), gl.anywhere(23))


def joined(batches):
    batches = [{name: tensor.cpu() for name, tensor in batch.items()} for batch in batches]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def numbers(length, batch_size, **options):
    return gl.Loader(
        range(length), batch_size, **{"shuffle": True, "seed": 0, "device": "cpu", **options}
    )


def epoch(loader):
    return [batch.tolist() for batch in loader]


def test_the_whole_job_is_the_same_on_every_route_and_batch_size(source, way):
    source = gl.subset(source, range(7))
    expected = joined(gl.Loader(source, 7, AUGMENT, True, 0, "cpu"))
    for batch_size, depth in [(1, 1), (3, 3)]:
        loader = gl.Loader(source, batch_size, AUGMENT, True, 0, depth=depth, **way)
        assert_close(joined(loader), expected, atol=0.5, rtol=0)  # of values up to 65,535
        assert (loader.explain().route, loader.explain().samples) == (way["route"], 7)


@pytest.mark.simulated_cuda
def test_the_loop_waits_only_for_its_own_steps_and_the_transform_runs_ahead_in_its_thread(
    source, machine
):
    calls, main = [], threading.current_thread()

    def transform(batch, keys):
        calls.append((threading.current_thread(), machine.current_stream(0)))
        return AUGMENT(batch, keys)

    ahead = []
    for step, batch in enumerate(gl.Loader(source, 4, transform, device="cuda", depth=3)):
        batch["image"].sum()
        ahead.append(len(calls) - step - 1)
        time.sleep(0.3)  # a slow step, so that the next batches are loaded
    assert max(ahead) == 1
    assert all(
        thread is main and stream is not machine.default_stream(0) for thread, stream in calls
    )
    training = machine.default_stream(0)
    assert all((thread is main) == (stream is training) for thread, stream in machine.host_waits)


def test_a_transform_may_use_tensors_from_the_loops_stream(cuda):
    gpu = devices.resolve(cuda)
    weights = gpu.upload(torch.full((2,), 3))
    assert [b.tolist() for b in gl.Loader(range(4), 2, lambda b: b * weights)] == [[0, 3], [6, 9]]


def test_a_dataset_may_make_its_batches_on_the_device(cuda):
    def collate(samples):
        return devices.resolve(cuda).upload(torch.tensor(samples))

    batches = list(gl.Loader(range(6), 2, lambda batch: batch * 2, collate_fn=collate))
    assert torch.cat(batches).tolist() == list(range(0, 12, 2))


def test_epochs_and_seeds_differ_and_repeat(source):
    def epochs(seed):
        loader = gl.Loader(source, 23, T.random_noise(1), seed=seed, device="cpu")
        return [joined(loader)["image"] for _ in range(2)]

    assert_close(epochs(0), epochs(0), rtol=0, atol=0)
    assert len({image.sum().item() for image in (*epochs(0), *epochs(1))}) == 4


def test_a_wrapped_transform_still_gets_its_keys(source):
    noise = T.random_noise(1)
    wrapped, bare = (gl.Loader(source, 2, f, seed=0).peek() for f in (lambda *a: noise(*a), noise))
    assert_close(wrapped, bare)


def test_without_a_seed_torchs_governs():
    orders = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        orders.append(epoch(numbers(20, 20, seed=None)))
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("length", [1, 2, 7, 256, 257, 1025])
def test_a_shuffle_is_a_permutation(length):
    assert sorted(np.concatenate(epoch(numbers(length, 100)))) == list(range(length))


def test_small_shuffles_are_fair():
    """One long batch runs through the shuffles of 1,200 epochs."""
    shuffles = numbers(4, 4800, sampler=gl.sampler(steps=1)).peek().view(-1, 4).tolist()
    loader = numbers(4, 4)
    assert [epoch(loader)[0] for _ in range(10)] == shuffles[:10]
    _, counts = np.unique(shuffles, axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001


def test_a_huge_shuffle_starts_without_listing_its_samples():
    assert stats.kstest(numbers(10**12, 2000).peek() / 10**12, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    ("length", "batch_size", "world"), [(25, 5, 2), (10, 2, 4), (9, 4, 2), (5, 1, 2), (2, 3, 4)]
)
def test_ranks_take_equal_steps_and_share_each_sample_once(length, batch_size, world):
    loaders = [numbers(length, batch_size, rank=rank, world_size=world) for rank in range(world)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        epochs = [epoch(loader) for loader in loaders]
    assert {len(each) for each in epochs} == {len(loaders[0])}
    assert all(0 < len(batch) <= batch_size for each in epochs for batch in each)
    seen = [index for each in epochs for batch in each for index in batch]
    assert set(seen) == set(range(length))
    assert len(seen) == max(length, len(loaders[0]) * world)
    assert bool(caught) == (len(seen) > length)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("length", [3, 4, 5, 8, 13])
def test_ranks_that_do_not_shuffle_never_count_a_sample_twice(length, batch_size):
    def epochs():
        options = {"shuffle": False, "world_size": 4}
        return [epoch(numbers(length, batch_size, rank=rank, **options)) for rank in range(4)]

    if length < 4 or (batch_size == 1 and length % 4):
        with pytest.raises(ValueError, match=r"count twice.*world_size=1.*drop_last=True"):
            epochs()
    else:
        steps = zip(*epochs(), strict=True)
        assert [n for step in steps for batch in step for n in batch] == list(range(length))


def test_repeats_are_refused_for_a_small_group_and_for_the_rest_of_an_epoch():
    options = {"shuffle": False, "rank": 0, "world_size": 4}
    with pytest.raises(ValueError, match=r"^2 samples would count twice"):
        numbers(10, 2, sampler=gl.sampler(group=[0] * 8 + [1] * 2), **options)
    alone, shared = numbers(13, 11, shuffle=False), numbers(13, 3, **options)
    next(iter(alone))
    shared.load_state_dict(alone.state_dict())
    with pytest.raises(ValueError, match=r"count twice.*set_epoch"):
        epoch(shared)


def test_drop_last():
    assert [len(batch) for batch in epoch(numbers(11, 4, drop_last=True))] == [4, 4]


def test_only_a_delivered_batch_uses_up_an_epoch():
    reference, loader = numbers(12, 4), numbers(12, 4)
    first, second = epoch(reference), epoch(reference)
    iter(loader)
    assert loader.peek().tolist() == first[0] == next(iter(loader)).tolist()
    assert epoch(loader) == second
    loader.sampler.set_epoch(0)
    assert epoch(loader) == first


def test_resuming_gives_the_rest_exactly_with_any_batch_size(source):
    whole = joined(gl.Loader(source, 5, AUGMENT, True, 3, "cpu"))
    loader = gl.Loader(source, 5, AUGMENT, True, 3, "cpu")
    head = [batch for _, batch in zip(range(2), loader, strict=False)]
    resumed = gl.Loader(source, 3, AUGMENT, True, None, "cpu")
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.set_epoch(0)
    assert_close(joined([*head, *resumed]), whole)
    assert_close(joined(resumed), joined(loader))


def test_a_pickled_loader_goes_on_alike(source):
    loader = gl.Loader(source, 5, AUGMENT, shuffle=True, device="cpu")
    joined(loader)
    assert_close(joined(pickle.loads(pickle.dumps(loader))), joined(loader))


def test_a_state_of_version_1_goes_on_where_it_was_saved():
    saved = json.loads((Path(__file__).parents[1] / "fixtures/loader_state_v1.json").read_text())
    loader = numbers(saved["state"]["length"], 4)
    loader.load_state_dict(saved["state"])
    assert epoch(loader) == saved["rest_of_epoch"]


@pytest.mark.parametrize(
    ("change", "message"), [({"length": 13}, "length=13.*length=12"), ({"version": 2}, "upgrade")]
)
def test_a_foreign_state_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        numbers(12, 4).load_state_dict(numbers(12, 4).state_dict() | change)


@pytest.mark.parametrize("raised", [OSError, StopIteration])
def test_a_failing_sample_raises_at_its_batch(raised, device):
    class Samples(list):
        def __getitem__(self, index):
            if index == 5:
                raise raised("five")
            return {"x": np.float32(index), "name": f"sample {index}"}

    batches = iter(
        gl.Loader(Samples(range(9)), 2, lambda b: b | {"x": b["x"] * 2}, device=device, depth=4)
    )
    first, _ = next(batches), next(batches)
    assert (first["x"].tolist(), first["name"]) == ([0, 2], ["sample 0", "sample 1"])
    with pytest.raises(OSError if raised is OSError else RuntimeError):
        next(batches)


def test_a_batch_whose_decode_failed_is_never_handed_out(source, tmp_path, way):
    loader = gl.Loader(source, 2, AUGMENT, **way)
    loader.peek()
    for file in tmp_path.glob("c/*/*/*"):
        data = file.read_bytes()
        first = int.from_bytes(data[16:20], "little")
        file.write_bytes(data[:first].ljust(len(data), b"\xff"))
    with pytest.raises(gl.ReadError, match=str(tmp_path)):
        next(iter(loader))


def test_leaving_the_block_ends_a_live_iterator(source):
    with gl.Loader(source, 1, device="cpu") as loader:
        batches = iter(loader)
        next(batches)
    assert list(batches) == []
    for thread in prefetch_threads():
        thread.join(30)
    assert not prefetch_threads()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": iter(range(3))}, "gl.prefetch"),
        ({"source": []}, "0 samples"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 9, "drop_last": True}, "drop_last"),
        ({"transform": [T.standardize()]}, "T.compose"),
        ({"rank": 2, "world_size": 2}, "rank=2"),
        ({"rank": 0, "world_size": 2, "shuffle": True}, "seed="),
        ({"world_size": "all"}, "'auto'"),
        ({"depth": 0}, "depth"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gl.Loader(**{"source": range(4), "batch_size": 2, "device": "cpu", **options})
