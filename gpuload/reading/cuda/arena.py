"""The memory of a cache on a GPU, and which chunk lies where in it.

It is one allocation of exactly the budget, filled from the front. Nothing is evicted: for patches
drawn at random, keeping what came first hits as often as any other rule, and reads nothing twice.
It is used on the decode stream alone, so that stream's order protects it.
"""

import math
import operator
import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.common.options import format_bytes
from gpuload.formats.array import Array
from gpuload.runtime.device import Cuda, Stream
from gpuload.storage.files import FileChangedError

_STALE_FRACTION = 1 / 8  # a full cache starts afresh once replaced files take this much of it
Key = tuple[Hashable, Hashable]  # a chunk, and the version of its file


class Arena:
    """Hold `lock` from looking chunks up until those that were missing have been put in.

    Attributes:
        nbytes: How much of it is filled.
    """

    def __init__(self, budget: int, index: int | None) -> None:
        self.budget, self._index = budget, index
        self.lock = threading.RLock()
        self._gpu: Cuda | None = None
        self._numbers: dict[Hashable, int] = {}  # of the arrays
        self._data_nbytes = 0
        self.memory: Tensor | None = None
        self.generation = 0
        self._empty()

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (self.budget, self._index)

    @property
    def holds_all(self) -> bool:
        """Whether the budget would hold every array that it knows of, decoded."""
        return self._data_nbytes <= self.budget

    def expect(self, arrays: Iterable[tuple[Array, float]]) -> None:
        """Learn of arrays, each with the fraction of it that is used, until they are too many."""
        for array, fraction in arrays:
            self.number(array, fraction)
            if not self.holds_all:
                return

    def number(self, array: Array, fraction: float = 1.0) -> int:
        """The same for all objects that opened one array."""
        identity = (array.name, array.shape, array.dtype, array.chunks, array.layout)
        with self.lock:
            if identity not in self._numbers:
                held_all = self.holds_all
                self._numbers[identity] = len(self._numbers)
                self._data_nbytes += round(math.prod(array.shape) * array.dtype.itemsize * fraction)
                if held_all and not self.holds_all:  # from now on, compressed chunks go further
                    self._empty()
            return self._numbers[identity]

    def attach(self, gpu: Cuda, stream: Stream) -> Tensor:
        """The memory, which is taken from `gpu` at the first call."""
        own = self._gpu.device.index if self._gpu else self._index
        if own not in (None, gpu.device.index):
            raise ValueError(
                f"the cache is on cuda:{own}, but the read is to {gpu.device}: give each GPU a "
                "gl.Cache of its own"
            )
        if self.memory is None:
            try:
                with gpu.use(stream):
                    self.memory, self._gpu = gpu.empty((self.budget,), torch.uint8), gpu
            except torch.OutOfMemoryError as error:
                raise torch.OutOfMemoryError(
                    f"the cache's budget is {format_bytes(self.budget)}, but {gpu.device} has only "
                    f"{format_bytes(gpu.free_bytes())} free: give it less"
                ) from error
        return self.memory

    def find(self, keys: Sequence[Key]) -> np.ndarray:
        """Where each chunk begins, or -1."""
        return np.array(list(map(self._offsets.get, keys, [-1] * len(keys))), np.int64)

    def put(self, keys: Sequence[Key], offsets: np.ndarray, sizes: np.ndarray) -> None:
        """Note chunks that were written at the front of the free memory, in ascending order."""
        self._offsets.update(zip(keys, offsets.tolist(), strict=True))
        self._sizes.update(zip(map(operator.itemgetter(0), keys), sizes.tolist(), strict=True))
        self.nbytes = int(offsets[-1] + sizes[-1])

    def make_room(self, missing: Sequence[Key], nbytes: int) -> bool:
        """Start afresh if these do not fit, and replaced files are why. Returns whether it did."""
        if self.nbytes + nbytes <= self.budget:
            return False
        chunks = map(operator.itemgetter(0), missing)
        replaced = sum(map(self._sizes.pop, chunks, [0] * len(missing)))
        if not replaced:
            return False
        stale = self.nbytes - sum(self._sizes.values())
        if afresh := self.holds_all or stale >= _STALE_FRACTION * self.budget:
            self._empty()
        return afresh

    def clear(self) -> None:
        """Forget every chunk, and give the memory back."""
        with self.lock:
            self._empty()
            self.memory = self._gpu = None

    def _empty(self) -> None:
        self.generation += 1
        self._offsets: dict[Key, int] = {}
        self._sizes: dict[Hashable, int] = {}  # of the newest version of each chunk
        self.nbytes = 0


class Lease(NamedTuple):
    """The right to use the offsets that an arena has given, for as long as they hold."""

    arena: Arena
    generation: int
    file: int = -1  # the number that a plan has for the arena among its files

    def memory(self) -> Tensor:
        """Call it while launching. Whatever refills the arena is then queued after this use."""
        memory = self.arena.memory
        if self.generation != self.arena.generation or memory is None:
            raise FileChangedError("the cache on the GPU was emptied while it was being read")
        return memory
