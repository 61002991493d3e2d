"""Gradients for formulas whose own are NaN or 0. With no gradient to compute, they add no work."""

import torch
from torch import Tensor


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


def with_gradient_of(source: Tensor, values: Tensor) -> Tensor:
    """`values`, differentiated as if they were `source`."""
    if not needs_gradient(source):
        return values
    return values.detach() + (source - source.detach()).nan_to_num(0.0)


def square_root(values: Tensor) -> Tensor:
    """Its gradient at 0 is 0, not infinite."""
    if not needs_gradient(values):
        return values.sqrt()
    is_zero = values == 0
    return torch.where(is_zero, 0.0, torch.where(is_zero, 1.0, values).sqrt())


def clamp(values: Tensor, low: float, high: float) -> Tensor:
    """At the bounds, its gradient is the slope to the right. torch's differs by release."""
    clamped = values.clamp(low, high)
    if not needs_gradient(values):
        return clamped
    return torch.where((values >= low) & (values < high), values, clamped.detach())
