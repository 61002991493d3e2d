"""gpuload keeps GPUs fed with large scientific images and arrays."""

import importlib
from typing import TYPE_CHECKING, Any

from gpuload import random
from gpuload.errors import FallbackWarning, ReadError, RouteError, StallWarning
from gpuload.formats.array import Array
from gpuload.formats.opening import open_array
from gpuload.loading.loader import Loader
from gpuload.prefetcher import prefetch
from gpuload.reading.cache import Cache
from gpuload.reading.read import explain_route, read
from gpuload.sampling.rules import sampler
from gpuload.sources.concatenation import concat
from gpuload.sources.images import images
from gpuload.sources.indexing import indexed
from gpuload.sources.mapping import map
from gpuload.sources.patches import patches
from gpuload.sources.placements.drawn import anywhere, foreground
from gpuload.sources.placements.listed import centers, corners
from gpuload.sources.placements.tiling import grid
from gpuload.sources.relations import related
from gpuload.sources.subsets import split, subset
from gpuload.sources.viewing import views
from gpuload.tables.opening import table
from gpuload.version import __version__ as __version__

if TYPE_CHECKING:
    from gpuload import transforms
    from gpuload.cli.bench import bench
    from gpuload.cli.check import check
    from gpuload.cli.info import info
    from gpuload.cli.stats import stats
    from gpuload.plots import show
    from gpuload.sources.rows import rows
    from gpuload.sources.time_windows import time_windows
    from gpuload.stitching.stitcher import stitch

__all__ = [
    "Array",
    "Cache",
    "FallbackWarning",
    "Loader",
    "ReadError",
    "RouteError",
    "StallWarning",
    "anywhere",
    "bench",
    "centers",
    "check",
    "concat",
    "corners",
    "explain_route",
    "foreground",
    "grid",
    "images",
    "indexed",
    "info",
    "map",
    "open_array",
    "patches",
    "prefetch",
    "random",
    "read",
    "related",
    "rows",
    "sampler",
    "show",
    "split",
    "stats",
    "stitch",
    "subset",
    "table",
    "time_windows",
    "transforms",
    "views",
]

# These are imported at first use, so that `import gpuload` stays quick.
_DEFERRED = {
    "bench": "cli.bench",
    "check": "cli.check",
    "info": "cli.info",
    "rows": "sources.rows",
    "show": "plots",
    "stats": "cli.stats",
    "stitch": "stitching.stitcher",
    "time_windows": "sources.time_windows",
}


def __getattr__(name: str) -> Any:
    if name == "transforms":
        return importlib.import_module("gpuload.transforms")
    if name not in _DEFERRED:
        raise AttributeError(f"module 'gpuload' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpuload.{_DEFERRED[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
