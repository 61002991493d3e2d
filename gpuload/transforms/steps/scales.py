"""What is known of an image's values: from its dtype and the steps so far, never from a voxel."""

from typing import Any

from torch import Tensor

from gpuload.transforms.functional.tensors import holds_integers

# By entry: the integer dtype whose values it still holds, or STANDARDIZED. Others are unknown.
Scales = dict[str, str]
STANDARDIZED = "standardized"


def stored_scales(batch: dict[str, Any]) -> Scales:
    return {
        name: str(value.dtype)
        for name, value in batch.items()
        if isinstance(value, Tensor) and holds_integers(value)
    }
