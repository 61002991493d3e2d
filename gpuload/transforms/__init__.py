"""Pure, batched, mask-aware transforms that compile into one graph."""

import inspect
import sys

from gpuload.transforms import functional
from gpuload.transforms.combining.apply import apply
from gpuload.transforms.combining.compose import cast, compose, one_of, views
from gpuload.transforms.combining.inspect import drawn, invert, read_size
from gpuload.transforms.combining.repeat import repeat
from gpuload.transforms.compiling.compile import Compiled, compile
from gpuload.transforms.geometry.affine import random_affine, random_zoom
from gpuload.transforms.geometry.crop import center_crop, pad, random_crop, random_weighted_crop
from gpuload.transforms.geometry.elastic import random_elastic
from gpuload.transforms.geometry.flip import random_flip, random_quarter_turn, random_transpose
from gpuload.transforms.geometry.project import project_z
from gpuload.transforms.geometry.resize import random_resized_crop, resize, zoom
from gpuload.transforms.geometry.warp import warp
from gpuload.transforms.intensity.color import random_color_jitter, random_hsv, random_stain_jitter
from gpuload.transforms.intensity.custom import step
from gpuload.transforms.intensity.filters import (
    random_blur,
    random_channel_shift,
    random_low_resolution,
    random_sharpen,
)
from gpuload.transforms.intensity.noise import (
    random_multiplicative_noise,
    random_noise,
    random_poisson_noise,
)
from gpuload.transforms.intensity.normalize import (
    normalize,
    normalize_range,
    percentile_normalize,
    standardize,
)
from gpuload.transforms.intensity.pointwise import (
    random_channel_dropout,
    random_contrast,
    random_cutout,
    random_gain,
    random_gamma,
    random_histogram_shift,
    random_invert,
    random_offset,
)
from gpuload.transforms.masks import dilate, mask_pyramid, one_hot
from gpuload.transforms.running.transform import Transform

__all__ = [
    "Compiled",
    "Transform",
    "apply",
    "cast",
    "center_crop",
    "compile",
    "compose",
    "dilate",
    "drawn",
    "functional",
    "invert",
    "mask_pyramid",
    "normalize",
    "normalize_range",
    "one_hot",
    "one_of",
    "pad",
    "percentile_normalize",
    "project_z",
    "random_affine",
    "random_blur",
    "random_channel_dropout",
    "random_channel_shift",
    "random_color_jitter",
    "random_contrast",
    "random_crop",
    "random_cutout",
    "random_elastic",
    "random_flip",
    "random_gain",
    "random_gamma",
    "random_histogram_shift",
    "random_hsv",
    "random_invert",
    "random_low_resolution",
    "random_multiplicative_noise",
    "random_noise",
    "random_offset",
    "random_poisson_noise",
    "random_quarter_turn",
    "random_resized_crop",
    "random_sharpen",
    "random_stain_jitter",
    "random_transpose",
    "random_weighted_crop",
    "random_zoom",
    "read_size",
    "repeat",
    "resize",
    "standardize",
    "step",
    "views",
    "warp",
    "zoom",
]


def _use_public_names(package: str) -> None:
    """Pickle stores a function's module. Make that the public one, which never moves."""
    module = sys.modules[package]
    for name in module.__all__:
        if inspect.isfunction(function := getattr(module, name)):
            function.__module__ = package


_use_public_names(__name__)
_use_public_names(functional.__name__)
