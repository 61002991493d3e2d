"""Whether a transform takes keys, and a key for each sample of its batch."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor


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
    """A key for each sample of the batch, if the transform is one of gpuload's."""
    if "gpuload.transforms" not in sys.modules:  # importing it would only cost time
        return keys
    from gpuload.transforms.combining.sample_keys import sample_keys

    return sample_keys(batch, keys, transform)
