"""The order of an epoch, and each rank's share of it.

An epoch is a sequence of *positions* that all ranks agree on. A position alone decides its sample
and that sample's key, so neither depends on the batch size or the number of ranks.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuload import random
from gpuload.sampling.selections import InTurn

_BLOCK_SAMPLES = 1 << 14  # drawn at once, which spreads NumPy's fixed cost and stays in the cache
_SOURCE_KEYS, _TRANSFORM_KEYS = 0, 1


class Cursor(NamedTuple):
    epoch: int
    position: int


class Draw(NamedTuple):
    """One rank's part of one step."""

    indices: np.ndarray
    source_keys: np.ndarray
    transform_keys: np.ndarray | None
    after: Cursor  # where all ranks stand once they have had this step


@dataclass(frozen=True)
class Order:
    selection: InTurn
    length: int  # the positions in an epoch
    batch_size: int
    seed: int
    drop_last: bool
    rank: int
    world_size: int

    def steps(self, start: int = 0) -> int:
        """How many steps every rank takes from position `start` on."""
        left, width = self.length - start, self.batch_size * self.world_size
        return left // width if self.drop_last else -(-left // width)

    def _shortfall(self, start: int) -> int:
        return max(self.steps(start) * self.world_size - (self.length - start), 0)

    def repeats(self, start: int = 0) -> int:
        """How many samples must come twice, so that no rank has an empty batch."""
        return self._shortfall(start) + self.selection.repeats(self.world_size)

    def draws(self, start: Cursor, *, keyed: bool = False) -> Iterator[Draw]:
        """The rest of an epoch. Only if `keyed` are there keys for a transform."""
        count, done, block = self.steps(start.position), 0, 1
        while done < count:
            yield from self._block(start, np.arange(done, min(done + block, count) + 1), keyed)
            done += block
            block = max(min(4 * block, _BLOCK_SAMPLES // self.batch_size), 1)

    def _block(self, start: Cursor, numbers: np.ndarray, keyed: bool) -> Iterator[Draw]:
        """The steps from the first of `numbers` up to the last, counted from `start`."""
        seed, world, count = random.key_of(self.seed), self.world_size, self.steps(start.position)
        width, before = self.batch_size * world, start.epoch * self.length
        # A step is full unless that would leave a later one without a sample for each rank.
        end = self.length + self._shortfall(start.position)
        bounds = np.minimum(start.position + numbers * width, end - (count - numbers) * world)
        sizes = self.selection.sizes(seed, (before + bounds[:-1]) // width)
        each, extra = np.divmod(np.diff(bounds) if sizes is None else sizes.clip(world), world)
        first = bounds[:-1] + self.rank * each + np.minimum(self.rank, extra)
        counts = each + (self.rank < extra)
        ends = np.cumsum(counts)
        positions = np.repeat(first - ends + counts, counts) + np.arange(ends[-1])

        running = before + (positions % self.length if end > self.length else positions)
        indices = self.selection.pick(seed, running)
        keys = random.fold(random.fold(random.fold(seed, start.epoch), 1), positions)
        source_keys = self.selection.source_keys(seed, running, random.fold(keys, _SOURCE_KEYS))
        transform_keys = random.fold(keys, _TRANSFORM_KEYS) if keyed else None
        rows = itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))
        for own, number, high in zip(rows, numbers[1:].tolist(), bounds[1:].tolist(), strict=True):
            after = Cursor(start.epoch, high) if number < count else Cursor(start.epoch + 1, 0)
            own_keys = None if transform_keys is None else transform_keys[own]
            yield Draw(indices[own], source_keys[own], own_keys, after)
