"""What compiling `cells3d` costs, what a call costs the host, and where the kernels' time goes."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import gpuload as gl
from benchmarks import timing, transforms
from gpuload import transforms as T


def first_call(device):
    """Run in a process of its own, so that only the cache on disk can help."""
    image, augment = transforms.cells3d_batch(device), T.compile(transforms.cells3d_recipe())
    began = time.perf_counter()
    augment(image)
    timing.finish(device)
    print(time.perf_counter() - began)


def compile_time(device, rounds):
    command = [sys.executable, "-m", __name__, device]
    with tempfile.TemporaryDirectory() as cache:
        # Inductor keeps its precompiled C++ header under the temporary folder.
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        seconds = [float(subprocess.check_output(command, env=environment)) for _ in range(2)]
    return {"cold_seconds": round(seconds[0], 1), "cached_seconds": round(seconds[1], 1)}


def call_overhead(device, rounds):
    """Microseconds for a call on a batch so small that its kernels take next to no time."""
    steps = [
        T.random_affine(degrees=180, scale=(0.9, 1.1)),
        T.random_flip(),
        T.center_crop((4, 4)),
        T.random_gain(),
        T.standardize(),
    ]
    pipelines = {
        "own_steps": T.compose(*steps, masks=["mask"]),
        "with_a_function": T.compose(*steps, T.apply(torch.tanh), masks=["mask"]),
    }
    batch = {
        "image": torch.rand(2, 1, 6, 6, device=device),
        "mask": torch.ones(2, 6, 6, dtype=torch.uint8, device=device),
        "index": torch.arange(2, device=device),
    }
    keys, calls = gl.random.keys(2, 0), 1000

    def microseconds(augment):
        began = time.perf_counter()
        for _ in range(calls):
            augment(batch, keys)
        timing.finish(device)
        return 1e6 * (time.perf_counter() - began) / calls

    results = {}
    for name, pipeline in pipelines.items():
        augment = T.compile(pipeline)
        _, *warm = [microseconds(augment) for _ in range(rounds + 1)]  # the first round compiles
        results[name] = round(statistics.median(warm))
    return {"microseconds": results}


def profile(device, rounds):
    """Milliseconds in each operation and kernel of the compiled graph."""
    image, augment = transforms.cells3d_batch(device), T.compile(transforms.cells3d_recipe())
    augment(image)
    with torch.profiler.profile() as recorded:
        for _ in range(rounds):
            augment(image)
        timing.finish(device)
    measure = "self_cpu_time_total" if device == "cpu" else "self_device_time_total"
    spent = {
        event.key[:60]: getattr(event, measure) / rounds / 1000 for event in recorded.key_averages()
    }
    largest = sorted(spent, key=spent.get, reverse=True)[:8]
    return {
        name: round(spent[name], 2) for name in largest if spent[name] > sum(spent.values()) / 100
    }


if __name__ == "__main__":
    first_call(sys.argv[1])
