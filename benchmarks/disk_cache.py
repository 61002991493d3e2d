"""A remote store's second epoch through `gl.Cache(folder=)`, against the same store on disk."""

import statistics
import tempfile
import time

import torch

import gpuload as gl
from benchmarks import conditions, stores, timing
from benchmarks.sizes import sized

# The store, its axes, a patch, and the patches in a batch.
CASES = {
    "volume": (stores.volume, "zyx", sized((128, 128, 128), (40, 40, 40)), 8),
    "half-blank-slide": (stores.half_blank_slide, "yxc", (224, 224), 64),
}
# In an epoch, which reads from every file of the store.
BATCHES = {"volume": sized(32, 2), "half-blank-slide": sized(128, 2)}


def epoch(loader, device):
    """Its seconds, and its last batch."""
    began = time.perf_counter()
    for batch in loader:
        last = batch["image"]
    timing.finish(device)
    return time.perf_counter() - began, last


def disk_cache(device, rounds):
    """The server waits 20 ms before each reply. Both loaders read the same patches, in turn."""
    results = {}
    with conditions.web_server(stores.FOLDER, 0.02) as url:
        for name, (make, axes, size, batch) in CASES.items():
            at = gl.anywhere(batch * BATCHES[name])
            local = gl.patches(gl.images(make(), axes=axes), size, at)
            remote = gl.patches(gl.images(f"{url}/{make().name}", axes=axes), size, at)
            with tempfile.TemporaryDirectory(dir=stores.FOLDER) as folder:
                cache = gl.Cache("10GB", folder=folder)
                results[name] = compare(local, remote, cache, batch, device, rounds)
    return results


def compare(local, remote, cache, batch, device, rounds):
    options = {"batch_size": batch, "seed": 0, "device": device}
    loaders = {
        "local": gl.Loader(local, **options),
        "cached": gl.Loader(remote, cache=cache, **options),
        "cached, head_start=True": gl.Loader(remote, cache=cache, head_start=True, **options),
    }
    seconds = {name: [] for name in loaders}
    for _ in range(1 + min(rounds, 2)):
        lasts = []
        for name, loader in loaders.items():
            loader.set_epoch(0)  # so that the first round has downloaded all that the others read
            taken, last = epoch(loader, device)
            seconds[name].append(taken)
            lasts.append(last)
        assert all(torch.equal(last, lasts[0]) for last in lasts)
    later = {name: round(statistics.median(each[1:]), 2) for name, each in seconds.items()}
    return {
        "time_over_local": round(later["cached"] / max(later["local"], 0.01), 2),
        "seconds": later | {"first epoch": round(seconds["cached"][0], 2)},
    }
