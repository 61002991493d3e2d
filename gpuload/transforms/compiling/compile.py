"""`T.compile`: one graph for a pipeline, whatever its numbers, its batch size or its caller."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, overload

import torch
from torch import Tensor

from gpuload.errors import FallbackWarning
from gpuload.runtime.interrupts import finishing_imports
from gpuload.transforms.combining.repeat import Repeated
from gpuload.transforms.compiling import direct, dynamo
from gpuload.transforms.compiling.common import (
    CompileError,
    Graph,
    Input,
    Tensors,
    default_modes,
    missing_tool,
    torch_settings,
)
from gpuload.transforms.running import calls
from gpuload.transforms.running.transform import (
    AnyStep,
    Identity,
    Keys,
    Transform,
    batch_function,
    checked_keys,
    leading_tensor,
    uncompiled,
)
from gpuload.transforms.steps import ragged, tuples

Backend = str | Callable[..., Any]  # as in `torch.compile`
_MAX_GRAPHS = 256
_eager_devices: set[str] = set()


class Compiled:
    """A compiled transform. `uncompiled` is the same function, run eagerly."""

    _has_run = False

    def __init__(self, transform: AnyStep, backend: Backend) -> None:
        self.uncompiled = transform
        self._backend = backend

    def __repr__(self) -> str:
        return f"compile({getattr(self.uncompiled, '__name__', self.uncompiled)})"

    def __reduce__(self) -> calls.Reduced:
        return functools.partial(compile, self.uncompiled, backend=self._backend), ()

    __deepcopy__ = calls.deep_copy

    @functools.cached_property
    def _graphs(self) -> dict[Hashable, Graph]:
        """A cache: finding a graph by the pipeline's structure takes longer than calling it."""
        return {}

    @batch_function
    def __call__(self, batch: Any, keys: Keys | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it becomes part of the caller's graph
            return self.uncompiled(batch, keys)
        if isinstance(batch, tuple | list):
            return tuples.like(batch, self(tuples.as_dict(batch), keys))
        lead = leading_tensor(batch, self.uncompiled)
        tensors = _tensors(batch)
        if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors.values()]):
            return self.uncompiled(batch, keys)
        keys = checked_keys(keys, lead, self.uncompiled)
        lengths = _varying_lengths(tensors, keys.shape[0])
        lacks_tools = _eager_devices and lead.device.type in _eager_devices
        if not lengths or dynamo.DISABLED or lacks_tools:
            return self._run_eagerly(batch, keys)
        if self._has_run:
            return self._run(batch, tensors, lengths, keys)
        with finishing_imports():  # of torch's compiler, which take seconds
            result = self._run(batch, tensors, lengths, keys)
        self._has_run = True
        return result

    def _run(self, batch: Any, tensors: Tensors, lengths: list[int], keys: Tensor) -> Any:
        graph = self._find_graph(tensors, lengths, keys.device)
        try:
            return self._run_graph(graph, batch, tensors, keys)
        except (CompileError, torch._dynamo.exc.TorchDynamoException) as error:
            failure = error
        return self._fall_back(failure, graph, batch, keys)

    def _run_graph(self, graph: Any, batch: Any, tensors: Tensors, keys: Tensor) -> Any:
        doubled: tuple[int, ...] = ()
        # torch would compile a batch of one separately. Only a ragged one is left to that.
        if keys.shape[0] == 1 and not ragged.layouts(tensors):
            tensors = {name: _doubled(tensor) for name, tensor in tensors.items()}
            keys, doubled = _doubled(keys), _doubled_lengths(self.uncompiled)
        return _restore(graph(self.uncompiled, tensors, keys), batch, tensors, doubled)

    def _fall_back(self, failure: Exception, graph: Graph, batch: Any, keys: Tensor) -> Any:
        # A mistake in the batch or in a step raises its own error here, not the compiler's.
        result = self._run_eagerly(batch, keys)
        if self._backend == "inductor" and (problem := missing_tool(failure, keys.device)):
            _eager_devices.add(keys.device.type)
            slower = f"transforms on {keys.device.type} run eagerly, several times slower"
            _warn(f"{slower}, because {problem}")
            return result
        if not isinstance(graph, dynamo.DynamoGraph):
            graph.failed = True
            reason = str(failure).partition("\n")[0]
            _warn(f"a transform goes through torch.compile, which starts more slowly: {reason}")
            return self(batch, keys)
        if graph.uses_inductor and isinstance(failure, torch._dynamo.exc.BackendCompilerFailed):
            return self._run_graph(graph.retry_without_cache, batch, _tensors(batch), keys)
        raise failure

    def _run_eagerly(self, batch: Any, keys: Tensor) -> Any:
        with default_modes():
            return self.uncompiled(batch, keys)

    def _find_graph(self, tensors: Tensors, lengths: list[int], device: torch.device) -> Graph:
        described = tuple([_describe(name, tensor, lengths) for name, tensor in tensors.items()])
        # A subclass of Tensor can redefine any operation, and only Dynamo follows that.
        no_subclass = all([type(tensor) is Tensor for tensor in tensors.values()])
        may_be_direct = no_subclass and self._backend == "inductor" and not dynamo.is_overridden()
        may_be_direct = may_be_direct and len(lengths) == 1  # only the batch size may vary in it
        settings = torch_settings(device)
        lookup = Identity(self.uncompiled), described, may_be_direct, settings
        graph = self._graphs.get(lookup)
        if graph is None or graph.failed:
            inputs = tuple(map(Input._make, described))
            graph = direct.graph_for(self.uncompiled, inputs, device) if may_be_direct else None
            if graph is None or graph.failed:
                graph = dynamo.graph_for(self.uncompiled, inputs, self._backend)
            if len(self._graphs) >= _MAX_GRAPHS:
                self._graphs.clear()
            self._graphs[lookup] = graph
        return graph


def _tensors(batch: Any) -> Tensors:
    """The graph's inputs. Any other entry would be a constant, and recompile at each new value."""
    if isinstance(batch, Tensor):
        return {None: batch}
    return {name: value for name, value in batch.items() if isinstance(value, Tensor)}


def _varying_lengths(tensors: Tensors, size: int) -> list[int]:
    """The lengths of first axes that change from batch to batch: its size, and any ragged ones.

    It is empty if the batch must run eagerly, since torch would compile separately for it.
    """
    lengths = [size] if size else []
    for prefix in ragged.layouts(tensors):
        total = tensors[prefix + "batch"].shape[0]
        if total < 2:
            return []
        lengths += [total, tensors[prefix + "ptr"].shape[0]]
    return lengths


def _describe(name: Hashable, tensor: Tensor, lengths: list[int]) -> tuple[Any, ...]:
    """The fields of an `Input`. Every call needs them, and a plain tuple is quicker to make."""
    shape = tuple(tensor.shape)
    per_sample = shape[0] in lengths if shape else False
    return name, per_sample, shape[1:] if per_sample else shape, tensor.dtype, tensor.device


def _doubled(tensor: Tensor) -> Tensor:
    """A batch of one as a batch of two."""
    return torch.cat([tensor, tensor]) if tensor.shape[:1] == (1,) else tensor


def _doubled_lengths(transform: Any) -> tuple[int, ...]:
    """The lengths that results have for a batch of two. A view may repeat its samples."""
    stages = transform.stages if isinstance(transform, Transform) else ()
    return (2, *[2 * count for stage in stages for count in getattr(stage.step, "counts", ())])


def _restore(result: Any, batch: Any, given: Tensors, doubled: tuple[int, ...]) -> Any:
    """A graph's result, at the batch's own size and with the entries that bypassed the graph."""
    entries = {None: batch} if isinstance(batch, Tensor) else batch

    def restore(name: Hashable, value: Any) -> Any:
        if name in given and value is given[name]:
            return entries[name]
        is_doubled = doubled and isinstance(value, Tensor) and value.ndim and len(value) in doubled
        return value[: len(value) // 2] if is_doubled else value

    if not isinstance(result, dict):
        return restore(None, result)
    kept = {name: value for name, value in entries.items() if name in result or name not in given}
    return kept | {name: restore(name, value) for name, value in result.items()}


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=4)


@overload
def compile(transform: Repeated, *, backend: Backend = "inductor") -> Repeated: ...  # type: ignore[overload-overlap]
@overload
def compile(transform: AnyStep, *, backend: Backend = "inductor") -> Compiled: ...
def compile(transform: AnyStep, *, backend: Backend = "inductor") -> Compiled | Repeated:
    """`torch.compile(fullgraph=True)`, with the options that make a pipeline fuse.

    It compiles at the first call, once for each structure and each set of entry shapes and dtypes.
    The batch size, the number of ragged rows and the steps' numbers do not matter. Nor do the
    caller's grad mode and autocast: the graph runs without either, and a batch that requires a
    gradient runs eagerly instead. A generator makes its keys before the graph.
    Entries that are not tensors bypass the graph, so steps cannot see them.
    Where Inductor lacks a compiler or Python's headers, it warns once and runs eagerly.
    """
    if not callable(transform):
        raise TypeError(f"compile takes a transform, not a {type(transform).__name__}")
    if isinstance(transform, Repeated):
        return Repeated(compile(transform.transform, backend=backend), transform.count)
    return Compiled(uncompiled(transform), backend)
