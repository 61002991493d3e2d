"""What must not grow with the data, the ranks or the length of a run."""

import compileall
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np

import gpuload as gl
from benchmarks import stores, timing


def resident_mb():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def first(loader, steps):
    """A contender that takes a few batches, from a new epoch each time."""
    return lambda _: sum(1 for _ in itertools.islice(loader, steps))


def per_step(loaders, steps, device, rounds):
    contenders = {f"gpuload {name}": first(each, steps) for name, each in loaders.items()}
    times = timing.race(contenders, tuple, len, device, rounds)
    return {name: round(ms / steps, 3) for name, ms in zip(loaders, times.values(), strict=True)}


def ten_times(device, rounds):
    """Milliseconds a batch, at one size and at ten times that."""
    rng, results = np.random.default_rng(0), {}

    def table(names, count):
        """Tracks of ten timepoints, which stay in one place."""
        image, y, x = (rng.integers(n, size=count // 10).repeat(10) for n in (len(names), 288, 288))
        track, step = np.divmod(np.arange(count), 10)
        return {"slide": names[image], "y": y, "x": x, "track_id": track, "step": step}

    def patches(names, count):
        images = gl.images([f"{folder}/{name}.zarr" for name in names], axes="yxc")
        return gl.patches(images, (224, 224), gl.corners(table(names, count), border="drop"))

    def triplets(plates):
        cells = gl.concat([patches(np.arange(100) + 100 * i, 100_000) for i in range(plates)])
        later = gl.related(same="track_id", offset={"step": 1})
        return gl.views(cells, positive=later, negative=gl.related("step", "track_id"))

    with tempfile.TemporaryDirectory() as folder:
        stores.write_small_slides(folder, 10_000)
        for name, make, batch_size, steps in [
            ("contrastive: plates, images and rows", triplets, 32, 15),
            ("slides: images and rows", lambda n: patches(np.arange(1000 * n), 10**6 * n), 32, 40),
            ("rows", lambda n: gl.rows({"x": rng.random((500_000 * n, 10, 3), "f4")}), 1024, 400),
        ]:
            sources = {f"{n}x": make(n) for n in (1, 10)}
            loaders = {
                n: gl.Loader(s, batch_size, None, True, 0, device) for n, s in sources.items()
            }
            for loader in loaders.values():  # every slide is met once, as early in a long run
                first(loader, 1000)(None) if name.startswith("slides") else loader.peek()
            results[name] = per_step(loaders, steps, device, 3 * rounds)
    return results


def ranks(device, rounds):
    """Milliseconds a step on the last rank, for batches of 32 from a `range`."""
    loaders = {}
    for world, count, epoch in [
        (1, 10**6, 0),
        (1024, 10**8, 0),
        (1024, 10**9, 0),
        (1024, 10**9, 9999),
    ]:
        loader = gl.Loader(range(count), 32, None, True, 0, device, False, world - 1, world)
        loader.set_epoch(epoch)
        loaders[f"{world} ranks, {count:.0e} samples, epoch {epoch}"] = loader
    return per_step(loaders, 2000, device, 3 * rounds)


FIRST_BATCH = """
import json, re, time, torch, gpuload as gl
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
before, began = peak(), time.perf_counter()
next(iter({}(range(10**8), 32, shuffle=True)))
print(json.dumps(dict(seconds=round(time.perf_counter() - began, 3), mb=round(peak() - before))))
"""
IMPORT = (
    "import time, torch; t = time.perf_counter(); import gpuload; print(time.perf_counter() - t)"
)


def fresh(program):
    return json.loads(subprocess.check_output([sys.executable, "-c", program]))


def first_batch(device, rounds):
    makers = {"gpuload": "gl.Loader", "DataLoader": "torch.utils.data.DataLoader"}
    return {name: fresh(FIRST_BATCH.format(maker)) for name, maker in makers.items()}


def import_time(device, rounds):
    compileall.compile_dir(os.path.dirname(gl.__file__), quiet=1)  # as pip does
    return {
        "seconds_after_torch": round(statistics.median(fresh(IMPORT) for _ in range(rounds)), 3)
    }


def soak(device, rounds, batches=100_000):
    """Epochs of 100 batches from 50 slides, saving the state at each. A row for each fifth."""
    with tempfile.TemporaryDirectory() as folder:
        stores.write_small_slides(folder, 50)
        source = gl.patches(gl.images(f"{folder}/*.zarr", axes="yxc"), (32, 32), gl.anywhere(200))
        loader, fifths = gl.Loader(source, 2, lambda b: b["image"].float(), True, device=device), []
        for _ in range(5):
            began = time.perf_counter()
            for _ in range(batches // 5 // len(loader)):
                first(loader, None)(None)
                json.dumps(loader.state_dict())
            each = 1000 * (time.perf_counter() - began) / (batches // 5)
            time.sleep(0.5)  # for the head start to end
            counts = {
                "threads": threading.active_count(),
                "files": len(os.listdir("/proc/self/fd")),
            }
            fifths.append({"ms": round(each, 2), "mb": round(resident_mb(), 1), **counts})
    return {"fifths": fifths}
