"""A cache that is bounded in bytes, and safe across threads, `fork` and pickling."""

import collections
import itertools
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from gpuload.runtime.fork import after_fork

ENTRY_BYTES = 600  # what a key and its bookkeeping take


class Lru:
    """The least recently used items are evicted first. The newest stays, however large."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._reset()
        _ALL.add(self)

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self.nbytes = 0

    def _reset(self) -> None:
        self._items = collections.OrderedDict[Hashable, tuple[Any, int]]()  # value, bytes
        self._lock = threading.Lock()
        self.nbytes = 0

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (item := self._items.get(key)) is None:
                return None
            self._items.move_to_end(key)
            return item[0]

    def get_all(self, keys: Sequence[Hashable]) -> list[Any]:
        """`get` for each key, with no Python call for each."""
        with self._lock:
            found = list(map(self._items.get, keys))
            hits = itertools.compress(keys, found)
            collections.deque(map(self._items.move_to_end, hits), maxlen=0)  # runs the map
        return [item and item[0] for item in found]

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self.nbytes -= self._items.pop(key, (None, 0))[1]

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        self.put_all([(key, value, nbytes)])

    def put_all(self, items: Iterable[tuple[Hashable, Any, int]]) -> None:
        with self._lock:
            for key, value, nbytes in items:
                if key not in self._items:
                    self._items[key] = value, nbytes + ENTRY_BYTES
                    self.nbytes += nbytes + ENTRY_BYTES
            while self.nbytes > self.budget and len(self._items) > 1:
                _, (_, evicted_bytes) = self._items.popitem(last=False)
                self.nbytes -= evicted_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.budget,)


_ALL: weakref.WeakSet[Lru] = weakref.WeakSet()


@after_fork
def _clear_locked_caches() -> None:
    for cache in _ALL:
        if cache._lock.locked():  # by a thread that the child does not have
            cache._reset()
