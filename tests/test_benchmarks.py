"""The benchmarks that are meant for a GPU run on small data. Their times are not looked at."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import (
    collect,
    experiments,
    host_side,
    journal,
    reading,
    stores,
    streaming,
    timing,
    train,
)
from tests.stores import write

ROOT = Path(__file__).parents[1]
UNTIMED_PARTS = {"readme", "demo", "data", "tests"}
TIMED_PARTS = ["streaming", "train", "layouts", "transforms", "check", "others"]
# What the extras bring. gpu.sh names none of them.
ABSENT = ["dask", "h5py", "imagecodecs", "matplotlib", "monai", "nibabel", "obstore", "pandas"]
ABSENT += ["PIL", "pyarrow", "tensorstore", "tifffile", "torchvision", "viscy_transforms", "xarray"]


def gpu_sh(folder, *options, **variables):
    """Its exit status, its results and its output."""
    command = [ROOT / "benchmarks/gpu.sh", "--cpu", *options, folder / "results.json"]
    environment = os.environ | {"PYTHON": sys.executable} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    results = json.loads((folder / "results.json").read_text())
    return done.returncode, results, done.stdout + done.stderr


def rehearse(folder, *options):
    """gpu.sh on small data, with only the packages that it names. Compiling would take minutes."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (folder / "sitecustomize.py").write_text(hide)
    status, results, output = gpu_sh(
        folder,
        "--small",
        *options,
        PYTHONPATH=str(folder),
        GPULOAD_BENCH_DATA=str(folder),
        TORCHDYNAMO_DISABLE="1",
        OMP_NUM_THREADS="1",
    )
    assert status == 0, output
    return results, output


def test_gpu_sh_runs_every_benchmark_with_the_packages_that_it_names(tmp_path):
    results, _ = rehearse(tmp_path, "--only", "data,streaming,train,layouts,transforms,others")
    assert results["train"]["machine"]["device"] == "cpu"
    assert results["train"]["machine"]["small_data"]

    layouts = results["streaming"]["streaming"] | results["layouts"]["streaming-layouts"]
    assert list(layouts) == [*streaming.MAIN, *streaming.OTHERS]
    for each in layouts.values():
        assert each["rule"]["picks"] == "host"
        assert list(each["milliseconds"]) == ["gpuload", "gpuload host"]
    for name in train.CROPS:
        for loader in ("gpuload", "gpuload, cached"):
            added = results["train"]["train"][name][loader]
            assert [title for title in added if "added_ms" in added[title]] == list(train.MODELS)

    rest = results["transforms"] | results["others"]
    for name in ("cells3d", "plate", "end-to-end", "tiles2d", "dino"):
        assert "gpuload" in rest[name]["milliseconds"]
    assert rest["cells3d-profile"] and "added_percent" in rest["overlap"]
    assert rest["spacing"] == {"skipped": "nibabel is not installed"}


@pytest.mark.corpus
def test_gpu_sh_runs_the_demo_on_a_copy_of_a_real_image(tmp_path, corpus):
    store = corpus / "idr0062/6001240_labels_v0.5.zarr"
    before = {path: path.stat().st_mtime_ns for path in store.parent.rglob("*")}
    _, output = rehearse(tmp_path, "--only", "demo", "--demo", store)
    assert f"{store.name}: 0." in output  # its Dice score, which the demo asserts
    assert {path: path.stat().st_mtime_ns for path in store.parent.rglob("*")} == before


def test_gpu_sh_keeps_what_parts_had_that_fail_or_run_out_of_time(tmp_path):
    """Python is a stand-in. SIGALRM tells `timeout` that the time is up."""
    python = tmp_path / "python"
    python.write_text(f"""#!/usr/bin/env bash
[ "$1" = benchmarks/collect.py ] && exec {sys.executable} "$@"
output=${{@: -1}}
[ "${{@: -2:1}}" = --output ] && echo '{{"'$3'": {{"ms": 1}}}}' >"$output"
case "$2 ${{3:-}}" in
"pytest "*) echo '<testsuites><test' >"${{output#*=}}"; exit 1 ;;
"benchmarks streaming") kill -SEGV $$ ;;
"benchmarks train") echo -n '{{"train": {{"m' >>"$output"; kill -ALRM $PPID; exec sleep 600 ;;
"gpuload check") echo a warning >&2; echo '{{"ok": true}}' ;;
esac
""")
    python.chmod(0o755)
    status, results, _ = gpu_sh(tmp_path, PYTHON=str(python))
    assert status == 1
    assert set(list(results)[:4]) == UNTIMED_PARTS and list(results)[4:] == TIMED_PARTS
    failed = {name: part["timed_out"] for name, part in results.items() if part["exit_status"]}
    assert failed == {"tests": False, "streaming": False, "train": True}
    assert results["streaming"]["streaming"] == results["train"]["train"] == {"ms": 1}
    assert results["train"]["unreadable_lines"] == 1
    assert "tests.xml" in results["tests"]["unreadable"]
    assert results["check"]["ok"] and results["others"]["plate"] == {"ms": 1}

    _, results, _ = gpu_sh(tmp_path, "--seconds", "1", "--only", "check", PYTHON=str(python))
    assert results == {"check": {"exit_status": 124, "timed_out": True}}


def test_a_measurement_is_on_disk_before_the_next_starts(tmp_path):
    book = journal.Journal()
    book.path = tmp_path / "lines.jsonl"

    def interrupt():
        raise KeyboardInterrupt

    def group():
        book.measure("first", lambda: {"ms": 1})
        book.measure("second", lambda: {"ms": 1 / 0})
        book.measure("third", lambda: {"ms": 3})
        book.measure("fourth", interrupt)

    with pytest.raises(KeyboardInterrupt):
        book.measure("group", group)
    found = collect.read_lines(book.path)["group"]
    assert [each.get("ms") for each in found.values()] == [1, None, 3]
    assert "ZeroDivisionError" in found["second"]["error"] and book.failed


class Allocator:
    """As much of `torch.cuda` as the journal asks. Its numbers are megabytes."""

    def __init__(self):
        self.kept = self.reserved = self.peak = 0

    def use(self, passing, kept=0):
        self.kept += kept
        self.reserved += passing + kept
        self.peak = max(self.peak, self.reserved)
        return {}

    def is_initialized(self):
        return True

    def empty_cache(self):
        self.reserved = self.kept

    def reset_peak_memory_stats(self):
        self.peak = self.reserved

    def memory_reserved(self):
        return self.reserved * 10**6

    def max_memory_reserved(self):
        return self.peak * 10**6


def test_each_measurement_has_its_own_peak_of_reserved_memory(monkeypatch):
    book, allocator = journal.Journal(), Allocator()
    monkeypatch.setattr(journal, "torch", SimpleNamespace(cuda=allocator))

    def group():
        large = book.measure("large", allocator.use, 50, 7)
        return {"large": large, "small": book.measure("small", allocator.use, 3)}

    assert book.measure("group", group) == {
        "large": {"peak_reserved_mb": 57},
        "small": {"peak_reserved_mb": 10, "reserved_before_mb": 7},
        "peak_reserved_mb": 57,
    }


@pytest.mark.gpu
def test_the_peak_is_that_of_torch_s_allocator():
    def allocate():
        return {"bytes": torch.empty(200_000_000, dtype=torch.uint8, device="cuda").nbytes}

    assert journal.Journal().measure("a tensor", allocate)["peak_reserved_mb"] >= 200


@pytest.fixture
def small_volume(tmp_path, monkeypatch):
    write(tmp_path, np.random.default_rng(0).poisson(900, (40, 64, 64)).astype("u2"), (8, 32, 32))
    workload = reading.Workload(lambda: [tmp_path], (34, 40, 40), 2)
    monkeypatch.setitem(reading.WORKLOADS, "volume", workload)
    monkeypatch.setattr(timing, "finish", lambda device: None)


@pytest.mark.simulated_cuda
@pytest.mark.parametrize(("main", "more"), [(["volume"], ["gds"]), ([], [])])
def test_streaming_times_both_routes_on_any_layout(small_volume, machine, monkeypatch, main, more):
    monkeypatch.setattr(timing, "available", lambda makers: {})
    monkeypatch.setattr(streaming, "MAIN", main)
    monkeypatch.setattr(streaming, "layout", functools.partial(streaming.layout, batch=1))
    result = streaming.streaming(["volume"], "cuda", 1)["volume"]
    routes = ["staged", "host", *more]
    assert list(result["milliseconds"]) == ["gpuload", *[f"gpuload {each}" for each in routes]]
    assert [result[f"gpuload {each}"]["shares"] for each in routes] == [{r: 1} for r in routes]
    assert result["gpuload staged"]["waves"] == 1
    assert result["rule"]["picks"] in result["gpuload"]["shares"]
    assert (result["rule"]["codecs"], result["rule"]["chunk_bytes"]) == ("zstd", 8 * 32 * 32 * 2)


def test_streaming_compares_with_tensorstore(small_volume):
    result = streaming.layout("volume", "cpu", 5, ["auto"], batch=2)
    assert list(result["milliseconds"]) == ["gpuload", "tensorstore"]


def test_spacing_runs_where_nibabel_is_installed(monkeypatch):
    monkeypatch.setattr(timing, "available", lambda makers: {})
    monkeypatch.setattr(experiments, "SCANS", [((30, 30, 12), (0.8, 0.8, 2.5))])
    monkeypatch.setattr(experiments, "PATCH", (8, 8, 8))
    assert list(experiments.spacing("cpu", 1)["milliseconds"]) == ["gpuload"]


def test_convnext_is_the_paper_s_model():
    with torch.device("meta"):
        without_classifier = train.convnext_tiny(3, 1)[:-1]
    assert sum(each.numel() for each in without_classifier.parameters()) == 27_820_128


@pytest.mark.simulated_cuda
def test_host_side_needs_no_gpu(small_volume, monkeypatch):
    monkeypatch.setattr(host_side, "WORKLOADS", ["volume"])
    assert host_side.host_side("cpu", 1)["volume"]["waves"] == 1


def test_stores_hold_shifted_copies_of_their_tile(tmp_path):
    tile = np.arange(64).reshape(8, 8)
    stores.tiled(tmp_path, tile, (2, 3), chunks=(4, 4))
    copies = stores.zarr.open_array(tmp_path)[...].reshape(2, 8, 3, 8).swapaxes(1, 2).reshape(6, -1)
    assert (np.sort(copies) == tile.ravel()).all() and len(np.unique(copies, axis=0)) > 3


def test_tests_whose_packages_are_absent_can_be_skipped():
    hide = "class Hide:\n def find_spec(s, name, *_):\n  if name == 'h5py':"
    hide += " raise ModuleNotFoundError(f'No module named {name!r}')\n"
    program = f"import sys, pytest\n{hide}sys.meta_path.insert(0, Hide())\n"
    program += "sys.exit(pytest.main(sys.argv[1:]))"
    tests = [
        "tests/reading/test_scale.py",
        "tests/runtime/test_random.py",
        "-k",
        "test_scale or keys",
    ]
    command = [sys.executable, "-c", program, "-qrs", "--skip-missing", *tests]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "h5py is not installed" in done.stdout and done.returncode == 0, done.stdout
