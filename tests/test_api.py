"""The public names and signatures stay as programs know them, and the package installs whole."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from docs import api

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/fixtures/api.json"
OPTIONAL = [
    "cupy",
    "h5py",
    "kvikio",
    "matplotlib",
    "obstore",
    "pandas",
    "pyarrow",
    "scipy",
    "tifffile",
    "pycurl",
]


def signatures():
    found = {name: api.parameters(item) for name, item in api.public()}
    return {n: p and [f"{each.kind.name} {each}" for each in p] for n, p in found.items()}


def test_public_names_and_signatures_are_pinned():
    """To pin an addition, run `python -m tests.test_api`. Nothing may be taken away or changed."""
    pinned, current = json.loads(PINNED.read_text()), signatures()
    assert current.keys() == pinned.keys()
    assert {name: current[name] for name in pinned if current[name] != pinned[name]} == {}


def test_the_reference_is_current():
    assert (ROOT / "docs/api.md").read_text().strip() == api.page()


def test_importing_starts_no_thread_and_touches_no_cuda():
    program = f"""
import sys, threading, torch
torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = None
import gpuload
print(threading.active_count(), sys.modules.keys() & {{"zarr", "kornia", "torch._dynamo",
*{OPTIONAL}}})
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "1 set()\n"
    )


@pytest.mark.inductor
def test_the_readmes_program_runs_from_the_wheel_with_no_extras(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    alone = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "wheel", *alone, "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    sources = {
        p for kind in ("*.py", "*.c", "*.cu", "py.typed") for p in (ROOT / "gpuload").rglob(kind)
    }
    assert {p.relative_to(ROOT).as_posix() for p in sources} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    subprocess.run([*pip, "install", *alone, "--target", tmp_path / "site", wheel], check=True)
    readme = (ROOT / "README.md").read_text()
    program = "".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    absent = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL}))\n"
    output = subprocess.check_output(
        [sys.executable, "-c", f"{absent}{program}print(gl.__file__)"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert "torch.Size([8, 2, 8, 48, 48])" in output
    assert str(tmp_path / "site") in output


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in signatures().items()]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
