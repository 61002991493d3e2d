"""Whether a transform takes keys, and a key for each sample of its batch."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from gpuload import random


def takes_keys(transform: Any) -> bool:
    """Whether it has a second parameter that is required, or is named `keys`."""
    if transform is None:
        return False
    transform = getattr(transform, "_orig_mod", transform)  # under plain torch.compile
    function = transform.forward if isinstance(transform, torch.nn.Module) else transform
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin
        return False
    if inspect.isfunction(function) and any(p.kind == p.VAR_POSITIONAL for p in parameters[:2]):
        return True  # a wrapper that hands its arguments on
    return any(
        p.name == "keys" or p.default in (p.empty, None)
        for p in parameters[1:2]
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    )


def keys_for(batch: Any, keys: Tensor, transform: Any) -> Tensor:
    """A key for each sample. A collate function may make several of an item, or leave some out."""
    if "gpuload.transforms" not in sys.modules:  # importing it would only cost time
        return keys
    from gpuload.transforms.combining.repeat import Repeated
    from gpuload.transforms.running.transform import Transform, leading_tensor, uncompiled
    from gpuload.transforms.steps.tuples import as_dict

    transform = transform.transform if isinstance(transform, Repeated) else transform
    if not isinstance(pipeline := uncompiled(transform), Transform):
        return keys
    count = len(leading_tensor(as_dict(batch), pipeline))
    if count == len(keys):
        return keys
    samples = torch.arange(count, device=keys.device)
    items = samples * len(keys) // count
    return random.fold(keys[items], samples - (items * count + len(keys) - 1) // len(keys))
