"""A cache that is bounded in bytes, and safe across threads, `fork` and pickling."""

import collections
import itertools
import os
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

ENTRY_BYTES = 600  # what a key and its bookkeeping take


class Lru:
    """The least recently used entries go first. The newest stays, however large."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.clear()
        _ALL.add(self)

    def clear(self) -> None:
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int]]
        self._entries = collections.OrderedDict()
        self._lock = threading.Lock()
        self.nbytes = 0

    def get(self, key: Hashable) -> Any:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def get_all(self, keys: Sequence[Hashable]) -> list[Any]:
        """`get` for each key, with no Python call for each."""
        with self._lock:
            entries = list(map(self._entries.get, keys))
            collections.deque(map(self._entries.move_to_end, itertools.compress(keys, entries)), 0)
        return [entry and entry[0] for entry in entries]

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        self.put_all([(key, value, nbytes)])

    def put_all(self, items: Iterable[tuple[Hashable, Any, int]]) -> None:
        with self._lock:
            for key, value, nbytes in items:
                if key not in self._entries:
                    self._entries[key] = value, nbytes + ENTRY_BYTES
                    self.nbytes += nbytes + ENTRY_BYTES
            while self.nbytes > self.budget and len(self._entries) > 1:
                self.nbytes -= self._entries.popitem(last=False)[1][1]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.budget,)


_ALL: weakref.WeakSet[Lru] = weakref.WeakSet()


def _after_fork() -> None:
    for cache in _ALL:
        if cache._lock.locked():  # by a thread that the child does not have
            cache.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
