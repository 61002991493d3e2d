"""Deterministic kernels. Each takes its parameters as tensors, and none reads a value back."""

from gpuload.transforms.functional.color import adjust_color, adjust_hsv, adjust_stains
from gpuload.transforms.functional.coordinates import draw_voxel, rotate, shear, waves
from gpuload.transforms.functional.filters import (
    blur,
    lower_resolution,
    project,
    sharpen,
    shift_channels,
)
from gpuload.transforms.functional.intensity import (
    contrast,
    cutout,
    gain,
    gamma,
    offset,
    poisson,
    remap,
    rescale,
)
from gpuload.transforms.functional.masks import dilate, downsample, one_hot
from gpuload.transforms.functional.resampling import grid, resample, resample_nearest
from gpuload.transforms.functional.statistics import extremes, mean, mean_and_std, percentiles

__all__ = [
    "adjust_color",
    "adjust_hsv",
    "adjust_stains",
    "blur",
    "contrast",
    "cutout",
    "dilate",
    "downsample",
    "draw_voxel",
    "extremes",
    "gain",
    "gamma",
    "grid",
    "lower_resolution",
    "mean",
    "mean_and_std",
    "offset",
    "one_hot",
    "percentiles",
    "poisson",
    "project",
    "remap",
    "resample",
    "resample_nearest",
    "rescale",
    "rotate",
    "sharpen",
    "shear",
    "shift_channels",
    "waves",
]
