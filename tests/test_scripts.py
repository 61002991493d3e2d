"""The examples and the manual's code give the right results, and the manual's links resolve.

Inductor is slow, so only the tutorial and the README's programs (in `test_api.py`) use it.
"""

import ast
import base64
import functools
import io
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import numpy as np
import pytest
import xarray as xr
import zarr

import gpuload as gl
from gpuload import transforms as T
from gpuload.cli import main
from gpuload.formats.registry import FORMATS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
MARKDOWN = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
# These pages are about compiling, so Dynamo traces their pipelines. The others run eagerly.
TRACED_PAGES = ["transforms.md", "extending.md"]


def code_blocks(page):
    """Each block's language and code."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def has_python(page):
    return any(language == "python" for language, _ in code_blocks(page))


def page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def run_script(monkeypatch):
    """Run a script as `python` would, but in this process and eagerly. Return its globals."""
    monkeypatch.setattr(T, "compile", lambda transform: transform)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(path, *arguments):
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        return runpy.run_path(str(ROOT / path), run_name="__main__")

    return run


@pytest.fixture
def run_example(run_script, tmp_path):
    """Run an example on its own temporary data, and then on a copy that outlives the run."""

    def run(name):
        make = run_script(f"examples/{name}.py")["make"]
        return run_script(f"examples/{name}.py", make(tmp_path))

    return run


def assert_shows_images_with_outlines(png):
    """Images are grey and take many values. Only a mask's outline has a colour."""
    rgb = plt.imread(png)[..., :3]
    grey = np.ptp(rgb, axis=-1) == 0
    assert (rgb[grey] < 0.9).mean() > 0.3
    assert len(np.unique(rgb[grey])) > 100
    assert (np.ptp(rgb, axis=-1) > 0.3).mean() > 0.002


@pytest.mark.parametrize("name", ["segment", "slides", "ct", "dino"])
def test_a_whole_experiment_asserts_its_result_in_under_eighty_lines(run_script, tmp_path, name):
    text = (ROOT / f"examples/{name}.py").read_text()
    assert len(text.splitlines()) < 80
    assert "    assert " in text
    names = run_script(f"examples/{name}.py", "--picture", tmp_path / "picture.png")
    if name == "slides":
        assert names["scores"][0, 0] == 0  # a synthetic slide has glass in its corner
    if name in ("segment", "ct"):
        assert_shows_images_with_outlines(tmp_path / "picture.png")
    else:
        assert plt.imread(tmp_path / "picture.png").std() > 0.1


def test_the_remote_example_downloads_and_decodes_once(run_script):
    names = run_script("examples/remote.py")
    assert names["downloads"] == [4, 0]
    assert names["loader"].explain().local_saving > 0.8


def test_the_molecules_example_sums_over_each_molecules_atoms(run_example, tmp_path):
    names = run_example("molecules")
    batch = names["batch"]
    for sample in range(20):
        stem = tmp_path / ("aspirin", "ethanol", "uracil")[batch["file_index"][sample]]
        frame = np.abs(np.load(f"{stem}_energy.npy") - batch["y"][sample].item()).argmin()
        distances = np.linalg.norm(np.load(f"{stem}_coords.npy")[frame], axis=1)
        expected = distances @ np.load(f"{stem}_embed.npy")
        assert names["energy"][sample].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*another")
def test_the_fingerprints_example_replaces_only_invalid_rows(run_example):
    names = run_example("fingerprints")
    smiles = names["light"]["smiles"].tolist()
    invalid = [number for number, text in enumerate(smiles) if "(" in text]
    assert invalid
    assert sorted(names["source"].failures) == invalid
    for index, bits in zip(names["batch"]["index"].tolist(), names["batch"]["bits"], strict=True):
        expected = names["fingerprint"]({"smiles": smiles[index], "weight": 0})
        np.testing.assert_array_equal(bits.cpu(), expected["bits"])


def test_the_weather_example_matches_xarray(run_example, tmp_path):
    names = run_example("weather")
    batch = names["batch"]
    assert batch["target"].shape[1:] == (3, 3, 16, 16)
    temperature = xr.open_zarr(tmp_path / "era.zarr")["temperature"].sel(level=500).values
    t = int(batch["t"][0])
    longitudes = (int(batch["origin"][0, 1]) + np.arange(16)) % 32
    training_period = temperature[:48]
    expected = (temperature[t + 1 : t + 4] - training_period.mean()) / training_period.std()
    np.testing.assert_allclose(batch["target"][0, 0].cpu(), expected[..., longitudes], atol=1e-3)


def test_every_panel_of_the_gallery_shows_a_change(run_script, tmp_path):
    run_script("docs/gallery.py", tmp_path / "gallery.png")
    assert plt.imread(tmp_path / "gallery.png").shape == plt.imread(DOCS / "gallery.png").shape
    panels = plt.gcf().axes
    pictures = {
        (panel.images[0].get_array().tobytes(), str(panel.collections[0].get_paths()))
        for panel in panels
    }
    assert len(pictures) == len(panels) == 28


@pytest.mark.inductor
def test_the_tutorial_finds_the_nuclei_in_a_real_kernel(tmp_path):
    notebook = nbformat.read(DOCS / "tutorial.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=500)

    for cell in notebook.cells:
        if cell.cell_type == "code":
            shown = [output.get("data", {}) for output in cell.outputs]
            pictures = [data["image/png"] for data in shown if "image/png" in data]
            assert len(pictures) == cell.source.count("gl.show(")
            for picture in pictures:
                assert_shows_images_with_outlines(io.BytesIO(base64.b64decode(picture)))
    predicted = zarr.open_array(tmp_path / "predicted.zarr")[:] > 0.5
    nuclei = zarr.open_array(tmp_path / "nuclei.zarr")[:] > 0
    assert (predicted & nuclei).sum() / (predicted | nuclei).sum() > 0.7


@pytest.fixture(scope="module")
def sample_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample_data")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(DOCS / "sample_data.py"))
    return folder


@pytest.fixture
def restore_formats():
    formats = list(FORMATS)
    yield
    FORMATS[:] = formats


@pytest.mark.filterwarnings("ignore:.*oops")
@pytest.mark.parametrize("page", filter(has_python, sorted(DOCS.rglob("*.md"))), ids=page_id)
@pytest.mark.usefixtures("restore_formats")
def test_a_pages_code_gives_the_results_that_it_asserts(page, sample_data, tmp_path, monkeypatch):
    """A page's blocks run in order, in one namespace. Those of extending.md must run alone."""
    monkeypatch.chdir(shutil.copytree(sample_data, tmp_path / "data"))
    if page.name in TRACED_PAGES:
        monkeypatch.setattr(T, "compile", functools.partial(T.compile, backend="eager"))
    else:
        monkeypatch.setattr(T, "compile", lambda transform: transform)

    names = {"__name__": "__main__"}
    assertions = 0
    for language, code in code_blocks(page):
        if language == "python":
            if page.name == "extending.md":
                names = {"__name__": "__main__"}
            exec(compile(code, page, "exec"), names)
            assertions += sum(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(code)))
        for command in re.findall(r"^gpuload ((?:info|bench|stats) [^#\n]*)", code, re.MULTILINE):
            assert main(shlex.split(command)) == 0
    assert assertions, f"the code in {page.name} must assert a result"


def test_each_way_to_extend_takes_under_twenty_lines_and_asserts_a_result():
    programs = [code for _, code in code_blocks(DOCS / "extending.md")]
    features = ["@T.step", "T.warp(", "(gl.Source)", "FORMATS.append("]
    for feature, program in zip(features, programs, strict=True):
        assert feature in program
        assert len(program.splitlines()) < 20
        assert isinstance(ast.parse(program).body[-1], ast.Assert)


def test_the_manual_names_every_public_name():
    """The generated API reference does not count."""
    manual = "\n".join(page.read_text() for page in MARKDOWN if page.name != "api.md")
    missing = [name for name in gl.__all__ if not re.search(rf"\b(gl\.|import ){name}\b", manual)]
    guide = (DOCS / "transforms.md").read_text()
    steps = [name for name in T.__all__ if name.islower()]
    missing += [name for name in steps if not re.search(rf"`@?(T\.)?{name}\b", guide)]
    assert missing == []


def prose(page):
    """A page's text without its code blocks, whose comments would look like headings."""
    if page.suffix == ".ipynb":
        cells = json.loads(page.read_text())["cells"]
        return "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def relative_links(page):
    """Each link's file and anchor."""
    for link in re.findall(r"\]\(([^)\s]*)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_relative_link_and_anchor_resolves():
    broken = [
        f"{page_id(page)} links to {target}#{anchor}"
        for page in [*MARKDOWN, DOCS / "tutorial.ipynb"]
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {target for page in MARKDOWN for target, _ in relative_links(page) if target != page}
    assert [page_id(page) for page in MARKDOWN if page not in linked] == ["README.md"]


@pytest.mark.corpus
@pytest.mark.simulated_cuda
def test_the_readmes_program_decodes_a_real_image_on_the_gpu(
    corpus, machine, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(T, "compile", lambda transform: transform)
    program = next(code for _, code in code_blocks(ROOT / "README.md") if "stack.zarr" in code)
    real = corpus / "idr0062/6001240_labels_v0.5.zarr"
    names = {"gl": gl, "T": T}
    exec(program.replace('gl.images("stack.zarr", axes="czyx")', f"gl.images('{real}')"), names)
    assert names["loader"].explain().route == "staged"
    on_cpu = gl.Loader(names["source"], 8, names["augment"], shuffle=True, seed=0, device="cpu")
    *_, expected = on_cpu
    np.testing.assert_allclose(names["batch"]["image"].cpu(), expected["image"], atol=1e-3)
