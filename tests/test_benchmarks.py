"""The benchmarks that are meant for a GPU run on small data. Their times are not looked at."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import host_side, reading, stores, streaming, timing, train
from gpuload import transforms as T
from tests.stores import write

ROOT = Path(__file__).parents[1]


@pytest.fixture
def small_volume(tmp_path, monkeypatch):
    write(tmp_path, np.random.default_rng(0).poisson(900, (40, 64, 64)).astype("u2"), (8, 32, 32))
    workload = reading.Workload(lambda: [tmp_path], (34, 40, 40), 2)
    monkeypatch.setitem(reading.WORKLOADS, "volume", workload)
    monkeypatch.setattr(timing, "finish", lambda device: None)


@pytest.mark.simulated_cuda
def test_streaming_times_every_route(small_volume, machine, monkeypatch):
    monkeypatch.setattr(timing, "available", lambda makers: {})
    result = streaming.layout("volume", "cuda", 5, ["auto", "staged", "host", "gds"], batch=2)
    assert len(result["milliseconds"]) == 4
    assert result["routes"]["gds"]["shares"] == {"gds": 1} and result["routes"]["gds"]["waves"] == 1


def test_streaming_compares_with_tensorstore(small_volume):
    assert streaming.layout("volume", "cpu", 5, ["auto"], batch=2)["ratio"] > 0


def test_train_steps_both_models(small_volume, monkeypatch):
    monkeypatch.setitem(train.CROPS, "volume", (4, 32, 32))
    monkeypatch.setattr(T, "compile", lambda recipe: recipe)
    monkeypatch.setattr(timing, "available", lambda makers: {})
    results = train.workload("volume", "cpu", 2, batch=2)
    assert [list(each["added_ms"]) for each in results.values()] == [["gpuload"]] * 2
    weights = sum(each.numel() for each in train.convnext_tiny(3, 1)[:-1].parameters())
    assert weights == 27_820_128  # as in the paper's model, without its classifier


@pytest.mark.simulated_cuda
def test_host_side_needs_no_gpu(small_volume, monkeypatch):
    monkeypatch.setattr(host_side, "WORKLOADS", ["volume"])
    assert host_side.host_side("cpu", 1)["volume"]["waves"] == 1


def test_stores_hold_shifted_copies_of_their_tile(tmp_path):
    tile = np.arange(64).reshape(8, 8)
    stores.tiled(tmp_path, tile, (2, 3), chunks=(4, 4))
    copies = stores.zarr.open_array(tmp_path)[...].reshape(2, 8, 3, 8).swapaxes(1, 2).reshape(6, -1)
    assert (np.sort(copies) == tile.ravel()).all() and len(np.unique(copies, axis=0)) > 3


def test_gpu_sh_keeps_the_results_of_every_part_in_order(tmp_path):
    """Python is a stand-in, which fails in the tests and writes a result wherever it is told to."""
    python = tmp_path / "python"
    python.write_text(f"""#!/usr/bin/env bash
[ "$1" = benchmarks/collect.py ] && exec {sys.executable} "$@"
[ "${{@: -2:1}}" = --output ] && echo '{{"first": "'$3'"}}' >"${{@: -1}}"
[ "$2" != pytest ]
""")
    python.chmod(0o755)
    command = [ROOT / "benchmarks/gpu.sh", tmp_path / "results.json"]
    done = subprocess.run(command, env=os.environ | {"PYTHON": str(python)}, capture_output=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert set(list(results)[:4]) == {"readme", "demo", "data", "tests"}
    assert list(results)[4:6] == ["streaming", "train"]
    assert results["transforms"]["first"] == "cells3d"
    assert [name for name, part in results.items() if part["exit_status"]] == ["tests"]
    assert done.returncode == 1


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
