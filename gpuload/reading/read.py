"""`gl.read` and `gl.explain_route`."""

import math
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from gpuload.common.options import parse_bytes
from gpuload.common.segments import c_strides
from gpuload.formats.array import Array, Missing
from gpuload.formats.open import ArrayLike, open_array
from gpuload.reading.cache import Cache, shared_cache
from gpuload.reading.host import whole
from gpuload.reading.plan.windows import Pad, Windows, padding
from gpuload.reading.reader import DEVICE_MEMORY, Reader
from gpuload.reading.routes import Route, RouteName
from gpuload.runtime import device as devices
from gpuload.runtime.device import Cuda, DeviceLike


def read(
    array: ArrayLike | Sequence[ArrayLike],
    origins: npt.ArrayLike,
    shape: Sequence[int],
    device: DeviceLike = None,
    pad: Pad = None,
    route: RouteName = "auto",
    out: Tensor | None = None,
    *,
    device_memory: int | str = DEVICE_MEMORY,
    cache: Cache | int | str | None = None,
    missing: Missing | None = None,
) -> Tensor:
    """Read a batch of windows.

    Args:
        array: An `Array`, anything that `open_array` takes, or a list with one per window.
        origins: Integers, (B, ndim): each window's first index.
        shape: The shape of every window.
        device: None means the device of `out`, else CUDA where there is one, else the CPU.
        pad: What lies outside the array: a number, or "edge", "reflect", "symmetric" or "wrap" as
            in `numpy.pad`. With None, a window that leaves the array raises `IndexError`.
        route: "auto", "gds", "staged" or "host". `explain_route` tells what "auto" picks.
        out: A contiguous tensor to fill. After an error, its content is undefined.
        device_memory: How much GPU memory the GPU routes may reserve beside the result.
        cache: A `Cache`, or a budget such as "8GB" for one on the host that calls share.
        missing: As in `open_array`. None leaves it to each array.

    Returns:
        (B, *shape), in the stored dtype. It belongs to the caller, and on a GPU the calling
        thread's current stream may use it at once.

    Raises:
        ReadError: The data is damaged or has vanished.
        RouteError: A route that was named cannot run.
    """
    arrays, which = _open_all(array, missing)
    shape = _window_shape(shape, arrays)
    corners = _origins(origins, len(shape))
    count = len(corners)
    if which is not None and len(which) != count:
        raise ValueError(f"{len(which)} arrays were given for {count} windows: give one for each")
    padding(pad, arrays[0].dtype)
    gpu = devices.resolve(out.device if device is None and isinstance(out, Tensor) else device)
    if out is not None:
        _check_out(out, (count, *shape), arrays[0], gpu)
    if cache is not None and not isinstance(cache, Cache):
        cache = shared_cache(parse_bytes(cache, "cache"))
    reader = Reader(gpu, route, device_memory, cache)
    on_cpu = gpu is None and route in ("auto", "host")
    no_options = pad is None and out is None and cache is None
    if count == 1 and on_cpu and no_options:
        small = whole.read_small(arrays[0], corners[0].tolist(), shape)
        if small is not None:
            return torch.from_numpy(small[None])
    extent = np.array(shape or (1,), np.int64)
    windows = Windows(
        array=np.zeros(count, np.int64) if which is None else which,
        origin=corners if shape else np.zeros((count, 1), np.int64),
        extent=extent[None].repeat(count, 0),
        target=np.arange(count) * math.prod(shape),
        stride=c_strides(extent)[None].repeat(count, 0),
    )
    return reader.read(arrays, windows, (count, *shape), pad, out)


def explain_route(
    array: ArrayLike | Sequence[ArrayLike],
    device: DeviceLike = None,
    *,
    device_memory: int | str = DEVICE_MEMORY,
) -> Route:
    """The route that `route="auto"` takes for these arrays, and the reason for it."""
    return Reader(devices.resolve(device), "auto", device_memory).choose(_open_all(array)[0])


def _open_all(array: Any, missing: Missing | None = None) -> tuple[list[Array], np.ndarray | None]:
    """The distinct arrays, and for a list, which of them each item is."""
    if not isinstance(array, list | tuple):
        return [open_array(array, missing=missing)], None
    if not array:
        raise ValueError("the list of arrays is empty")
    items = dict(zip(map(id, array), array, strict=True))
    keys = {n: os.fspath(x) if isinstance(x, str | os.PathLike) else n for n, x in items.items()}
    distinct = dict(zip(keys.values(), items.values(), strict=True))
    numbers = {key: number for number, key in enumerate(distinct)}
    opened = [open_array(each, missing=missing) for each in distinct.values()]
    return opened, np.array([numbers[keys[item]] for item in map(id, array)])


def _window_shape(shape: Sequence[int], arrays: list[Array]) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape={shape!r} must be a sequence of integers") from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape={lengths} has a negative length")
    for array in arrays:
        if len(lengths) != array.ndim:
            raise ValueError(
                f"shape={lengths} has {len(lengths)} axes, but {array.name} has {array.ndim}: "
                f"{array.shape}"
            )
    return lengths


def _origins(origins: Any, ndim: int) -> np.ndarray:
    corners = np.asarray(origins.cpu() if isinstance(origins, Tensor) else origins)
    if corners.shape == (0,):
        corners = corners.reshape(0, ndim)
    if corners.ndim != 2 or corners.shape[1] != ndim:
        raise ValueError(
            f"origins has shape {corners.shape}, but must be (B, {ndim}): one row for each window"
        )
    if corners.size and corners.dtype.kind not in "iu":
        raise TypeError(f"origins must be integers, not {corners.dtype}: round them first")
    if corners.size and not -(2**62) < int(corners.min()) <= int(corners.max()) < 2**62:
        raise IndexError(f"origins from {corners.min()} to {corners.max()} are beyond any array")
    return corners.astype(np.int64)


def _check_out(out: Tensor, shape: tuple[int, ...], array: Array, gpu: Cuda | None) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a torch tensor, not a {type(out).__name__}")
    if tuple(out.shape) != shape or out.dtype != array.torch_dtype:
        raise ValueError(
            f"out is {tuple(out.shape)} {out.dtype}, but the result is {shape} {array.torch_dtype}"
        )
    if not out.is_contiguous() or out.requires_grad:
        raise ValueError("out must be contiguous, and must not require a gradient")
    if not (gpu.holds(out) if gpu else out.device.type == "cpu"):
        raise ValueError(
            f"out is on {out.device}, but the read is to {gpu.device if gpu else 'cpu'}"
        )
