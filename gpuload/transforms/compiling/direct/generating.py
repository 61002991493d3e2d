"""Trace a pipeline and have Inductor write its code, with neither Dynamo nor AOTAutograd.

`torch.compile` runs through a pipeline four times, to find what it depends on, what it changes and
how to differentiate it. Built-in steps are pure and need no gradient, so once is enough.

This follows `torch._inductor.compile_fx`, whose parts are private. So it runs only on the releases
in `graph.TESTED_TORCH`.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import ComputedBuffer
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from gpuload.transforms.compiling.common import INDUCTOR_OPTIONS, Input
from gpuload.transforms.compiling.direct.store import Program
from gpuload.transforms.running.transform import Transform

_OPTIONS = INDUCTOR_OPTIONS | {
    "benchmark_harness": False,
    "cpp_wrapper": False,
    # The caller has compared the shapes already, and these checks would run at every call.
    "size_asserts": False,
    "alignment_asserts": False,
}
_LEADING_ARGUMENTS = 3  # the batch size, the keys and the numbers
_WORTH_A_COPY = 5  # temporaries, as a multiple of the results


def generate(
    transform: Transform, inputs: Sequence[Input], size: int, device: torch.device
) -> Program:
    """The program for any batch size from 2 on, tuned for `size`. It is still to be built."""
    shapes = ShapeEnv()
    fake_mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    symbol = shapes.create_symbol(size, ConstantSource("batch_size"), DimDynamic.DYNAMIC)
    symbolic_size: Any = shapes.create_symintnode(symbol, hint=size)
    with _inductor_context(fake_mode):
        with fake_mode:
            arguments = [
                symbolic_size,
                torch.empty(symbolic_size, dtype=torch.int64, device=device),
                torch.empty(transform.numbers.shape, dtype=torch.float64, device=device),
                *[_example(each, symbolic_size) for each in inputs],
            ]
            graph, results = _trace(transform, [each.name for each in inputs], arguments)
        used = _drop_unused_entries(graph)
        arguments[_LEADING_ARGUMENTS:] = [arguments[_LEADING_ARGUMENTS + i] for i in used]
        source, lowering = _write_code(graph, arguments, shapes, device)
    reads = [inputs[i].name for i in used]
    condition = shapes.produce_guards_expression([symbolic_size]) or "True"
    scratch = _scratch(lowering, symbol) if device.type == "cpu" else 0
    return Program(source, dict(lowering.constants), [], reads, results, condition, scratch)


@contextlib.contextmanager
def _inductor_context(fake_mode: FakeTensorMode) -> Iterator[None]:
    with (
        _disable_current_modes(),
        # kornia asks `torch.compiler.is_compiling()`, and then takes formulas that fuse better.
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        config.patch(_OPTIONS),
        enable_python_dispatcher(),
        tracing(TracingContext(fake_mode)),
        V.set_fake_mode(fake_mode),
        V.set_debug_handler(DebugContext()),
    ):
        yield


def _example(entry: Input, size: int) -> Tensor:
    shape = (size, *entry.shape) if entry.per_sample else entry.shape
    return torch.empty(shape, dtype=entry.dtype, device=entry.device)


def _trace(
    transform: Transform, names: list[Hashable], arguments: list[Any]
) -> tuple[GraphModule, list[Any]]:
    """The graph of simple operations, and `Program.results`."""
    results: list[Any] = []

    def run(size: int, keys: Tensor, numbers: Tensor, *entries: Tensor) -> list[Tensor]:
        batch = dict(zip(names, entries, strict=True))
        result = transform.run(batch.get(None, batch), keys, numbers)
        unchanged = {id(entry): name for name, entry in batch.items()}
        outputs: list[Tensor] = []
        results.clear()
        for name, value in result.items() if isinstance(result, dict) else [(None, result)]:
            if id(value) in unchanged:
                results.append((name, ("input", unchanged[id(value)])))
            else:
                results.append((name, ("output", len(outputs))))
                outputs.append(value)
        return outputs

    graph = make_fx(run, select_decomp_table())(*arguments)
    if any(_is_in_place(node.target) for node in graph.graph.nodes):  # as parts of kornia do
        graph = make_fx(torch.func.functionalize(run), select_decomp_table())(*arguments)
    graph.graph.eliminate_dead_code()
    return graph, results


def _is_in_place(operation: Any) -> bool:
    return isinstance(operation, torch._ops.OpOverload) and operation._schema.is_mutable


def _drop_unused_entries(graph: GraphModule) -> list[int]:
    """Returns the positions of the entries that remain."""
    entries = graph.graph.find_nodes(op="placeholder")[_LEADING_ARGUMENTS:]
    used = [i for i, node in enumerate(entries) if node.users]
    for node in entries:
        if not node.users:
            graph.graph.erase_node(node)
    return used


def _write_code(
    graph: GraphModule, arguments: list[Any], shapes: ShapeEnv, device: torch.device
) -> tuple[str, GraphLowering]:
    # Inductor may give a tensor any layout, except for those that it is told the user sees.
    output = graph.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
    compile_fx.record_original_output_strides(graph)

    graph = compile_fx._recursive_joint_graph_passes(graph, input_device=device)
    compile_fx.view_to_reshape(graph)
    compile_fx._recursive_post_grad_passes(graph, is_inference=True)
    with compile_fx.maybe_disable_comprehensive_padding(arguments):
        lowering = GraphLowering(graph, arguments, shapes, is_inference=True)
        lowering.freeze_runtime_asserts()
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*arguments)
            return lowering.codegen()[0].value, lowering


def _scratch(lowering: GraphLowering, symbol: Any) -> int:
    """Bytes of temporaries for each sample, or 0 if running in parts would not pay or not work."""

    def per_sample(buffer: Any) -> int:
        count = sympy.Mul(*buffer.get_size()).coeff(symbol)
        return int(count) * buffer.get_dtype().itemsize

    outputs = lowering.graph_outputs
    if not all(sympy.Mul(*each.get_size()[:1]).coeff(symbol) for each in outputs):
        return 0
    computed = [each for each in lowering.buffers if isinstance(each, ComputedBuffer)]
    total = sum(per_sample(e) for e in computed if e.get_name() not in lowering.removed_buffers)
    return total if total > _WORTH_A_COPY * sum(map(per_sample, outputs)) else 0
