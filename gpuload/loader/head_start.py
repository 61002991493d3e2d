"""Load the next epoch's first batch while the last ones of this epoch are in use."""

import threading
from collections.abc import Callable, Iterator

import numpy as np

from gpuload.loader.stages import Item
from gpuload.prefetcher import Prefetching
from gpuload.runtime import threads
from gpuload.sampling.order import Draw


class HeadStart:
    """At most one batch. Its thread ends once that is loaded, so nothing runs between epochs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: tuple[Draw, Prefetching] | None = None

    def begin(self, draw: Draw, start: Callable[[Iterator[Draw]], Prefetching]) -> None:
        with self._lock:
            threads.check_stop()  # a pass that was closed must leave nothing behind
            self._held, old = (draw, start(iter([draw]))), self._held
        if old is not None:
            old[1].close()

    def take(self, draw: Draw) -> Item | None:
        """The batch, if it is this one and has loaded. Any other is dropped, and so is an error."""
        with self._lock:
            held, self._held = self._held, None
        if held is None:
            return None
        try:
            wanted = all(map(np.array_equal, draw, held[0]))  # type: ignore[arg-type]
            if not wanted:
                held[1].close()
            threads.wait_for(*held[1].threads)  # a source may not be safe for two threads at once
            return next(held[1]) if wanted else None
        except Exception:
            return None
        finally:
            held[1].close()

    def wait(self) -> None:
        """Until no batch is loading. It stays for the pass that it is meant for."""
        if (held := self._held) is not None:
            threads.wait_for(*held[1].threads)

    def close(self) -> None:
        with self._lock:
            held, self._held = self._held, None
        if held is not None:
            held[1].close()
