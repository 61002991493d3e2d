"""`gpuload check`: what is installed, and whether every route that can run is right and fast."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuload.errors import RouteError
from gpuload.formats.array import Array
from gpuload.reading.cuda.engine import StartError, engine_of
from gpuload.reading.reader import Reader
from gpuload.runtime import device as devices
from gpuload.runtime.device import DeviceLike
from gpuload.tools.check.environment import survey
from gpuload.tools.check.finding import Finding
from gpuload.tools.check.samples import write_samples
from gpuload.tools.check.trials import Outcome, Trials
from gpuload.tools.stores import open_images

# No trial starts after this, which leaves the last one a minute of the five that are promised.
_DEADLINE_SECONDS = 240


def check(
    store: str | os.PathLike[str] | None = None,
    device: DeviceLike = None,
    *,
    seconds: float = 2.0,
    backend: str = "inductor",
) -> Iterator[Finding]:
    """Yield findings as they are made. `seconds` is about how long each timing runs."""
    deadline = time.monotonic() + _DEADLINE_SECONDS
    gpu = devices.resolve(device)
    with tempfile.TemporaryDirectory(prefix="gpuload-check-") as folder:
        arrays = [_open(path) for path in ([store] if store else write_samples(Path(folder)))]
        yield from survey(gpu, arrays[0])
        yield Finding("auto", "ok", str(Reader(gpu).choose(arrays[:1])))
        for route in ("gds", "staged", "host"):
            try:
                Reader(gpu, route).choose(arrays)
            except RouteError as error:
                obstacle = engine_of(gpu).obstacle(route) if gpu and route != "host" else None
                broken = isinstance(obstacle, StartError)
                yield Finding(route, "failed" if broken else "skipped", str(error))
                continue
            trials = Trials(arrays, gpu, route, seconds)
            planned: dict[str, Callable[[], Outcome]] = {
                "bytes": trials.bytes,
                "speed": trials.speed,
                "transforms": functools.partial(trials.transforms, backend),
                "prefetching": trials.prefetching,
                "overlap": trials.overlap,
            }
            for name, trial in planned.items():
                finding = _run(f"{route} {name}", trial, deadline)
                yield finding
                if name == "bytes" and finding.status != "ok":
                    break


def _open(store: str | os.PathLike[str]) -> Array:
    array = open_images(store, {})[0].array
    if array.ndim == 0 or 0 in array.shape:
        raise ValueError(f"{array.name} has shape {array.shape}: there is no window to read")
    return array


def _run(name: str, trial: Callable[[], Outcome], deadline: float) -> Finding:
    if time.monotonic() > deadline:
        return Finding(name, "skipped", "the time for the check has run out")
    try:
        detail, figures = trial()
    except Exception as error:  # whatever it is, it is a finding, and the other routes still run
        return Finding(name, "failed", f"{type(error).__name__}: {error}")
    return Finding(name, "ok", detail, figures=figures)
