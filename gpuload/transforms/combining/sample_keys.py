"""Keys for a batch whose collate function has made several samples of an item, or left some out."""

from typing import Any

import torch
from torch import Tensor

from gpuload import random
from gpuload.transforms.combining.repeat import Repeated
from gpuload.transforms.running.transform import Transform, leading_tensor, uncompiled
from gpuload.transforms.steps.tuples import as_dict


def sample_keys(batch: Any, keys: Tensor, transform: Any) -> Tensor:
    """A key for each sample, from one for each item. A user's own function gets the items' keys."""
    transform = transform.transform if isinstance(transform, Repeated) else transform
    if not isinstance(pipeline := uncompiled(transform), Transform):
        return keys
    count = len(leading_tensor(as_dict(batch), pipeline))
    if count == len(keys):
        return keys
    samples = torch.arange(count, device=keys.device)
    items = samples * len(keys) // count
    return random.fold(keys[items], samples - (items * count + len(keys) - 1) // len(keys))
