"""`gpuload bench`: how fast patches come from a user's own data."""

import math
import numbers
import time
from collections.abc import Sequence
from typing import Any

from gpuload.common.progress import progress
from gpuload.loader.loader import Loader
from gpuload.reading.routes import RouteName
from gpuload.runtime import device as devices
from gpuload.runtime.cores import thread_count
from gpuload.runtime.device import DeviceLike
from gpuload.sources.images.discover import ImagesLike
from gpuload.tools.stores import Patch, random_patches

_TICKS = 50  # of the progress bar


def bench(
    store: ImagesLike,
    patch: Patch,
    *,
    batch_size: int = 8,
    seconds: float = 5.0,
    device: DeviceLike = None,
    route: RouteName = "auto",
    channels: Sequence[str | int] | None = None,
    level: int | str | None = None,
    axes: str | None = None,
) -> dict[str, Any]:
    """Run a loader of random patches with no step to wait for, and report its speed.

    Each run draws fresh positions. A store that fits in memory is soon served by the page cache.

    Args:
        store, patch, channels, level, axes: As in `gl.info`.
        seconds: About how long to measure, after a first batch that is timed apart.
    """
    if not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise ValueError(f"seconds={seconds!r} must be a number above 0")
    options = {"channels": channels, "level": level, "axes": axes}
    source = random_patches(store, options, patch, 10**12)
    gpu = devices.resolve(device)
    seed = time.time_ns() % 2**53
    count = 0
    with Loader(source, batch_size, seed=seed, device=device, route=route, world_size=1) as loader:
        began = time.perf_counter()
        batches = iter(loader)
        nbytes = next(batches)["image"].nbytes
        started = time.perf_counter()
        for tick in progress(range(1, _TICKS + 1), "reading", "tick"):
            while count < 2 or time.perf_counter() < started + seconds * tick / _TICKS:
                next(batches)
                count += 1
        if gpu is not None:
            gpu.block(gpu.record())
        batch_seconds = (time.perf_counter() - started) / count
        report = loader.explain()
    return {
        "device": report.device,
        "route": report.route,
        "threads": thread_count(),
        "patch": source._size,
        "batch_size": batch_size,
        "batches": count,
        "first_batch_ms": round(1000 * (started - began), 1),
        "ms_per_batch": round(1000 * batch_seconds, 2),
        "samples_per_second": round(batch_size / batch_seconds, 1),
        "mb_per_second": round(nbytes / batch_seconds / 1e6, 2),
        "amplification": round(report.amplification or 0, 2),
        "missing_chunks": report.missing_chunks,
        "advice": report.advice,
    }
