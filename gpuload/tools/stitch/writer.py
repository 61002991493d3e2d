"""Take a batch's predictions off the loop: copy them to the host, and work on them in a thread."""

import collections
import concurrent.futures
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from gpuload.runtime import device as devices
from gpuload.runtime.device import Cuda

DEPTH = 3  # batches that may be unfinished


class Download:
    """Copies of tensors on the host. The originals may be changed as soon as this is made.

    A copy from a GPU is queued on the caller's current stream, so the caller does not wait for it.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._copies: dict[str, Tensor] = {}
        present = [devices.cuda(index) for index in range(devices.count())]
        used: set[Cuda] = set()
        for name, tensor in tensors.items():
            gpu = next((each for each in present if each.holds(tensor)), None)
            if gpu is None:
                self._copies[name] = tensor.to("cpu", copy=True)
                continue
            self._copies[name] = gpu.pinned(tuple(tensor.shape), tensor.dtype)
            gpu.copy(tensor.contiguous(), self._copies[name])
            used.add(gpu)
        self._events = {gpu: gpu.record() for gpu in used}

    def wait(self) -> dict[str, Tensor]:
        """The copies, once they have arrived. It changes the calling thread's current GPU."""
        for gpu, event in self._events.items():
            gpu.select()  # or a new thread would start a context on GPU 0
            gpu.block(event)
        return self._copies


class Writer:
    """One thread that runs jobs in order. It ends at `stop`, or once this is dropped.

    A job's error is kept until `collect` has raised it.
    """

    def __init__(self) -> None:
        self._pool: concurrent.futures.ThreadPoolExecutor | None = None
        self._jobs: collections.deque[concurrent.futures.Future[Any]] = collections.deque()

    def submit(self, job: Callable[..., Any], *arguments: Any) -> None:
        if self._pool is None:
            self._pool = concurrent.futures.ThreadPoolExecutor(1, "gpuload-stitch")
        self._jobs.append(self._pool.submit(job, *arguments))

    def collect(self) -> None:
        """Forget the finished jobs, or raise the first one's error. It waits for a full queue."""
        while self._jobs and (self._jobs[0].done() or len(self._jobs) >= DEPTH):
            concurrent.futures.wait([self._jobs[0]])  # first, so that Ctrl-C here loses no job
            self._jobs.popleft().result()

    def errors(self) -> list[BaseException]:
        """Those that `collect` has yet to raise."""
        return [error for job in self._jobs if job.done() and (error := job.exception())]

    def stop(self) -> None:
        """Wait for every job, and end the thread. Another job starts it again."""
        concurrent.futures.wait(self._jobs)
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown()
