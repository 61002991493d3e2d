"""`gl.related`: which samples may serve as a view of another."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuload import random
from gpuload.common.fingerprint import digest
from gpuload.common.options import as_names
from gpuload.sources.combine.groups import table_image_columns
from gpuload.sources.core import tree
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.tables.column import Column, joint_groups

_TOLERANCE = 1e-6  # relative to an offset, since times such as 0.1 + 0.2 are inexact


@dataclass(frozen=True)
class Relation:
    same: tuple[str, ...]
    different: tuple[str, ...]
    offset: tuple[str, float, float] | None  # the column, and the least and greatest difference
    across_images: bool

    def __repr__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value}
        return f"related({', '.join(f'{name}={value}' for name, value in given.items())})"

    @property
    def is_identity(self) -> bool:
        return not any(vars(self).values())


class Partners:
    """Every sample's candidates under one relation, in memory that is linear in the samples.

    The samples are sorted by their `same` columns, and then by the offset's. A sample's candidates
    are then one range of that order, without the samples of its own *class*. A class is the samples
    that agree in the `different` columns. If there are none, each sample is its own class.

    Attributes:
        counts: How many candidates each sample has.
    """

    def __init__(self, source: BuiltinSource, relation: Relation) -> None:
        length = len(source)
        same = [source.column(name) for name in relation.same]
        different = [source.column(name) for name in relation.different]
        if not relation.across_images:
            same += _image_columns(source)
        name, least, most = relation.offset or ("", 0.0, 0.0)
        times = source.column(name) if name else Column(np.zeros(length))
        if times.labels is not None:
            raise ValueError(f"offset needs numbers, but the column {name!r} holds text")
        incomplete = np.any([column.absent() for column in (*same, *different, times)], axis=0)
        groups = np.where(incomplete, -1, joint_groups(same, length))
        self._order, self._low, high = _candidate_ranges(groups, times.values, least, most)

        # Sort the positions in that order by class, so that a search counts a class within a range.
        self._class = joint_groups(different, length) if different else np.arange(length)
        self._stride = 2 * length + 1
        positions = self._class[self._order].argsort(kind="stable")
        marks = self._class[self._order][positions] * self._stride + positions
        self._first_excluded = marks.searchsorted(self._class * self._stride + self._low)
        excluded = marks.searchsorted(self._class * self._stride + high) - self._first_excluded
        self._marks = marks - np.arange(length)
        self.counts = np.where(incomplete, 0, high - self._low - excluded)

    def fingerprint(self) -> str:
        return digest(self._order, self._low, self._class, self.counts)

    def draw(self, indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """One candidate for each sample, all equally likely."""
        position = self._low[indices] + random.below(keys, self.counts[indices])
        # Step over the range's j-th excluded sample if its position minus j is at most this one.
        first = self._first_excluded[indices]
        mark = self._class[indices] * self._stride + position - first
        return self._order[position + self._marks.searchsorted(mark, "right") - first]


def _image_columns(source: BuiltinSource) -> list[Column]:
    """What tells the samples' images apart. Rows that each name their own have nothing to tell."""
    if any(each._collections for each in tree.walk(source)):
        return [source.column("image_index")]
    columns = [source.column(name) for name in table_image_columns(source)]
    return columns if joint_groups(columns, len(source)).max(initial=0) < len(source) - 1 else []


def _candidate_ranges(
    groups: np.ndarray, times: np.ndarray, least: float, most: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The samples sorted by group and time, and each sample's range of candidates in that order."""
    values = times.astype(np.float64)
    distinct, rank = np.unique(values, return_inverse=True)
    base = groups * (len(distinct) + 1)
    order = (base + rank).argsort(kind="stable")
    ranked = (base + rank)[order]
    rounding = np.abs(values) if times.dtype == np.float32 else 0
    slack = _TOLERANCE * (max(abs(least), abs(most)) + rounding)
    low = ranked.searchsorted(base + distinct.searchsorted(values + least - slack))
    high = ranked.searchsorted(base + distinct.searchsorted(values + most + slack, "right"))
    return order, low, high


def related(
    same: str | Sequence[str] = (),
    different: str | Sequence[str] = (),
    offset: Mapping[str, float | tuple[float, float]] | None = None,
    *,
    across_images: bool = False,
) -> Relation:
    """A rule for `gl.views`. Every other sample that meets it is equally likely to be the partner.

    With no arguments, the view is the anchor itself. A row that lacks a value is related to none.

    Args:
        same: Columns in which the partner equals the anchor.
        different: Columns in at least one of which the partner differs.
        offset: One column, and how much greater the partner's value is, such as `{"t": 1}`. It may
            be an inclusive range, such as `{"hours": (0.5, 2)}`.
        across_images: Let the partner come from another image. By default it does not, since track
            numbers start again in each field of view.
    """
    parsed = None
    if offset is not None:
        if not isinstance(offset, Mapping) or len(offset) != 1:
            raise TypeError(f"offset={offset!r} must name one column, such as {{'t': 1}}")
        ((name, value),) = offset.items()
        bounds = np.ravel(value).tolist()
        numeric = len(bounds) in (1, 2) and all(isinstance(each, numbers.Real) for each in bounds)
        if not numeric or not bounds[0] <= bounds[-1]:
            raise ValueError(f"offset={offset!r} must give a number, or a range (low, high)")
        parsed = name, float(bounds[0]), float(bounds[-1])
    return Relation(as_names(same), as_names(different), parsed, bool(across_images))
