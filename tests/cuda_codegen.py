"""The code that `T.compile` generates for CUDA, obtained with no GPU."""

import ast
import math
import re
import runpy
import types
from typing import NamedTuple

import pytest
import torch

from gpuload.transforms.compiling.common import Input
from gpuload.transforms.compiling.direct import graph
from gpuload.transforms.compiling.direct.store import Program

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
    program: Program
    batch_size: int

    @property
    def source(self):
        return self.program.source

    @property
    def calls(self):
        return re.sub(r"#.*", "", self.source.partition("def call(")[2])

    @property
    def external(self):
        """Operations that were left to kernels that Inductor did not write."""
        return re.findall(r"(?:torch\.ops\.\w+|extern_kernels|aten)\.(\w+)", self.calls)

    @property
    def launches(self):
        return len(re.findall(r"\.run\(|\.zero_\(", self.calls)) + len(self.external)

    @property
    def allocated(self):
        found = re.findall(r"empty_strided_cuda\(\((.*?)\), \(.*?\), torch\.(\w+)\)", self.calls)
        return sum(
            math.prod(eval(re.sub(r"\bs\d+", str(self.batch_size), f"[{shape}]")))
            * getattr(torch, dtype).itemsize
            for shape, dtype in found
        )

    def cubins(self, folder):
        """Compile every kernel for sm_90, as Triton would at its first launch."""
        import triton
        from triton.backends.compiler import GPUTarget

        kernels = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", self.source, re.DOTALL)
        for name, text in kernels:
            types_ = ast.literal_eval(re.search(r"'signature': (\{.*?\})", text)[1])
            blocks = {key: 128 for key, kind in types_.items() if kind == "constexpr"}
            source = triton.compiler.ASTSource(bare_kernel(name, text, folder), types_, blocks)
            yield triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


def bare_kernel(name, text, folder):
    """Without Inductor's own decorator and its choice of driver, which need a GPU."""
    text = re.sub(r"@triton_heuristics.*?(?=@triton\.jit)", "", text, flags=re.DOTALL)
    path = folder / f"{name[-40:]}.py"
    path.write_text(text.replace("triton_helpers.set_driver_to_gpu()", ""))
    return runpy.run_path(path)[name]


def _pretend_to_have_a_card(patch):
    from torch._dynamo.device_interface import CudaInterface

    # This pass computes on the device. It is the only one that is left out.
    patch.setattr("torch._inductor.fx_passes.joint_graph.constant_fold_uniform_value", lambda _: 0)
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
    if not graph.is_available():
        pytest.skip("the direct way does not serve this torch")
    from gpuload.transforms.compiling.direct import generating

    device = torch.device("cuda", 0)
    inputs = [Input(name, True, tuple(x.shape[1:]), x.dtype, device) for name, x in batch.items()]
    size = len(batch["image"])
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        if not torch.cuda.is_available():
            _pretend_to_have_a_card(patch)
        return Generated(generating.generate(transform, inputs, size, device), size)
