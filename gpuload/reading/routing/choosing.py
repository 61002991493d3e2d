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
from gpuload.reading.routing.speeds import Spent, Work
from gpuload.runtime import turns
from gpuload.runtime.cores import thread_count

_SAMPLES = 5
# A route that has run never, or once, is taken to be this much faster than its forecast. So it gets
# a trial if it might win, and none if it cannot.
_HOPE = (3.0, 1.5)
# Conditions change, as when the page cache fills. So an idle route is measured anew after this many
# times as long as its last read took, and at least this many reads. Both double each time.
_PATIENCE, _PATIENCE_READS = 50, 32


def _latest_few() -> collections.deque[float]:
    return collections.deque(maxlen=_SAMPLES)


@dataclass
class _Record:
    """What one route has taken for one kind of read, over what `speeds.py` expected."""

    cores: collections.deque[float] = field(default_factory=_latest_few)
    card: collections.deque[float] = field(default_factory=_latest_few)
    begun: int = 0
    retrials: int = 0
    stale_at: float = math.inf
    stale_after_reads: int = 0

    @property
    def on_trial(self) -> bool:
        return self.begun > 0 and not self.cores

    def note(self, spent: Spent, expected: Spent, reads: int) -> None:
        self.cores.append(spent.cores / expected.cores)
        self.card.append(spent.card / expected.card if expected.card else 0.0)
        seconds = spent.cores + spent.card
        self.stale_at = time.perf_counter() + seconds * (_PATIENCE << self.retrials)
        self.stale_after_reads = reads + (_PATIENCE_READS << self.retrials)

    def corrected(self, expected: Spent) -> Spent:
        cores, card = (statistics.median_low(each or [1]) for each in (self.cores, self.card))
        ran = len(self.cores)
        hope = _HOPE[ran] if ran < len(_HOPE) and self.begun == ran else 1.0
        return Spent(expected.cores * cores / hope, expected.card * card / hope, expected.waves)


@dataclass(eq=False)
class Choice:
    """A read that is under way. Set `spent` when it has succeeded."""

    route: str
    reason: str
    delay: float
    ready_at: float
    remark: str = ""  # on what stands in the way of a better route
    spent: Spent | None = None


class Chooser:
    """Shared by every reader of one GPU."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[Hashable, dict[str, _Record]] = {}
        self._reads: collections.Counter[Hashable] = collections.Counter()
        self._latest: dict[Hashable, Choice] = {}
        self._running: list[Choice] = []

    def usual(self, arrays: Sequence[Array], routes: Sequence[str], budget: int) -> tuple[str, str]:
        """The route of the latest read of such arrays, or else of the first. Also gives why."""
        latest = self._latest.get(_layouts(arrays))
        if latest is not None and latest.route in routes:
            return latest.route, latest.reason
        return _by_the_table(arrays, routes, budget)

    @contextlib.contextmanager
    def choose(
        self, arrays: Sequence[Array], routes: Sequence[str], work: Work, budget: int
    ) -> Iterator[Choice]:
        """`routes` are those that can run, with the preferred one first."""
        threads, layouts, pace = thread_count(), _layouts(arrays), turns.pace()
        on_host, on_gpu = speeds.on_host(work, threads), speeds.on_gpu(work, threads, budget)
        expected = {route: on_host if route == "host" else on_gpu for route in routes}
        kind = (layouts, int(work.decoded).bit_length() // 2)
        with self._lock:
            records = self._count(kind, routes)
            options = {
                route: self._forecast(route, records[route].corrected(expected[route]), work, pace)
                for route in routes
            }
            if any(record.cores for record in records.values()):
                # A trial is one read: the next waits for its result.
                choice = min(options.values(), key=lambda o: (records[o.route].on_trial, o.delay))
            else:
                route, reason = _by_the_table(arrays, routes, budget)
                choice = options[route]
                choice.reason = reason
            record = records[choice.route]
            record.begun += 1
            # Hope has chosen it, but those who wait for it need the plain forecast.
            plain = record.corrected(expected[choice.route])
            choice.ready_at = self._forecast(choice.route, plain, work, pace).ready_at
            self._latest[layouts] = choice
            self._running.append(choice)
        turns.forecast(choice.ready_at)
        try:
            yield choice
        finally:
            with self._lock:
                self._running.remove(choice)
                if choice.spent is None:
                    record.begun -= 1
                else:
                    record.note(choice.spent, expected[choice.route], self._reads[kind])

    def _count(self, kind: Hashable, routes: Sequence[str]) -> dict[str, _Record]:
        """Count a read, and give the records for its kind, with the stale ones emptied."""
        records = self._records.setdefault(kind, {})
        self._reads[kind] += 1
        for route in routes:
            record = records.setdefault(route, _Record())
            if (
                time.perf_counter() > record.stale_at
                and self._reads[kind] > record.stale_after_reads
            ):
                records[route] = _Record(retrials=record.retrials + 1)
        return records

    def _forecast(self, route: str, spent: Spent, work: Work, pace: turns.Pace) -> Choice:
        now = time.perf_counter()
        alike = [c.ready_at for c in self._running if (c.route == "host") == (route == "host")]
        free_at = max([now, *alike])
        if route == "host":
            ready_at = max(pace.room_at, free_at) + spent.cores + work.delivered / speeds.UPLOADS
            delay = max(ready_at - pace.due, 0.0)
            reason = "it delays the loop least" if delay else "it keeps ahead of the loop"
            return Choice(route, reason, delay, ready_at)
        # Fetching, uploading and decoding overlap from one wave to the next.
        stages = (spent.cores, work.stored / speeds.UPLOADS, spent.card)
        slowest = max(stages)
        alone = slowest + (sum(stages) - slowest) / spent.waves
        first_fetch = spent.cores / spent.waves  # needs no room
        ready_at = max(now + alone, pace.room_at + alone - first_fetch, free_at + slowest)
        delay = max(ready_at - pace.due, spent.card)
        return Choice(route, "it delays the loop least", delay, ready_at)


def _layouts(arrays: Sequence[Array]) -> Hashable:
    return frozenset((a.layout, a.chunk_nbytes.bit_length(), a.remote) for a in arrays)


def _by_the_table(arrays: Sequence[Array], routes: Sequence[str], budget: int) -> tuple[str, str]:
    """The faster route for a typical batch of the array with the largest chunks."""
    work, threads = speeds.typical_work(max(arrays, key=lambda a: a.chunk_nbytes)), thread_count()
    on_gpu = speeds.on_gpu(work, threads, budget)
    faster = speeds.on_host(work, threads).cores < on_gpu.cores + on_gpu.card
    route = "host" if faster and "host" in routes else routes[0]
    return route, f"it should be the fastest for such chunks on {threads} cores"
