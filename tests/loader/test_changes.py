"""An epoch sees what has changed before it starts, and a forked child can run one."""

import multiprocessing
import threading

import numpy as np
import pytest
import torch
import zarr

import gpuload as gl
from gpuload import transforms as T
from gpuload.storage import files
from tests import servers
from tests.batches import prefetch_threads


@pytest.fixture
def settled(monkeypatch):
    """Files count as old enough for their times to tell of a change."""
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))


def values(loader):
    """The distinct values of an epoch. It returns once any head start has loaded."""
    found = {value for batch in loader for value in batch["image"].flatten().tolist()}
    for thread in prefetch_threads():
        thread.join(30)
    return found


def tiles(where):
    return gl.patches(gl.images(where, axes="yx"), (4, 4), gl.grid())


class Wrapped(gl.Source):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def gather(self, indices, keys):
        return {"image": self.data[indices]}


IN_MEMORY = {
    "dataset": lambda data: torch.utils.data.StackDataset(image=data),
    "own source": Wrapped,
    "patches": tiles,
    "rows": lambda data: gl.rows({"image": data}),
    "map": lambda data: gl.map(range(4), lambda n: {"image": data[n].copy()}),
    "workers": lambda data: gl.map(
        range(4), lambda n: {"image": data[n]}, workers=2, processes=True
    ),
}


@pytest.mark.parametrize("make", IN_MEMORY.values(), ids=IN_MEMORY)
def test_a_change_in_memory_is_seen(make):
    data = np.zeros((4, 12), "u1")
    with gl.Loader(make(data), 2, device="cpu") as loader:
        assert values(loader) == {0}
        data[:] = 1
        assert values(loader) == {1}
        data[:] = 2
        assert loader.peek()["image"].unique().tolist() == [2]


@pytest.mark.usefixtures("settled")
def test_a_changed_function_or_transform_over_files_is_seen(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((4, 12), "f4"))
    gain = [1.0]
    mapped = gl.map(tiles(tmp_path / "a.npy"), lambda sample: {"image": sample["image"] * gain[0]})
    step = T.compile(lambda batch, keys: {"image": batch["image"] * gain[0]}, backend="eager")
    loaders = [gl.Loader(mapped, 3), gl.Loader(tiles(tmp_path / "a.npy"), 3, step)]
    assert [values(each) for each in loaders] == [{1}, {1}]
    gain[0] = 2.0
    assert [values(each) for each in loaders] == [{2}, {2}]


@pytest.mark.parametrize("settling_ns", [-(10**9), 10**12])
@pytest.mark.parametrize("shards", [None, (4, 12)])
@pytest.mark.parametrize(("old", "new"), [(1, 2), (0, 1), (1, 0)])  # a chunk of 0 has no file
def test_a_changed_file_is_seen(tmp_path, monkeypatch, settling_ns, shards, old, new):
    monkeypatch.setattr(files, "SETTLING_NS", settling_ns)
    data = np.full((4, 12), old, "u1")
    array = zarr.create_array(tmp_path, data=data, chunks=(4, 4), shards=shards)
    loader = gl.Loader(gl.concat([tiles(tmp_path)] * 2), 2, device="cpu", cache="1MB")
    assert values(loader) == {old}
    array[:] = new
    assert values(loader) == {new}


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("test", [None, lambda values: values > values.mean()])
def test_patches_follow_a_changed_mask(tmp_path, stored, test):
    first = np.eye(4, dtype="u1")
    mask = zarr.create_array(tmp_path, data=first) if stored else first.copy()
    images = gl.images(tmp_path if stored else mask, axes="yx")
    at = gl.anywhere(8, mask="image", test=test) if test else gl.foreground("image", 8, share=1)
    loader = gl.Loader(gl.patches(images, (1, 1), at), 4, seed=0, device="cpu")
    assert values(loader) == {1}
    mask[:] = first[::-1] * 2
    assert values(loader) == {2}


def test_a_changed_file_on_a_server_is_seen(tmp_path):
    array = zarr.create_array(tmp_path / "a", data=np.ones((4, 12), "u1"), chunks=(4, 4))
    with servers.serve(tmp_path) as server:
        loader = gl.Loader(tiles(f"{server.url}/a"), 2, device="cpu")
        assert values(loader) == {1}
        array[:] = 2
        assert values(loader) == {2}


@pytest.mark.usefixtures("settled")
def test_a_head_start_on_unchanged_files_is_used(tmp_path, device):
    np.save(tmp_path / "a.npy", np.ones((4, 12), "u1"))
    loader = gl.Loader(tiles(tmp_path / "a.npy"), 1, shuffle=True, device=device)
    for epochs in (1, 2, 3):
        assert values(loader) == {1}
        assert loader.explain().delivered_bytes == 16 * (3 * epochs + 1)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: gl.concat([data, range(2)])])
def test_a_dataset_that_has_grown_is_refused(wrap):
    loader = gl.Loader(wrap(data := [1, 2, 3]), 2)
    data.append(4)
    with pytest.raises(ValueError, match=r"had 3 samples .* now has 4: make a new loader"):
        list(loader)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it forks")
def test_a_forked_child_runs_epochs_of_its_own():
    calls, loading, forked = [], threading.Event(), threading.Event()

    def fetch(n):
        calls.append(n)
        if len(calls) == 3:  # the head start
            loading.set()
            forked.wait(60)
        return n

    def child():
        with pytest.raises(RuntimeError, match="before a fork"):
            next(begun)
        assert [batch["value"].item() for batch in loader] == [0, 1]

    begun = iter(gl.Loader(range(9), 1, device="cpu"))
    next(begun)
    loader = gl.Loader(gl.map(range(2), fetch), 1, device="cpu", head_start=True)
    list(loader)
    assert loading.wait(30)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    forked.set()
    process.join(30)
    status = process.exitcode
    process.kill()
    assert status == 0
