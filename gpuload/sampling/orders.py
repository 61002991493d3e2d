"""Which sample stands at each position of an endless run of epochs.

Each order is a pure function of the seed's key and the position, so a late position costs no more.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuload import random
from gpuload.sampling.permutation import permute

Rows = np.ndarray | slice


def by_label(labels: np.ndarray) -> Iterator[tuple[int, Rows]]:
    """Each distinct label, and the rows that have it."""
    if (labels == labels[0]).all():
        yield int(labels[0]), slice(None)
        return
    rows = labels.argsort(kind="stable")
    distinct, starts = np.unique(labels[rows], return_index=True)
    yield from zip(distinct.tolist(), np.split(rows, starts[1:]), strict=True)


def by_cycle(
    seed: np.ndarray, positions: np.ndarray, period: int
) -> Iterator[tuple[np.ndarray, Rows, np.ndarray]]:
    """For each cycle through the data: its key, the rows that lie in it, and their offsets."""
    first = int(positions.min()) // period
    offsets = positions - first * period
    if offsets.max() < period:
        yield random.fold(random.fold(seed, first), 0), slice(None), offsets
        return
    cycles, offsets = np.divmod(positions, period)
    for cycle, rows in by_label(cycles):
        yield random.fold(random.fold(seed, cycle), 0), rows, offsets[rows]


class EpochOrder:
    """Each sample once in every cycle, shuffled or not. The other orders build on it."""

    global_batch_size: int | None = None  # set only if the order depends on it

    def __init__(self, count: int, shuffle: bool) -> None:
        self.period = count  # the positions in a cycle, which is an epoch unless steps= is given
        self.shuffle = shuffle

    def indices(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        indices = np.empty_like(positions)
        for key, rows, offsets in by_cycle(seed, positions, self.period):
            indices[rows] = self._within_cycle(key, offsets)
        return indices

    def _within_cycle(self, key: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return permute(offsets, self.period, key) if self.shuffle else offsets

    def source_keys(self, seed: np.ndarray, positions: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The keys that decide the crops."""
        return keys

    def step_sizes(self, seed: np.ndarray, steps: np.ndarray) -> np.ndarray | None:
        """How many of each step's positions hold a sample. None where all do."""
        return None

    def repeats(self, world_size: int) -> int:
        return 0


class GroupedOrder(EpochOrder):
    """Each sample once, in batches of one group. Every step has all its positions, full or not."""

    global_batch_size: int

    def __init__(self, groups: np.ndarray, size: int, shuffle: bool, drop_last: bool) -> None:
        self.global_batch_size = size
        self._sorted = groups.argsort(kind="stable")
        # Each of these has one value for each group.
        self._counts = np.bincount(groups)
        self._starts = np.cumsum(self._counts) - self._counts
        self._steps = self._counts // size if drop_last else -(-self._counts // size)
        self._first_step = np.cumsum(self._steps) - self._steps
        self._used = np.minimum(self._counts, self._steps * size)
        super().__init__(int(self._steps.sum()) * size, shuffle)

    def _shuffle_steps(self, key: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return permute(steps, self.period // self.global_batch_size, key)

    def _shuffle_slots(self, key: np.ndarray, group: int, slots: np.ndarray) -> np.ndarray:
        return permute(slots, int(self._counts[group]), key)

    def _batches(self, key: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each step's group, and its start and size among that group's shuffled samples."""
        if self.shuffle:
            steps = self._shuffle_steps(key, steps)
        group = self._first_step.searchsorted(steps, "right") - 1
        number = steps - self._first_step[group]
        start = self._batch_start(group, number)
        return group, start, self._batch_start(group, number + 1) - start

    def _batch_start(self, group: np.ndarray, number: np.ndarray) -> np.ndarray:
        """A last batch under half full evens out with the one before it."""
        size = self.global_batch_size
        used = self._used[group]
        start = number * size
        evened = (number == self._steps[group] - 1) & (number > 0) & (2 * (used - start) < size)
        return np.where(evened, (start - size + used + 1) // 2, np.minimum(start, used))

    def _slots(self, key: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's group, and its place among that group's shuffled samples."""
        steps, within_step = np.divmod(offsets, self.global_batch_size)
        groups, start, size = self._batches(key, steps)
        return groups, start + within_step % size

    def _within_cycle(self, key: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        groups, slots = self._slots(key, offsets)
        if self.shuffle:
            for group, rows in by_label(groups):
                slots[rows] = self._shuffle_slots(random.fold(key, -1 - group), group, slots[rows])
        return self._sorted[self._starts[groups] + slots]

    def step_sizes(self, seed: np.ndarray, steps: np.ndarray) -> np.ndarray:
        sizes = np.empty_like(steps)
        for key, rows, offsets in by_cycle(seed, steps, self.period // self.global_batch_size):
            sizes[rows] = self._batches(key, offsets)[2]
        return sizes

    def repeats(self, world_size: int) -> int:
        return int(np.maximum(self._steps * world_size - self._used, 0).sum())


class WeightedOrder(EpochOrder):
    """Draws by weight, with replacement: a group, then a class of it, then a sample of that.

    A *stratum* is one class within one group. `size` is the global batch size, if there are groups.
    `order` lists the samples so that neighbours come together.
    """

    def __init__(
        self,
        weights: np.ndarray,
        classes: Any,
        groups: Any,
        mix: float,
        size: int | None,
        order: np.ndarray | None = None,
    ) -> None:
        whole_steps = -(-len(weights) // size) * size if size else len(weights)
        super().__init__(whole_steps, shuffle=True)
        self.global_batch_size = size
        self._mix = mix
        order = np.arange(len(weights)) if order is None else order
        by_stratum = order[np.lexsort((classes[order], groups[order]))]
        self._sorted = by_stratum[weights[by_stratum] > 0]
        self._totals = np.append(0, np.cumsum(weights[self._sorted]))
        new_group = np.append(True, np.diff(groups[self._sorted]) != 0)
        new_class = new_group | np.append(True, np.diff(classes[self._sorted]) != 0)
        self._strata = np.append(np.flatnonzero(new_class), len(self._sorted))
        self._first_stratum = np.append(np.flatnonzero(new_group[new_class]), len(self._strata) - 1)
        self._group_totals = self._totals[self._strata[self._first_stratum]]

    def indices(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        key = random.fold(seed, -2)
        firsts, ages = self._runs(positions)
        strata = self._draw_strata(key, firsts, self._draw_groups(key, firsts))
        start, stop = self._strata[strata], self._strata[strata + 1]
        fraction = random.fraction(random.fold(random.fold(key, 3), firsts))
        fraction = (fraction + ages / (stop - start)) % 1
        drawn = self._totals[start] + fraction * (self._totals[stop] - self._totals[start])
        return self._sorted[(self._totals.searchsorted(drawn, "right") - 1).clip(start, stop - 1)]

    def _runs(self, positions: np.ndarray) -> tuple[np.ndarray, Any]:
        """The first position of each one's run, and how many came before it. Here each is alone."""
        return positions, 0

    def _draw_groups(self, key: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """One group for each step, and other groups for the fraction `mix` of its positions."""
        size = self.global_batch_size
        totals = self._group_totals
        last = len(totals) - 2
        if size is None or last == 0:
            return np.zeros_like(positions)
        steps, slots = np.divmod(positions, size)
        drawn = random.fraction(random.fold(random.fold(key, 0), steps)) * totals[-1]
        groups = np.minimum(totals.searchsorted(drawn, "right") - 1, last)
        mixed_count = round(self._mix * size)
        mixed = np.flatnonzero(slots * mixed_count % size < mixed_count)  # spread over the ranks
        own_weight = np.diff(totals)[groups[mixed]]
        fraction = random.fraction(random.fold(random.fold(key, 1), positions[mixed]))
        drawn = fraction * (totals[-1] - own_weight)
        drawn += own_weight * (drawn >= totals[groups[mixed]])  # skip the step's own group
        groups[mixed] = np.minimum(totals.searchsorted(drawn, "right") - 1, last)
        return groups

    def _draw_strata(self, key: np.ndarray, positions: np.ndarray, groups: Any) -> np.ndarray:
        """Round-robin over a group's classes, in a new random order for each round."""
        strata = np.empty_like(positions)
        # With groups, the rounds restart at each step, so that its batch is balanced.
        slots = positions % self.global_batch_size if self.global_batch_size else positions
        for group, rows in by_label(groups):
            first, stop = self._first_stratum[group : group + 2]
            within_round = slots[rows] % (stop - first)
            round_starts, rounds = np.unique(positions[rows] - within_round, return_inverse=True)
            round_keys = random.fold(random.fold(key, 2), round_starts)
            shuffled = random.fold(round_keys[:, None], np.arange(stop - first)).argsort(axis=1)
            strata[rows] = first + shuffled[rounds, within_round]
        return strata
