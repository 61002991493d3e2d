"""Turn a field of vectors, such as Cellpose's flows, with the geometry. Lengths stay."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuload.transforms import functional as F
from gpuload.transforms.functional.gradients import square_root
from gpuload.transforms.steps.step import Shape
from gpuload.transforms.warping.frames import Frame
from gpuload.transforms.warping.geometric import Coords
from gpuload.transforms.warping.moves import Move


def turn(
    vectors: Tensor, name: str, moves: Sequence[Move], shapes: Sequence[Shape], frame: Frame
) -> Tensor:
    """`vectors` has been resampled already. Its channels are the last axes, in array order."""
    count, ndim = vectors.shape[1], len(shapes[0])
    if count not in (2, ndim):
        raise ValueError(
            f"the vectors {name!r} have {count} channels, but need one for each axis, in array "
            "order, such as (dy, dx): give other channels an entry of their own"
        )
    start = frame.to_image(F.grid(frame.scaled(shapes[-1]), vectors.device), shapes[-1])
    start = [start[0][:, :1], *start[1:]] if frame.planar else start
    columns = [each[-count:] for each in _steps_back(start, moves, shapes)[-count:]]
    # The Jacobian takes the result to `vectors`. Cramer's rule gives its direction.
    given = list(vectors.unbind(1))
    solved = [_determinant([*columns[:i], given, *columns[i + 1 :]]) for i in range(count)]
    turned = torch.stack(solved, 1) * _determinant(columns).sign().unsqueeze(1)
    length, wanted = (square_root(each.square().sum(1, keepdim=True)) for each in (turned, vectors))
    return turned * (wanted / length.clamp(min=1e-30))


def _steps_back(start: Coords, moves: Sequence[Move], shapes: Sequence[Shape]) -> list[Coords]:
    """For each axis: how far the input position moves, for one voxel along it in the output."""
    ndim = len(start)
    ends = [[c + 1 if a == axis else c for a, c in enumerate(start)] for axis in range(ndim)]
    for i in reversed(range(len(moves))):
        move, shape = moves[i], shapes[i]
        start, *ends = [move.map(each, shape, forward=False) for each in (start, *ends)]
        if move.step.padding is not None and move.step.padding.mode == "reflection":
            for axis in range(ndim):
                period = max(2 * shape[axis] - 2, 1)
                folded = start[axis] - period * torch.floor(start[axis] / period + 0.5)
                for end in ends:
                    end[axis] = folded.abs() + torch.where(folded < 0, -1, 1) * (
                        end[axis] - start[axis]
                    )
                start[axis] = folded.abs()
    return [[(b - a).float() for a, b in zip(start, end, strict=True)] for end in ends]


def _determinant(columns: Sequence[Sequence[Tensor]]) -> Tensor:
    if len(columns) == 2:
        return columns[0][0] * columns[1][1] - columns[1][0] * columns[0][1]
    a, b, c = columns
    terms = [a[i] * (b[i - 2] * c[i - 1] - b[i - 1] * c[i - 2]) for i in range(3)]
    return terms[0] + terms[1] + terms[2]
