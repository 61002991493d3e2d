"""The order of an epoch, and each rank's share of it.

An epoch is a sequence of *positions* that all ranks agree on. A position alone decides its sample
and that sample's key, so neither depends on the batch size or the number of ranks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuload import random
from gpuload.sampling.permutation import permute


class Cursor(NamedTuple):
    epoch: int
    position: int


class Draw(NamedTuple):
    """One rank's part of one step."""

    indices: np.ndarray
    keys: np.ndarray
    after: Cursor  # where all ranks stand once they have had this step


@dataclass(frozen=True)
class Order:
    length: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    world_size: int

    def steps(self, start: int = 0) -> int:
        """How many steps every rank takes from position `start` on."""
        left, width = self.length - start, self.batch_size * self.world_size
        return left // width if self.drop_last else -(-left // width)

    def repeats(self, start: int = 0) -> int:
        """How many samples must come twice, so that no rank has an empty batch."""
        return max(self.steps(start) * self.world_size - (self.length - start), 0)

    def draws(self, start: Cursor) -> Iterator[Draw]:
        epoch_key = random.fold(random.key_of(self.seed), start.epoch)
        order_key, sample_key = random.fold(epoch_key, 0), random.fold(epoch_key, 1)
        count, low = self.steps(start.position), start.position
        end = self.length + self.repeats(start.position)
        for later in reversed(range(count)):
            # A step is full unless that would leave a later one without a sample for each rank.
            high = min(low + self.batch_size * self.world_size, end - later * self.world_size)
            each, extra = divmod(high - low, self.world_size)
            first = low + self.rank * each + min(self.rank, extra)
            positions = np.arange(first, first + each + (self.rank < extra))
            indices = positions % self.length
            if self.shuffle:
                indices = permute(indices, self.length, order_key)
            after = Cursor(start.epoch, high) if later else Cursor(start.epoch + 1, 0)
            yield Draw(indices, random.fold(sample_key, positions), after)
            low = high
