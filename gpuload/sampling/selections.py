"""Which sample stands at each position of an endless run of epochs.

Each is a pure function of the seed's key and the position, and none costs more for a later one.
"""

from collections.abc import Iterator

import numpy as np

from gpuload import random
from gpuload.sampling.permutation import permute


def _each(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Each distinct label, and where it is."""
    if (labels == labels[0]).all():
        yield int(labels[0]), slice(None)
        return
    order = labels.argsort(kind="stable")
    distinct, heads = np.unique(labels[order], return_index=True)
    yield from zip(distinct.tolist(), np.split(order, heads[1:]), strict=True)


def _rounds(
    seed: np.ndarray, positions: np.ndarray, period: int
) -> Iterator[tuple[np.ndarray, np.ndarray | slice, np.ndarray]]:
    """For each time round: its key, which of `positions` lie in it, and where in it."""
    first = int(positions.min()) // period
    offsets = positions - first * period
    if offsets.max() < period:
        yield random.fold(random.fold(seed, first), 0), slice(None), offsets
        return
    rounds, offsets = np.divmod(positions, period)
    for number, rows in _each(rounds):
        yield random.fold(random.fold(seed, number), 0), rows, offsets[rows]


class InTurn:
    """Each sample once, and then each again.

    Attributes:
        period: The positions in an epoch, unless a sampler sets another number.
        width: The global batch size, if the order depends on it.
    """

    width: int | None = None

    def __init__(self, count: int, shuffle: bool) -> None:
        self.period, self._shuffle = count, shuffle

    def pick(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        indices = np.empty_like(positions)
        for key, rows, offsets in _rounds(seed, positions, self.period):
            indices[rows] = self._within_round(key, offsets)
        return indices

    def _within_round(self, key: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return permute(offsets, self.period, key) if self._shuffle else offsets

    def source_keys(self, seed: np.ndarray, positions: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The keys that decide the crops."""
        return keys

    def sizes(self, seed: np.ndarray, steps: np.ndarray) -> np.ndarray | None:
        """How many of each step's positions hold a sample. None where all do."""
        return None

    def repeats(self, world_size: int) -> int:
        return 0


class InRuns(InTurn):
    """Each sample once, in shuffled runs that share a chunk."""

    def __init__(self, count: int, run: int, chunk_ids: np.ndarray | None) -> None:
        super().__init__(count, True)
        self._run, self._order = run, None
        if chunk_ids is not None:
            mixed = random.fold(random.key_of(0), np.arange(count))
            self._order = np.lexsort((mixed, chunk_ids))
            self._bounds = np.append(np.unique(chunk_ids[self._order], return_index=True)[1], count)

    def _within_round(self, key: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        runs, within = np.divmod(offsets, self._run)
        whole = runs < self.period // self._run
        if whole.any():
            runs[whole] = permute(runs[whole], self.period // self._run, key)
        # Turning the sorted samples, and those of each chunk, gives each new company every time.
        turn, slots = random.below(random.fold(key, -1), self.period), runs * self._run + within
        if self._order is None:
            return (slots + turn) % self.period
        slots = (slots + turn - turn % self._run) % self.period
        chunk = self._bounds.searchsorted(slots, "right") - 1
        low, size = self._bounds[chunk], self._bounds[chunk + 1] - self._bounds[chunk]
        return self._order[
            low + (slots - low + random.below(random.fold(key, -2 - chunk), size)) % size
        ]

    def source_keys(self, seed: np.ndarray, positions: np.ndarray, keys: np.ndarray) -> np.ndarray:
        starts = positions - positions % self.period % self._run
        shared = random.fold(random.fold(seed, -1), starts)
        return random.leading(shared) | (keys ^ random.leading(keys))


class InGroups(InTurn):
    """Each sample once, in batches of one group. A step has `width` positions, full or not."""

    def __init__(self, groups: np.ndarray, width: int, shuffle: bool, drop_last: bool) -> None:
        self._order, self._counts = groups.argsort(kind="stable"), np.bincount(groups)
        self._steps = self._counts // width if drop_last else -(-self._counts // width)
        self._starts, self._first_step = (np.cumsum(n) - n for n in (self._counts, self._steps))
        self._used = np.minimum(self._counts, self._steps * width)
        super().__init__(int(self._steps.sum()) * width, shuffle)
        self.width = self._width = width

    def _batches(self, key: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each step's group, and its start and size among that group's shuffled samples."""
        steps = permute(steps, self.period // self._width, key) if self._shuffle else steps
        group = self._first_step.searchsorted(steps, "right") - 1
        number = steps - self._first_step[group]
        low, high = self._start(group, number), self._start(group, number + 1)
        return group, low, high - low

    def _start(self, group: np.ndarray, number: np.ndarray) -> np.ndarray:
        """A last batch under half full evens out with the one before it."""
        used, start = self._used[group], number * self._width
        evened = (
            (number == self._steps[group] - 1) & (number > 0) & (2 * (used - start) < self._width)
        )
        return np.where(evened, (start - self._width + used + 1) // 2, np.minimum(start, used))

    def _within_round(self, key: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        group, low, size = self._batches(key, offsets // self._width)
        slots = low + offsets % self._width % size
        for number, rows in _each(group) if self._shuffle else ():
            slots[rows] = permute(
                slots[rows], int(self._counts[number]), random.fold(key, -1 - number)
            )
        return self._order[self._starts[group] + slots]

    def sizes(self, seed: np.ndarray, steps: np.ndarray) -> np.ndarray:
        sizes = np.empty_like(steps)
        for key, rows, offsets in _rounds(seed, steps, self.period // self._width):
            sizes[rows] = self._batches(key, offsets)[2]
        return sizes

    def repeats(self, world_size: int) -> int:
        return int(np.maximum(self._steps * world_size - self._used, 0).sum())


class Drawn(InTurn):
    """Independent draws by weight. Classes take turns, in a fresh order each time round."""

    def __init__(
        self,
        weights: np.ndarray,
        classes: np.ndarray,
        groups: np.ndarray,
        mix: float,
        width: int | None,
    ) -> None:
        super().__init__(-(-len(weights) // (width or 1)) * (width or 1), True)  # whole steps
        self.width, self._mix = width, mix
        order = np.lexsort((classes, groups))
        self._order = order = order[weights[order] > 0]
        self._totals = np.append(0, np.cumsum(weights[order]))
        group, kind = groups[order], classes[order]
        new_group = np.append(True, group[1:] != group[:-1])
        new_class = new_group | np.append(True, kind[1:] != kind[:-1])
        self._strata = np.append(np.flatnonzero(new_class), len(order))
        self._first_stratum = np.append(np.flatnonzero(new_group[new_class]), len(self._strata) - 1)
        self._group_totals = self._totals[self._strata[self._first_stratum]]

    def _groups(self, key: np.ndarray, positions: np.ndarray) -> np.ndarray:
        totals, last = self._group_totals, len(self._group_totals) - 2
        if self.width is None or last == 0:
            return np.zeros_like(positions)
        steps, slots = np.divmod(positions, self.width)
        drawn = random.fraction(random.fold(random.fold(key, 0), steps)) * totals[-1]
        group = np.minimum(totals.searchsorted(drawn, "right") - 1, last)
        guests = round(self._mix * self.width)  # evenly spaced, so that each rank has its share
        rows = np.flatnonzero(slots * guests % self.width < guests)
        low, own = totals[group[rows]], np.diff(totals)[group[rows]]
        drawn = random.fraction(random.fold(random.fold(key, 1), positions[rows])) * (
            totals[-1] - own
        )
        group[rows] = np.minimum(
            totals.searchsorted(drawn + own * (drawn >= low), "right") - 1, last
        )
        return group

    def pick(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        key = random.fold(seed, -2)
        stratum = np.empty_like(positions)
        # Turns start again with each step of one group, so that its batch is balanced.
        slots = positions % self.width if self.width else positions
        for group, rows in _each(self._groups(key, positions)):
            first, after = self._first_stratum[group : group + 2]
            turn = slots[rows] % (after - first)
            starts, which = np.unique(positions[rows] - turn, return_inverse=True)
            lots = random.fold(
                random.fold(random.fold(key, 2), starts)[:, None], np.arange(after - first)
            )
            stratum[rows] = first + lots.argsort(axis=1)[which, turn]
        low, high = self._strata[stratum], self._strata[stratum + 1]
        share = random.fraction(random.fold(random.fold(key, 3), positions))
        drawn = self._totals[low] + share * (self._totals[high] - self._totals[low])
        return self._order[(self._totals.searchsorted(drawn, "right") - 1).clip(low, high - 1)]
