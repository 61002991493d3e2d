"""The loader over time: staying ahead, stalling, stopping, explaining itself, and old habits."""

import gc
import json
import os
import re
import shutil
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload import transforms as T
from gpuload.loader.report import Report
from gpuload.reading.routes import Route
from gpuload.runtime import stalls
from tests import servers, stores
from tests.batches import prefetch_threads


class Watched:
    """A dataset that tells what was fetched, and can be held up."""

    def __init__(self, length, width=1):
        self.length, self.width, self.fetched = length, width, threading.Semaphore(0)
        self.open = threading.Event()
        self.open.set()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.open.wait(60)
        self.fetched.release()
        return np.full(self.width, index, "u1")

    def has_fetched(self, count):
        return all(self.fetched.acquire(timeout=30) for _ in range(count))


def settle():
    for thread in prefetch_threads():
        thread.join(30)
    assert not prefetch_threads()


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_memory_ahead_is_bounded_in_bytes(device):
    data = Watched(50, 1000)
    batches = iter(gl.Loader(data, 1, device=device, depth=9, memory=3500))
    next(batches)
    assert data.has_fetched(4)
    assert not data.fetched.acquire(timeout=0.2)


def test_the_next_epochs_first_batch_is_ready_when_this_one_ends(device):
    data = Watched(6)
    loader = gl.Loader(data, 2, shuffle=True, seed=0, device=device, head_start=True)
    plain = gl.Loader(Watched(6), 2, shuffle=True, seed=0, device="cpu", head_start=False)
    list(loader), list(plain)
    assert data.has_fetched(8)
    settle()
    data.open.clear()
    batches = iter(loader)
    first = next(batches)
    data.open.set()
    assert [batch.tolist() for batch in (first, *batches)] == [b.tolist() for b in plain]
    for each in (loader, plain):  # a head start on another epoch is dropped
        each.set_epoch(7)
    assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in plain]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="open files are counted in /proc")
@pytest.mark.parametrize(
    "ending", ["whole", "break", "raise in the loop", "raise in the step", "raise in map", "drop"]
)
def test_every_ending_frees_all_without_the_collector(tmp_path, ending, no_collector):
    stores.write(tmp_path)
    source = gl.patches(gl.images(tmp_path, axes="zyx"), (2, 4, 4), gl.anywhere(8))
    source = gl.map(source, lambda _: 1 / 0) if ending == "raise in map" else source
    made = []

    def transform(batch):
        made.append(weakref.ref(batch["image"]))
        return batch if ending != "raise in the step" else 1 / 0

    def run():
        loader = gl.Loader(source, 2, transform, device="cpu")
        made.append(weakref.ref(loader))
        try:
            for _ in [next(iter(loader))] if ending == "drop" else loader:
                if ending == "break":
                    break
                1 / (ending != "raise in the loop")
        except ZeroDivisionError:
            pass

    counts = []
    for _ in range(25):
        run()
        settle()
        counts.append((threading.active_count(), len(os.listdir("/proc/self/fd"))))
    assert counts[-1] <= counts[4]
    assert not [each for each in made if each() is not None]


def test_a_closed_pass_starts_no_more_samples():
    calls, entered, leave = [], threading.Event(), threading.Event()

    def slow(n):
        calls.append(n)
        return n if n < 50 else (entered.set(), leave.wait(30))

    with gl.Loader(gl.map(range(100), slow, workers=1), 50, device="cpu") as loader:
        batches = iter(loader)
        next(batches)
        assert entered.wait(30)
    leave.set()
    settle()
    assert len(calls) == 51


def test_a_stalled_dataset_is_named(monkeypatch):
    monkeypatch.setattr(stalls, "_STALL_SECONDS", 0.2)
    data = Watched(4)
    data.open.clear()
    with (
        pytest.warns(gl.StallWarning, match=r"Watched.__getitem__ at .*test_lifecycle.py"),
        pytest.raises(TimeoutError, match="no batch has come"),
    ):
        list(gl.Loader(data, 2, device="cpu", timeout=0.9))
    data.open.set()


def test_a_stalled_read_names_its_file(tmp_path):
    stores.write(tmp_path / "a")
    with servers.serve(tmp_path) as server:
        images = gl.images(
            f"{server.url}/a", axes="zyx", storage_options={"deadline": 8, "retries": 0}
        )
        server.fault = lambda path: "stall" if "/c/" in path else None
        with pytest.raises(TimeoutError, match=f"waits for {server.url}/a/c/0/0/0"):
            list(gl.Loader(gl.patches(images, (2, 2, 2), gl.grid()), 1, device="cpu", timeout=1))


def test_two_loaders_run_beside_a_model_that_is_being_compiled():
    source = gl.patches(np.random.default_rng(0).random((40, 40)), (8, 8), gl.anywhere(12))
    augment = T.compose(T.random_flip(), T.random_noise(1))
    expected = [b["image"] for b in gl.Loader(source, 4, augment, seed=0, device="cpu")]
    compiled = T.compile(augment, backend="aot_eager")
    train, validation = (gl.Loader(source, 4, compiled, seed=0, device="cpu") for _ in range(2))
    for step, batch in enumerate(train):
        model = torch.compile(torch.nn.Conv2d(1, 1 + step, 3), backend="aot_eager")
        model(batch["image"]).sum().backward()
        torch.testing.assert_close(batch["image"], expected[step])
        validation.set_epoch(0)
        torch.testing.assert_close([b["image"] for b in validation], expected)
    assert (train.explain().compilations, validation.explain().compilations) == (1, 0)


def test_a_state_names_what_differs_in_other_data(tmp_path):
    def loader(where, size=(2, 2)):
        return gl.Loader(gl.patches(where, size, gl.anywhere(9)), 2, seed=0, device="cpu")

    for name in ("here/a", "here/b"):
        stores.write(tmp_path / name, np.ones((5, 5)), (5, 5))
    shutil.copytree(tmp_path / "here", tmp_path / "moved")
    state = json.loads(json.dumps(loader(tmp_path / "here/a").state_dict()))
    assert len(json.dumps(state)) < 530
    loader(tmp_path / "moved/a").load_state_dict(state)
    loader(tmp_path / "here/b").load_state_dict(state, strict=False)
    for other, message in [
        (loader(tmp_path / "here/b"), "from a on.* there and .*from b on"),
        (loader(tmp_path / "here/a", (2, 3)), "source.size"),
        (loader({"mask": tmp_path / "here/a"}), r"\['image'\] there and \['mask'\] here"),
        (gl.Loader(range(9), 2), "'patches' there and 'dataset' here"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    gl.Loader(list(range(9)), 2).load_state_dict(gl.Loader(range(9), 2).state_dict())
    with pytest.raises(ValueError, match="other data"):
        gl.Loader(range(1, 10), 2).load_state_dict(gl.Loader(range(9), 2).state_dict())


def test_explain_counts_what_happened(tmp_path):
    stores.write(tmp_path, np.ones((32, 32), "u1"), (16, 16))
    source = gl.patches(tmp_path, (8, 8), gl.grid())
    plain = gl.Loader(source, 1, device="cpu", head_start=False)
    assert (plain.explain().bottleneck, len(list(plain))) == (None, 16)
    report = plain.explain()
    assert (report.amplification, report.cache_hits, report.delivered_bytes) == (4, None, 1024)
    assert 0 < report.plan_seconds + report.read_seconds < report.load_seconds
    time.sleep(2.1)  # a younger file is not cached
    cached = gl.Loader(source, 1, device="cpu", head_start=False, cache="1MB")
    list(cached)
    assert "cache: 12 hits, 4 misses" in str(cached.explain())


@pytest.mark.parametrize(
    ("times", "bottleneck", "advice"),
    [
        ({"waited_seconds": 60.1, "compile_seconds": 60, "loop_seconds": 70}, "step", "keeps up"),
        ({"transform_seconds": 4}, "transform", "T.compile"),
        ({"read_seconds": 8}, "loading", "GPU, which is not used since why.*cache="),
        ({"read_seconds": 8, "local_gain": 7}, "loading", r"local=64\) to decode 7.0 times less"),
        ({"plan_seconds": 8}, "loading", "batch_size"),
        ({"user_code": True}, "loading", "threads="),
    ],
)
def test_explain_names_the_bottleneck(times, bottleneck, advice):
    usual = {"waited_seconds": 5, "loop_seconds": 10, "load_seconds": 9, "batches": 9}
    report = Report(
        "cuda:0", [Route("host", "why")], decoded_bytes=9, delivered_bytes=1, **usual | times
    )
    assert report.bottleneck == bottleneck
    assert re.search(advice, str(report))


def test_stages_appear_in_the_profiler():
    everywhere = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=everywhere) as profile:
        list(gl.Loader(range(4), 2, lambda batch: batch + 1, device="cpu", head_start=False))
    names = {event.name for event in profile.events()}
    assert names >= {"gpuload.wait", "gpuload.load", "gpuload.transform"}


def test_datasets_may_fetch_in_batches_or_on_threads():
    class Batched(Watched):
        def __getitems__(self, indices):
            return [f"{index} of {indices}" for index in indices]

    assert list(gl.Loader(Batched(2), 2, collate_fn="; ".join)) == ["0 of [0, 1]; 1 of [0, 1]"]
    data, together = Watched(4), threading.Barrier(4, timeout=30)
    data.open.wait = lambda _: together.wait()
    assert gl.Loader(data, 4, threads=4).peek().flatten().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"num_workers": 8}, "threads=N"),
        ({"pin_memory": True}, "always pinned"),
        ({"prefetch_factor": 4}, "depth="),
        ({"sampler": torch.utils.data.WeightedRandomSampler([1, 1], 2)}, r"gl.sampler\(weights="),
        ({"shufle": True}, "nearest is 'shuffle'"),
    ],
)
def test_a_data_loaders_options_get_our_equivalent(option, message):
    with pytest.raises(TypeError, match=message):
        gl.Loader(range(2), 1, **option)
