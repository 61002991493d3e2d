"""Run a transform in the modes that its pass began in.

A batch is transformed while the loop asks for the one before it, perhaps in other modes.
"""

import contextlib
from typing import Any

import torch

# Whether gradients are on, and for each kind of device the dtype of its autocast, if that is on.
Modes = tuple[bool, dict[str, torch.dtype | None]]


def current() -> Modes:
    autocast = {
        kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        for kind in ("cpu", "cuda")
    }
    return torch.is_grad_enabled(), autocast


def restored(modes: Modes) -> contextlib.AbstractContextManager[Any]:
    """Enter these modes. Inference mode is always off, since training cannot use its results."""
    stack = contextlib.ExitStack()
    if torch.is_inference_mode_enabled() or modes != current():
        has_gradients, autocast = modes
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(has_gradients))
        for kind, dtype in autocast.items():
            stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
    return stack
