"""Deterministic kernels. Each takes its parameters as tensors, and none reads a value back."""

from gpuload.transforms.functional.intensity import gamma, rescale
from gpuload.transforms.functional.resampling import grid, resample, resample_nearest
from gpuload.transforms.functional.statistics import mean_and_std, percentiles

__all__ = [
    "gamma",
    "grid",
    "mean_and_std",
    "percentiles",
    "resample",
    "resample_nearest",
    "rescale",
]
