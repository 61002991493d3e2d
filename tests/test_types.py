"""A type checker flags ordinary mistakes, and none in the README's programs."""

import re
import subprocess
import sys
from pathlib import Path

from tests.test_scripts import code_blocks

ROOT = Path(__file__).parents[1]
MISTAKES = [
    'T.random_affine(30, padding="mirrored")',
    'T.project_z("maximum")',
    'gl.Loader([1], 1, route="gpu")',
    "gl.Loader(3, 1)",
    'gl.read("a.zarr", [(0, 0)], (1, 1), pad="mirrored")',
    'gl.centers("a.csv", border="skip")',
    'gl.grid(border="error")',
    'gl.images("a.zarr", statistics="plate")',
    'gl.map([1], abs, on_error="skip")',
    'gl.split(gl.table("a.csv"), [1, 1])[0].labels',
    'gl.stitch(gl.rows({}), None, blend="linear")',
]


def test_only_the_mistakes_are_flagged(tmp_path):
    imports = ["import gpuload as gl", "from gpuload import transforms as T"]
    (tmp_path / "wrong.py").write_text("\n".join([*imports, *MISTAKES]))
    blocks = [code for language, code in code_blocks(ROOT / "README.md") if language == "python"]
    # torch's own types refuse a tensor as the dataset of a DataLoader.
    (tmp_path / "right.py").write_text("".join(b for b in blocks if "DataLoader" not in b))
    # From the project's folder, so that it finds the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", *tmp_path.glob("*.py")]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {(name, int(line)) for name, line in re.findall(r"(\w+)\.py:(\d+): error", said)}
    assert flagged == {("wrong", line) for line in range(3, 3 + len(MISTAKES))}, said
