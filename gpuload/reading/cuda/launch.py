"""Compile and launch the kernels through CuPy."""

from typing import Any

import numpy as np
from torch import Tensor

from gpuload.device import Cuda
from gpuload.reading.cuda import source

THREADS = 256  # per thread block


class _StreamHandle:
    """A stream in the form that CuPy borrows."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class Kernels:
    """The kernels on one GPU. Make it, and launch, with that GPU current."""

    def __init__(self, gpu: Cuda, cupy: Any) -> None:
        self._gpu = gpu
        self._cupy = cupy
        self._module = cupy.RawModule(code=source.text(), options=source.OPTIONS)
        self._module.compile()

    def launch(self, name: str, thread_blocks: int, **arguments: Tensor | int) -> None:
        """Queue a kernel on the current stream. The caller keeps its tensors alive."""
        parameters = source.signature(name)
        if arguments.keys() != {parameter.name for parameter in parameters}:
            raise TypeError(f"{name} takes {[p.name for p in parameters]}, not {list(arguments)}")
        values = tuple(self._convert(name, p, arguments[p.name]) for p in parameters)
        with self._cupy.cuda.Stream.from_external(_StreamHandle(self._gpu.handle())):
            self._module.get_function(name)((thread_blocks,), (THREADS,), values)

    def launch_each(self, name: str, count: int, **arguments: Tensor | int) -> None:
        """Queue a kernel that has one thread for each of `count` items."""
        self.launch(name, -(-count // THREADS), count=count, **arguments)

    def _convert(self, kernel: str, parameter: source.Parameter, value: Tensor | int) -> np.generic:
        if not isinstance(value, Tensor):
            if not parameter.pointer:
                return np.int64(value)
        elif parameter.pointer and value.dtype == parameter.dtype and self._gpu.holds(value):
            return np.uint64(value.data_ptr())
        raise TypeError(f"{kernel} was given the wrong kind of value for {parameter}")
