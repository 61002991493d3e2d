"""Run a pipeline of our own steps as Inductor's code, with nothing in between."""

import functools
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gpuload.transforms.compiling import fingerprint, loading, store
from gpuload.transforms.compiling.common import Input, announce, neutral_modes
from gpuload.transforms.compiling.program import Program
from gpuload.transforms.engine.transform import Transform

_ALIGNMENT = 16  # Inductor's GPU kernels assume that each input starts at a multiple of it


class CompileError(Exception):
    """No working program could be made. Its cause says why."""


class DirectGraph:
    """The programs for one structure and one set of inputs. Nearly always one serves all sizes."""

    def __init__(self, inputs: tuple[Input, ...], device: torch.device) -> None:
        self.failed = False  # then `torch.compile` takes over
        self._inputs, self._device = inputs, device
        self._loaded: list[tuple[Program, loading.Call]] = []
        self._by_size: dict[int, tuple[Program, loading.Call]] = {}

    def __call__(self, transform: Any, tensors: dict[Hashable, Tensor], keys: Tensor) -> Any:
        """The batch size is at least 2."""
        with neutral_modes():
            if ready := self._by_size.get(keys.shape[0]):
                return self._run(*ready, transform, tensors, keys)
            return self._first_call(transform, tensors, keys)

    def _run(
        self,
        program: Program,
        call: loading.Call,
        transform: Transform,
        tensors: dict[Hashable, Tensor],
        keys: Tensor,
    ) -> Any:
        given = [keys, transform.numbers_on(self._device), *[tensors[n] for n in program.reads]]
        outputs = call([keys.shape[0], *map(_plain_memory, given)])
        origins: dict[str, Any] = {"input": tensors, "output": outputs}
        result = {name: origins[origin][at] for name, (origin, at) in program.results}
        return result.get(None, result)

    def _first_call(
        self, transform: Transform, tensors: dict[Hashable, Tensor], keys: Tensor
    ) -> Any:
        """The first call at this batch size."""
        from torch._dynamo.convert_frame import compile_lock  # compiling is not thread-safe
        from torch._dynamo.utils import counters

        size = keys.shape[0]

        def adopt(program: Program) -> Any:
            # Triton builds and tunes at the first launch, so only a run shows that a program works.
            call = loading.load(program, self._device)
            result = self._run(program, call, transform, tensors, keys)
            self._loaded.append((program, call))
            self._by_size[size] = program, call
            counters["stats"]["unique_graphs"] += 1  # where torch and `Loader.explain` count graphs
            return result

        with compile_lock:
            for program, call in self._loaded:
                if program.accepts(size):
                    self._by_size[size] = program, call
                    return self._run(program, call, transform, tensors, keys)
            try:
                caching = not torch.compiler.config.force_disable_caches
                key = fingerprint.key(transform, self._inputs, self._device)
                if caching and (saved := store.find(key, size)):
                    try:
                        return adopt(saved)
                    except torch.OutOfMemoryError:
                        raise
                    except Exception:  # it no longer fits the system's libraries, say
                        pass
                program = self._compile(transform, size)
                result = adopt(program)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise CompileError(f"{type(error).__name__}: {error}") from error
            if caching:
                store.save(key, program)
            return result

    def _compile(self, transform: Transform, size: int) -> Program:
        announce(self._device)
        from torch._inductor.async_compile import AsyncCompile

        from gpuload.transforms.compiling import building, generating

        if self._device.type == "cuda":
            AsyncCompile.wakeup()  # the processes that will build the kernels
            with torch.cuda.device(self._device):
                return generating.generate(transform, self._inputs, size, self._device)
        with building.toolchain():
            program = generating.generate(transform, self._inputs, size, self._device)
            return program._replace(libraries=building.build(program.source))


def _plain_memory(tensor: Tensor) -> Tensor:
    """The tensor as generated code expects it, copied only if it is not."""
    tensor = tensor.contiguous()
    misaligned = tensor.is_cuda and tensor.data_ptr() % _ALIGNMENT
    return tensor.clone() if misaligned else tensor


def graph_for(
    transform: Any, inputs: tuple[Input, ...], device: torch.device
) -> DirectGraph | None:
    """None if the transform or the batch needs `torch.compile`."""
    if type(transform) is not Transform or sys.platform != "linux":
        return None
    if device.type not in ("cpu", "cuda") or any(each.device != device for each in inputs):
        return None
    try:
        described = fingerprint.describe((transform.structure, len(transform.numbers), inputs))
    except fingerprint.UnknownPart:
        return None
    return _shared_graph(described, inputs, device, fingerprint.torch_settings(device))


@functools.lru_cache(maxsize=256)
def _shared_graph(
    described: str, inputs: tuple[Input, ...], device: torch.device, settings: Hashable
) -> DirectGraph:
    """A pipeline that is built again, with other numbers, finds its graph here."""
    return DirectGraph(inputs, device)
