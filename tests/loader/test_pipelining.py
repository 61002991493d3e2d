"""On a virtual clock: stages overlap across batches.

These are tests of logic. Their times come from a model, and are never figures of speed.
"""

import dataclasses
import re

import numpy as np
import pytest

import gpuload as gl
from gpuload.runtime import device as devices
from gpuload.sources.patches.source import Patches
from gpuload.storage import files
from tests import stores
from tests.simulated.timing import GB, Batches, Hardware, timed

pytestmark = pytest.mark.simulated_cuda

CHUNK, BATCH, WARM_UP = (128, 128), 4, 8
BATCH_BYTES = BATCH * 128 * 128 * 2
ONE_WAVE, TWO_WAVES, FOUR_WAVES = "1GB", 500_000, 250_000
H200 = Hardware()
# Blosc's blocks, and zstd chunks of 256 KiB.
BLOCKS = Batches(decoded=0.9 * GB, wave_seconds=0.0013)
CHUNKS = Batches(decoded=0.36 * GB, wave_seconds=0.010)


@pytest.fixture
def run(tmp_path, machine, monkeypatch):
    """Gives seconds for each batch, in all and of each resource, and the loader's report."""
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))
    data = np.random.default_rng(0).poisson(900, (128, 128 * BATCH)).astype("u2")
    stores.write(tmp_path, data, CHUNK)
    source = gl.patches(tmp_path, CHUNK, gl.grid())

    def run(route, hardware, batches, memory=TWO_WAVES, count=40):
        machine.kvikio.driver_loaded = route == "gds"
        for checked in ("gds", "staged") if route == "gds" else ("staged",):
            gl.read(tmp_path, [(0, 0)], CHUNK, route=checked)  # the first-use check takes no time
        with timed(machine, hardware, batches, BATCH_BYTES) as timing:
            options = {"route": route, "device_memory": memory, "head_start": False}
            sampler, stamps = gl.sampler(steps=count), []
            with gl.Loader(source, BATCH, sampler=sampler, **options) as loader:
                for _ in loader:
                    devices.cuda(0).block(devices.cuda(0).record())
                    stamps.append(timing.clock.now)
        each = (stamps[-1] - stamps[WARM_UP]) / (count - 1 - WARM_UP)
        busy = {name: part.busy_seconds / count for name, part in timing.resources.items()}
        return each, busy, loader.explain()

    return run


def changed(**changes):
    return dataclasses.replace(H200, **changes)


@pytest.mark.parametrize(
    ("route", "hardware", "batches", "memory", "slowest"),
    [
        ("staged", H200, BLOCKS, FOUR_WAVES, "cores"),
        ("staged", changed(link=20 * GB), BLOCKS, FOUR_WAVES, "link"),
        ("staged", H200, CHUNKS, TWO_WAVES, "card"),
        ("staged", H200, CHUNKS, ONE_WAVE, "card"),
        ("staged", changed(plan_seconds=0.030), CHUNKS, TWO_WAVES, "python"),
        ("gds", H200, BLOCKS, FOUR_WAVES, "disk"),
        ("gds", H200, CHUNKS, TWO_WAVES, "card"),
        ("host", H200, CHUNKS, ONE_WAVE, "cores"),
        ("host", changed(cores=64, plan_seconds=0.020), CHUNKS, ONE_WAVE, "python"),
    ],
)
def test_a_batch_costs_its_slowest_stage(run, route, hardware, batches, memory, slowest):
    each, busy, _ = run(route, hardware, batches, memory=memory)
    assert max(busy, key=busy.get) == slowest
    assert 0.95 * busy[slowest] < each < 1.15 * busy[slowest]


def test_without_overlap_it_would_cost_far_more(run, monkeypatch):
    monkeypatch.setattr(Patches, "_reads_storage", False)
    each, busy, _ = run("staged", H200, CHUNKS, memory=ONE_WAVE)
    assert each == pytest.approx(sum(busy.values()), rel=0.02)
    assert each > 1.5 * max(busy.values())


def test_explain_gives_shares_the_cards_time_and_when_more_memory_would_help(run):
    _, _, report = run("staged", H200, CHUNKS)
    assert "route: staged (it was asked for by name), for 100% of reads" in str(report)
    assert "GPU decoding: 20.0 ms in 2.0 waves" in str(report)
    wanted = re.search(r"device_memory='(.*?)'", str(report))[1]
    _, _, report = run("staged", H200, CHUNKS, memory=wanted)
    assert "GPU decoding: 10.0 ms in 1.0 waves" in str(report)
    assert "device_memory" not in str(report)
