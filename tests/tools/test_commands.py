"""`gpuload info`, `bench` and `stats`, from the command line and from Python."""

import json
import shutil
from pathlib import Path

import numcodecs
import numpy as np
import pytest

import gpuload as gl
from gpuload.cli import main
from gpuload.sources.images import scan
from gpuload.tools.check.trials import Trials
from tests import stores
from tests.batches import samples


def run(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def plate(path, dtype="uint16"):
    rng = np.random.default_rng(0)
    data = [(rng.normal(size=(n, 5, 3, 16, 32)) * 40).astype(dtype) for n in (2, 1)]
    if dtype[0] == "f":
        data[0][0, 0, 0] = np.nan
    names = ["DAPI", "raw GFP", "a", "b", "c"]
    wells = {f"A/{i}": {"data": each, "channels": names} for i, each in enumerate(data)}
    return stores.write_plate(path / "plate.zarr", wells), data


@pytest.mark.parametrize(
    "patch", [["1,16,1"], ["1", "16", "1"], ["1x16x1"], ["Y=16,x=1"], ["1,2,1,16,1"]]
)
def test_info_gives_the_layout_and_the_cost_of_a_patch(tmp_path, capsys, patch):
    found = run(capsys, "info", plate(tmp_path)[0], "--device", "cpu", "--patch", *patch)
    assert (found["images"], found["chunks"], found["codecs"]) == (2, [1, 1, 3, 16, 16], "zstd")
    assert (found["route"], found["amplification"]) == ("host", 48)


def test_info_on_bare_arrays(tmp_path, capsys):
    stores.write(tmp_path / "a", **stores.LAYOUTS["sharded-blosc"])
    stores.write(tmp_path / "b", **stores.v2(numcodecs.BZ2(), filters=[numcodecs.Delta("u2")]))
    assert main(["info", str(tmp_path / "a")]) == 0
    assert "blosc-zstd bitshuffle, sharded" in capsys.readouterr().out
    assert gl.info(tmp_path / "a")["shards"] == [8, 32, 48]
    assert gl.info(tmp_path / "b", (1, 1))["codecs"] == "delta, bz2"


def test_bench_reads_the_patches_that_it_reports(tmp_path, capsys, device):
    arguments = ["--patch", "3,16,32", "--seconds", "0.05", "--channels", "raw GFP", "0"]
    found = run(capsys, "bench", plate(tmp_path)[0], *arguments, "--device", device)
    assert found["batches"] >= 2
    assert 0 < found["amplification"] <= 1
    per_sample = found["mb_per_second"] * 1e6 / found["samples_per_second"]
    assert per_sample == pytest.approx(2 * 3 * 16 * 32 * 2, rel=0.1)


def reference(values):
    values = values[np.isfinite(values)].astype(np.float64)
    p1, p5, p25, p50, p75, p95, p99 = np.percentile(values, [1, 5, 25, 50, 75, 95, 99])
    found = {"min": values.min(), "max": values.max(), "mean": values.mean(), "std": values.std()}
    found |= {"median": p50, "iqr": p75 - p25, "p1": p1, "p5": p5, "p95": p95, "p99": p99}
    return pytest.approx(found | {"p95_p5": p95 - p5, "p99_p1": p99 - p1}, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("dtype", ["int16", "uint8", "float32", "int64"])
def test_statistics_equal_numpys_and_reach_the_samples(tmp_path, capsys, dtype, monkeypatch):
    monkeypatch.setattr(scan, "_BLOCK_VALUES", 1000)
    path, data = plate(tmp_path, dtype)
    found = run(capsys, "stats", path)
    for c, name in [(0, "DAPI"), (4, "c")]:
        assert found["dataset"][name] == reference(np.concatenate(data)[:, c])
        own = found["images"]["plate.zarr/A/0/0"]["channels"][name]
        assert own["fov_statistics"] == reference(data[0][:, c])
        assert own["timepoint_statistics"]["1"] == reference(data[0][1, c])
    shutil.copytree(tmp_path, moved := tmp_path.with_name(f"{tmp_path.name}-moved"))
    images = gl.images(moved / "plate.zarr", "raw GFP", statistics="timepoint")
    for sample in samples(gl.patches(images, (3, 16, 32), gl.grid())):
        assert sample["image_median"] == pytest.approx(np.median(sample["image"]))


def test_a_statistics_file_of_version_1_opens(tmp_path):
    file = Path(__file__).parents[1] / "fixtures/statistics_v1.json"
    np.save(tmp_path / "ramp.npy", np.arange(12, dtype="u1").reshape(2, 2, 3))
    for scope, means in {
        "dataset": [5.5, 5.5],
        "image": [5.5, 5.5],
        "timepoint": [2.5, 8.5],
    }.items():
        images = gl.images(
            tmp_path / "ramp.npy", axes="tyx", statistics=scope, statistics_file=file
        )
        assert [s["image_mean"].item() for s in gl.patches(images, (2, 3), gl.grid())] == means
    np.save(tmp_path / "ramp.npy", np.ones((3, 2, 3)))
    with pytest.raises(ValueError, match="run `gpuload stats` again"):
        gl.images(tmp_path / "ramp.npy", axes="tyx", statistics_file=file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("info nothing", "does not exist"),
        ("info a --patch big", "15,256,256"),
        ("bench a --patch 99,99", "--axes"),
        ("stats a", "pass --axes"),
        ("stats a --axes zyx -o a/zarr.json", "exists"),
        ("stats a --axes zyx -o no/such.json", "cannot be written"),
        ("bench a", "--patch"),
    ],
)
def test_an_error_is_one_line(tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    stores.write(tmp_path / "a")
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(arguments.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_interrupted_check_prints_its_findings_as_one_object(tmp_path, capsys, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trials, "speed", interrupted)
    assert main(["check", str(plate(tmp_path)[0]), "--device", "cpu", "--json"]) == 130
    found = json.loads(capsys.readouterr().out)
    assert (found["ok"], found["complete"]) == (False, False)
    assert (found["findings"][-1]["name"], found["findings"][-1]["status"]) == ("host bytes", "ok")


def test_statistics_of_another_level_are_refused(tmp_path):
    path = stores.write_image(tmp_path / "a", {1: np.ones((4, 4)), 2: np.zeros((4, 4))}, "yx")
    gl.stats(path, level=1)
    with pytest.raises(ValueError, match=r"describes .*a/1 .* not .*a/0"):
        gl.images(path, statistics="image")
