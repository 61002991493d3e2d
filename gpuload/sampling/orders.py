"""Which sample stands at each position of an endless run of epochs.

Each order is a pure function of the seed's key and the position, so a late position costs no more.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuload import random
from gpuload.sampling.permutation import permute

Rows = np.ndarray | slice


def _by_label(labels: np.ndarray) -> Iterator[tuple[int, Rows]]:
    """Each distinct label, and the rows that have it."""
    if (labels == labels[0]).all():
        yield int(labels[0]), slice(None)
        return
    rows = labels.argsort(kind="stable")
    distinct, starts = np.unique(labels[rows], return_index=True)
    yield from zip(distinct.tolist(), np.split(rows, starts[1:]), strict=True)


def _by_cycle(
    seed: np.ndarray, positions: np.ndarray, period: int
) -> Iterator[tuple[np.ndarray, Rows, np.ndarray]]:
    """For each cycle through the data: its key, the rows that lie in it, and their offsets."""
    first = int(positions.min()) // period
    offsets = positions - first * period
    if offsets.max() < period:
        yield random.fold(random.fold(seed, first), 0), slice(None), offsets
        return
    cycles, offsets = np.divmod(positions, period)
    for cycle, rows in _by_label(cycles):
        yield random.fold(random.fold(seed, cycle), 0), rows, offsets[rows]


class EpochOrder:
    """Each sample once in every cycle, shuffled or not. The other orders build on it."""

    global_batch_size: int | None = None  # set only if the order depends on it

    def __init__(self, count: int, shuffle: bool) -> None:
        self.period = count  # the positions in a cycle, which is an epoch unless steps= is given
        self.shuffle = shuffle

    def indices(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        indices = np.empty_like(positions)
        for key, rows, offsets in _by_cycle(seed, positions, self.period):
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


class LocalShuffle(EpochOrder):
    """Each sample once, in shuffled runs of samples that lie in one chunk."""

    def __init__(self, count: int, run_length: int, chunk_ids: np.ndarray | None) -> None:
        super().__init__(count, shuffle=True)
        self._run_length = run_length
        self._sorted = None  # the samples by chunk; None if they lie in that order already
        if chunk_ids is not None:
            tie_breaks = random.fold(random.key_of(0), np.arange(count))
            self._sorted = np.lexsort((tie_breaks, chunk_ids))
            _, chunk_starts = np.unique(chunk_ids[self._sorted], return_index=True)
            self._bounds = np.append(chunk_starts, count)

    def _within_cycle(self, key: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        runs, within_run = np.divmod(offsets, self._run_length)
        full_runs = self.period // self._run_length
        if (in_full_run := runs < full_runs).any():
            runs[in_full_run] = permute(runs[in_full_run], full_runs, key)
        slots = runs * self._run_length + within_run
        # Rotate the chunk-sorted order, and the order within each chunk, by random offsets, so
        # that runs group different samples in each epoch.
        rotation = random.below(random.fold(key, -1), self.period)
        if self._sorted is None:
            return (slots + rotation) % self.period
        slots = (slots + rotation - rotation % self._run_length) % self.period
        chunk = self._bounds.searchsorted(slots, "right") - 1
        start = self._bounds[chunk]
        size = self._bounds[chunk + 1] - start
        chunk_rotation = random.below(random.fold(key, -2 - chunk), size)
        return self._sorted[start + (slots - start + chunk_rotation) % size]

    def source_keys(self, seed: np.ndarray, positions: np.ndarray, keys: np.ndarray) -> np.ndarray:
        run_starts = positions - positions % self.period % self._run_length
        run_keys = random.fold(random.fold(seed, -1), run_starts)
        return random.leading(run_keys) | (keys ^ random.leading(keys))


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

    def _batches(self, key: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each step's group, and its start and size among that group's shuffled samples."""
        if self.shuffle:
            steps = permute(steps, self.period // self.global_batch_size, key)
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

    def _within_cycle(self, key: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        steps, within_step = np.divmod(offsets, self.global_batch_size)
        groups, start, size = self._batches(key, steps)
        slots = start + within_step % size
        if self.shuffle:
            for group, rows in _by_label(groups):
                group_key = random.fold(key, -1 - group)
                slots[rows] = permute(slots[rows], int(self._counts[group]), group_key)
        return self._sorted[self._starts[groups] + slots]

    def step_sizes(self, seed: np.ndarray, steps: np.ndarray) -> np.ndarray:
        sizes = np.empty_like(steps)
        for key, rows, offsets in _by_cycle(seed, steps, self.period // self.global_batch_size):
            sizes[rows] = self._batches(key, offsets)[2]
        return sizes

    def repeats(self, world_size: int) -> int:
        return int(np.maximum(self._steps * world_size - self._used, 0).sum())


class WeightedOrder(EpochOrder):
    """Draws by weight, with replacement: a group, then a class of it, then a sample of that.

    A *stratum* is one class within one group. `size` is the global batch size, if there are groups.
    """

    def __init__(
        self, weights: np.ndarray, classes: Any, groups: Any, mix: float, size: int | None
    ) -> None:
        whole_steps = -(-len(weights) // size) * size if size else len(weights)
        super().__init__(whole_steps, shuffle=True)
        self.global_batch_size = size
        self._mix = mix
        by_stratum = np.lexsort((classes, groups))
        self._sorted = by_stratum[weights[by_stratum] > 0]
        self._totals = np.append(0, np.cumsum(weights[self._sorted]))
        new_group = np.append(True, np.diff(groups[self._sorted]) != 0)
        new_class = new_group | np.append(True, np.diff(classes[self._sorted]) != 0)
        self._strata = np.append(np.flatnonzero(new_class), len(self._sorted))
        self._first_stratum = np.append(np.flatnonzero(new_group[new_class]), len(self._strata) - 1)
        self._group_totals = self._totals[self._strata[self._first_stratum]]

    def indices(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        key = random.fold(seed, -2)
        strata = self._draw_strata(key, positions, self._draw_groups(key, positions))
        start, stop = self._strata[strata], self._strata[strata + 1]
        fraction = random.fraction(random.fold(random.fold(key, 3), positions))
        drawn = self._totals[start] + fraction * (self._totals[stop] - self._totals[start])
        return self._sorted[(self._totals.searchsorted(drawn, "right") - 1).clip(start, stop - 1)]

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
        for group, rows in _by_label(groups):
            first, stop = self._first_stratum[group : group + 2]
            within_round = slots[rows] % (stop - first)
            round_starts, rounds = np.unique(positions[rows] - within_round, return_inverse=True)
            round_keys = random.fold(random.fold(key, 2), round_starts)
            shuffled = random.fold(round_keys[:, None], np.arange(stop - first)).argsort(axis=1)
            strata[rows] = first + shuffled[rounds, within_round]
        return strata
