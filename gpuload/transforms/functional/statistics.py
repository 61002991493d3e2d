"""Statistics per sample and channel. They ignore NaN, and can be limited to a mask."""

import torch
from torch import Tensor

from gpuload.fusion import stored
from gpuload.transforms.functional import selection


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
    if rows.dtype not in selection.KEY_BITS:
        rows = rows.float()
    select = selection.by_partition if rows.device.type == "cpu" else selection.by_histogram
    pairs, count = select(
        rows.detach(), q.double(), None if where is None else _counted(rows, where)
    )
    low, high = pairs.double().unbind(-1)
    position = selection.position(q.double(), count)
    weight = position - position.floor()
    value = torch.where((weight > 0) & (low != high), low + weight * (high - low), low)
    return stored(torch.where(count.unsqueeze(-1) > 0, value, torch.nan).float())


def mean_and_std(image: Tensor, where: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean and the population deviation: float32, (B, C). Arguments are as in `percentiles`."""
    rows = image.flatten(2).float()
    counted = ~rows.isnan() if where is None else _counted(rows, where)
    count = counted.sum(-1)
    # In float64 the mean of a constant patch is that constant exactly, so its deviation is 0.
    mean = torch.where(counted, rows, 0.0).sum(-1, dtype=torch.float64) / count
    deviation = torch.where(counted, rows.double() - mean.unsqueeze(-1), 0.0)
    return stored(mean.float()), stored((deviation.square().sum(-1) / count).sqrt().float())


def _counted(rows: Tensor, where: Tensor) -> Tensor:
    known = ~rows.float().isnan()
    chosen = known & where.flatten(2).bool()
    return torch.where(chosen.any(-1, keepdim=True), chosen, known)
