"""A virtual clock for real threads. It stands still while any of them runs.

Once all are waiting, it jumps to the first moment at which one would wake. So Python takes no time,
and a result does not depend on the machine or its load.
"""

import heapq
import itertools
import threading
import types


class Clock:
    """Its maker counts as running. `threading` and `time` stand in for those modules."""

    def __init__(self):
        self.now = 0.0
        self._lock = threading.Lock()
        self._running, self._alarms, self._order = 1, [], itertools.count()
        self.time = types.SimpleNamespace(perf_counter=lambda: self.now, monotonic=lambda: self.now)
        own = {
            "Condition": lambda: Condition(self),
            "Thread": lambda **options: Thread(self, **options),
        }
        self.threading = types.SimpleNamespace(**vars(threading) | own)

    def sleep_until(self, moment):
        if moment > self.now:
            self.park(Sleeper(), moment)

    def park(self, sleeper, until=None):
        """Wait for `wake`, or for the clock to reach `until`."""
        with self._lock:
            if sleeper.awake.is_set():
                return
            sleeper.parked = True
            if until is not None:
                heapq.heappush(self._alarms, (until, next(self._order), sleeper))
            self._rest()
        assert sleeper.awake.wait(60), "every thread waits, and none can be woken"

    def wake(self, sleeper):
        with self._lock:
            self._wake(sleeper)

    def count(self, change):
        """A thread has started (1) or ended (-1)."""
        with self._lock:
            self._running += change + 1
            self._rest()

    def _wake(self, sleeper):
        if not sleeper.awake.is_set():
            self._running += sleeper.parked
            sleeper.awake.set()

    def _rest(self):
        self._running -= 1
        while self._running == 0 and self._alarms:
            until, _, sleeper = heapq.heappop(self._alarms)
            if not sleeper.awake.is_set():
                self.now = max(self.now, until)
                self._wake(sleeper)


class Sleeper:
    def __init__(self):
        self.awake, self.parked = threading.Event(), False


class Condition(threading.Condition):
    def __init__(self, clock):
        super().__init__()
        self._clock, self._sleepers = clock, []

    def wait(self, timeout=None):
        self._sleepers.append(sleeper := Sleeper())
        self.release()
        try:
            self._clock.park(sleeper, None if timeout is None else self._clock.now + timeout)
        finally:
            self.acquire()

    def wait_for(self, predicate, timeout=None):
        end = None if timeout is None else self._clock.now + timeout
        while not predicate() and (end is None or end - self._clock.now > 1e-9):
            self.wait(None if end is None else end - self._clock.now)
        return predicate()

    def notify_all(self):
        while self._sleepers:
            self._clock.wake(self._sleepers.pop(0))


class Thread(threading.Thread):
    def __init__(self, clock, **options):
        super().__init__(**options)
        self._clock, self._ended, self._changed = clock, False, Condition(clock)

    def start(self):
        self._clock.count(1)
        super().start()

    def run(self):
        try:
            super().run()
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()
            self._clock.count(-1)

    def join(self, timeout=None):
        """For as long as it takes, so that no thread outlives its clock."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended)
        super().join()


class Resource:
    """Cores, a link or a GPU. It does one thing at a time, and urgent work interrupts the rest."""

    def __init__(self, clock):
        self._clock, self._changed = clock, Condition(clock)
        self._urgent, self._line = [(0.0, 0.0)], []
        self.busy_seconds = 0.0

    def reserve(self, earliest, seconds):
        """Book urgent work. Returns when it will end."""
        with self._changed:
            start = max(earliest, self._clock.now, self._urgent[-1][1])
            self._urgent.append((start, start + seconds))
            self.busy_seconds += seconds
            return start + seconds

    def work(self, seconds):
        """Wait for earlier ordinary work, and then do this in the gaps that urgent work leaves."""
        with self._changed:
            self._line.append(mine := object())
            self._changed.wait_for(lambda: self._line[0] is mine)
            self.busy_seconds += seconds
        start = self._clock.now
        while True:
            now = self._clock.now
            lost = sum(max(min(high, now) - max(low, start), 0) for low, high in self._urgent[-99:])
            if (left := seconds - (now - start - lost)) < 1e-9:
                break
            interrupted = [high for low, high in self._urgent[-99:] if low <= now < high]
            self._clock.sleep_until(max([now, *interrupted]) + left)
        with self._changed:
            self._line.pop(0)
            self._changed.notify_all()
