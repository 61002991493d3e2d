"""The trials that `gpuload check` runs on each route. Each raises if the route is wrong."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload import random
from gpuload import transforms as T
from gpuload.formats.array import Array
from gpuload.loader.loader import Loader
from gpuload.reading.read import read
from gpuload.runtime.device import Cuda
from gpuload.sources.images.collection import images
from gpuload.sources.patches.anywhere import anywhere
from gpuload.sources.patches.source import patches
from gpuload.tools.check.reference import reference_window

Outcome = tuple[str, dict[str, float]]
_WINDOW_BYTES = 4 << 20
_BATCH_SIZE = 8
_VOLUME = (4, 32, 32)


def _window(array: Array) -> tuple[int, ...]:
    """Smaller than the array, so that windows differ, and of at most a few megabytes."""
    shape = [max(1, n * 3 // 4) for n in array.shape]
    while math.prod(shape) * array.dtype.itemsize > _WINDOW_BYTES:
        shape[shape.index(max(shape))] //= 2
    return tuple(shape)


class Trials:
    """The first array is the one that is timed, for about `seconds` in each trial."""

    def __init__(self, arrays: list[Array], gpu: Cuda | None, route: str, seconds: float) -> None:
        self._arrays = arrays
        self._gpu = gpu
        self._seconds = seconds
        self._options: dict[str, Any] = {"device": gpu.device if gpu else "cpu", "route": route}
        self._rng = np.random.default_rng(0)
        self._batch_seconds = seconds

    def _read(self, array: Array, count: int) -> tuple[np.ndarray, Tensor]:
        shape = _window(array)
        origins = self._rng.integers(np.subtract(array.shape, shape) + 1, size=(count, array.ndim))
        return origins, read(array, origins, shape, **self._options)

    def _loader(self, steps: int, **options: Any) -> Loader:
        array = self._arrays[0]
        size = {f"axis {i}": n for i, n in enumerate(_window(array))}
        source = patches(images(array, axes=list(size)), size, anywhere(steps * _BATCH_SIZE))
        return Loader(source, _BATCH_SIZE, seed=0, world_size=1, **options)

    def _steps(self) -> int:
        return int(np.clip(self._seconds / self._batch_seconds, 3, 24))

    def _synchronize(self) -> None:
        if self._gpu is not None:
            self._gpu.block(self._gpu.record())

    def bytes(self) -> Outcome:
        reference = "the reference reader's"
        for array in self._arrays:
            origins, result = self._read(array, 2)
            for origin, window in zip(origins.tolist(), result.cpu().numpy(), strict=True):
                stop = np.add(origin, window.shape).tolist()
                expected = reference_window(array, tuple(map(slice, origin, stop)))
                if expected is None:
                    reference = "the host route's, which is no independent reference,"
                    expected = read(array, [origin], window.shape, "cpu")[0].numpy()
                if window.tobytes() != expected.astype(array.dtype).tobytes():
                    raise RuntimeError(f"the window at {origin} of {array.name} has wrong values")
        return f"equal to {reference} in {len(self._arrays)} arrays", {}

    def speed(self) -> Outcome:
        times: list[float] = []
        while len(times) < 2 or sum(times) < self._seconds:
            began = time.perf_counter()
            _, result = self._read(self._arrays[0], _BATCH_SIZE)
            self._synchronize()
            times.append(time.perf_counter() - began)
        self._batch_seconds = float(np.median(times[1:]))
        rate = result.nbytes / self._batch_seconds / 1e9
        detail = f"{rate:.2f} GB/s delivered, in windows of {tuple(result.shape[1:])}"
        return detail, {"gb_per_second": rate}

    def prefetching(self) -> Outcome:
        """Sums are queued and batches dropped, with no wait, so a missing event would show."""
        steps = self._steps()

        def digest(batch: dict[str, Tensor]) -> Tensor:
            return batch["image"].view(_BATCH_SIZE, -1).view(torch.uint8).sum(1, dtype=torch.uint8)

        expected = [digest(batch).tolist() for batch in self._loader(steps, device="cpu")]
        consumers = {"fast": lambda: None, "slow": self._dummy_step(2 * self._batch_seconds)}
        for name, step in consumers.items():
            sums = []
            for batch in self._loader(steps, **self._options):
                step()
                sums.append(digest(batch))
            if [each.tolist() for each in sums] != expected:
                raise RuntimeError(f"a {name} consumer got wrong batches")
        return f"{steps} batches are right for a fast and a slow consumer", {}

    def overlap(self) -> Outcome:
        steps = self._steps()
        step = self._dummy_step(1.5 * self._batch_seconds)

        def timed(batches: Any) -> float:
            next(batches)  # nothing can overlap with the first
            began = time.perf_counter()
            for _ in batches:
                step()
                self._synchronize()
            return time.perf_counter() - began

        alone = timed(itertools.repeat(None, steps + 1))
        added = max(timed(iter(self._loader(steps + 1, **self._options))) / alone - 1, 0)
        step_ms = 1000 * alone / steps
        detail = f"loading adds {added:.1%} to a step of {step_ms:.0f} ms"
        return detail, {"added_share": added, "step_ms": step_ms}

    def _dummy_step(self, seconds: float) -> Callable[[], None]:
        """Matrix products queued on the loop's stream; on a CPU, a pause that uses no core."""
        if self._gpu is None:
            return lambda: time.sleep(seconds)
        matrix = self._gpu.upload(torch.ones(1024, 1024))

        def multiply(count: int) -> None:
            for _ in range(count):
                matrix @ matrix

        for count in (1, 5):  # the first starts cuBLAS
            self._synchronize()
            began = time.perf_counter()
            multiply(count)
            self._synchronize()
        count = math.ceil(seconds * count / (time.perf_counter() - began))
        return lambda: multiply(count)

    def transforms(self, backend: str) -> Outcome:
        """A compiled pipeline on this route's data, against the same run eagerly on the CPU."""
        pipeline = T.compose(
            T.percentile_normalize(1, 99, clip=True),
            T.random_affine(180, (0.9, 1.1)),
            T.random_flip(),
            T.random_crop((24, 24)),
            T.random_gamma((1.0, 1.5)),
            T.random_noise(),
            masks=["mask"],
        )
        values = self._read(self._arrays[0], 2)[1].view(2, -1).float().nan_to_num(0, 0, 0)
        count = math.prod(_VOLUME)
        image = values[:, :count].repeat(1, -(-count // values.shape[1]))[:, :count]
        batch = {"image": image.reshape(2, 1, *_VOLUME)}
        batch["mask"] = batch["image"] > batch["image"].mean()
        keys = random.keys(2, 0)
        expected = pipeline({name: tensor.cpu() for name, tensor in batch.items()}, keys)
        actual = T.compile(pipeline, backend=backend)(batch, keys)
        error = float((actual["image"].cpu() - expected["image"]).abs().max())
        moved = float((actual["mask"].cpu() != expected["mask"]).float().mean())
        if not (error < 1e-3 and moved < 0.01):  # a mask voxel at an exact tie may go either way
            raise RuntimeError(f"images differ by up to {error:.2g}, and {moved:.1%} of the mask")
        return f"compiled is within {error:.1g} of eager on the CPU", {"largest_error": error}
