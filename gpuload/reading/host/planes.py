"""Resample the last two axes of a batch in the C core, which is several times faster than torch."""

import math

import numpy as np

from gpuload.reading.native import library
from gpuload.reading.native.jobs import Job, Struct

Taps = tuple[np.ndarray, np.ndarray]  # indices and weights, each (B, outputs, taps)


def can_resample(source: np.dtype, target: np.dtype) -> bool:
    is_known = source.name in library.SOURCE.enum("Pixel") and target == np.float32
    return is_known and library.load() is not None


def resample(source: np.ndarray, down: Taps, across: Taps, target: np.ndarray) -> None:
    """Write weighted sums into `target`, which is float32 and contiguous."""
    planes = math.prod(source.shape[1:-2])
    arguments = Struct(
        "Resample",
        source=np.ascontiguousarray(source),
        pixel=library.SOURCE.enum("Pixel")[source.dtype.name],
        planes=planes,
        height=source.shape[-2],
        width=source.shape[-1],
        down=_taps(*down),
        across=_taps(*across),
        target=target,
    )
    if not Job("resample_plane", arguments, len(source) * planes, urgent=False).run():
        raise RuntimeError(f"the C core could not resample patches of shape {source.shape}")


def _taps(indices: np.ndarray, weights: np.ndarray) -> Struct:
    _, length, count = indices.shape
    return Struct(
        "Taps",
        length=length,
        count=count,
        indices=np.ascontiguousarray(indices, np.int64),
        weights=np.ascontiguousarray(weights, np.float32),
    )
