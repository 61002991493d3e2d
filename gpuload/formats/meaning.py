"""Stored values whose meaning depends on their use: a palette's indices, and scaled integers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.single_file import Contents, Parser, SingleFileArray
from gpuload.storage.files import Extent


def has_palette(array: Array) -> bool:
    return isinstance(array, SingleFileArray) and array.attrs.get("palette") is True


def has_slope(array: Array) -> bool:
    return isinstance(array, SingleFileArray) and "quantization_step" in array.attrs


def in_colour(array: Array) -> Array:
    """An array with a palette as RGB, along a further axis."""
    assert isinstance(array, SingleFileArray)
    return array.parsed_by(_Colours)


def as_labels(array: Array, dtype: np.dtype) -> Array:
    """An array with a slope, where each value that stands for a whole number is that number."""
    assert isinstance(array, SingleFileArray)
    return array.parsed_by(functools.partial(_Labels, dtype=dtype))


@dataclasses.dataclass(frozen=True)
class _Colours:
    parser: Parser

    def __call__(self, extent: Extent, key: Any) -> Contents:
        stored = self.parser(extent, key)
        if stored.decode_colours is None:  # the file was rewritten, which its array will notice
            return stored
        return dataclasses.replace(
            stored,
            shape=(*stored.shape, 3),
            dtype=np.dtype(np.uint8),
            chunks=(*(stored.chunks or stored.shape), 3),
            layout=None,
            decode=functools.partial(_without_last_axis, stored.decode_colours),
            axes=stored.axes and (*stored.axes, "c"),
        )


def _without_last_axis(decode: Callable[..., np.ndarray], extent: Extent, index: Any) -> np.ndarray:
    return decode(extent, index[:-1])


@dataclasses.dataclass(frozen=True)
class _Labels:
    parser: Parser
    dtype: np.dtype

    def __call__(self, extent: Extent, key: Any) -> Contents:
        stored = self.parser(extent, key)
        step = stored.attrs.get("quantization_step", 0)
        decode = functools.partial(self._decode, stored.decode, step)
        return dataclasses.replace(stored, dtype=self.dtype, decode=decode)

    def _decode(self, decode: Any, step: float, extent: Extent, index: Any) -> np.ndarray:
        values = decode(extent, index)
        whole = np.rint(values).astype(self.dtype)
        # Storing moved each value by up to half a step, and float32 adds a little.
        is_whole = np.abs(values - whole) <= 0.6 * step + 1e-6 * np.abs(values).max()
        if self.dtype.kind == "f":
            return np.where(is_whole, whole, values)
        if not is_whole.all():
            raise ReadError(
                f"{extent.name} holds {values[~is_whole][0]:g}, which dtype={self.dtype.name!r} "
                "cannot hold: use 'float32'"
            )
        return whole
