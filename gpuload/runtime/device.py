"""The only calls to CUDA streams, events and memory.

Everything above this module orders its work through `Cuda`, so the tests can put a simulated
device in its place.
"""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpuload.common.lazy import lazy_property

DeviceLike = torch.device | str | int | None
Stream = Any
Event = Any
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class Cuda:
    """One GPU. Methods act on the calling thread's current stream of that GPU."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)

    def new_stream(self, *, urgent: bool = False) -> Stream:
        """A stream that does not synchronize with the default stream."""
        return torch.cuda.Stream(self.device, priority=-1 if urgent else 0)

    @lazy_property
    def side_stream(self) -> Stream:
        """The one on which all loaders upload and transform. torch keeps a pool for each stream."""
        return self.new_stream()

    def select(self) -> None:
        """Set up a background thread: "cuda" means this GPU, and it may work during a capture."""
        torch.cuda.set_device(self.device)
        if sys.platform == "linux" and torch.version.cuda:
            # By default, while the loop captures a graph, no other thread may allocate or wait.
            mode = ctypes.c_int(_RELAXED_CAPTURE)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.device)

    @contextlib.contextmanager
    def use(self, stream: Stream) -> Iterator[None]:
        """Make `stream`, this GPU and its context current in the calling thread."""
        # A new thread starts on GPU 0 with no context. nvCOMP, kvikio and CuPy take whichever is
        # current, and any call on a stream makes it so.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            stream.query()
            yield

    def handle(self) -> int:
        """The current stream's `cudaStream_t`."""
        return int(self.current_stream().cuda_stream)

    def record(self, *, timed: bool = False) -> Event:
        """An event that completes when the work queued so far does."""
        # A thread that waits for a blocking event sleeps, and does not spin.
        event = torch.cuda.Event(enable_timing=timed, blocking=True)
        event.record(self.current_stream())
        return event

    def seconds_between(self, first: Event, last: Event) -> float:
        """Elapsed time on the GPU's clock. Both events must be `timed`, and complete."""
        return first.elapsed_time(last) / 1000

    def wait(self, event: Event) -> None:
        """Order later work after `event`. The host does not wait."""
        self.current_stream().wait_event(event)

    def block(self, event: Event) -> None:
        """Make the calling thread wait for `event`."""
        event.synchronize()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Device memory. Work queued earlier on the current stream may still be using it."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def mark_parts(self, addresses: Iterable[int], sizes: Iterable[int]) -> None:
        """The current stream is about to fill these parts of a tensor. Only tests need to know."""

    def empty_cache(self) -> None:
        """Give the memory that torch keeps unused back to the driver."""
        torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Page-locked host memory, which torch reuses only once its copies have ended."""
        with torch.cuda.device(self.device):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Queue a copy between pinned and device memory, or within the device."""
        target.copy_(source, non_blocking=True)

    def keep(self, tensor: Tensor) -> None:
        """`record_stream`: keep the tensor's memory from reuse until this stream is done."""
        for part in _dense_parts(tensor):
            part.record_stream(self.current_stream())

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.device

    def upload(self, tensor: Tensor) -> Tensor:
        """Queue a copy to this GPU. `tensor` may be changed as soon as this returns."""
        if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.requires_grad:
            return tensor.to(self.device)
        result = self.empty(tuple(tensor.shape), tensor.dtype)
        if tensor.is_contiguous() and tensor.is_pinned():
            self.copy(tensor, result)
            self.block(self.record())  # its owner may refill it
        else:
            self.copy(self.pinned(tuple(tensor.shape), tensor.dtype).copy_(tensor), result)
        return result


def _dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.layout == torch.strided:
        return (tensor,)
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return tensor.values(), tensor.offsets()  # type: ignore[attr-defined]  # a jagged tensor


def count(*, start: bool = True) -> int:
    """Without `start`, it counts those that the driver lists, which torch may be unable to use."""
    return torch.cuda.device_count() if not start or torch.cuda.is_available() else 0


def current_index() -> int:
    return torch.cuda.current_device()


def has_started() -> bool:
    """A child that is forked after this cannot use CUDA."""
    return torch.cuda.is_initialized()


@functools.cache
def cuda(index: int) -> Cuda:
    return Cuda(index)


def resolve(device: DeviceLike, *, start: bool = True) -> Cuda | None:
    """The GPU that `device` names, or None for the CPU.

    None means CUDA where there is one. "cuda" with no index means the calling thread's current
    GPU. While that is still GPU 0, it means the GPU that `LOCAL_RANK` names.

    Without `start`, CUDA is not started. Unless it `has_started`, the answer is then a forecast.
    """
    start = start or has_started()
    if device is None:
        if not count(start=start):
            return None
        device = "cuda"
    named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if named.type == "cpu":
        return None
    if named.type != "cuda":
        raise ValueError(f"device={str(named)!r} is not supported: use 'cpu' or a CUDA device")
    present = count(start=start)
    index: int | None = named.index
    if index is None and present:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        index = (current_index() if start else 0) or (local_rank if local_rank < present else 0)
    if index is None or index >= present:
        raise RuntimeError(
            f"device={str(named)!r} was asked for, but torch {torch.__version__} sees {present} "
            "CUDA devices: pass device='cpu', or run `gpuload check` to see what is missing"
        )
    return cuda(index)


class Deferred:
    """A device that is settled at the first batch, so that ranks can be forked until then."""

    def __init__(self, device: DeviceLike) -> None:
        self._device = device
        self._is_settled = has_started()
        self.gpu = resolve(device, start=False)

    def settle(self) -> Cuda | None:
        if not self._is_settled:
            self.gpu, self._is_settled = resolve(self._device), True
        return self.gpu

    def __str__(self) -> str:
        return str(self.gpu.device) if self.gpu else "cpu"
