"""Plain functions of tensors, which the steps call. None reads a value back from the device.

Images are (B, C, *spatial). A parameter is a number, or a tensor with one for each sample.
"""

from gpuload.transforms.functional.color import adjust_color, adjust_hsv, adjust_stains
from gpuload.transforms.functional.coordinates import draw_voxel, rotate_coords, shear_coords, waves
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
    noise,
    offset,
    poisson,
    remap,
    rescale,
)
from gpuload.transforms.functional.masks import dilate, downsample, one_hot
from gpuload.transforms.functional.normalization import percentile_normalize, standardize
from gpuload.transforms.functional.resampling import grid, resample, resample_nearest
from gpuload.transforms.functional.statistics import extremes, mean, mean_and_std, percentiles
from gpuload.transforms.functional.warps import affine

__all__ = [
    "adjust_color",
    "adjust_hsv",
    "adjust_stains",
    "affine",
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
    "noise",
    "offset",
    "one_hot",
    "percentile_normalize",
    "percentiles",
    "poisson",
    "project",
    "remap",
    "resample",
    "resample_nearest",
    "rescale",
    "rotate_coords",
    "sharpen",
    "shear_coords",
    "shift_channels",
    "standardize",
    "waves",
]
