"""The orders of `gl.sampler(local=)`: many runs are open at once, and each batch takes from many.

A *run* is a few samples that lie in one chunk. A *lane* is a row of runs, one after the other.
The positions go round the lanes, so a batch has one sample from each of its lanes. There is a whole
number of lanes for each place in a step, so a lane always serves the same rank.
"""

import copy
from typing import Any, NamedTuple, Self

import numpy as np

from gpuload import random
from gpuload.common.segments import round_up, starts
from gpuload.sampling.orders import (
    EpochOrder,
    GroupedOrder,
    WeightedOrder,
    by_cycle,
    by_label,
)
from gpuload.sampling.permutation import permute

OPEN_STEPS = 4  # a run comes back after this many steps, so that neighbouring batches differ
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly, however many of them one takes


class Lanes(NamedTuple):
    run_length: int
    batch_size: int  # over all ranks
    steps: int  # whose batches have different lanes

    @property
    def total(self) -> int:
        return self.batch_size * self.steps

    def phases(self) -> np.ndarray:
        """How far into its first run each lane starts. Runs then open one by one, not together."""
        return (np.arange(self.total) * _GOLDEN_RATIO % 1 * self.run_length).astype(np.int64)

    def untangle(self, offsets: np.ndarray, length: int) -> np.ndarray:
        """Where these positions lie if all the lanes, of `length` together, are laid end to end."""
        lanes = np.arange(self.total)
        lengths = length // self.total + (lanes < length % self.total)
        # Two neighbours may share a run, so they belong to one rank, and to different steps.
        in_line = lanes.reshape(self.steps, self.batch_size).T.ravel()
        first = np.empty_like(lengths)
        first[in_line] = starts(lengths[in_line])
        shifts = (self.phases() - first) % self.run_length
        turn, lane = np.divmod(offsets, self.total)
        return first[lane] + (turn + shifts[lane]) % lengths[lane]


class LocalOrder(EpochOrder):
    """What the three orders have in common. Samples of one run share their keys' leading bits."""

    lanes: Lanes

    def with_open_runs(self, count: int) -> Self:
        """The order of a saved state, which another batch size or an older release may have."""
        steps = 1 if count == 1 else OPEN_STEPS
        if count < 1 or count % steps:
            raise ValueError(f"the state's open_runs={count} is not 1, or a multiple of {steps}")
        other = copy.copy(self)
        other.lanes = Lanes(self.lanes.run_length, count // steps, steps)
        return other

    def source_keys(self, seed: np.ndarray, positions: np.ndarray, keys: np.ndarray) -> np.ndarray:
        return random.leading(self._run_keys(seed, positions)) | (keys ^ random.leading(keys))

    def _run_keys(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        raise NotImplementedError


def _by_chunk(chunk_ids: np.ndarray) -> np.ndarray:
    """The samples, sorted by chunk, and in no particular order within it."""
    tie_breaks = random.fold(random.key_of(0), np.arange(len(chunk_ids)))
    return np.lexsort((tie_breaks, chunk_ids))


class LocalShuffle(LocalOrder):
    """Each sample once, in shuffled runs of samples that lie in one chunk."""

    def __init__(self, count: int, lanes: Lanes, chunk_ids: np.ndarray | None = None) -> None:
        super().__init__(count, shuffle=True)
        self.lanes = lanes
        self._sorted = None  # the samples by chunk; None if they lie in that order already
        if chunk_ids is not None:
            self._sorted = _by_chunk(chunk_ids)
            _, chunk_starts = np.unique(chunk_ids[self._sorted], return_index=True)
            self._bounds = np.append(chunk_starts, count)

    def _within_cycle(self, key: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        run_length = self.lanes.run_length
        runs, within_run = np.divmod(self.lanes.untangle(offsets, self.period), run_length)
        full_runs = self.period // run_length
        if (in_full_run := runs < full_runs).any():
            runs[in_full_run] = permute(runs[in_full_run], full_runs, key)
        slots = runs * run_length + within_run
        # Rotate the chunk-sorted order, and the order within each chunk, by random offsets, so
        # that runs group different samples in each epoch.
        rotation = random.below(random.fold(key, -1), self.period)
        if self._sorted is None:
            return (slots + rotation) % self.period
        slots = (slots + rotation - rotation % run_length) % self.period
        chunk = self._bounds.searchsorted(slots, "right") - 1
        start = self._bounds[chunk]
        size = self._bounds[chunk + 1] - start
        chunk_rotation = random.below(random.fold(key, -2 - chunk), size)
        return self._sorted[start + (slots - start + chunk_rotation) % size]

    def _run_keys(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        offsets = positions % self.period
        slots = self.lanes.untangle(offsets, self.period)
        run_starts = positions - offsets + slots - slots % self.lanes.run_length
        return random.fold(random.fold(seed, -1), run_starts)


class LocalGroups(LocalOrder, GroupedOrder):
    """Each sample once, in batches of one group. The steps come in runs, and so do the samples."""

    def __init__(
        self, groups: np.ndarray, drop_last: bool, lanes: Lanes, chunk_ids: np.ndarray | None
    ) -> None:
        GroupedOrder.__init__(self, groups, lanes.batch_size, True, drop_last)
        self.lanes = lanes
        if chunk_ids is not None:
            by_chunk = _by_chunk(chunk_ids)
            self._sorted = by_chunk[groups[by_chunk].argsort(kind="stable")]

    def _shuffle_steps(self, key: np.ndarray, steps: np.ndarray) -> np.ndarray:
        count = self.period // self.global_batch_size
        return LocalShuffle(count, self.lanes._replace(batch_size=1))._within_cycle(key, steps)

    def _in_group(self, group: int) -> LocalShuffle:
        return LocalShuffle(int(self._counts[group]), self.lanes._replace(steps=1))

    def _shuffle_slots(self, key: np.ndarray, group: int, slots: np.ndarray) -> np.ndarray:
        return self._in_group(group)._within_cycle(key, slots)

    def _run_keys(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        run_keys = np.empty_like(positions)
        for key, in_cycle, offsets in by_cycle(seed, positions, self.period):
            groups, slots = self._slots(key, offsets)
            for group, rows in by_label(groups):
                slots[rows] = self._in_group(group)._run_keys(random.fold(key, group), slots[rows])
            run_keys[in_cycle] = slots
        return run_keys


class LocalDraws(LocalOrder, WeightedOrder):
    """Draws by weight. A run starts with a plain draw, and goes on through that one's neighbours.

    A uniform draw stays uniform when it is moved round a circle, so no sample's chance changes.
    If `restarts`, the lanes begin anew with each epoch, which need not end with a whole step.
    """

    def __init__(
        self, *draws: Any, lanes: Lanes, chunk_ids: np.ndarray | None, restarts: bool
    ) -> None:
        by_chunk = None if chunk_ids is None else _by_chunk(chunk_ids)
        WeightedOrder.__init__(self, *draws, order=by_chunk)  # type: ignore[misc]
        self.lanes = lanes
        self._restarts = restarts

    def _runs(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        run_length, batch_size, steps = self.lanes
        offsets = positions
        if self._restarts:  # each epoch starts with a whole step, so that its batches are balanced
            epochs, offsets = np.divmod(positions, self.period)
            positions = epochs * round_up(self.period, batch_size) + offsets
        turn, lane = np.divmod(offsets, self.lanes.total)
        if len(self._strata) > 2:  # a batch keeps its group and its balance, so it opens as one
            phases = lane // batch_size * run_length // steps
        else:
            phases = self.lanes.phases()[lane]
        ages = np.minimum((turn + phases) % run_length, turn)
        return positions - ages * self.lanes.total, ages

    def _run_keys(self, seed: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return random.fold(random.fold(seed, -1), self._runs(positions)[0])
