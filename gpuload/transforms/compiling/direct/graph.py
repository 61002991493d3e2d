"""Run a pipeline of built-in steps as Inductor's code, with nothing in between."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuload.transforms.compiling import caches
from gpuload.transforms.compiling.common import (
    CompileError,
    Inputs,
    Tensors,
    announce,
    default_modes,
    torch_settings,
)
from gpuload.transforms.compiling.direct import fingerprint, loading, parts, store
from gpuload.transforms.compiling.direct.store import Program
from gpuload.transforms.running.transform import Transform

# Any release may change the private API, and not always with an error. To add one, see
# CONTRIBUTING.md. 2.16 has no `_is_compiling_flag`, and writes Triton kernels in another form.
TESTED_TORCH = ("2.11", "2.14", "2.15")
_ALIGNMENT = 16  # Inductor's GPU kernels assume that each input starts at a multiple of it
Loaded = tuple[Program, loading.Call]


@contextlib.contextmanager
def _as_compile_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}") from error


class DirectGraph:
    """The programs for one structure and one set of inputs. Nearly always one serves all sizes."""

    def __init__(self, inputs: Inputs, device: torch.device) -> None:
        self.failed = False  # then `torch.compile` takes over
        self._inputs = inputs
        self._device = device
        self._by_size: dict[int, Loaded] = {}

    def __call__(self, transform: Any, tensors: Tensors, keys: Tensor) -> Any:
        """The batch size is at least 2."""
        with default_modes():
            if loaded := self._by_size.get(keys.shape[0]):
                return self._run(loaded, transform, tensors, keys)
            from torch._dynamo.convert_frame import compile_lock  # compiling is not thread-safe

            with compile_lock:
                return self._run_new_size(transform, tensors, keys)

    def _run(self, loaded: Loaded, transform: Transform, tensors: Tensors, keys: Tensor) -> Any:
        program, call = loaded
        given = [keys, transform.numbers_on(self._device), *[tensors[n] for n in program.reads]]
        if program.scratch and len(split := parts.split(program, len(keys))) > 1:
            outputs: Sequence[Tensor] = self._run_parts(loaded, given, split)
        else:
            outputs = call([keys.shape[0], *map(_contiguous_and_aligned, given)])
        origins: dict[str, Any] = {"input": tensors, "output": outputs}
        result = {name: origins[origin][at] for name, (origin, at) in program.results}
        return result.get(None, result)

    def _run_parts(self, loaded: Loaded, given: list[Tensor], split: list[slice]) -> list[Tensor]:
        program, call = loaded
        per_sample = {each.name: each.per_sample for each in self._inputs}
        is_cut = [True, False, *[per_sample[name] for name in program.reads]]

        def run_part(part: slice) -> Sequence[Tensor]:
            own = [each[part] if cut else each for each, cut in zip(given, is_cut, strict=True)]
            return call([part.stop - part.start, *map(_contiguous_and_aligned, own)])

        return parts.run(split, run_part)

    def _run_new_size(self, transform: Transform, tensors: Tensors, keys: Tensor) -> Any:
        """Use a program that is in memory, or else one from disk, or else compile one."""
        size = keys.shape[0]
        for program, call in list(self._by_size.values()):
            if program.accepts(size):
                self._by_size[size] = program, call
                return self._run((program, call), transform, tensors, keys)
        caches.leave_shared_caches()
        with _as_compile_error():
            caching = not torch.compiler.config.force_disable_caches
            key = fingerprint.key(transform, self._inputs, self._device)
            if caching and (saved := store.find(key, size)):
                # It may no longer fit the system's libraries, for example.
                with contextlib.suppress(CompileError), _as_compile_error():
                    return self._load_and_run(saved, transform, tensors, keys)
            program = self._compile(transform, size)
            result = self._load_and_run(program, transform, tensors, keys)
        if caching:
            store.save(key, program)
        return result

    def _load_and_run(self, program: Program, step: Any, tensors: Tensors, keys: Tensor) -> Any:
        """Triton builds and tunes at the first launch, so only a run shows that a program works."""
        from torch._dynamo.utils import counters

        loaded = program, loading.load(program, self._device)
        result = self._run(loaded, step, tensors, keys)
        self._by_size[keys.shape[0]] = loaded
        counters["stats"]["unique_graphs"] += 1  # where torch and `Loader.explain` count graphs
        return result

    def _compile(self, transform: Transform, size: int) -> Program:
        announce(self._device)
        from torch._inductor.async_compile import AsyncCompile

        from gpuload.transforms.compiling.direct import building, generating

        if self._device.type == "cuda":
            AsyncCompile.wakeup()  # the processes that will build the kernels
            with torch.cuda.device(self._device):
                return generating.generate(transform, self._inputs, size, self._device)
        with building.toolchain():
            program = generating.generate(transform, self._inputs, size, self._device)
            return program._replace(libraries=building.build(program.source))


def _contiguous_and_aligned(tensor: Tensor) -> Tensor:
    """The tensor as generated code expects it, copied only if it is not."""
    tensor = tensor.contiguous()
    misaligned = tensor.is_cuda and tensor.data_ptr() % _ALIGNMENT
    return tensor.clone() if misaligned else tensor


def is_available() -> bool:
    """Whether this is Linux, with a tested release of torch. A nightly build is no release."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", torch.__version__)
    return sys.platform == "linux" and release is not None and release[1] in TESTED_TORCH


def graph_for(transform: Any, inputs: Inputs, device: torch.device) -> DirectGraph | None:
    """None if the transform, the batch or this version of torch needs `torch.compile`."""
    if type(transform) is not Transform or not is_available():
        return None
    if device.type not in ("cpu", "cuda") or any(each.device != device for each in inputs):
        return None
    try:
        description = fingerprint.describe((transform.structure, len(transform.numbers), inputs))
    except fingerprint.Uncacheable:
        return None
    return _shared_graph(description, inputs, device, torch_settings(device))


@functools.lru_cache(maxsize=256)
def _shared_graph(text: str, inputs: Inputs, device: torch.device, settings: Any) -> DirectGraph:
    """A pipeline that is built again, with other numbers, finds its graph here."""
    return DirectGraph(inputs, device)
