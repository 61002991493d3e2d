"""Batch after batch through a loader with no step, as a training run would ask for them."""

import functools
import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import gpuload as gl
from benchmarks import conditions, reading, stores, timing
from benchmarks.journal import measure
from benchmarks.sizes import sized

BATCH = sized(32, 2)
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


def assert_same_bytes(images, expected):
    given, wanted = (x.cpu().contiguous().view(-1).view(torch.uint8) for x in (images, expected))
    assert torch.equal(given, wanted), "the first batch differs from gpuload's on the CPU"


def time_route(loader, device, expected):
    with loader:
        for number, batch in enumerate(loader):  # an epoch warms up
            if number == 0:
                assert_same_bytes(batch["image"], expected)
        del batch  # so that the peak of memory holds only the timed epoch's batches
        loader.set_epoch(0)
        seconds = seconds_a_batch(loader, device, 3)
        report = loader.explain()
    result = {"ms": round(1000 * seconds, 1)}
    result["shares"] = {route: round(share, 2) for route, share in report.route_shares.items()}
    if report.gpu_waves:
        result["kernels_ms"] = round(1000 * report.gpu_seconds / report.batches, 1)
        result["waves"] = round(report.gpu_waves / report.batches, 1)
    return result


def time_peer(stream, batches, device, expected):
    assert_same_bytes(next(stream(batches[:1])), expected)
    return {"ms": round(1000 * seconds_a_batch(stream(batches), device, 3), 1)}


def rule_for(path, device):
    """The route that `auto` picks, and what its rule looks at."""
    array = gl.open_array(path)
    route = gl.explain_route(array, device)
    return {
        "picks": route.name,
        "reason": route.reason,
        "codecs": array.codecs,
        "chunk_bytes": math.prod(array.chunks) * array.dtype.itemsize,
    }


def layout(name, device, steps, routes, batch=BATCH):
    source, paths, window = patches_of(name, steps * batch)
    for path in paths:
        stores.warm(path)
    loader = functools.partial(gl.Loader, source, batch, seed=0, head_start=False)
    with loader(device="cpu") as on_cpu:
        expected = on_cpu.peek()["image"]
        batches = [windows_of(each, window) for each in itertools.islice(on_cpu, 9)]

    def with_route(route):
        return time_route(loader(device=device, route=route), device, expected)

    results = {"rule": measure("rule", rule_for, paths[0], device)}
    for route in routes:
        title = "gpuload" if route == "auto" else f"gpuload {route}"
        results[title] = measure(title, with_route, route)
    peers = timing.available({"tensorstore": lambda: with_tensorstore(paths, device)})
    as_stored = expected.movedim(1, -1) if "slide" in name else expected
    for peer, stream in peers.items():
        results[peer] = measure(peer, time_peer, stream, batches, device, as_stored)
    times = {title: each["ms"] for title, each in results.items() if "ms" in each}
    return results | timing.summary(times)


def streaming(names, device, rounds):
    results = {}
    for name in names:
        routes = ["auto", "host"] if device == "cpu" else ["auto", "staged", "host"]
        if name in MAIN and device != "cpu":
            routes.append("gds")
        results[name] = measure(name, layout, name, device, 3 + 3 * rounds, routes)
    return results


main_layouts = functools.partial(streaming, MAIN)
other_layouts = functools.partial(streaming, OTHERS)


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
