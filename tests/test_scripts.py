"""The demo, the docs' programs and the GPU benchmark's plumbing run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpuload as gl
from benchmarks import gpu_path, timing
from tests import stores

ROOT = Path(__file__).parents[1]


def run(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.inductor
def test_the_demo_learns(tmp_path):
    output = run("examples/segment.py", "--picture", tmp_path / "batch.png")
    losses = [float(loss) for loss in re.findall(r"loss (\S+), [\d,]+ samples/s", output)]
    assert losses[-1] < losses[0] * 2 / 3
    assert "route: " in output
    assert (tmp_path / "batch.png").stat().st_size > 10_000


def test_the_gallery_is_drawn(tmp_path):
    run("docs/gallery.py", tmp_path / "gallery.png")
    assert (tmp_path / "gallery.png").stat().st_size > 100_000


def test_the_manual_lists_every_step():
    page = (ROOT / "docs/transforms.md").read_text()
    assert [
        name
        for name in gl.transforms.__all__
        if name.islower() and not re.search(rf"`(T\.)?{name}\b", page)
    ] == []


@pytest.mark.inductor
def test_the_readmes_program(tmp_path):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "torch.Size([8, 2, 8, 96, 96])" in run("-c", program, cwd=tmp_path)


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("route", ["gds", "staged"])
def test_the_gpu_benchmark_replays_each_stage(tmp_path, machine, route, monkeypatch):
    monkeypatch.setattr(timing, "finish", lambda device: None)
    stores.write(tmp_path)
    gpu_path.stages(
        lambda: gl.read(tmp_path, [(0, 0, 0)], stores.SHAPE, route=route), route, "cuda", 1
    )
    assert machine.log.count("nvcomp Zstd") == 5  # one recording, then two rounds of two
