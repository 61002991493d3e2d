"""gpuload keeps GPUs fed with large scientific images and arrays."""

from gpuload import random, transforms
from gpuload.errors import FallbackWarning, ReadError, RouteError
from gpuload.formats.array import Array
from gpuload.formats.opening import open_array
from gpuload.loader import Loader
from gpuload.prefetcher import prefetch
from gpuload.reading.cache import Cache
from gpuload.reading.read import explain_route, read
from gpuload.sources.images import images
from gpuload.sources.patches import patches
from gpuload.sources.placements import anywhere

__version__ = "0.1.0"
__all__ = [
    "Array",
    "Cache",
    "FallbackWarning",
    "Loader",
    "ReadError",
    "RouteError",
    "anywhere",
    "explain_route",
    "images",
    "open_array",
    "patches",
    "prefetch",
    "random",
    "read",
    "transforms",
]
