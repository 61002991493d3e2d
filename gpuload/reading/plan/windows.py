"""What to read and where it goes, and the rules for windows that leave their array."""

import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuload.common.padding import PAD_MODES, PadMode, folded, pad_mode
from gpuload.common.segments import Columns
from gpuload.formats.array import Array

Pad = complex | PadMode | None


@dataclass
class Windows(Columns):
    """Rectangles of arrays, each with its place in a flat output.

    An array with fewer axes than the table is taken to have leading axes of length 1. Since the
    strides are free, one read can also reorder axes and pick channels.
    """

    array: np.ndarray  # (n,) position in the list of arrays
    origin: np.ndarray  # (n, ndim)
    extent: np.ndarray  # (n, ndim)
    target: np.ndarray  # (n,) the output element that `origin` goes to
    stride: np.ndarray  # (n, ndim) in output elements


@dataclass
class InnerWindows(Windows):
    """Windows that lie within their arrays. Mirrored padding has negative strides."""

    repeat: np.ndarray  # (n, ndim) above 1 where a single layer is written that many times


@dataclass
class Fills(Columns):
    """Rectangles of the output that take one value: padding, and chunks that were never written."""

    value: np.ndarray
    target: np.ndarray
    extent: np.ndarray
    stride: np.ndarray


def confine(
    arrays: Sequence[Array], shapes: np.ndarray, windows: Windows, pad: Pad | list[Pad]
) -> tuple[InnerWindows, Fills]:
    """Split windows into the parts that come from their arrays and the parts that are constant.

    `shapes` has a row for each array. A list gives each window its own padding.
    """
    mode, value = padding(None if isinstance(pad, list) else pad, arrays[0].dtype)
    shapes = shapes.take(windows.array, 0)
    outside = ((windows.origin < 0) | (windows.origin > shapes - windows.extent)).any(axis=1)
    inside = windows[~outside] if outside.any() else windows
    inner = [InnerWindows(**vars(inside), repeat=np.ones(inside.extent.shape, np.int64))]
    fills = [Fills(value[:0], inside.target[:0], inside.extent[:0], inside.stride[:0])]
    if inside is windows:
        return inner[0], fills[0]
    for row in np.flatnonzero(outside):
        window, array = windows[row], arrays[windows.array[row]]
        if isinstance(pad, list):
            mode, value = padding(pad[row], array.dtype)
        if mode is None or (mode != "constant" and 0 in array.shape):
            raise IndexError(
                f"window {row} at {tuple(window.origin[-array.ndim :].tolist())} with shape "
                f"{tuple(window.extent[-array.ndim :].tolist())} leaves {array.name}, whose shape "
                f"is {array.shape}: move it inside, or pass pad= a value or a mode"
            )
        per_axis = map(_runs, window.origin, window.extent, shapes[row], itertools.repeat(mode))
        at, length, source, step = np.array(list(itertools.product(*per_axis))).transpose(2, 0, 1)
        stride = np.broadcast_to(window.stride, at.shape)
        empty = (source < 0).any(axis=1)
        back = (length - 1) * (step < 0)
        parts = InnerWindows(
            array=np.full(len(at), window.array),
            origin=source - back,
            extent=np.where(step == 0, 1, length),
            target=window.target + ((at + back) * stride).sum(axis=1),
            stride=np.where(step < 0, -stride, stride),
            repeat=np.where(step == 0, length, 1),
        )
        inner.append(parts[~empty])
        fills.append(Fills(value.repeat(len(at)), parts.target, length, stride)[empty])
    return InnerWindows.join(inner), Fills.join(fills)


def padding(pad: Pad, dtype: np.dtype) -> tuple[str | None, np.ndarray]:
    """The mode, and the constant in `dtype`."""
    if pad is None or isinstance(pad, str):
        mode = None if pad is None else pad_mode(pad)
        if mode is None and pad is not None:
            raise ValueError(f"pad={pad!r} is not a mode: use a number or one of {PAD_MODES}")
        return mode, np.zeros(1, dtype)
    if not isinstance(pad, numbers.Number | np.bool_):
        raise TypeError(f"pad={pad!r} must be a number or one of {PAD_MODES}")
    with np.errstate(invalid="ignore", over="ignore"):
        value = np.array([pad]).astype(dtype)
    rounded = dtype.kind in "fc" and np.isfinite(value[0]) == np.isfinite(pad)
    if not rounded and value.item() != pad:
        raise ValueError(f"pad={pad!r} cannot be stored in the array's dtype, {dtype}")
    return "constant", value


def _runs(origin: int, extent: int, size: int, mode: str) -> list[tuple[int, int, int, int]]:
    """One axis of a padded window as runs: (start in the window, length, source, step).

    The step is 1, 0 or -1. A source of -1 stands for the constant.
    """
    index = np.arange(origin, origin + extent)
    if mode == "constant":
        low, high = np.searchsorted(index, [0, size]).tolist()
        runs = [(0, low, -1, 0), (low, high - low, origin + low, 1), (high, extent - high, -1, 0)]
        return [run for run in runs if run[1]]
    index = folded(index, size, mode)
    steps = np.diff(index)
    runs, at = [], 0
    while at < extent:
        step = int(steps[at]) if at < extent - 1 and abs(steps[at]) <= 1 else 1
        breaks = np.flatnonzero(steps[at:] != step)
        length = int(breaks[0]) + 1 if len(breaks) else extent - at
        runs.append((at, length, int(index[at]), step))
        at += length
    return runs
