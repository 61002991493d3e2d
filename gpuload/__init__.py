"""gpuload keeps GPUs fed with large scientific images and arrays."""

import importlib
from typing import TYPE_CHECKING, Any

from gpuload import random
from gpuload.errors import FallbackWarning, ReadError, RouteError, StallWarning
from gpuload.formats.array import Array
from gpuload.formats.open import open_array
from gpuload.loader.loader import Loader
from gpuload.prefetcher import prefetch
from gpuload.reading.cache import Cache
from gpuload.reading.read import explain_route, read
from gpuload.sampling.rules import sampler
from gpuload.sources.combine.concat import concat
from gpuload.sources.combine.map import map
from gpuload.sources.combine.related import related
from gpuload.sources.combine.split import split, subset
from gpuload.sources.combine.views import views
from gpuload.sources.core.indexed import indexed
from gpuload.sources.core.source import Source
from gpuload.sources.images.collection import images
from gpuload.sources.patches.anywhere import anywhere, foreground
from gpuload.sources.patches.from_table import centers, corners
from gpuload.sources.patches.grid import grid
from gpuload.sources.patches.source import patches
from gpuload.tables.opening import table
from gpuload.version import __version__ as __version__

if TYPE_CHECKING:
    from gpuload import transforms
    from gpuload.sources.rows.source import rows
    from gpuload.sources.time_windows.source import time_windows
    from gpuload.tools.bench import bench
    from gpuload.tools.check.check import check
    from gpuload.tools.info import info
    from gpuload.tools.migrate.migrate import migrate
    from gpuload.tools.show import show
    from gpuload.tools.stats import stats
    from gpuload.tools.stitch.stitcher import stitch

__all__ = [
    "Array",
    "Cache",
    "FallbackWarning",
    "Loader",
    "ReadError",
    "RouteError",
    "Source",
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
    "migrate",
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
    "bench": "tools.bench",
    "check": "tools.check.check",
    "info": "tools.info",
    "migrate": "tools.migrate.migrate",
    "rows": "sources.rows.source",
    "show": "tools.show",
    "stats": "tools.stats",
    "stitch": "tools.stitch.stitcher",
    "time_windows": "sources.time_windows.source",
}


def __getattr__(name: str) -> Any:
    if name == "transforms":
        return importlib.import_module("gpuload.transforms")
    if name not in _DEFERRED:
        raise AttributeError(f"module 'gpuload' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpuload.{_DEFERRED[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
