"""Pure, batched, mask-aware transforms that compile into one graph."""

from gpuload.transforms import functional
from gpuload.transforms.compiler import Compiled, compile
from gpuload.transforms.geometry import center_crop, random_affine, random_crop, random_flip
from gpuload.transforms.intensity import random_gain, random_gamma, random_noise
from gpuload.transforms.normalization import percentile_normalize, standardize
from gpuload.transforms.pipeline import Transform, apply, compose

__all__ = [
    "Compiled",
    "Transform",
    "apply",
    "center_crop",
    "compile",
    "compose",
    "functional",
    "percentile_normalize",
    "random_affine",
    "random_crop",
    "random_flip",
    "random_gain",
    "random_gamma",
    "random_noise",
    "standardize",
]
