"""Cut an epoch into steps, and each step into one batch for each rank.

An epoch is a sequence of *positions* that all ranks agree on. A position alone decides its sample
and that sample's key, so neither depends on the batch size or the number of ranks.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuload import random
from gpuload.sampling.orders import EpochOrder

_BLOCK_SAMPLES = 1 << 14  # computed at once, to spread NumPy's fixed cost and stay in the cache
_SOURCE_KEYS, _TRANSFORM_KEYS = 0, 1


class Cursor(NamedTuple):
    epoch: int
    position: int


class BatchSpec(NamedTuple):
    """The samples that one rank loads for one step."""

    indices: np.ndarray
    source_keys: np.ndarray
    transform_keys: np.ndarray | None
    after: Cursor  # where all ranks stand once they have had this step


@dataclass(frozen=True)
class RankOrder:
    global_order: EpochOrder
    length: int  # the positions in an epoch
    batch_size: int
    seed: int
    drop_last: bool
    rank: int
    world_size: int
    resumed: tuple[int, EpochOrder] | None = None  # an epoch that keeps a saved state's open runs

    def order_in(self, epoch: int) -> EpochOrder:
        return self.resumed[1] if self.resumed and self.resumed[0] == epoch else self.global_order

    def steps(self, start: int = 0) -> int:
        """How many steps every rank takes from position `start` on."""
        full, rest = divmod(self.length - start, self.batch_size * self.world_size)
        return full + 1 if rest and not self.drop_last else full

    def _shortfall(self, start: int) -> int:
        return max(self.steps(start) * self.world_size - (self.length - start), 0)

    def repeats(self, start: int = 0) -> int:
        """How many samples must come twice, so that no rank has an empty batch."""
        return self._shortfall(start) + self.global_order.repeats(self.world_size)

    def check_repeats(self, start: int = 0) -> None:
        """An order that is not shuffled may be for a metric, where no sample may count twice."""
        if self.global_order.shuffle or not (repeats := self.repeats(start)):
            return
        if start:
            remedy = "Resume with the state's batch size and ranks, or call set_epoch"
        else:
            remedy = (
                "Pass world_size=1 to give a rank every sample, drop_last=True to leave out the "
                "last few, or shuffle=True for training"
            )
        if self._shortfall(start) and self.length - start > self.world_size:
            remedy += ". A batch_size of 2 or more needs no repeats"
        raise ValueError(
            f"{repeats} samples would count twice, since each of {self.world_size} ranks needs a "
            f"sample at every step. {remedy}"
        )

    def specs(self, start: Cursor, *, keyed: bool = False) -> Iterator[BatchSpec]:
        """The rest of an epoch. Only if `keyed` are there keys for a transform."""
        count = self.steps(start.position)
        done = 0
        block = 1  # it grows, so that the first batch comes soon
        while done < count:
            yield from self._block(start, np.arange(done, min(done + block, count) + 1), keyed)
            done += block
            block = max(min(4 * block, _BLOCK_SAMPLES // self.batch_size), 1)

    def _block(self, start: Cursor, steps: np.ndarray, keyed: bool) -> Iterator[BatchSpec]:
        """All of `steps` but the last. They are counted from `start`."""
        seed = random.key_of(self.seed)
        # A step is full unless that would leave a later one without a sample for each rank.
        end = self.length + self._shortfall(start.position)
        latest = end - (self.steps(start.position) - steps) * self.world_size
        bounds = np.minimum(start.position + steps * self.batch_size * self.world_size, latest)
        positions, ends = self._own_positions(seed, start.epoch, bounds)

        wrapped = positions % self.length if end > self.length else positions
        absolute = start.epoch * self.length + wrapped
        order = self.order_in(start.epoch)
        indices = order.indices(seed, absolute)
        keys = random.fold(random.fold(random.fold(seed, start.epoch), 1), positions)
        source_keys = order.source_keys(seed, absolute, random.fold(keys, _SOURCE_KEYS))
        transform_keys = random.fold(keys, _TRANSFORM_KEYS) if keyed else None

        cursors = [Cursor(start.epoch, position) for position in bounds[1:].tolist()]
        if steps[-1] == self.steps(start.position):
            cursors[-1] = Cursor(start.epoch + 1, 0)
        batches = itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))
        for rows, after in zip(batches, cursors, strict=True):
            own_keys = None if transform_keys is None else transform_keys[rows]
            yield BatchSpec(indices[rows], source_keys[rows], own_keys, after)

    def _own_positions(
        self, seed: np.ndarray, epoch: int, bounds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """This rank's positions in the steps between `bounds`, and where each batch ends."""
        world = self.world_size
        steps = (epoch * self.length + bounds[:-1]) // (self.batch_size * world)
        sizes = self.order_in(epoch).step_sizes(seed, steps)
        each, extra = np.divmod(np.diff(bounds) if sizes is None else sizes.clip(world), world)
        first = bounds[:-1] + self.rank * each + np.minimum(self.rank, extra)
        counts = each + (self.rank < extra)
        ends = np.cumsum(counts)
        return np.repeat(first - ends + counts, counts) + np.arange(ends[-1]), ends
