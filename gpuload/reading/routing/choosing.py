"""`route="auto"`: give each read to the route that delays the loop least.

All routes give the same bytes. The host costs the loop nothing for as long as it keeps ahead. A GPU
route always costs it the time of its kernels. Forecasts start from `speeds.py`, and are corrected
by what each read of the same kind has really taken.
"""

import collections
import contextlib
import math
import statistics
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from gpuload.formats.array import Array
from gpuload.reading.routing import speeds
from gpuload.reading.routing.speeds import Cost, Work
from gpuload.runtime import turns
from gpuload.runtime.cores import thread_count

_SAMPLES = 5
# A route that has run never, or once, is taken to be this much faster than its forecast. So it gets
# a trial if it might win, and none if it cannot.
_OPTIMISM = (3.0, 1.5)
# Conditions change, as when the page cache fills. So an idle route is measured again after this
# many times as long as its last read took, and at least this many reads. Both double each time.
_RETRY_FACTOR, _RETRY_READS = 50, 32


def _latest_few() -> collections.deque[float]:
    return collections.deque(maxlen=_SAMPLES)


@dataclass
class _History:
    """One route's latest reads of one kind: the time each took, divided by the time expected."""

    cpu_ratios: collections.deque[float] = field(default_factory=_latest_few)
    gpu_ratios: collections.deque[float] = field(default_factory=_latest_few)
    started: int = 0
    retries: int = 0
    stale_at: float = math.inf
    stale_after_reads: int = 0

    @property
    def on_trial(self) -> bool:
        return self.started > 0 and not self.cpu_ratios

    def add(self, cost: Cost, expected: Cost, reads: int) -> None:
        self.cpu_ratios.append(cost.cpu_seconds / expected.cpu_seconds)
        self.gpu_ratios.append(expected.gpu_seconds and cost.gpu_seconds / expected.gpu_seconds)
        seconds = cost.cpu_seconds + cost.gpu_seconds
        self.stale_at = time.perf_counter() + seconds * (_RETRY_FACTOR << self.retries)
        self.stale_after_reads = reads + (_RETRY_READS << self.retries)

    def corrected(self, expected: Cost) -> Cost:
        finished = len(self.cpu_ratios)
        untried = finished < len(_OPTIMISM) and self.started == finished
        optimism = _OPTIMISM[finished] if untried else 1.0
        cpu_seconds = expected.cpu_seconds * statistics.median_low(self.cpu_ratios or [1])
        gpu_seconds = expected.gpu_seconds * statistics.median_low(self.gpu_ratios or [1])
        return Cost(cpu_seconds / optimism, gpu_seconds / optimism, expected.waves)


@dataclass(eq=False)
class Choice:
    """A read that is under way. Set `cost` when it has succeeded."""

    route: str
    reason: str
    delay: float = 0.0  # seconds that it should cost the loop
    ready_at: float = 0.0
    remark: str = ""  # on what stands in the way of a better route
    cost: Cost | None = None


class Chooser:
    """Shared by every reader of one GPU."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._histories: dict[Hashable, dict[str, _History]] = {}
        self._reads: collections.Counter[Hashable] = collections.Counter()
        self._latest: dict[Hashable, Choice] = {}
        self._running: list[Choice] = []

    def usual(self, arrays: Sequence[Array], routes: Sequence[str], budget: int) -> tuple[str, str]:
        """The route of the latest read of such arrays, or else of the first. Also gives why."""
        latest = self._latest.get(_layouts(arrays))
        if latest is not None and latest.route in routes:
            return latest.route, latest.reason
        return _first_guess(arrays, routes, budget)

    @contextlib.contextmanager
    def choose(
        self, arrays: Sequence[Array], routes: Sequence[str], work: Work, budget: int
    ) -> Iterator[Choice]:
        """`routes` are those that can run, with the preferred one first."""
        threads = thread_count()
        layouts = _layouts(arrays)
        pace = turns.pace()
        on_host, on_gpu = speeds.on_host(work, threads), speeds.on_gpu(work, threads, budget)
        expected = {route: on_host if route == "host" else on_gpu for route in routes}
        kind = (layouts, int(work.decoded).bit_length() // 2)
        with self._lock:
            histories = self._count(kind, routes)
            options = {
                route: self._forecast(
                    route, histories[route].corrected(expected[route]), work, pace
                )
                for route in routes
            }
            if any(history.cpu_ratios for history in histories.values()):
                # A trial is one read: the next waits for its result.
                choice = min(options.values(), key=lambda o: (histories[o.route].on_trial, o.delay))
            else:
                route, reason = _first_guess(arrays, routes, budget)
                choice = options[route]
                choice.reason = reason
            history = histories[choice.route]
            history.started += 1
            # Optimism may have chosen it, but the batches behind it need the plain forecast.
            plain = history.corrected(expected[choice.route])
            choice.ready_at = self._forecast(choice.route, plain, work, pace).ready_at
            self._latest[layouts] = choice
            self._running.append(choice)
        turns.forecast(choice.ready_at)
        try:
            yield choice
        finally:
            with self._lock:
                self._running.remove(choice)
                if choice.cost is None:
                    history.started -= 1
                else:
                    history.add(choice.cost, expected[choice.route], self._reads[kind])

    def _count(self, kind: Hashable, routes: Sequence[str]) -> dict[str, _History]:
        """Count a read, and give the histories for its kind, with the stale ones emptied."""
        histories = self._histories.setdefault(kind, {})
        self._reads[kind] += 1
        for route in routes:
            history = histories.setdefault(route, _History())
            if (
                time.perf_counter() > history.stale_at
                and self._reads[kind] > history.stale_after_reads
            ):
                histories[route] = _History(retries=history.retries + 1)
        return histories

    def _forecast(self, route: str, cost: Cost, work: Work, pace: turns.Pace) -> Choice:
        now = time.perf_counter()
        alike = [c.ready_at for c in self._running if (c.route == "host") == (route == "host")]
        free_at = max([now, *alike])
        if route == "host":
            ready_at = (
                max(pace.room_at, free_at) + cost.cpu_seconds + work.delivered / speeds.UPLOADS
            )
            delay = max(ready_at - pace.due, 0.0)
            reason = "it delays the loop least" if delay else "it keeps ahead of the loop"
            return Choice(route, reason, delay, ready_at)
        # Fetching, uploading and decoding overlap from one wave to the next.
        stages = (cost.cpu_seconds, work.stored / speeds.UPLOADS, cost.gpu_seconds)
        slowest = max(stages)
        alone = slowest + (sum(stages) - slowest) / cost.waves
        first_fetch = cost.cpu_seconds / cost.waves  # needs no room
        ready_at = max(now + alone, pace.room_at + alone - first_fetch, free_at + slowest)
        delay = max(ready_at - pace.due, cost.gpu_seconds)
        return Choice(route, "it delays the loop least", delay, ready_at)


def _layouts(arrays: Sequence[Array]) -> Hashable:
    return frozenset((a.layout, a.chunk_nbytes.bit_length(), a.remote) for a in arrays)


def _first_guess(arrays: Sequence[Array], routes: Sequence[str], budget: int) -> tuple[str, str]:
    """The faster route for a typical batch of the array with the largest chunks."""
    work = speeds.typical_work(max(arrays, key=lambda array: array.chunk_nbytes))
    threads = thread_count()
    on_gpu = speeds.on_gpu(work, threads, budget)
    faster = speeds.on_host(work, threads).cpu_seconds < on_gpu.cpu_seconds + on_gpu.gpu_seconds
    route = "host" if faster and "host" in routes else routes[0]
    return route, f"it should be the fastest for such chunks on {threads} cores"
