"""The memory of a cache on a GPU, and which decoded chunk lies where in it.

It is one allocation of exactly the budget, filled from the front. Nothing is evicted: for patches
drawn at random, keeping what came first hits as often as any other rule, and reads nothing twice.
It is used on the decode stream alone, so that stream's order protects it.
"""

import operator
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.common.options import format_bytes
from gpuload.formats.array import Array
from gpuload.runtime.device import Cuda, Stream
from gpuload.storage.files import FileChangedError

Key = tuple[Hashable, Hashable]  # a chunk, and the version of its file
_CHUNK = operator.itemgetter(0)


class Arena:
    """Hold `lock` from looking chunks up until those that were missing have been put in.

    Attributes:
        nbytes: How much of it is filled.
    """

    def __init__(self, budget: int, index: int | None) -> None:
        self.budget, self._index = budget, index
        self.lock = threading.Lock()
        self._gpu: Cuda | None = None
        self._numbers: dict[Hashable, int] = {}  # of the arrays
        self.memory: Tensor | None = None
        self.generation = 0
        self._empty()

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (self.budget, self._index)

    def number(self, array: Array) -> int:
        """The same for all objects that opened one array."""
        identity = (array.name, array.shape, array.encoding)
        return self._numbers.setdefault(identity, len(self._numbers))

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
                with gpu.use(stream), torch.inference_mode(False):  # training fills it too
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
        self._chunks.update(map(_CHUNK, keys))
        self.nbytes = int(offsets[-1] + sizes[-1])

    def make_room(self, missing: Sequence[Key], nbytes: int) -> bool:
        """Start afresh if these do not fit, and one replaces an older version. Says if it did."""
        if self.nbytes + nbytes <= self.budget or self._chunks.isdisjoint(map(_CHUNK, missing)):
            return False
        self._empty()
        return True

    def clear(self) -> None:
        """Forget every chunk, and give the memory back to the driver."""
        with self.lock:
            self._empty()
            gpu, self.memory, self._gpu = self._gpu, None, None
        if gpu is not None:
            gpu.empty_cache()

    def _empty(self) -> None:
        self.generation += 1
        self._offsets: dict[Key, int] = {}
        self._chunks: set[Hashable] = set()
        self.nbytes = 0


class Lease(NamedTuple):
    """The right to use the offsets that an arena has given, for as long as they hold."""

    arena: Arena
    generation: int
    offsets: np.ndarray  # for each chunk of a read: where it begins in the arena, or -1

    def memory(self) -> Tensor:
        """Call it while launching. Whatever refills the arena is then queued after this use."""
        memory = self.arena.memory
        if self.generation != self.arena.generation or memory is None:
            raise FileChangedError("the cache on the GPU was emptied while it was being read")
        return memory
