"""What a loader asks of a source."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuload import random
from gpuload.reading.reader import Reader


class Source:
    """A numbered collection of samples that loads a whole batch at a time."""

    def __len__(self) -> int:
        raise NotImplementedError

    def load(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> dict[str, Any]:
        """The batch of these samples, as a pure function of their numbers and keys.

        What `reader` read is on its device already. The loader uploads anything else.
        """
        raise NotImplementedError

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One sample on the CPU, for a look at the data. It is the same at every call."""
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"sample {number} is out of range: there are {len(self)}")
        indices = np.array([number % len(self)])
        batch = self.load(indices, random.fold(random.key_of(0), indices), Reader(None))
        return {name: value[0] for name, value in batch.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))
