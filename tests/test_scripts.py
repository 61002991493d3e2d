"""The examples, the manual's code and the GPU benchmark's plumbing run."""

import functools
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from gpuload.cli.main import main

import gpuload as gl

ROOT = Path(__file__).parents[1]
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text()]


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


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("contrastive", "negative_image (16, 2, 4, 32, 32)"),
        ("staining", "target (16, 2, 5, 40, 40), mask (16, 1, 5, 40, 40)"),
        ("slides", "12 skipped gave an array of (1, 900, 1200)"),
        ("molecules", "ptr (1025,), energy (1024, 1)"),
        ("fingerprints", "samples were replaced"),
        ("weather", "target (16, 3, 3, 16, 16)"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*another takes its place")
def test_an_example_runs_on_its_own_data_and_on_a_path(
    name, expected, tmp_path, capsys, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name])
    make = runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")["make"]
    assert expected in capsys.readouterr().out
    sys.argv.append(str(make(tmp_path)))
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    """Its blocks run in order. Inductor is left out, since other tests run it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        gl.transforms, "compile", functools.partial(gl.transforms.compile, backend="eager")
    )
    runpy.run_path(str(ROOT / "docs/sample_data.py"))
    names = {}
    for kind, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if kind == "python":
            exec(compile(code, page, "exec"), names)
        for command in re.findall(r"^gpuload ((?:info|bench|stats) [^#\n]*)", code, re.MULTILINE):
            assert main(shlex.split(command)) == 0
    assert names["gl"] is gl


def test_the_manuals_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^#):]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
                ]
