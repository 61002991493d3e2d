"""What the GPU routes keep per GPU: streams, libraries, and what they have learnt."""

import ctypes
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from gpuload.common.lazy import lazy_property
from gpuload.errors import RouteError
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Layout
from gpuload.reading.cuda import libraries
from gpuload.reading.cuda.launch import Kernels
from gpuload.reading.cuda.nvcomp import Nvcomp
from gpuload.reading.native import library
from gpuload.reading.routing.choosing import Chooser
from gpuload.runtime.device import Cuda

READ_LANES = 8  # reads on one stream run in turn, so this many GDS reads are in flight at once
_PROBE_BYTES = 4096


class StartError(RouteError):
    """The libraries are installed, but do not work."""


class Engine:
    """Shared by every reader of one GPU.

    There is one decode stream, because concurrent nvCOMP launches are reported to be unstable.
    """

    kernels: Kernels
    nvcomp: Nvcomp
    kvikio: Any

    def __init__(self, gpu: Cuda) -> None:
        self.gpu = gpu
        self.copy_stream = gpu.new_stream(urgent=True)
        self.decode_stream = gpu.new_stream(urgent=True)
        self.lanes = [gpu.new_stream(urgent=True) for _ in range(READ_LANES)]
        self.launching = threading.Lock()
        self.chooser = Chooser()
        self.verified: set[tuple[str, Layout]] = set()
        self.failed: dict[tuple[str, Layout], str] = {}
        self._known: dict[Hashable, RouteError | None] = {}
        self._starting = threading.Lock()

    def obstacle(self, route: str) -> RouteError | None:
        """Load what a route needs. Returns why it cannot run, if it cannot."""
        found = self._once("decoder", self._start_decoder)
        return found or (self._once("kvikio", self._start_kvikio) if route == "gds" else None)

    def gds_obstacle(self, array: Array) -> RouteError | None:
        """Why kvikio would copy this array through the host and wait for the default stream."""
        return self._once(("gds", array.filesystem), lambda: self._probe_gds(array.anchor or ""))

    def in_compatibility_mode(self, arrays: Sequence[Array]) -> bool:
        """Whether kvikio would read any of these through the host, as it does unless forbidden."""
        with self._starting:  # a probe changes the setting for a moment
            forbidden = self.kvikio.defaults.get("compat_mode") == self.kvikio.CompatMode.OFF
        return not forbidden and any(map(self.gds_obstacle, arrays))

    @lazy_property
    def cufile(self) -> np.ndarray:
        """A `struct CuFile`, through which the C core's threads read into this GPU's memory."""
        (driver, cufile), context = libraries.cufile(), ctypes.c_void_p()
        with self.gpu.use(self.copy_stream):
            if driver.cuCtxGetCurrent(ctypes.pointer(context)) or not context.value:
                raise RuntimeError("CUDA has no current context to lend to cuFile")
        return library.addresses("CuFile", driver, cufile, context=context.value)

    def usable(self) -> bool:
        """False once a kernel has faulted, since every later CUDA call then fails."""
        try:
            with self.gpu.use(self.decode_stream):
                self.gpu.block(self.gpu.record())
        except RuntimeError:
            return False
        return True

    def _once(self, key: Hashable, attempt: Callable[[], None]) -> RouteError | None:
        if key not in self._known:
            with self._starting:
                try:
                    if key not in self._known:
                        with self.gpu.use(self.decode_stream):
                            attempt()
                        self._known[key] = None
                except RouteError as error:
                    self._known[key] = error.with_traceback(None)
                except Exception as error:
                    self._known[key] = StartError(f"the {key} did not start: {error!r}")
        return self._known[key]

    def _start_decoder(self) -> None:
        self.nvcomp = Nvcomp(libraries.nvcomp())
        self.kernels = Kernels(self.gpu, libraries.cupy())

    def _start_kvikio(self) -> None:
        self.kvikio = libraries.kvikio()

    def _probe_gds(self, path: str) -> None:
        kvikio = self.kvikio
        try:
            if kvikio.defaults.is_compat_mode_preferred():
                raise RouteError("kvikio is in compatibility mode")
            if not kvikio.cufile_driver.get("is_gds_available"):
                raise RouteError("the nvidia-fs driver is not loaded")
            # Left to itself kvikio falls back silently, file by file. Forbidden to, it raises.
            with kvikio.defaults.set("compat_mode", kvikio.CompatMode.OFF):
                file = kvikio.CuFile(path, "r")
            with file, self.gpu.use(self.lanes[0]):
                buffer = self.gpu.empty((_PROBE_BYTES,), torch.uint8)
                file.raw_read_async(buffer, self.gpu.handle(), 1, 0, 0).check_bytes_done()
        except RouteError:
            raise
        except (RuntimeError, OSError) as error:
            raise RouteError(f"cuFile cannot read {path} on a stream ({error})") from error


_ENGINES: dict[Cuda, Engine] = {}
_CREATING = threading.Lock()


def engine_of(gpu: Cuda) -> Engine:
    with _CREATING:
        if gpu not in _ENGINES:
            _ENGINES[gpu] = Engine(gpu)
        return _ENGINES[gpu]
