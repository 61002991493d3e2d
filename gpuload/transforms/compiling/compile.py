"""`T.compile`: one graph for a pipeline, whatever its numbers, its batch size or its caller."""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from gpuload.errors import FallbackWarning
from gpuload.transforms.compiling import direct, dynamo, fingerprint
from gpuload.transforms.compiling.common import Input, lacks_compiler, neutral_modes
from gpuload.transforms.engine.repeat import Repeated
from gpuload.transforms.engine.transform import Identity, checked_keys, leading_tensor

Graph = direct.DirectGraph | dynamo.DynamoGraph
_MOST_GRAPHS = 256
_eager_devices: set[str] = set()


class Compiled:
    """A compiled transform. `uncompiled` is the same function, run eagerly."""

    def __init__(self, transform: Callable[..., Any], backend: Any) -> None:
        self.uncompiled = transform
        self._backend = backend

    def __repr__(self) -> str:
        return f"compile({getattr(self.uncompiled, '__name__', self.uncompiled)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_graphs"}

    @functools.cached_property
    def _graphs(self) -> dict[Hashable, Graph]:
        """A shortcut: finding a graph by the pipeline's structure takes longer than calling it."""
        return {}

    def __call__(self, batch: Any, keys: Tensor | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it becomes part of the caller's graph
            return self.uncompiled(batch, keys)
        lead = leading_tensor(batch, self.uncompiled)
        entries = {None: batch} if isinstance(batch, Tensor) else batch
        # Anything else would become a constant of the graph, and each new value a recompilation.
        tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors.values()]):
            return self.uncompiled(batch, keys)
        keys, size = checked_keys(keys, lead), lead.shape[0]
        if not size or (_eager_devices and lead.device.type in _eager_devices):
            return self._run_eagerly(batch, keys)

        graph, given, given_keys = self._graph(tensors, size, lead.device), tensors, keys
        if size == 1:  # torch gives a length of one its own graph
            given, given_keys = {name: _doubled(t) for name, t in tensors.items()}, _doubled(keys)
        try:
            result = graph(self.uncompiled, given, given_keys)
        except Exception as error:
            if not _is_from_compiling(error):
                raise
            failure = error
        else:
            return _restored(result, entries, given, size)

        # A mistake in the batch or in a step shows here in its own words, not the compiler's.
        result = self._run_eagerly(batch, keys)
        if lacks_compiler(failure, lead.device):
            _eager_devices.add(lead.device.type)
            _warn(
                f"transforms on {lead.device.type} run eagerly, several times slower, because "
                "Inductor has no compiler",
                failure,
            )
            return result
        if isinstance(graph, direct.DirectGraph):
            graph.failed = True
            _warn("a transform goes through torch.compile, which starts more slowly", failure)
            return self(batch, keys)
        if graph.uses_inductor and isinstance(failure, torch._dynamo.exc.BackendCompilerFailed):
            result = graph.retry_without_cache(self.uncompiled, given, given_keys)
            return _restored(result, entries, given, size)
        raise failure

    def _run_eagerly(self, batch: Any, keys: Tensor) -> Any:
        with neutral_modes():
            return self.uncompiled(batch, keys)

    def _graph(self, tensors: dict[Hashable, Tensor], size: int, device: torch.device) -> Graph:
        inputs = tuple([_described(name, tensor, size) for name, tensor in tensors.items()])
        # A subclass of Tensor can redefine any operation, and only Dynamo follows that.
        ordinary = all([type(tensor) is Tensor for tensor in tensors.values()])
        may_be_direct = ordinary and self._backend == "inductor" and not dynamo.is_overruled()
        settings = fingerprint.torch_settings(device)
        situation = Identity(self.uncompiled), inputs, may_be_direct, settings
        graph = self._graphs.get(situation)
        if graph is None or _has_failed(graph):
            graph = direct.graph_for(self.uncompiled, inputs, device) if may_be_direct else None
            if graph is None or _has_failed(graph):
                graph = dynamo.graph_for(self.uncompiled, inputs, self._backend)
            if len(self._graphs) >= _MOST_GRAPHS:
                self._graphs.clear()
            self._graphs[situation] = graph
        return graph


def _has_failed(graph: Graph) -> bool:
    return isinstance(graph, direct.DirectGraph) and graph.failed


def _described(name: Hashable, tensor: Tensor, size: int) -> Input:
    shape = tuple(tensor.shape)
    per_sample = shape[:1] == (size,)
    return Input(name, per_sample, shape[1:] if per_sample else shape, tensor.dtype, tensor.device)


def _doubled(tensor: Tensor) -> Tensor:
    """A batch of one as a batch of two."""
    return torch.cat([tensor, tensor]) if tensor.shape[:1] == (1,) else tensor


def _restored(
    result: Any, entries: Mapping[Any, Any], given: dict[Hashable, Tensor], size: int
) -> Any:
    """A graph's result, at the batch's own size and with the entries that went around the graph."""

    def restore(name: Hashable, value: Any) -> Any:
        if name in given and value is given[name]:
            return entries[name]
        doubled = size == 1 and isinstance(value, Tensor) and value.shape[:1] == (2,)
        return value[:1] if doubled else value

    if not isinstance(result, dict):
        return restore(None, result)
    kept = {name: value for name, value in entries.items() if name in result or name not in given}
    return kept | {name: restore(name, value) for name, value in result.items()}


def _is_from_compiling(error: Exception) -> bool:
    return isinstance(error, direct.CompileError | torch._dynamo.exc.TorchDynamoException)


def _warn(consequence: str, failure: Exception) -> None:
    reason = str(failure).partition("\n")[0]
    warnings.warn(f"{consequence}: {reason}", FallbackWarning, stacklevel=3)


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
