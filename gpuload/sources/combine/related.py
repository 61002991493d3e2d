"""`gl.related`: which samples may serve as a view of another."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuload import random
from gpuload.common.options import as_names
from gpuload.sources.core.source import Source
from gpuload.sources.patches.source import Patches
from gpuload.tables.column import joint_groups

_TOLERANCE = 1e-6  # of a gap, since times such as 0.1 + 0.2 are inexact


@dataclass(frozen=True)
class Relation:
    same: tuple[str, ...]
    different: tuple[str, ...]
    offset: tuple[str, float, float] | None
    across_images: bool

    def __repr__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value}
        return f"related({', '.join(f'{name}={value}' for name, value in given.items())})"

    @property
    def is_identity(self) -> bool:
        return not any(vars(self).values())


class Partners:
    """Each sample's candidates, as a run of the sorted samples with some left out.

    Attributes:
        counts: How many each sample has.
    """

    def __init__(self, source: Source, relation: Relation) -> None:
        length = len(source)
        same = [source.column(name) for name in relation.same]
        different = [source.column(name) for name in relation.different]
        if not relation.across_images and any(isinstance(s, Patches) for s in source.walk()):
            same.append(source.column("image_index"))
        name, least, most = relation.offset or ("", 0.0, 0.0)
        timing = source.column(name) if name else None
        if timing is not None and timing.labels is not None:
            raise ValueError(f"offset needs numbers, but the column {name!r} holds text")
        unknown = np.zeros(length, bool)
        for column in [*same, *different, *([] if timing is None else [timing])]:
            unknown |= column.absent()
        group = np.where(unknown, -1, joint_groups(same, length))

        values = np.zeros(length) if timing is None else timing.values.astype(np.float64)
        distinct, rank = np.unique(values, return_inverse=True)
        base = group * (len(distinct) + 1)
        self._order = (base + rank).argsort(kind="stable")
        ranked = (base + rank)[self._order]
        coarse = timing is not None and timing.values.dtype == np.float32
        slack = _TOLERANCE * (max(abs(least), abs(most)) + np.abs(values) * coarse)
        self._low = ranked.searchsorted(base + distinct.searchsorted(values + least - slack))
        high = ranked.searchsorted(base + distinct.searchsorted(values + most + slack, "right"))

        # A sample's kin are no candidates: those with its value of `different`, or else itself.
        self._kin = joint_groups(different, length) if different else np.arange(length)
        places = self._kin[self._order].argsort(kind="stable")
        self._span = span = 2 * length + 1
        marks = self._kin[self._order][places] * span + places
        self._kin_before = marks.searchsorted(self._kin * span + self._low)
        kin_within = marks.searchsorted(self._kin * span + high) - self._kin_before
        self._marks = marks - np.arange(length)
        self.counts = np.where(unknown, 0, high - self._low - kin_within)

    def draw(self, indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
        wanted = self._low[indices] + random.below(keys, self.counts[indices])
        # The j-th of the kin from `low` on is passed over if its place, less j, is at most
        # `wanted`.
        before = self._kin_before[indices]
        reach = self._kin[indices] * self._span + wanted - before
        return self._order[wanted + self._marks.searchsorted(reach, "right") - before]


def related(
    same: str | Sequence[str] = (),
    different: str | Sequence[str] = (),
    offset: Mapping[str, float | tuple[float, float]] | None = None,
    *,
    across_images: bool = False,
) -> Relation:
    """A rule for `gl.views`: any other sample that meets it is equally likely.

    With no arguments, the view is the anchor itself. A row that lacks a value is related to none.

    Args:
        same: Columns in which it equals the anchor.
        different: Columns in at least one of which it differs.
        offset: One column and how much more it has there, such as `{"t": 1}`; or an inclusive
            range, such as `{"hours": (0.5, 2)}`.
        across_images: Let it come from another image. By default it does not, since track numbers
            start again in each field of view.
    """
    gap = None
    if offset is not None:
        if not isinstance(offset, Mapping) or len(offset) != 1:
            raise TypeError(f"offset={offset!r} must name one column, such as {{'t': 1}}")
        ((name, value),) = offset.items()
        bounds = np.ravel(value).tolist()
        numeric = len(bounds) in (1, 2) and all(isinstance(each, numbers.Real) for each in bounds)
        if not numeric or not bounds[0] <= bounds[-1]:
            raise ValueError(f"offset={offset!r} must give a number, or a range (low, high)")
        gap = name, float(bounds[0]), float(bounds[-1])
    return Relation(as_names(same), as_names(different), gap, bool(across_images))
