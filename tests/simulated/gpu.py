"""`gpuload.runtime.device.Cuda` on the simulated machine, and the tensors that live there."""

import contextlib
import ctypes
import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuload.runtime.device import Cuda
from tests.simulated.machine import POISON

_NO_DATA = {
    *(
        "__get__",
        "__len__",
        "__iter__",
        "data_ptr",
        "dim",
        "element_size",
        "is_contiguous",
        "is_inference",
        "numel",
    ),
    *("size", "stride", "storage_offset", "untyped_storage", "is_floating_point", "is_complex"),
    *(
        "as_strided",
        "detach",
        "split",
        "split_with_sizes",
        "unbind",
        "unsqueeze",
        "view",
        "__getitem__",
        "__hash__",
    ),
}
_TO_HOST = {"cpu", "item", "tolist", "equal", "__bool__", "__int__", "__float__", "__repr__"}


def _extent(tensor):
    reach = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (reach + 1) * tensor.element_size()


class SimulatedCuda(Cuda):
    def __init__(self, machine, index):
        super().__init__(index)
        self.machine, self.index = machine, index
        self.tensor_type = type("DeviceTensor", (DeviceTensor,), {"gpu": self})
        self._pinned = set()

    def new_stream(self, *, urgent=False):
        return self.machine.new_stream(self.index)

    def select(self):
        self.machine.thread.gpu = self.index

    def current_stream(self):
        return self.machine.current_stream(self.index)

    @contextlib.contextmanager
    def use(self, stream):
        thread = self.machine.thread
        before = thread.gpu, thread.context, thread.streams
        thread.gpu = thread.context = self.index
        thread.streams = thread.streams | {self.index: stream}
        try:
            yield
        finally:
            thread.gpu, thread.context, thread.streams = before

    def handle(self):
        return self.current_stream().handle

    def record(self, *, timed=False):
        return self.machine.enqueue(self.current_stream(), "timed record" if timed else "record")

    def seconds_between(self, first, last):
        for event in (first, last):
            if event.label != "timed record" or not self.machine.has_seen(event):
                raise self.machine.violation(
                    "an event is read that is not timed, or has not passed"
                )
        return last.time - first.time

    def wait(self, event):
        self.machine.enqueue(self.current_stream(), "wait", after=event)

    def block(self, event):
        self.machine.block(event)

    def empty(self, shape, dtype):
        memory = self.machine.allocate(math.prod(shape) * dtype.itemsize, self.current_stream())
        tensor = (
            torch.from_numpy(memory).view(dtype) if memory.size else torch.empty(0, dtype=dtype)
        )
        return tensor.view(shape).as_subclass(self.tensor_type)

    def mark_parts(self, addresses, sizes):
        for address, nbytes in zip(addresses, sizes, strict=False):
            self.machine.make_part(address, nbytes, self.current_stream())

    def empty_cache(self):
        self.machine.empty_cache()

    def free_bytes(self):
        return self.machine.allocator.capacity - self.machine.allocator.reserved

    def pinned(self, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        ctypes.memset(tensor.data_ptr(), POISON, tensor.nbytes)
        self._pinned.add(tensor.untyped_storage().data_ptr())
        return tensor

    def copy(self, source, target):
        assert (source.shape, source.dtype) == (target.shape, target.dtype)
        on_host = [tensor for tensor in (source, target) if not self.holds(tensor)]
        if any(tensor.untyped_storage().data_ptr() not in self._pinned for tensor in on_host):
            raise self.machine.violation("a copy with pageable memory is not asynchronous")
        arguments = target.data_ptr(), source.data_ptr(), source.nbytes

        def run(_, alive=on_host):  # torch keeps pinned memory until its copy ends, but not device
            ctypes.memmove(*arguments)

        cost = None if self.holds(source) else ("upload", source.nbytes, self.current_stream())
        moment = self.machine.enqueue(self.current_stream(), "copy", run, cost=cost)
        self._touch(moment, [source], write=False)
        self._touch(moment, [target], write=True)

    def keep(self, tensor):
        if tensor.numel():
            self.machine.find(tensor.data_ptr()).kept_for.add(self.current_stream())

    def holds(self, tensor):
        return isinstance(tensor, self.tensor_type)

    def _touch(self, moment, values, write):
        for value in values:
            if self.holds(value) and value.numel():
                self.machine.access(moment, *_extent(value), write=write)

    def run_operation(self, name, function, args, kwargs):
        """A torch operation counts as work on the current stream, though it has to run at once."""
        with self.machine.lock:
            moment = self.machine.enqueue(self.current_stream(), name)
            self._touch(moment, tree_leaves((args, kwargs)), write=False)
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                self._touch(moment, args[:1], write=True)
            (self.machine.block if name in _TO_HOST else self.machine.run_until)(moment)
            return function(*args, **kwargs)

    def adopt(self, tensor):
        """A result as a device tensor: a view as it is, and anything new in device memory."""
        if self.holds(tensor):
            return tensor
        if not tensor.numel() or self.machine.find(tensor.data_ptr()):
            return tensor.as_subclass(self.tensor_type)
        result = self.empty(tuple(tensor.shape), tensor.dtype)
        return self.run_operation("copy_", torch.Tensor.copy_, (result, tensor), {})


class DeviceTensor(torch.Tensor):
    """Its `.device` says "cpu", since only `Cuda.holds` can be told otherwise."""

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": (self.nbytes,),
            "typestr": "|u1",
            "data": (self.data_ptr(), False),
            "version": 3,
        }

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in ("numpy", "__array__"):
            raise TypeError("a device tensor cannot be viewed by NumPy")
        indexed = name == "__getitem__" and any(
            isinstance(i, torch.Tensor) for i in tree_leaves(args[1])
        )
        gathers = indexed or name.startswith("_unsafe_index")
        if gathers and args[0].dtype in (torch.uint16, torch.uint32, torch.uint64):
            raise NotImplementedError(f"CUDA cannot index {args[0].dtype}")
        with torch._C.DisableTorchFunctionSubclass():
            if name in _NO_DATA and not indexed:
                result = function(*args, **kwargs)
                result = iter([*map(cls.gpu.adopt, result)]) if name == "__iter__" else result
            elif name == "cpu":
                return cls.gpu.run_operation(name, torch.Tensor.clone, args, {})
            else:
                result = cls.gpu.run_operation(name, function, args, kwargs)
            if isinstance(result, torch.Size):
                return result
            return tree_map_only(torch.Tensor, cls.gpu.adopt, result)
