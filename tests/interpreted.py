"""What tests run in a process where Triton interprets its kernels on the CPU."""

import contextlib
import multiprocessing
import os
import types
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import gpuload as gl
from gpuload import transforms as T
from gpuload.transforms.compiling.direct import loading
from gpuload.transforms.functional import bracketing, selection
from tests.cuda_codegen import bare_kernel


@contextlib.contextmanager
def process():
    """Yields `call(function, *args, **options)`. Triton picks its mode when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start) as pool:
        yield lambda function, *args, **options: pool.submit(function, *args, **options).result()


def _start():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("error", gl.FallbackWarning)
    selection.by_partition = bracketing.by_bracket


def select(rows, q, counted=None, device="cpu", **constants):
    """`by_bracket` for NumPy arrays, with other values for constants of the kernels' module."""
    from gpuload.transforms.functional import bracket_kernels

    rows, q = torch.from_numpy(rows).to(device), torch.tensor(q, dtype=torch.float64).to(device)
    counted = None if counted is None else torch.from_numpy(counted).to(device)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in constants.items():
            patch.setattr(bracket_kernels, name, value)
        return [result.cpu().numpy() for result in bracketing.by_bracket(rows, q, counted)]


def normalize(step, batch, device="cpu"):
    """The step's image, from the kernels."""
    batch = {name: torch.from_numpy(values).to(device) for name, values in batch.items()}
    return step(batch)["image"].cpu().numpy()


def normalize_compiled(batches, device="cpu"):
    """Each batch's image under `T.compile`, then under `torch.compile`, and how many graphs."""
    step, backend = T.percentile_normalize(5, 90), "eager" if device == "cpu" else "inductor"
    whole = torch.compile(step, fullgraph=True, backend=backend)

    def plain(batch):
        torch._dynamo.mark_dynamic(batch["image"], 0)
        return whole(batch)

    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    images = [
        [normalize(compiled, batch, device) for batch in batches]
        for compiled in (T.compile(step, backend=backend), plain)
    ]
    return *images, graphs["unique_graphs"] - before


def check_operator(device="cpu"):
    """torch's own tests of a custom operator: its schema, and its fake kernel."""
    rows = torch.rand(2, 1, 9, device=device)
    arguments = rows, torch.tensor([0.3], dtype=torch.float64, device=device), rows > 0.5
    return torch.library.opcheck(
        torch.ops.gpuload.bracket_select.default,
        arguments,
        test_utils=("test_schema", "test_faketensor"),
    )


def run_cuda_program(program, folder, keys, numbers, image):
    """Load Inductor's code for CUDA as `T.compile` does, and run it on memory of the host."""
    import triton.language as tl
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime import triton_helpers

    def interpret(self, name, text, device_str):
        kernel, block = bare_kernel(name, text, folder), 4096  # the largest that Inductor allows

        def run(*arguments, stream):
            kernel[(-(-arguments[-1] // block),)](*arguments, XBLOCK=block)

        return types.SimpleNamespace(run=run)

    guards = torch._C._dynamo.guards
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AsyncCompile, "triton", interpret)
        patch.setattr(triton_helpers, "libdevice", tl)  # the interpreter has no CUDA math library
        patch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
        patch.setattr(torch.cuda, "_DeviceGuard", contextlib.nullcontext)
        patch.setattr(torch.cuda, "set_device", lambda index: None)
        # The percentile kernels have tests of their own, and not every Triton can interpret them.
        patch.setattr(bracketing, "_devices_without_triton", {torch.device("cpu")})
        call = loading.load(program, torch.device("cuda", 0))
        (result,) = call([len(image), *map(torch.from_numpy, (keys, numbers, image))])
    return result.numpy()
