"""The code that Inductor generates for CUDA, obtained with no GPU.

It drives private parts of Inductor, and skips its graph passes, so counts are approximate.
"""

import ast
import math
import re
import runpy
import types
from typing import NamedTuple

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from gpuload.transforms.compiler import INDUCTOR_OPTIONS

CARD = {
    "name": "H100",
    "major": 9,
    "minor": 0,
    "gcnArchName": "",
    "warp_size": 32,
    "multi_processor_count": 132,
    "regs_per_multiprocessor": 64 << 10,
    "max_threads_per_block": 1024,
    "max_threads_per_multi_processor": 2048,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_multiprocessor": 228 << 10,
    "L2_cache_size": 50 << 20,
    "total_memory": 80 << 30,
}


class Generated(NamedTuple):
    source: str

    @property
    def calls(self):
        body = self.source.partition("def call(")[2].partition("def get_args")[0]
        return re.sub(r"#.*", "", body.partition("def benchmark_compiled_module")[0])

    @property
    def external(self):
        """Operations that were left to torch's own kernels."""
        return re.findall(r"(?:torch\.ops\.\w+|extern_kernels|aten)\.(\w+)", self.calls)

    @property
    def launches(self):
        return len(re.findall(r"\.run\(|\.zero_\(", self.calls)) + len(self.external)

    @property
    def allocated(self):
        found = re.findall(r"empty_strided_cuda\(\((.*?)\), \(.*?\), torch\.(\w+)\)", self.calls)
        return sum(
            math.prod(map(int, re.findall(r"\d+", shape))) * getattr(torch, dtype).itemsize
            for shape, dtype in found
        )

    def cubins(self, folder):
        """Compile every kernel for sm_90, as Triton would at its first launch."""
        import triton
        from triton.backends.compiler import GPUTarget

        kernels = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", self.source, re.DOTALL)
        for name, text in kernels:
            types_ = ast.literal_eval(re.search(r"'signature': (\{.*?\})", text)[1])
            # Inductor's own decorator and its choice of driver need a GPU.
            text = re.sub(r"@triton_heuristics.*?(?=@triton\.jit)", "", text, flags=re.DOTALL)
            path = folder / f"{name[-40:]}.py"
            path.write_text(text.replace("triton_helpers.set_driver_to_gpu()", ""))
            blocks = {key: 128 for key, kind in types_.items() if kind == "constexpr"}
            source = triton.compiler.ASTSource(runpy.run_path(path)[name], types_, blocks)
            yield triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


def _pretend_to_have_a_card(patch):
    from torch._dynamo.device_interface import CudaInterface

    card = types.SimpleNamespace(**CARD)
    for owner in (CudaInterface, CudaInterface.Worker):
        patch.setattr(owner, "get_device_properties", staticmethod(lambda *_, **__: card))
    patch.setattr(CudaInterface, "get_compute_capability", staticmethod(lambda *_, **__: 90))
    for target, answer in {
        "torch.cuda.get_device_properties": card,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.current_device": 0,
        "torch.utils._triton.triton_hash_with_backend": "",
        "torch._inductor.scheduler.has_triton": True,
    }.items():
        patch.setattr(target, lambda *_, answer=answer, **__: answer, raising=False)


def generate(transform, batch):
    """`batch` maps names to tensors, of which only the shapes and dtypes are used."""
    if not torch.version.cuda:
        pytest.skip("generating CUDA code needs a CUDA build of torch")
    from torch._inductor import config, debug, decomposition, graph, virtualized

    def flat(keys, numbers, *entries):
        return tuple(transform.run(dict(zip(batch, entries, strict=True)), keys, numbers).values())

    fake = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    examples = [
        torch.empty(len(batch["image"]), dtype=torch.int64),
        transform.numbers,
        *batch.values(),
    ]
    V = virtualized.V
    with pytest.MonkeyPatch.context() as patch, config.patch(INDUCTOR_OPTIONS):
        _pretend_to_have_a_card(patch)
        with fake:
            inputs = [torch.empty(x.shape, dtype=x.dtype, device="cuda:0") for x in examples]
            table = decomposition.select_decomp_table()
            traced = make_fx(torch.func.functionalize(flat), table)(*inputs)
        traced.graph.eliminate_dead_code()
        with V.set_fake_mode(fake), V.set_debug_handler(debug.DebugContext()):
            lowering = graph.GraphLowering(traced, inputs, fake.shape_env, is_inference=True)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
                return Generated(lowering.codegen()[0].value)
