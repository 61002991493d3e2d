"""`gl.sampler`: what users ask of the order, and the class that gives it."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpuload.common.fingerprint import digest
from gpuload.common.options import as_names, check_fraction, check_int, check_weights
from gpuload.sampling.local import OPEN_STEPS, Lanes, LocalDraws, LocalGroups, LocalShuffle
from gpuload.sampling.orders import EpochOrder, GroupedOrder, WeightedOrder
from gpuload.tables.column import Column, joint_groups
from gpuload.tables.converting import convert

_MAX_COLUMNS = 8  # a longer list of text is a value for each sample


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """See `gl.sampler`."""

    weights: Any = None
    balance: Any = None
    group: Any = None
    mix: float = 0.0
    steps: int | None = None
    local: int | None = None

    def __repr__(self) -> str:
        shown = [
            f"{name}={value!r}" if np.isscalar(value) or _is_names(value) else f"{name}=..."
            for name, value in vars(self).items()
            if value is not None and (name != "mix" or value)
        ]
        return f"sampler({', '.join(shown)})"

    def names(self) -> tuple[str, ...]:
        """The columns that it refers to."""
        named = [
            v
            for v in (self.weights, self.balance, self.group)
            if isinstance(v, str) or _is_names(v)
        ]
        return tuple(name for each in named for name in as_names(each))

    def bind(
        self, source: Any, shuffle: bool, global_batch_size: int, drop_last: bool
    ) -> tuple[EpochOrder, dict[str, Any]]:
        """The order for one of our sources, and what a saved state must have in common with it."""
        count = len(source)
        weights = None if self.weights is None else _weights(source, self.weights)
        classes = _groups(source, "balance", self.balance)
        groups = _groups(source, "group", self.group)
        # Weights are rounded, since their sum may differ in its last bit between machines.
        rounded = None if weights is None else weights.astype(np.float32)
        arrays = {"weights": rounded, "balance": classes, "group": groups}
        described: dict[str, Any] = {n: digest(v) for n, v in arrays.items() if v is not None}
        described |= {n: getattr(self, n) for n in ("mix", "steps", "local") if getattr(self, n)}
        lanes = Lanes(self.local, global_batch_size, OPEN_STEPS) if self.local else None
        chunk_ids = source._chunk_ids() if lanes else None
        if weights is not None or classes is not None or self.mix:
            all_alike = np.zeros(count, np.int8)
            draws = (
                np.ones(count) if weights is None else weights,
                all_alike if classes is None else classes,
                all_alike if groups is None else groups,
                self.mix,
                None if groups is None else global_batch_size,
            )
            if lanes:
                order = LocalDraws(
                    *draws, lanes=lanes, chunk_ids=chunk_ids, restarts=not self.steps
                )
                return order, described
            return WeightedOrder(*draws), described
        if groups is not None:
            described["drop_last"] = drop_last
            if lanes:
                return LocalGroups(groups, drop_last, lanes, chunk_ids), described
            return GroupedOrder(groups, global_batch_size, shuffle, drop_last), described
        if lanes:
            return LocalShuffle(count, lanes, chunk_ids), described
        return EpochOrder(count, shuffle), described


def _is_names(value: Any) -> bool:
    short = isinstance(value, tuple | list) and 0 < len(value) <= _MAX_COLUMNS
    return short and all(isinstance(each, str) for each in value)


def _columns(source: Any, option: str, given: Any) -> list[Column]:
    if isinstance(given, str) or (_is_names(given) and len(given) != len(source)):
        return [source.column(name) for name in as_names(given)]
    column = convert(given)
    if column.values.shape != (len(source),):
        raise ValueError(
            f"{option} has shape {column.values.shape}, but the source has {len(source):,} "
            "samples. If rows of a table were left out, give the column's name"
        )
    return [column]


def _weights(source: Any, given: Any) -> np.ndarray:
    column, *more = _columns(source, "weights", given)
    if more or column.labels is not None:
        raise ValueError("weights must be a number for each sample. For classes, pass balance=")
    return check_weights("weights", column.values, len(source), "samples")


def _groups(source: Any, option: str, given: Any) -> np.ndarray | None:
    if given is None:
        return None
    columns = _columns(source, option, given)
    for column in columns:
        if (empty := np.flatnonzero(column.absent())).size:
            raise ValueError(f"sample {empty[0]} has no value for {option}: fill it in, or filter")
        fractions = column.values.dtype.kind == "f" and (column.values % 1 != 0).any()
        if fractions and 2 * len(column.groups()[1]) > len(column):
            raise ValueError(
                f"{option} needs classes, but its values are mostly distinct fractions"
            )
    return joint_groups(columns, len(source))


def sampler(
    *,
    weights: ArrayLike | None = None,
    balance: ArrayLike | None = None,
    group: ArrayLike | None = None,
    mix: float = 0.0,
    steps: int | None = None,
    local: int | None = None,
) -> Rule:
    """A rule for the order, for `gl.Loader(sampler=)`.

    `weights`, `balance` and `group` each take the name of a column, or a value for each sample; the
    last two also take several names. With `weights`, `balance` or `mix`, samples are drawn with
    replacement, whatever `shuffle` is. Otherwise each comes once before any comes again.

    Args:
        weights: Draw in proportion to these; with `balance`, within each class.
        balance: Draw these classes equally often, in every batch as nearly as its size allows.
        group: Take each step's batches, on all ranks, from one group. A larger group has more
            steps.
        mix: With `group`, the fraction of each batch that comes from the other groups.
        steps: The batches in an epoch. The next epoch goes on where this one stopped.
        local: Shuffle in runs of this many samples that share a chunk, each in another batch. The
            loader decodes the chunk once for them all, and holds it within its `memory`.
    """
    if mix and group is None:
        raise ValueError("mix needs group=")
    steps = None if steps is None else check_int("steps", steps)
    local = None if local is None else check_int("local", local)
    return Rule(weights, balance, group, check_fraction("mix", mix), steps, local)
