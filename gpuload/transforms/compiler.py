"""`T.compile`: one graph for a pipeline, whatever its numbers, its batch size or its caller."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gpuload.errors import FallbackWarning
from gpuload.transforms.pipeline import (
    Identity,
    Transform,
    checked_keys,
    leading_tensor,
    private_copy,
)
from gpuload.transforms.repeating import Repeated

# By default Inductor stores any value that reads more than a few buffers. A warp reads its input
# eight times, so that would write temporaries where none is needed. The limit on operations stays:
# without it, compile time doubles with every step.
INDUCTOR_OPTIONS: dict[str, Any] = {
    "realize_reads_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
}
_NO_COMPILER = ("InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton")
_eager_devices: set[str] = set()


def _enter(transform: Any, batch: Any, keys: Tensor, numbers: Tensor | None) -> Any:
    return transform(batch, keys) if numbers is None else transform.run(batch, keys, numbers)


@functools.lru_cache(maxsize=256)
def _graph(backend: Any, *owner: Hashable) -> Callable[..., Any]:
    options = INDUCTOR_OPTIONS if backend == "inductor" else None
    entry = private_copy(_enter, (backend, *owner))
    return torch.compile(entry, fullgraph=True, dynamic=False, backend=backend, options=options)


class Compiled:
    """A compiled transform. `uncompiled` is the same function, run eagerly."""

    def __init__(self, transform: Callable[..., Any], backend: Any) -> None:
        self.uncompiled = transform
        self._backend = backend

    def __repr__(self) -> str:
        return f"compile({getattr(self.uncompiled, '__name__', self.uncompiled)})"

    def __call__(self, batch: Any, keys: Tensor | None = None) -> Any:
        lead = leading_tensor(batch, self.uncompiled)
        values = batch.values() if isinstance(batch, Mapping) else [batch]
        if torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values):
            return self.uncompiled(batch, keys)
        with _neutral_modes():
            keys = checked_keys(keys, lead)
            if len(lead) and lead.device.type not in _eager_devices:
                try:
                    return self._run(batch, keys, lead.device)
                except torch._dynamo.exc.TorchDynamoException as error:
                    failure = error
                # A mistake in the batch or in a step shows here in its own words, not Dynamo's.
                result = self.uncompiled(batch, keys)
                if not _lacks_compiler(failure):
                    raise failure
                _eager_devices.add(lead.device.type)
                warnings.warn(
                    f"transforms on {lead.device.type} run eagerly, several times slower, because "
                    f"Inductor has no compiler: {str(failure).splitlines()[0]}",
                    FallbackWarning,
                    stacklevel=2,
                )
                return result
            return self.uncompiled(batch, keys)

    def _run(self, batch: Any, keys: Tensor, device: torch.device) -> Any:
        transform, size = self.uncompiled, len(keys)
        entries = dict(batch) if isinstance(batch, Mapping) else {None: batch}
        # Anything else would become a constant of the graph, and each new value a recompilation.
        tensors = {name: _prepare(v, size) for name, v in entries.items() if isinstance(v, Tensor)}
        if isinstance(transform, Transform):
            structure, numbers = transform.structure, transform.numbers_on(device)
        else:
            structure, numbers = Identity(transform), None
        inputs = tuple((name, _signature(entries[name], size)) for name in tensors)
        graph = _graph(self._backend, structure, inputs)
        result = graph(transform, tensors.get(None, tensors), _prepare(keys, size), numbers)

        def restore(name: Any, value: Any) -> Any:
            if name in tensors and value is tensors[name]:
                return entries[name]
            doubled = size == 1 and isinstance(value, Tensor) and value.shape[:1] == (2,)
            return value[:1] if doubled else value

        if not isinstance(result, Mapping):
            return restore(None, result)
        kept = {name: v for name, v in entries.items() if name in result or name not in tensors}
        return kept | {name: restore(name, value) for name, value in result.items()}


def _per_sample(tensor: Tensor, size: int) -> bool:
    return tensor.shape[:1] == (size,)


def _signature(tensor: Tensor, size: int) -> Hashable:
    shape = (None, *tensor.shape[1:]) if _per_sample(tensor, size) else tuple(tensor.shape)
    return shape, tensor.dtype, tensor.device


def _prepare(tensor: Tensor, size: int) -> Tensor:
    """An alias that differs from any other batch's in nothing that Dynamo looks at."""
    per_sample = _per_sample(tensor, size)
    if per_sample and size == 1:  # Dynamo gives a length of one its own graph
        tensor = torch.cat([tensor, tensor])
    elif tensor.is_inference():
        tensor = tensor.clone()
    # Through a flat view, axes of length one get their usual strides too.
    tensor = tensor.contiguous().view(-1).view(tensor.shape).detach()
    if per_sample:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


@contextlib.contextmanager
def _neutral_modes() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", torch.bfloat16, enabled=False, cache_enabled=True),
        torch.autocast("cuda", torch.float16, enabled=False, cache_enabled=True),
    ):
        yield


def _lacks_compiler(error: BaseException | None) -> bool:
    while error is not None:
        if type(error).__name__ in _NO_COMPILER or "Failed to find C compiler" in str(error):
            return True
        error = getattr(error, "inner_exception", None) or error.__cause__
    return False


def compile(transform: Callable[..., Any], *, backend: Any = "inductor") -> Compiled | Repeated:
    """`torch.compile(fullgraph=True)`, with the options that make a pipeline fuse.

    It compiles at the first call, once for each structure and each set of entry shapes and dtypes.
    The batch size, the steps' numbers, and the caller's grad mode and autocast do not matter: the
    graph runs without gradients and without autocast, and a batch that requires a gradient runs
    eagerly instead. Entries that are not tensors pass around the graph, so steps cannot see them.
    With no compiler for Inductor, it warns once and runs eagerly.
    """
    if not callable(transform):
        raise TypeError(f"compile takes a transform, not a {type(transform).__name__}")
    if isinstance(transform, Repeated):
        return Repeated(compile(transform.transform, backend=backend), transform.count)
    return Compiled(getattr(transform, "uncompiled", transform), backend)
