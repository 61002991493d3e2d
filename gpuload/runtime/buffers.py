"""Reusable host memory. Fresh pages cost more to touch than a decoder takes to fill them."""

import collections
import threading
import weakref

import numpy as np

from gpuload.common.segments import round_up
from gpuload.runtime.fork import after_fork

_ALIGNMENT = 64
_SMALLEST = 64 << 10


def size_class(nbytes: int) -> int:
    """Round a size up by at most a quarter, so that similar requests can share a buffer."""
    return round_up(nbytes, 1 << max(nbytes.bit_length() - 3, 0))


class BufferPool:
    """Lends buffers, and takes each back only when nothing refers to its memory any more."""

    def __init__(self, max_idle_bytes: int) -> None:
        self.max_idle_bytes = max_idle_bytes
        self.reset()

    def reset(self) -> None:
        self._idle: list[np.ndarray] = []
        self._returned: collections.deque[np.ndarray] = collections.deque()
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> np.ndarray:
        """Uninitialized uint8 memory."""
        if nbytes < _SMALLEST:
            return np.empty(nbytes, np.uint8)
        size = size_class(nbytes) + _ALIGNMENT
        with self._lock:
            self._collect()
            fits = (i for i in reversed(range(len(self._idle))) if len(self._idle[i]) == size)
            found = next(fits, None)
            memory = np.empty(size, np.uint8) if found is None else self._idle.pop(found)
        # Made from a memoryview, the lease becomes the base of every view and tensor taken from it.
        lease = np.frombuffer(memory.data, np.uint8, nbytes, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(lease, self._give_back, memory).atexit = False
        return lease

    def _give_back(self, memory: np.ndarray) -> None:
        self._returned.append(memory)
        # The garbage collector may call this in a thread that holds the lock already.
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
        excess = sum(map(len, self._idle)) - self.max_idle_bytes
        while excess > 0:
            excess -= len(self._idle.pop(0))


OUTPUTS = BufferPool(max_idle_bytes=1 << 30)
after_fork(OUTPUTS.reset)
