"""Time contenders in turn on the same input, and describe the machine."""

import importlib.metadata
import os
import platform
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.sizes import SMALL
from gpuload.runtime.cores import thread_count

# Threads spin for a while after their work, which would take a core from the next contender.
SETTLE_SECONDS = 0.05
PACKAGES = (
    "torch",
    "zarr",
    "numcodecs",
    "tensorstore",
    "zarrs",
    "viscy-transforms",
    "monai",
    "kornia",
    "torchvision",
    "albumentations",
    "batchgeneratorsv2",
    "torchio",
    "openslide-bin",
    "fastslide",
)


def finish(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)


def race(contenders, make_input, compare, device, rounds, prepare=lambda: None):
    """Median milliseconds of each contender. An extra first round warms caches and compiles."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        given, results = make_input(), {}
        for name in list(times):
            prepare()
            finish(device)
            time.sleep(SETTLE_SECONDS)
            began = time.perf_counter()
            try:
                results[name] = contenders[name](given)
            except Exception as error:
                if name.startswith("gpuload"):
                    raise
                print(f"  {name} is left out, since it failed: {error!r}", flush=True)
                del times[name]
                continue
            finish(device)
            times[name].append(time.perf_counter() - began)
        compare(results)
    return {name: round(1000 * statistics.median(each[1:]), 2) for name, each in times.items()}


def summary(milliseconds, **details):
    """The result of one workload, with the ratio of the fastest peer's time to ours."""
    peers = {name: ms for name, ms in milliseconds.items() if not name.startswith("gpuload")}
    ours = milliseconds.get("gpuload")
    ratio = round(min(peers.values()) / ours, 1) if peers and ours else None
    return {"ratio": ratio, "milliseconds": milliseconds, **details}


def available(makers):
    """Build the peers that are installed, and say which are not."""
    built = {}
    for name, make in makers.items():
        try:
            built[name] = make()
        except ImportError as error:
            print(f"  {name} is left out: {error}", flush=True)
    return built


def side_by_side(function, *columns):
    """`map` with one sample on each core, as a `DataLoader`'s workers would take them."""
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=[1]) as pool:
            return list(pool.map(function, *columns))
    finally:
        torch.set_num_threads(threads)


def machine(device):
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    cuda = torch.device(device).type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if cuda else "cpu",
        "cpu": models[0] if models else platform.processor(),
        "cores": os.cpu_count(),
        "reading_threads": thread_count(),
        "small_data": SMALL,
        "python": platform.python_version(),
        **{name: installed[name] for name in PACKAGES if name in installed},
    }
