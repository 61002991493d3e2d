"""What every array offers to the reader."""

import functools
import os
from typing import Any

import numpy as np
import torch

from gpuload.errors import ReadError
from gpuload.formats.layout import Layout


class Array:
    """A read-only n-dimensional array. `gl.open_array` makes one, and `gl.read` reads it.

    Attributes:
        name: The path, or a description of an array that has none.
        shape: The length of each axis.
        dtype: NumPy's, in native byte order.
        chunks: The shape of the unit of compression: the inner chunk of a sharded array.
        axes: The stored axis names, or None.
        fill_value: What a chunk that was never written holds.
        layout: How chunks are encoded, or None where only `read_region` can decode them.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        chunks: tuple[int, ...],
        *,
        axes: tuple[str, ...] | None = None,
        fill_value: Any = 0,
        layout: Layout | None = None,
    ) -> None:
        if dtype.kind not in "biufc" or dtype.char in "gG":
            raise TypeError(f"{name} holds {dtype}, which no tensor can: only numbers are read")
        self.name = name
        self.shape = shape
        self.dtype = dtype.newbyteorder("=")
        self.chunks = chunks
        self.axes = axes
        self.fill_value = np.array(fill_value).astype(self.dtype)
        self.layout = layout

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype.name)

    @property
    def anchor(self) -> str:
        """A file that exists wherever the array does. Only arrays with a `layout` have one."""
        raise NotImplementedError

    @functools.cached_property
    def filesystem(self) -> int:
        return os.stat(self.anchor).st_dev

    def file_of(self, index: tuple[int, ...]) -> str:
        """The file at a place in the grid of files. Only arrays with a `layout` have them."""
        raise NotImplementedError

    def data_offset(self) -> int:
        """How many bytes precede the chunk in a file that is not a shard."""
        return 0

    def check_absent(self, path: str) -> None:
        """Raise `ReadError` unless a file that is not there stands for the fill value."""
        raise ReadError(f"{path} has vanished since it was opened")

    def read_region(self, region: tuple[slice, ...]) -> np.ndarray:
        """Decode a region within one chunk. Only arrays with no `layout` are read this way."""
        raise NotImplementedError

    def __repr__(self) -> str:
        encoding = self.layout or self.dtype
        return f"<Array {self.name} shape={self.shape} chunks={self.chunks} {encoding}>"


def local_path(where: str | os.PathLike[str]) -> str:
    """An absolute path, so that a later change of directory cannot matter."""
    text = os.fspath(where)
    if "://" in text:
        raise ValueError(f"{text.split('://')[0]}:// URLs cannot be read: give a local path")
    return os.path.abspath(os.path.expanduser(text))
