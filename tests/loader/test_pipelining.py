"""On a virtual clock: stages overlap across batches, and `auto` chooses well.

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
# Blosc's blocks, zstd chunks of 256 KiB, and zstd chunks of 8 MiB.
BLOCKS = Batches(decoded=0.9 * GB, bitstream_nbytes=32 << 10, wave_seconds=0.0013)
CHUNKS = Batches(decoded=0.36 * GB, bitstream_nbytes=256 << 10, wave_seconds=0.010)
HUGE = Batches(decoded=0.24 * GB, bitstream_nbytes=8 << 20, wave_seconds=0.041)


@pytest.fixture
def run(tmp_path, machine, monkeypatch):
    """Gives seconds for each batch, in all and of each resource, and the loader's report."""
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))
    data = np.random.default_rng(0).poisson(900, (128, 128 * BATCH)).astype("u2")
    stores.write(tmp_path, data, CHUNK)
    source = gl.patches(tmp_path, CHUNK, gl.grid())

    def run(route, hardware, batches, step=0.0, count=40, memory=TWO_WAVES, warm_up=WARM_UP):
        machine.kvikio.driver_loaded = route == "gds"
        for checked in ("gds", "staged") if route == "gds" else ("staged",):
            gl.read(tmp_path, [(0, 0)], CHUNK, route=checked)  # the first-use check takes no time
        with timed(machine, hardware, batches, BATCH_BYTES) as timing:
            options = {"route": route, "device_memory": memory, "head_start": False}
            sampler, stamps = gl.sampler(steps=count), []
            with gl.Loader(source, BATCH, sampler=sampler, **options) as loader:
                for _ in loader:
                    timing.step(devices.cuda(0), step)
                    stamps.append(timing.clock.now)
        each = (stamps[-1] - stamps[warm_up]) / (count - 1 - warm_up)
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
    monkeypatch.setattr(Patches, "reads_storage", False)
    each, busy, _ = run("staged", H200, CHUNKS, memory=ONE_WAVE)
    assert each == pytest.approx(sum(busy.values()), rel=0.02)
    assert each > 1.5 * max(busy.values())


@pytest.mark.parametrize(
    ("hardware", "batches", "step", "mostly"),
    [
        pytest.param(changed(cores=64), CHUNKS, 0.050, "host", id="many cores"),
        pytest.param(changed(cores=4), CHUNKS, 0.050, "staged", id="few cores"),
        pytest.param(H200, HUGE, 0.020, "host", id="huge chunks"),
        pytest.param(H200, BLOCKS, 0.002, "staged", id="a short step"),
        pytest.param(H200, BLOCKS, 0.200, "host", id="a long step"),
        pytest.param(H200, CHUNKS, 0.030, None, id="a step that the host just misses"),
        pytest.param(changed(core_decodes=0.1 * GB), CHUNKS, 0.07, "staged", id="slower cores"),
        pytest.param(changed(card_decodes=4 * GB), CHUNKS, 0.01, "host", id="a slower card"),
    ],
)
def test_auto_comes_near_the_best_fixed_route(run, hardware, batches, step, mostly):
    best = min(run(route, hardware, batches, step, count=24)[0] for route in ("host", "staged"))
    each, _, report = run("auto", hardware, batches, step, count=100, warm_up=0)  # trials count
    assert each < 1.1 * best
    assert mostly is None or report.route_shares[mostly] > 0.7


def test_trials_are_bounded(run):
    """By the table the host could win, but it is many times slower."""
    _, _, report = run("auto", changed(core_decodes=0.1 * GB), CHUNKS, 0.05, count=200)
    assert report.route_reads["host"] == 2  # at first, and once more after 50 times its length


def test_auto_notices_when_conditions_change(run):
    assert run("auto", changed(core_decodes=0.03 * GB), HUGE, 0.02)[2].route_shares["staged"] > 0.8
    assert run("auto", H200, HUGE, 0.02, count=350)[2].route_reads["host"] > 50


def test_explain_gives_shares_the_cards_time_and_when_more_memory_would_help(run):
    _, _, report = run("staged", H200, CHUNKS)
    assert "route: staged (it was asked for by name), for 100% of reads" in str(report)
    assert "GPU decoding: 20.0 ms in 2.0 waves" in str(report)
    wanted = re.search(r"device_memory='(.*?)'", str(report))[1]
    _, _, report = run("staged", H200, CHUNKS, memory=wanted)
    assert "GPU decoding: 10.0 ms in 1.0 waves" in str(report)
    assert "device_memory" not in str(report)


@pytest.mark.parametrize(
    ("chunks", "options", "cores", "expected"),
    [
        ((16, 512, 512), {}, 16, "host"),
        ((16, 512, 512), {}, 2, "staged"),
        ((32, 64, 64), {}, 16, "staged"),
        ((16, 1024, 1024), {"compressors": stores.blosc(blocksize=0)}, 16, "staged"),
    ],
)
def test_auto_starts_from_the_table(
    tmp_path, machine, monkeypatch, chunks, options, cores, expected
):
    machine.kvikio.driver_loaded = False
    monkeypatch.setenv("GPULOAD_THREADS", str(cores))
    stores.write(tmp_path, np.zeros((1, 1, 1), "u2"), chunks, **options)
    assert gl.explain_route(tmp_path).name == expected
