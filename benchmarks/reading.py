"""Reading windows, against tensorstore, zarrs and zarr-python."""

import asyncio
import math
import os

import numpy as np
import torch
import zarr

import gpuload as gl
from benchmarks import stores, timing

WINDOW = (1, 2, 15, 256, 256)
BATCH = 8


def random_windows(rng, arrays, shape=WINDOW, count=BATCH):
    """A list of (array number, origin)."""
    numbers = rng.integers(len(arrays), size=count).tolist()
    return [(i, rng.integers(np.subtract(arrays[i].shape, shape) + 1).tolist()) for i in numbers]


def region(origin, shape=WINDOW):
    return tuple(slice(o, o + n) for o, n in zip(origin, shape, strict=True))


def with_gpuload(paths, device, route="auto"):
    arrays = [gl.open_array(path) for path in paths]

    def read(windows):
        origins = [origin for _, origin in windows]
        return gl.read([arrays[i] for i, _ in windows], origins, WINDOW, device, route=route)

    return read


def with_tensorstore(paths, device):
    """One stacked read per batch, on every core."""
    import tensorstore as ts

    context = ts.Context({"data_copy_concurrency": {"limit": os.cpu_count()}})
    specs = [{"driver": "zarr3", "kvstore": {"driver": "file", "path": str(p)}} for p in paths]
    arrays = [ts.open(spec, read=True, context=context).result() for spec in specs]

    def read(windows):
        views = [arrays[i][region(origin)].translate_to[0] for i, origin in windows]
        return torch.from_numpy(ts.stack(views).read(batch=None).result()).to(device)

    return read


def gather(arrays, windows):
    """All windows of a batch at once, through zarr's asynchronous API."""

    async def read():
        return await asyncio.gather(
            *[arrays[i]._async_array.getitem(region(o)) for i, o in windows]
        )

    return zarr.core.sync.sync(read())


def with_zarr(paths, device, pipeline=None):
    with zarr.config.set({"codec_pipeline.path": pipeline} if pipeline else {}):
        arrays = [zarr.open_array(path, mode="r") for path in paths]
    return lambda windows: torch.from_numpy(np.stack(gather(arrays, windows))).to(device)


def with_zarrs(paths, device):
    import zarrs  # noqa: F401

    return with_zarr(paths, device, "zarrs.ZarrsCodecPipeline")


def with_zarr_on_gpu(paths, device):
    """zarr's own GPU buffers, filled by kvikio's GDSStore."""
    from kvikio.zarr import GDSStore

    with zarr.config.enable_gpu():
        arrays = [zarr.open_array(GDSStore(path, read_only=True), mode="r") for path in paths]

    def read(windows):
        with zarr.config.enable_gpu():
            return torch.stack([torch.from_dlpack(x) for x in gather(arrays, windows)])

    return read


def all_equal(results):
    for name, result in results.items():
        assert torch.equal(result, results["gpuload"]), f"{name} and gpuload read different values"


def plate(device, rounds):
    paths = stores.plate_arrays()
    arrays = [gl.open_array(path) for path in paths]
    for file in stores.plate().rglob("*"):  # warm the page cache
        if file.is_file():
            file.read_bytes()
    peers = {"tensorstore": with_tensorstore, "zarrs": with_zarrs, "zarr-python": with_zarr}
    contenders = {"gpuload": with_gpuload(paths, device)}
    if device != "cpu":
        peers["zarr-python GDSStore"] = with_zarr_on_gpu
        for route in ("gds", "staged", "host"):
            contenders[f"gpuload {route}"] = with_gpuload(paths, device, route)
    contenders |= timing.available({n: lambda m=m: m(paths, device) for n, m in peers.items()})
    rng = np.random.default_rng()
    times = timing.race(contenders, lambda: random_windows(rng, arrays), all_equal, device, rounds)
    delivered = BATCH * math.prod(WINDOW) * 4
    return timing.summary(
        times,
        route=gl.explain_route(arrays, device).name,
        delivered_gb_per_second=round(delivered / times["gpuload"] / 1e6, 2),
    )
