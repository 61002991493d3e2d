"""The line of batches that are on their way to a loop.

Several threads may each load a batch at once. The line keeps the batches in order and bounds their
memory. Code far below the prefetcher asks it, through the functions at the end, when it may go on.
"""

import collections
import os
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuload.runtime.threads import Stopped

_STEPS_KEPT = 5
_LOCAL = threading.local()


class Pace(NamedTuple):
    """Forecasts for one batch, on the clock of `time.perf_counter`."""

    room_at: float  # when its memory may be taken
    due: float  # when the loop will ask for it


class Turn:
    """One batch's place in the line."""

    def __init__(self, line: "Line") -> None:
        self.line, self.thread = line, threading.get_ident()
        self.result: Any = None
        self.nbytes: int | None = None  # None until it is loaded
        self.ready_at = 0.0  # a forecast, by whoever reads for it
        self.waited_seconds = 0.0
        self.has_room = self.dropped = False


class Line:
    """At most `depth` batches that the loop has not received take memory, and at most `budget`.

    `lead` more may be begun: they plan and fetch, and then wait for room.
    """

    def __init__(self, depth: int, budget: int, lead: int) -> None:
        self._depth, self._budget, self._lead = depth, budget, lead
        self._changed = threading.Condition()
        self._turns: list[Turn] = []
        self._last_nbytes: int | None = None
        self._drawing = self._ended = self._closed = False
        self._handed_at: float | None = None
        self._idle_seconds = 0.0  # that the loop has waited since then
        self._steps: collections.deque[float] = collections.deque(maxlen=_STEPS_KEPT)

    def join(self) -> Turn | None:
        """The calling thread's next turn, or None at the end. No other joins until `drawn`."""

        def may_join() -> bool:
            place = len(self._turns) - self._lead
            return not self._drawing and self._fits(place, if_unknown=self._lead > 0)

        _LOCAL.turn = None
        with self._changed:
            self._changed.wait_for(lambda: self._ended or may_join())
            if self._ended:
                return None
            self._turns.append(turn := Turn(self))
            # With no lead there is one thread, and it has joined because there is room.
            self._drawing, turn.has_room = self._lead > 0, self._lead == 0
        _LOCAL.turn = turn
        return turn

    def drawn(self) -> None:
        if self._lead:
            with self._changed:
                self._drawing = False
                self._changed.notify_all()

    def finish(self, turn: Turn, result: Any, nbytes: int, *, last: bool = False) -> None:
        """If this is the `last`, as after an error, those behind it are dropped."""
        with self._changed:
            if turn.dropped:
                return
            turn.result, turn.nbytes, turn.ready_at = result, nbytes, 0.0
            self._last_nbytes = nbytes
            if last:
                self._drop(self._turns.index(turn) + 1)
            self._changed.notify_all()

    def take(self, timeout: float) -> Any:
        """The first batch's result, or None if it does not come in time. It keeps its place."""
        with self._changed:
            if not self._is_ready() and timeout > 0:
                began = time.perf_counter()
                self._changed.wait_for(self._is_ready, timeout)
                self._idle_seconds += time.perf_counter() - began
            if self._closed or not self._is_ready():
                return None
            result, self._turns[0].result = self._turns[0].result, None
            return result

    def hand_out(self) -> None:
        """The loop has received the first batch."""
        with self._changed:
            now = time.perf_counter()
            if self._handed_at is not None:
                self._steps.append(now - self._handed_at - self._idle_seconds)
            self._handed_at, self._idle_seconds = now, 0.0
            del self._turns[:1]
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._drop(0)
            self._changed.notify_all()

    @property
    def awaited_thread(self) -> int:
        """The thread that loads the first batch."""
        with self._changed:
            return self._turns[0].thread if self._turns else 0

    def wait(self, turn: Turn, *, alone: bool) -> None:
        """Until there is room for this batch and, if `alone`, those before it are loaded."""

        def may_go() -> bool:
            if turn.dropped:
                raise Stopped
            place = self._turns.index(turn)
            loaded = all(other.nbytes is not None for other in self._turns[:place])
            return (turn.has_room or self._fits(place)) and (loaded or not alone)

        began = time.perf_counter()
        with self._changed:
            self._changed.wait_for(may_go)
        turn.has_room = True
        turn.waited_seconds += time.perf_counter() - began

    def pace(self, turn: Turn) -> Pace:
        with self._changed:
            now = time.perf_counter()
            step = statistics.median_low(self._steps) if self._steps else 0.0
            asks = now if self._handed_at is None else max(now, self._handed_at + step)
            handed = []
            for other in [] if turn.dropped else self._turns[: self._turns.index(turn)]:
                handed.append(max(asks, other.ready_at))
                asks = handed[-1] + step
        return Pace(handed[-self._depth] if len(handed) >= self._depth else now, asks)

    def _is_ready(self) -> bool:
        return self._closed or (bool(self._turns) and self._turns[0].nbytes is not None)

    def _fits(self, place: int, *, if_unknown: bool = False) -> bool:
        """Room is found before a batch is made, which is taken to be as large as the last."""
        if place <= 0 or place >= self._depth:
            return place <= 0
        if (last := self._last_nbytes) is None:
            return if_unknown
        before = sum(last if each.nbytes is None else each.nbytes for each in self._turns[:place])
        return before + last <= self._budget

    def _drop(self, place: int) -> None:
        self._ended = True
        for turn in self._turns[place:]:
            turn.dropped, turn.result = True, None
        del self._turns[place:]


def _current() -> Turn | None:
    """Outside a prefetcher's threads there is none, and the functions below do not wait."""
    return getattr(_LOCAL, "turn", None)


def await_room() -> None:
    """Call this before taking the memory of a batch."""
    if (turn := _current()) and not turn.has_room:
        turn.line.wait(turn, alone=False)


def await_turn() -> None:
    """Call this before the user's code, which runs for one batch at a time, and in order."""
    if turn := _current():
        turn.line.wait(turn, alone=True)


def pace() -> Pace:
    turn, now = _current(), time.perf_counter()
    return turn.line.pace(turn) if turn else Pace(now, now)


def forecast(ready_at: float) -> None:
    """Say when this thread's batch should be loaded."""
    if turn := _current():
        turn.ready_at = ready_at


def stopwatch() -> Callable[[], float]:
    """Gives the seconds since now, without those in which this thread waited in the line."""
    turn = _current()

    def clock() -> float:
        return time.perf_counter() - (turn.waited_seconds if turn else 0.0)

    began = clock()
    return lambda: clock() - began


if hasattr(os, "register_at_fork"):  # a child is in no line, whichever thread has forked it
    os.register_at_fork(after_in_child=lambda: vars(_LOCAL).clear())
