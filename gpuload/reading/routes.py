"""The ways that bytes can travel to the device, and the rule by which `auto` takes one."""

import math
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from gpuload.errors import FallbackWarning, RouteError
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import TIFF_CODECS, Codec
from gpuload.formats.memory import DeviceArray
from gpuload.reading.cuda.engine import Engine, StartError, engine_of
from gpuload.reading.cuda.nvcomp import MAX_BITSTREAM_BYTES
from gpuload.reading.cuda.waves import CHUNK_FRACTION
from gpuload.reading.native import library
from gpuload.reading.plan.on_disk import DISK_READS
from gpuload.runtime.cores import thread_count
from gpuload.runtime.device import Cuda

RouteName = Literal["auto", "gds", "staged", "host"]
ROUTES = get_args(RouteName)
NO_ROOM = "the GPU has no room for the workspace that device_memory allows"
# These two were fitted to an H200 with 16 cores. `benchmarks/gpu.sh` times both sides of them.
_LARGE_CHUNK_BYTES = 1 << 20
_FEW_CORES = 8
_BY_NAME = "it was asked for by name"
_HOST_CACHE = "cache= keeps chunks that the host decodes, unless it is a gl.Cache on the GPU"


class Route(NamedTuple):
    """The way that a read takes: "gds", "staged", "host", or "resident" for data on a GPU."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})"


def by_rule(
    arrays: Sequence[Array], gpu: Cuda | None, budget: int, *, cached: bool, huge: bool
) -> Route:
    """The route of `auto`. A read takes one route, so any array can send it to the host.

    Args:
        cached: There is a cache on the host.
        huge: The data is larger than the host's memory, so the page cache cannot hold it.
    """
    if gpu is None:
        return Route("host", "the device is the CPU")
    if all(isinstance(array, DeviceArray) for array in arrays):
        return Route("resident", "the data is on a GPU already")
    if cached:
        return Route("host", _HOST_CACHE)
    if reason := next(filter(None, map(_suits_the_host, arrays)), ""):
        return Route("host", reason)
    engine = engine_of(gpu)
    if engine.workspace.is_short():
        return Route("host", NO_ROOM)
    no_gds = ""
    if huge:
        obstacle = _obstacle(arrays, engine, "gds", budget, warn=True)
        if not (obstacle := obstacle or str(engine.gds_obstacle(arrays) or "")):
            return Route("gds", "the data outgrows the host's memory, and GPUDirect Storage works")
        no_gds = f"; no GPUDirect Storage: {obstacle}"
    if plain := next(filter(_is_uncompressed, arrays), None):
        return Route("host", f"{plain.name} is not compressed{no_gds}")
    if reason := _obstacle(arrays, engine, "staged", budget, warn=True):
        return Route("host", reason)
    return Route("staged", f"the GPU decodes such chunks faster than the host{no_gds}")


def by_name(
    name: str, arrays: Sequence[Array], gpu: Cuda | None, budget: int, *, cached: bool
) -> Route:
    """Raises if a GPU route that was asked for cannot run."""
    if name == "host":
        return Route(name, _BY_NAME)
    if cached:
        obstacle = _HOST_CACHE
    elif gpu is None:
        obstacle = "the device is the CPU, and it needs a CUDA device"
    else:
        obstacle = _obstacle(arrays, engine_of(gpu), name, budget)
    if obstacle or gpu is None:
        raise RouteError(f"route {name!r} cannot run: {obstacle}")
    if name == "gds" and (cause := engine_of(gpu).gds_obstacle(arrays)):
        return Route(name, f"{_BY_NAME}, and runs in compatibility mode, since {cause}")
    return Route(name, _BY_NAME)


def _suits_the_host(array: Array) -> str:
    """Why the host should decode an array, even if the GPU can. Empty if it should not."""
    layout = array.layout
    if array.remote and DISK_READS.get() is None:
        return f"{array.name} is remote, so the download sets the pace"
    if layout is None or layout.blosc or layout.codec in (Codec.RAW, *TIFF_CODECS):
        return ""
    if layout.codec == Codec.ZLIB and not (layout.checksum or array.grid):  # an index shows it
        return f"{array.name} is bare zlib, whose truncation would show only after decoding"
    if array.chunk_nbytes >= _LARGE_CHUNK_BYTES and thread_count() > _FEW_CORES:
        return f"{array.name} has large chunks, which {thread_count()} cores decode faster"
    return ""


def _is_uncompressed(array: Array) -> bool:
    return array.layout is not None and array.layout.codec == Codec.RAW


def _obstacle(
    arrays: Sequence[Array], engine: Engine, route: str, budget: int, *, warn: bool = False
) -> str:
    """Why a GPU route cannot read these arrays; empty if it can."""
    for array in arrays:
        layout = array.layout
        if layout is None:
            return f"{array.name} has no layout that the GPU can decode"
        if layout.codec in TIFF_CODECS:
            return f"{array.name} uses {layout.codec.name}, which the GPU does not decode"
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
        if failure := engine.failed and engine.failed.get((route, layout)):
            return failure
    if library.load() is None:
        return "gpuload's C core is not available: install a C compiler, and unset GPULOAD_CORE"
    error = engine.obstacle(route)
    if warn and isinstance(error, StartError):
        warnings.warn(f"route {route!r} is skipped: {error}", FallbackWarning, stacklevel=1)
    return str(error or "")
