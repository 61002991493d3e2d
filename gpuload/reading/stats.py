"""What a reader has done, for `loader.explain()`."""

import collections
import threading
from typing import Any

from gpuload.reading.cuda.executor import Cost
from gpuload.reading.routes import Route


class ReadStats:
    """The threads of several batches add to it at once. Its names are those of `Report`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._routes: dict[str, Route] = {}  # each with its latest reason
        self._reads: collections.Counter[str] = collections.Counter()
        self._peaks: dict[str, int] = {}
        self.sums: dict[str, Any] = collections.Counter()

    def add(self, route: Route | None = None, cost: Cost | None = None, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self.sums[name] += amount
            if route is not None:
                self._routes[route.name] = route
                self._reads[route.name] += 1
            if cost is not None:
                self.sums.update(gpu_seconds=cost.seconds, gpu_waves=cost.waves)
        if cost is not None:
            self.note_peak(one_wave_bytes=cost.one_wave_nbytes)

    def note_peak(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._peaks[name] = max(self._peaks.get(name, 0), amount)

    def totals(self) -> dict[str, Any]:
        with self._lock:
            return {
                **self.sums,
                "routes": list(self._routes.values()),
                "route_reads": dict(self._reads),
                **self._peaks,
            }
