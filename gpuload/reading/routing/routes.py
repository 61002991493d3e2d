"""The ways that bytes can travel to the device, and why the others cannot."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from gpuload.errors import FallbackWarning, RouteError
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec
from gpuload.formats.memory import DeviceArray
from gpuload.reading.cuda.engine import Engine, StartError, engine_of
from gpuload.reading.cuda.nvcomp import MAX_BITSTREAM_BYTES
from gpuload.reading.cuda.waves import CHUNK_FRACTION
from gpuload.runtime.device import Cuda

ROUTES = ("auto", "gds", "staged", "host")
_HOST_CACHE = "cache= keeps chunks that the host decodes, unless it is a gl.Cache on the GPU"


class Route(NamedTuple):
    """The way that a read takes: "gds", "staged", "host", or "resident" for data on a GPU."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})"


def possible(
    arrays: Sequence[Array], gpu: Cuda | None, wanted: str, budget: int, *, cached: bool = False
) -> dict[str, str]:
    """The routes that one read may take, the preferred one first, each with a remark.

    A read takes one route, so its slowest array decides. `cached` is for a cache on the host.
    """
    if wanted == "host":
        return {"host": "it was asked for by name"}
    if wanted != "auto":
        return {wanted: _check_named(arrays, gpu, wanted, budget, cached)}
    if gpu is None:
        return {"host": "the device is the CPU"}
    if all(isinstance(array, DeviceArray) for array in arrays):
        return {"resident": "the data is on a GPU already"}
    if cached:
        return {"host": _HOST_CACHE}
    engine = engine_of(gpu)
    if reason := _unverifiable(arrays) or _obstacle(arrays, engine, "staged", budget, warn=True):
        return {"host": reason}
    if reason := _obstacle(arrays, engine, "gds", budget, warn=True) or _gds_obstacle(
        arrays, engine
    ):
        return {"staged": f"no GPUDirect Storage: {reason}", "host": ""}
    return {"gds": "GPUDirect Storage serves this file system", "staged": "", "host": ""}


def _check_named(
    arrays: Sequence[Array], gpu: Cuda | None, route: str, budget: int, cached: bool
) -> str:
    """Raise if a GPU route that was asked for cannot run. Returns the remark on it."""
    if cached:
        obstacle = _HOST_CACHE
    elif gpu is None:
        obstacle = "the device is the CPU, and it needs a CUDA device"
    else:
        obstacle = _obstacle(arrays, engine_of(gpu), route, budget)
    if obstacle or gpu is None:
        raise RouteError(f"route {route!r} cannot run: {obstacle}")
    if route == "gds" and engine_of(gpu).in_compatibility_mode(arrays):
        return "it was asked for by name, and runs in kvikio's compatibility mode"
    return "it was asked for by name"


def explained(name: str, *reasons: str) -> Route:
    return Route(name, "; ".join(filter(None, reasons)))


def _obstacle(
    arrays: Sequence[Array], engine: Engine, route: str, budget: int, *, warn: bool = False
) -> str:
    """Why a GPU route cannot read these arrays; empty if it can."""
    for array in arrays:
        layout = array.layout
        if layout is None:
            return f"{array.name} has no layout that the GPU can decode"
        if layout.codec == Codec.OTHER or array.dtype.kind == "c":
            what = "complex numbers" if array.dtype.kind == "c" else "blosclz or snappy"
            return f"{array.name} uses {what}, which the GPU does not decode"
        if route == "gds" and array.anchor is None:
            return f"{array.name} is remote, or in a compressed archive"
        # Blosc blocks and plain rows can be divided among waves. One bitstream or checksum cannot.
        indivisible = layout.checksum or not (layout.blosc or layout.codec == Codec.RAW)
        nbytes = array.chunk_nbytes
        if indivisible and nbytes > min(budget * CHUNK_FRACTION, MAX_BITSTREAM_BYTES):
            return (
                f"{array.name} has chunks of {nbytes:,} bytes, which must be under 2 GiB and need "
                f"device_memory={math.ceil(nbytes / CHUNK_FRACTION):_}, not {budget:_}"
            )
        if failure := engine.failed.get((route, layout)):
            return failure
    error = engine.obstacle(route)
    if warn and isinstance(error, StartError):
        warnings.warn(f"route {route!r} is skipped: {error}", FallbackWarning, stacklevel=1)
    return str(error or "")


def _unverifiable(arrays: Sequence[Array]) -> str:
    for array in arrays:
        layout = array.layout
        if (
            layout
            and layout.codec == Codec.ZLIB
            and not (layout.blosc or layout.checksum or array.grid)  # an index shows truncation
        ):
            return f"{array.name} is bare zlib, whose truncation would show only after decoding"
    return ""


def _gds_obstacle(arrays: Sequence[Array], engine: Engine) -> str:
    return str(next(filter(None, map(engine.gds_obstacle, arrays)), ""))
