"""Reading windows, against tensorstore, zarrs and zarr-python."""

import asyncio
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import zarr

import gpuload as gl
from benchmarks import stores, timing
from benchmarks.sizes import sized

WINDOW = sized((1, 2, 15, 256, 256), (1, 2, 15, 44, 44))
BATCH = 8


class Workload(NamedTuple):
    paths: Callable
    window: tuple
    batch: int


WORKLOADS = {
    "plate": Workload(stores.plate_arrays, WINDOW, BATCH),
    "sharded": Workload(lambda: stores.plate_arrays(stores.sharded), WINDOW, BATCH),
    "volume": Workload(lambda: [stores.volume()], sized((128, 128, 128), (40, 40, 40)), BATCH),
    "slide": Workload(lambda: [stores.slide()], (224, 224, 3), 64),
    "half-blank-slide": Workload(lambda: [stores.half_blank_slide()], (224, 224, 3), 64),
}


def random_windows(rng, arrays, shape=WINDOW, count=BATCH):
    """A list of (array number, origin, shape)."""
    numbers = rng.integers(len(arrays), size=count).tolist()
    return [
        (i, rng.integers(np.subtract(arrays[i].shape, shape) + 1).tolist(), shape) for i in numbers
    ]


def region(origin, shape):
    return tuple(slice(o, o + n) for o, n in zip(origin, shape, strict=True))


def with_gpuload(paths, device, route="auto"):
    arrays = [gl.open_array(path) for path in paths]

    def read(windows):
        numbers, origins, shapes = zip(*windows, strict=True)
        return gl.read([arrays[i] for i in numbers], origins, shapes[0], device, route=route)

    return read


def with_tensorstore(paths, device):
    """One stacked read per batch, on every core."""
    import tensorstore as ts

    limits = {"data_copy_concurrency": os.cpu_count(), "http_request_concurrency": 64}
    context = ts.Context({name: {"limit": limit} for name, limit in limits.items()})
    urls = [f"{path}/" if "://" in str(path) else f"file://{path}/" for path in paths]
    specs = [{"driver": "auto", "kvstore": url} for url in urls]
    arrays = [ts.open(spec, read=True, context=context).result() for spec in specs]

    def read(windows):
        views = [arrays[i][region(*box)].translate_to[0] for i, *box in windows]
        return torch.from_numpy(ts.stack(views).read(batch=None).result()).to(device)

    return read


def gather(arrays, windows):
    """All windows of a batch at once, through zarr's asynchronous API."""

    async def read():
        return await asyncio.gather(
            *[arrays[i]._async_array.getitem(region(*box)) for i, *box in windows]
        )

    return zarr.core.sync.sync(read())


def with_zarr(paths, device, pipeline=None):
    if "://" in str(paths[0]):
        from obstore.store import HTTPStore

        options = {"allow_http": True}
        paths = [zarr.storage.ObjectStore(HTTPStore(p, client_options=options)) for p in paths]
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


PEERS = {"tensorstore": with_tensorstore, "zarrs": with_zarrs, "zarr-python": with_zarr}


def all_equal(results):
    for name, result in results.items():
        assert torch.equal(result, results["gpuload"]), f"{name} and gpuload read different values"


def files_of(paths):
    return [file for path in paths for file in path.rglob("*") if file.is_file()]


def contest(paths, window, batch, device, rounds, peers=PEERS, prepare=lambda: None):
    """Milliseconds for gpuload and each peer. `prepare` runs, untimed, before every read."""
    arrays = [gl.open_array(path) for path in paths]
    contenders = {"gpuload": with_gpuload(paths, device)}
    if device != "cpu" and peers is PEERS:
        peers = peers | {"zarr-python GDSStore": with_zarr_on_gpu}
        for route in ("gds", "staged", "host"):
            contenders[f"gpuload {route}"] = with_gpuload(paths, device, route)
    contenders |= timing.available({n: lambda m=m: m(paths, device) for n, m in peers.items()})
    rng = np.random.default_rng()
    return timing.race(
        contenders,
        lambda: random_windows(rng, arrays, window, batch),
        all_equal,
        device,
        rounds,
        prepare,
    )


def warm(name, device, rounds):
    make, window, batch = WORKLOADS[name]
    paths = make()
    stored = sum(len(file.read_bytes()) for file in files_of(paths))  # warms the page cache
    arrays = [gl.open_array(path) for path in paths]
    times = contest(paths, window, batch, device, rounds)
    itemsize = arrays[0].dtype.itemsize
    return timing.summary(
        times,
        route=gl.explain_route(arrays, device).name,
        compression=round(sum(math.prod(a.shape) for a in arrays) * itemsize / stored, 1),
        delivered_gb_per_second=round(
            batch * math.prod(window) * itemsize / times["gpuload"] / 1e6, 2
        ),
    )
