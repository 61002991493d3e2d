"""The only calls to CUDA streams, events and memory.

Everything above this module orders its work through `Cuda`, so the tests can put a simulated
device in its place.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

DeviceLike = torch.device | str | int | None
Stream = Any
Event = Any


class Cuda:
    """One GPU. Methods act on the calling thread's current stream of that GPU."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)

    def new_stream(self, *, urgent: bool = False) -> Stream:
        """A stream that does not synchronize with the default stream."""
        return torch.cuda.Stream(self.device, priority=-1 if urgent else 0)

    def select(self) -> None:
        """Make this the GPU that "cuda" means in the calling thread, from now on."""
        torch.cuda.set_device(self.device)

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
        staged = self.pinned(tuple(tensor.shape), tensor.dtype).copy_(tensor)
        result = self.empty(tuple(tensor.shape), tensor.dtype)
        self.copy(staged, result)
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


def count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def current_index() -> int:
    return torch.cuda.current_device()


@functools.cache
def cuda(index: int) -> Cuda:
    return Cuda(index)


def resolve(device: DeviceLike) -> Cuda | None:
    """The GPU that `device` names, or None for the CPU.

    None means CUDA where there is one. "cuda" with no index means the calling thread's current
    GPU. While that is still GPU 0, it means the GPU that `LOCAL_RANK` names.
    """
    if device is None:
        if not count():
            return None
        device = "cuda"
    named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if named.type == "cpu":
        return None
    if named.type != "cuda":
        raise ValueError(f"device={str(named)!r} is not supported: use 'cpu' or a CUDA device")
    present = count()
    index: int | None = named.index
    if index is None and present:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        index = current_index() or (local_rank if local_rank < present else 0)
    if index is None or index >= present:
        raise RuntimeError(
            f"device={str(named)!r} was asked for, but torch {torch.__version__} sees {present} "
            "CUDA devices: pass device='cpu', or run `gpuload check` to see what is missing"
        )
    return cuda(index)
