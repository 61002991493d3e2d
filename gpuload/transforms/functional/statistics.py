"""Statistics per sample and channel. They ignore NaN, and can be limited to a mask."""

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms.functional import bracketing, selection


def percentiles(image: Tensor, q: Tensor, where: Tensor | None = None) -> Tensor:
    """Exact percentiles by NumPy's linear rule, with no sort and no limit on size.

    Args:
        image: Any real dtype, (B, C, *spatial). Values count as their float32 equivalents.
        q: (K,), from 0 to 100.
        where: (B, 1 or C, *spatial). Only its non-zero voxels count, unless there are none.

    Returns:
        float32, (B, C, K). NaN where a whole channel is NaN.
    """
    rows = image.flatten(2)
    if rows.dtype not in selection.CODE_BITS:
        rows = rows.float()
    if rows.device.type == "cpu":
        select = selection.by_partition
    elif rows.device.type == "cuda" and torch.version.hip is None:
        select = bracketing.by_bracket
    else:
        select = selection.by_histogram
    counted = None if where is None else _counted(rows, where)
    pairs, count = select(rows.detach(), q.double(), counted)
    low, high = pairs.double().unbind(-1)
    position = selection.position(q.double(), count)
    weight = position - position.floor()
    value = torch.where((weight > 0) & (low != high), low + weight * (high - low), low)
    return materialize(torch.where(count.unsqueeze(-1) > 0, value, torch.nan).float())


def mean(image: Tensor) -> Tensor:
    """float32, (B, C)."""
    rows = image.flatten(2).float()
    return materialize(_mean(rows, ~rows.isnan()).float())


def mean_and_std(image: Tensor, where: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean and the population deviation: float32, (B, C). Arguments are as in `percentiles`."""
    rows = image.flatten(2).float()
    counted = ~rows.isnan() if where is None else _counted(rows, where)
    centre = _mean(rows, counted)
    variance = _mean((rows - centre.float().unsqueeze(-1)).double().square(), counted)
    return materialize(centre.float()), materialize(variance.sqrt().float())


def extremes(image: Tensor) -> tuple[Tensor, Tensor]:
    """The minimum and the maximum: float32, (B, C)."""
    rows = image.flatten(2).float()
    low = torch.where(rows.isnan(), torch.inf, rows).amin(-1)
    return low, torch.where(rows.isnan(), -torch.inf, rows).amax(-1)


def _mean(rows: Tensor, counted: Tensor) -> Tensor:
    # In float64 the mean of a constant patch is that constant exactly, so its deviation is 0.
    return torch.where(counted, rows, 0.0).sum(-1, dtype=torch.float64) / counted.sum(-1)


def _counted(rows: Tensor, where: Tensor) -> Tensor:
    not_nan = ~rows.float().isnan()
    chosen = not_nan & where.flatten(2).bool()
    return torch.where(chosen.any(-1, keepdim=True), chosen, not_nan)
