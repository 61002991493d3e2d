"""The simulated tests can fail: each of these faults, planted alone in a copy, is caught.

It takes minutes, so it runs only with `-m exhaustive`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXECUTOR, GDS, WORKSPACE = (f"reading/cuda/{name}.py" for name in ("executor", "gds", "workspace"))
ROUTES = "reading/test_routes.py"
PREFETCH = "loader/test_prefetch.py"
LOADER = "loader/test_loader.py"
MEMORY = "reading/cuda/test_workspace.py"
WITH_TORCH = "loader/test_with_torch.py"

# The file, the text, what replaces it, and the tests that must notice.
FAULTS = {
    "decoding does not wait for the upload": (EXECUTOR, "gpu.wait(ready)", "pass", ROUTES),
    "no wait for the caller's work on out": (EXECUTOR, "gpu.wait(self._earlier)", "pass", ROUTES),
    "the host does not wait for an older wave": (
        WORKSPACE,
        "self._gpu.block(claim.done)",
        "pass",
        ROUTES,
    ),
    "the host does not wait at the end": (
        EXECUTOR,
        "self._gpu.block(self._claims[-1].done)",
        "pass",
        ROUTES,
    ),
    "the host does not wait after an error": (EXECUTOR, "self._engine.drain()", "pass", ROUTES),
    "no record_stream on the result": (EXECUTOR, "gpu.keep(result)", "pass", ROUTES),
    "no record_stream in the consumer": (
        "prefetcher.py",
        "feed.gpu.keep(tensor)",
        "pass",
        PREFETCH,
    ),
    "kvikio does not wait for its allocation": (
        GDS,
        "self._gpu.block(self._gpu.record())",
        "pass",
        ROUTES,
    ),
    "kvikio's reads are not drained": (GDS, "(count := wait())", "(count := nbytes)", ROUTES),
    "kvikio's open files are trusted": (
        GDS,
        "file.name, file.stamp)",
        "file.name, None)",
        "reading/cuda/test_gds.py",
    ),
    "the consumer does not wait": ("prefetcher.py", "feed.gpu.wait(ready)", "pass", PREFETCH),
    "no wait for the iterable's stream": ("prefetcher.py", "gpu.wait(made)", "pass", PREFETCH),
    "no record_stream on a dataset's tensors": (
        "prefetcher.py",
        "    gpu.keep(tensor)",
        "    pass",
        LOADER,
    ),
    "no wait at the start of a pass": ("prefetcher.py", "self.gpu.wait(earlier)", "pass", LOADER),
    "nvCOMP's arguments swapped in the binding": (
        "reading/cuda/nvcomp.py",
        '"device_uncompressed_buffer_bytes": c_void_p,\n'
        '        "device_uncompressed_chunk_bytes": c_void_p,',
        '"device_uncompressed_chunk_bytes": c_void_p,\n'
        '        "device_uncompressed_buffer_bytes": c_void_p,',
        ROUTES,
    ),
    "nvCOMP's arguments swapped at the call": (
        "reading/cuda/nvcomp.py",
        'device_compressed_chunk_bytes=at["source_nbytes"]',
        'device_compressed_chunk_bytes=at["target_nbytes"]',
        ROUTES,
    ),
    "a block's offset is one too large": (
        "reading/cuda/decode.py",
        '"positions": wave.block_position,',
        '"positions": wave.block_position + 1,',
        ROUTES,
    ),
    "a decoded offset is four too large": (
        "reading/cuda/tables.py",
        "decoded_position=decoded_position,",
        "decoded_position=decoded_position + 4,",
        ROUTES,
    ),
    "verify_bitstreams misses the last stream": (
        "reading/cuda/kernels/verify.cu",
        "if (i >= count) return;",
        "if (i >= count - 1) return;",
        "reading/test_damage.py",
    ),
    "only the last wave is inspected": (
        EXECUTOR,
        "for report in reports:",
        "for report in reports[-1:]:",
        "loader/test_overlap.py",
    ),
    "waves do not keep out of each other's way": (
        WORKSPACE,
        "return any([max(",
        "return all([max(",
        "loader/test_overlap.py",
    ),
    "the workspace outgrows the budget": (
        WORKSPACE,
        "self._nbytes), budget)",
        "self._nbytes), 2 * budget)",
        MEMORY,
    ),
    "an outgrown workspace stays reserved": (WORKSPACE, "self._gpu.empty_cache()", "pass", MEMORY),
    "a wave's scratch is too small": (
        "reading/cuda/decode.py",
        "engine.gpu.handle()), 1)",
        "engine.gpu.handle()) // 2, 1)",
        ROUTES,
    ),
    "the loop may lead without bound": (
        "prefetcher.py",
        "gpu.block(self._steps.popleft())",
        "pass",
        WITH_TORCH,
    ),
    "a pinned tensor is let go too early": (
        "runtime/device.py",
        "self.block(self.record())",
        "pass",
        WITH_TORCH,
    ),
    "a refilled cache is trusted": (
        "reading/cuda/arena.py",
        "self.generation != self.arena.generation or ",
        "",
        "reading/cuda/test_gpu_cache.py",
    ),
    "the cache crops before the upload of the other chunks": (
        "reading/cuda/caching.py",
        "budget, engine.gpu.record())",
        "budget)",
        "reading/cuda/test_gpu_cache.py",
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(tmp_path, fault):
    name, right, wrong, tests = FAULTS[fault]
    for folder in ("gpuload", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    file = tmp_path / "gpuload" / name
    file.write_text(file.read_text().replace(right, wrong))
    command = [sys.executable, "-m", "pytest", "-qx", "-m", "simulated_cuda", f"tests/{tests}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout[-2000:]  # a test ran, and failed


def test_every_fault_still_has_its_place():
    counts = {n: (ROOT / "gpuload" / f[0]).read_text().count(f[1]) for n, f in FAULTS.items()}
    assert counts == dict.fromkeys(FAULTS, 1)
