"""For gpuload's own transforms, the loader leaves resampling to a warp, and fits the keys."""

import sys
from typing import Any

import torch
from torch import Tensor

from gpuload import random
from gpuload.sources.core.builtin import BuiltinSource, Canvases


def _pipeline(transform: Any) -> Any:
    """The `Transform` behind it, or None. Without one, the transforms are never imported."""
    if (transforms := sys.modules.get("gpuload.transforms")) is None:
        return None
    if isinstance(transform, transforms.engine.repeat.Repeated):
        transform = transform.transform
    transform = getattr(transform, "uncompiled", transform)
    return transform if isinstance(transform, transforms.Transform) else None


def canvases_for(source: BuiltinSource, transform: Any) -> Canvases:
    """The fields that are read at a spacing, and that the first step resamples anyway."""
    if (pipeline := _pipeline(transform)) is None:
        return {}
    from gpuload.transforms.engine.inspect import first_moved

    moved = first_moved(pipeline)
    found = {name: source.canvas(name, is_mask) for name, is_mask in moved.items()}
    return {name: canvas for name, canvas in found.items() if canvas is not None}


def for_warp(batch: dict[str, Any], canvases: Canvases) -> dict[str, Any]:
    """Put the entries that `canvases` names in the form that a geometric step takes."""
    from gpuload.transforms.engine import stored

    for name in canvases:
        batch |= stored.as_entries(name, *batch[name])
    return batch


def keys_for(batch: Any, keys: Tensor, transform: Any) -> Tensor:
    """A key for each sample. A collate function may make several of an item, or leave some out."""
    if (pipeline := _pipeline(transform)) is None:
        return keys
    from gpuload.transforms.engine.transform import leading_tensor
    from gpuload.transforms.engine.tuples import as_dict

    count = len(leading_tensor(as_dict(batch), pipeline))
    if count == len(keys):
        return keys
    samples = torch.arange(count, device=keys.device)
    items = samples * len(keys) // count
    return random.fold(keys[items], samples - (items * count + len(keys) - 1) // len(keys))
