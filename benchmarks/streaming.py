"""Batch after batch through a loader with no step, as a training run would ask for them."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import gpuload as gl
from benchmarks import conditions, reading, stores, timing

BATCH = 32
SIZE = dict(zip("zyx", reading.WINDOW[2:], strict=True))
MAIN = ("plate", "sharded", "volume")
OTHERS = ("half-blank-slide", *stores.OTHER_PLATES)


def patches_of(name, count):
    """A source of random patches, its arrays' paths, and the shape of a window in those."""
    if name in ("plate", "sharded", *stores.OTHER_PLATES):
        store = stores.ALL[name]
        images = gl.images(store(), channels=stores.CHANNELS)
        return (
            gl.patches(images, SIZE, gl.anywhere(count)),
            stores.plate_arrays(store),
            reading.WINDOW,
        )
    make, window, _ = reading.WORKLOADS[name]
    axes = "zyx" if name == "volume" else "yxc"
    size = {axis: n for axis, n in zip(axes, window, strict=True) if axis != "c"}
    return gl.patches(gl.images(make()[0], axes=axes), size, gl.anywhere(count)), make(), window


def windows_of(batch, window):
    """The patches of a batch, in the form that the peers take."""
    origins, numbers = batch["origin"].tolist(), batch["image_index"].tolist()
    if "t" in batch:
        origins = [[t, 0, *o] for t, o in zip(batch["t"].tolist(), origins, strict=True)]
    return [(i, [*o, 0][: len(window)], window) for i, o in zip(numbers, origins, strict=True)]


def seconds_a_batch(batches, device, skipped):
    """Without the first few, during which the pipeline fills."""
    for number, _ in enumerate(batches, 1):
        if number == skipped:
            timing.finish(device)
            began = time.perf_counter()
    timing.finish(device)
    return (time.perf_counter() - began) / (number - skipped)


def with_tensorstore(paths, device, depth=3):
    """It too reads ahead, on as many threads as the loader has."""
    read = reading.with_tensorstore(paths, device)

    def stream(batches):
        with ThreadPoolExecutor(depth) as pool:
            yield from pool.map(read, batches)

    return stream


def layout(name, device, steps, routes, batch=BATCH):
    source, paths, window = patches_of(name, steps * batch)
    for path in paths:
        stores.warm(path)
    times, details = {}, {}
    for route in routes:
        loader = gl.Loader(source, batch, seed=0, device=device, route=route, head_start=False)
        batches = [windows_of(each, window) for each in loader]  # warms up, and has its trials
        loader.set_epoch(0)
        times["gpuload" + f" {route}" * (route != "auto")] = seconds_a_batch(loader, device, 3)
        report = loader.explain()
        details[route] = {"shares": {k: round(v, 2) for k, v in report.route_shares.items()}}
        if report.gpu_waves:
            details[route]["kernels_ms"] = round(1000 * report.gpu_seconds / report.batches, 1)
            details[route]["waves"] = round(report.gpu_waves / report.batches, 1)
    for peer, stream in timing.available(
        {"tensorstore": lambda: with_tensorstore(paths, device)}
    ).items():
        loader.set_epoch(0)
        ours, theirs = loader.peek()["image"], next(stream(batches[:1]))
        theirs = theirs.movedim(-1, 1) if "slide" in name else theirs
        assert torch.equal(*[x.contiguous().view(-1).view(torch.uint8) for x in (ours, theirs)])
        times[peer] = seconds_a_batch(stream(batches[:9]), device, 3)
    return timing.summary({n: round(1000 * t, 1) for n, t in times.items()}, routes=details)


def streaming(names, device, rounds):
    routes = ["auto"] if device == "cpu" else ["auto", "staged", "host", "gds"]
    results = {}
    for name in names:
        results[name] = layout(name, device, 3 + 3 * rounds, routes if name in MAIN else routes[:1])
        print(f"  {name}: {results[name]}", flush=True)
    return results


def round_trips(device, rounds, latency=0.1):
    """A remote batch's time over the server's latency. Batches are small, so they mostly wait."""
    results = {}
    with conditions.web_server(stores.FOLDER, latency) as url:
        for name, axes, size in [("volume", "zyx", (16, 32, 32)), ("slide", "yxc", (64, 64))]:
            images = gl.images(f"{url}/{name}.zarr", axes=axes)
            source = gl.patches(images, size, gl.anywhere(4 * (5 + 10 * rounds)))
            loader = functools.partial(gl.Loader, source, 4, device=device, head_start=False)
            results[name] = {
                f"depth={depth}": round(
                    seconds_a_batch(loader(depth=depth), device, 5) / latency, 2
                )
                for depth in (2, 4)
            }
    return results
