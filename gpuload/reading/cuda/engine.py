"""What the GPU routes keep for each GPU: streams, libraries, memory, and what has failed."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import torch

from gpuload.errors import RouteError
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Layout
from gpuload.reading.cuda import libraries
from gpuload.reading.cuda.gds import Gds
from gpuload.reading.cuda.launch import Kernels
from gpuload.reading.cuda.nvcomp import Nvcomp
from gpuload.reading.cuda.workspace import Workspace
from gpuload.runtime.device import Cuda


class StartError(RouteError):
    """The libraries are installed, but do not work."""


class Unfit(RuntimeError):
    """The GPU has refused the data, or decoded it wrongly. Another try would end the same way."""


class NoRoom(RuntimeError):
    """The smallest wave of a read needs more than `device_memory`."""


class Engine:
    """Shared by every reader of one GPU.

    There is one decode stream, because concurrent nvCOMP launches are reported to be unstable.
    """

    kernels: Kernels
    nvcomp: Nvcomp
    gds: Gds

    def __init__(self, gpu: Cuda) -> None:
        self.gpu = gpu
        self.copy_stream = gpu.new_stream(urgent=True)
        self.decode_stream = gpu.new_stream(urgent=True)
        self.workspace = Workspace(gpu, self.copy_stream)
        self.launching = threading.Lock()
        self.verified: set[tuple[str, Layout]] = set()
        self.failed: dict[tuple[str, Layout], str] = {}
        self._known: dict[Hashable, RouteError | None] = {}
        self._starting = threading.Lock()

    def obstacle(self, route: str) -> RouteError | None:
        """Load what a route needs. Returns why it cannot run, if it cannot."""
        found = self._once("decoder", self._start_decoder)
        return found or (self._once("kvikio", self._start_kvikio) if route == "gds" else None)

    def gds_obstacle(self, arrays: Sequence[Array]) -> RouteError | None:
        """Why GPUDirect Storage does not serve these. Each file system is tried once."""
        for array in arrays:
            probe = functools.partial(self.gds.probe, array.anchor or "")
            if found := self._once(("gds", array.filesystem), probe):
                return found
        return None

    def drain(self) -> bool:
        """Wait for all queued work. False once a kernel has faulted, since all calls then fail."""
        try:
            for stream in (self.copy_stream, self.decode_stream):
                with self.gpu.use(stream):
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
                except torch.OutOfMemoryError:  # which may pass
                    return RouteError("the GPU has no memory left")
                except Exception as error:
                    self._known[key] = StartError(f"the {key} did not start: {error!r}")
        return self._known[key]

    def _start_decoder(self) -> None:
        self.nvcomp = Nvcomp(libraries.nvcomp())
        self.kernels = Kernels(self.gpu, libraries.cupy())

    def _start_kvikio(self) -> None:
        self.gds = Gds(self.gpu)


_ENGINES: dict[Cuda, Engine] = {}
_CREATING = threading.Lock()


def engine_of(gpu: Cuda) -> Engine:
    with _CREATING:
        if gpu not in _ENGINES:
            _ENGINES[gpu] = Engine(gpu)
        return _ENGINES[gpu]
