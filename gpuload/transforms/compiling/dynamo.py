"""Run any transform through `torch.compile`, in such a way that it never compiles twice."""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from gpuload.errors import FallbackWarning
from gpuload.transforms.compiling import caches, common
from gpuload.transforms.compiling.common import Inputs, Tensors
from gpuload.transforms.running.transform import Identity, Transform, private_copy

_DISABLING_VARIABLES = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")
DISABLED = any(os.environ.get(name) == "1" for name in _DISABLING_VARIABLES)


def is_overridden() -> bool:
    """Whether the user has changed when torch compiles, as with `torch.compiler.set_stance`."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return stance is not None and stance.stance != "default"


def _describe_cudnn_grid_sampler() -> None:
    """On a GPU, kornia's warps call this operator. torch cannot trace it without a shape rule."""
    name = "aten::cudnn_grid_sampler"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
        torch.library.register_fake(
            name, lambda image, grid: image.new_empty(*image.shape[:2], *grid.shape[1:3])
        )


def _enter(transform: Any, batch: Any, keys: Tensor, numbers: Tensor | None) -> Any:
    return transform(batch, keys) if numbers is None else transform.run(batch, keys, numbers)


class DynamoGraph:
    """The graph for one structure and one set of inputs."""

    def __init__(self, backend: Any, structure: Hashable, inputs: Inputs) -> None:
        _describe_cudnn_grid_sampler()
        self.uses_inductor = backend == "inductor"
        self.failed = False  # unlike a `DirectGraph`, it has no fallback
        self._backend = backend
        self._inputs = inputs
        self._entry = private_copy(_enter, (backend, structure, inputs))
        options = None
        if self.uses_inductor:
            caches.leave_shared_caches()
            options = common.INDUCTOR_OPTIONS | caches.header_options()
        self._function = self._wrap(options)
        self._has_run = False

    def _wrap(self, options: dict[str, Any] | None) -> Callable[..., Any]:
        return torch.compile(
            self._entry, fullgraph=True, dynamic=False, backend=self._backend, options=options
        )

    def __call__(self, transform: Any, tensors: Tensors, keys: Tensor) -> Any:
        """An entry that no step changes is returned as it came."""
        if self.uses_inductor and not self._has_run and not is_overridden():
            common.announce(keys.device)
        with common.default_modes():
            aliases = {i.name: _alias(tensors[i.name], i.per_sample) for i in self._inputs}
            has_numbers = isinstance(transform, Transform)
            numbers = transform.numbers_on(keys.device) if has_numbers else None
            result = self._function(transform, aliases.get(None, aliases), _alias(keys), numbers)
        self._has_run = True
        originals = {id(alias): tensors[name] for name, alias in aliases.items()}
        if isinstance(result, Mapping):
            return {name: originals.get(id(value), value) for name, value in result.items()}
        return originals.get(id(result), result)

    def retry_without_cache(self, transform: Any, tensors: Tensors, keys: Tensor) -> Any:
        """Inductor does not check the files in its cache, so a corrupted one makes it fail."""
        from torch._dynamo.convert_frame import compile_lock
        from torch._inductor.runtime.cache_dir_utils import cache_dir
        from torch._inductor.utils import fresh_cache

        # The precompiled header is not in the folder that `fresh_cache` replaces.
        options = common.INDUCTOR_OPTIONS | {"cpp_cache_precompile_headers": False}
        self._function = self._wrap(options)
        with compile_lock, fresh_cache(delete=False):
            result = self(transform, tensors, keys)
        cause = f"a file in Inductor's cache is corrupted: delete {cache_dir()}"
        warnings.warn(f"a transform compiled again, because {cause}", FallbackWarning, stacklevel=2)
        return result


def _alias(tensor: Tensor, per_sample: bool = True) -> Tensor:
    """An alias that differs from any other batch's in nothing that Dynamo looks at."""
    if tensor.is_inference():
        tensor = tensor.clone()
    tensor = tensor.contiguous()
    if 1 in tensor.shape:  # through a flat view, axes of length one get their usual strides too
        tensor = tensor.view(-1).view(tensor.shape)
    tensor = tensor.detach()
    if per_sample:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def graph_for(transform: Any, inputs: Inputs, backend: Any) -> DynamoGraph:
    structure = transform.structure if isinstance(transform, Transform) else Identity(transform)
    return _shared_graph(backend, structure, inputs)


_shared_graph = functools.lru_cache(maxsize=256)(DynamoGraph)
