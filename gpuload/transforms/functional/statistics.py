"""Statistics per sample and channel. They ignore NaN, and can be limited to a mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload.common.inductor import materialize
from gpuload.transforms.functional import bracketing, selection
from gpuload.transforms.functional.arguments import per_sample
from gpuload.transforms.functional.gradients import needs_gradient, square_root, with_gradient_of


def percentiles(image: Tensor, q: Sequence[float] | Tensor, where: Tensor | None = None) -> Tensor:
    """Exact percentiles by NumPy's linear rule, with no sort and no limit on size.

    Args:
        image: Any real dtype, (B, C, *spatial). Values count as their float32 equivalents.
        q: K percentiles, from 0 to 100. With a (B, K) tensor, samples are taken one by one.
        where: A mask, with or without channels. Only voxels under it count, unless it is empty.

    Returns:
        float32, (B, C, K). NaN where a whole channel is NaN.
    """
    q = _checked_percentiles(q, image)
    where = None if where is None else aligned_mask(where, image)
    if q.ndim == 2:
        masks = [None] * q.shape[0] if where is None else where.split(1)
        return torch.cat([percentiles(*own) for own in zip(image.split(1), q, masks, strict=True)])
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
    pairs, count = select(rows.detach(), q.detach(), counted)
    if needs_gradient(rows):
        pairs = with_gradient_of(_voxels_equal_to(pairs, rows, counted), pairs)
    low, high = pairs.double().unbind(-1)
    position = selection.position(q, count)
    weight = position - position.floor()
    value = torch.where((weight > 0) & (low != high), low + weight * (high - low), low)
    return materialize(torch.where(count.unsqueeze(-1) > 0, value, torch.nan).float())


def _checked_percentiles(q: Sequence[float] | Tensor, image: Tensor) -> Tensor:
    """float64, on the image's device."""
    if isinstance(q, Tensor):
        if q.ndim != 1 and q.shape[:-1] != image.shape[:1]:
            raise ValueError(f"q has shape {tuple(q.shape)}, but must be (K,) or (B, K)")
        return q.to(image.device, torch.float64)
    if not isinstance(q, (tuple, list)) or not q or not all([0 <= each <= 100 for each in q]):
        raise ValueError(f"q={q!r} must list percentiles, from 0 to 100")
    return torch.cat([per_sample("q", each, image, dtype=torch.float64) for each in q])


def _voxels_equal_to(pairs: Tensor, rows: Tensor, counted: Tensor | None) -> Tensor:
    """`pairs` again, each as the mean of the voxels that hold it. So ties share its gradient."""
    means = []
    for value in pairs.flatten(2).unbind(-1):
        is_equal = rows == value.unsqueeze(-1)
        means.append(_mean(rows, is_equal if counted is None else is_equal & counted))
    return torch.stack(means, -1).view(pairs.shape)


def aligned_mask(where: Tensor, image: Tensor) -> Tensor:
    """`where` as (B, 1 or C, *spatial)."""
    if not isinstance(where, Tensor):
        raise TypeError(f"where must be a mask tensor, not a {type(where).__name__}")
    mask = where.unsqueeze(1) if where.ndim == image.ndim - 1 else where
    if mask.shape != image.shape and mask.shape != image[:, :1].shape:
        raise ValueError(
            f"where has shape {tuple(where.shape)}, but must match the image, "
            f"{tuple(image.shape)}. It may have one channel, or no axis for channels"
        )
    return mask


def mean(image: Tensor) -> Tensor:
    """float32, (B, C)."""
    rows = image.flatten(2).float()
    return materialize(_mean(rows, _is_number(rows)).float())


def mean_and_std(image: Tensor, where: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean and the population deviation: float32, (B, C). Arguments are as in `percentiles`."""
    rows = image.flatten(2).float()
    counted = _is_number(rows) if where is None else _counted(rows, aligned_mask(where, image))
    count = counted.sum(-1)
    centre = _total(rows, counted) / count
    deviations = torch.where(counted, rows - centre.float().unsqueeze(-1), 0.0)
    variance = deviations.double().square().sum(-1) / count
    return materialize(centre.float()), materialize(square_root(variance).float())


def extremes(image: Tensor) -> tuple[Tensor, Tensor]:
    """The minimum and the maximum: float32, (B, C)."""
    rows = image.flatten(2).float()
    low = torch.where(_is_number(rows), rows, torch.inf).amin(-1)
    return low, torch.where(_is_number(rows), rows, -torch.inf).amax(-1)


def _is_number(values: Tensor) -> Tensor:
    """False for NaN. On a CPU, Inductor's `isnan` takes the values of a vector one by one."""
    return values == values


def _mean(rows: Tensor, counted: Tensor) -> Tensor:
    return _total(rows, counted) / counted.sum(-1)


def _total(rows: Tensor, counted: Tensor) -> Tensor:
    # In float64 the mean of a constant patch is that constant exactly, so its deviation is 0.
    return torch.where(counted, rows, 0.0).sum(-1, dtype=torch.float64)


def _counted(rows: Tensor, where: Tensor) -> Tensor:
    not_nan = _is_number(rows.float())
    chosen = not_nan & where.flatten(2).bool()
    return torch.where(chosen.any(-1, keepdim=True), chosen, not_nan)
