"""Compile and launch the kernels through CuPy."""

import functools
from typing import Any

import numpy as np

from gpuload.reading.cuda import source
from gpuload.runtime.device import Cuda

THREADS = 256  # per thread block
Addresses = dict[str, int]  # of buffers on the GPU, by the names that the kernels have for them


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
        self._function = functools.cache(self._module.get_function)

    def launch(self, name: str, thread_blocks: int, at: Addresses, **numbers: int) -> None:
        """Queue a kernel on the current stream. It takes the buffers that its parameters name."""
        values = [
            np.uint64(at[parameter]) if is_pointer else np.int64(numbers[parameter])
            for parameter, is_pointer in source.signature(name)
        ]
        with self._cupy.cuda.Stream.from_external(_StreamHandle(self._gpu.handle())):
            self._function(name)((thread_blocks,), (THREADS,), tuple(values))

    def launch_each(self, name: str, count: int, at: Addresses, **numbers: int) -> None:
        """Queue a kernel that has one thread for each of `count` items."""
        self.launch(name, -(-count // THREADS), at, count=count, **numbers)
