"""The queue of batches that are on their way to a loop.

Several threads may each load a batch at once. The queue keeps the batches in order and bounds their
memory. Each batch's `Turn` travels with its reader.
"""

import math
import threading
import time
from typing import Any, NamedTuple

from gpuload.common.options import check_int, parse_bytes
from gpuload.runtime.threads import Stopped


class Limits(NamedTuple):
    depth: int  # batches that take memory before the loop has received them
    nbytes: int  # of those batches together
    timeout: float = math.inf  # seconds that the loop waits for one

    @classmethod
    def of(cls, depth: int, memory: int | str, timeout: float | None) -> "Limits":
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout={timeout!r} must be a number of seconds, or None")
        return cls(check_int("depth", depth), parse_bytes(memory, "memory"), timeout or math.inf)


class Turn:
    """One batch's place in a queue. With no queue, nothing is ever waited for."""

    def __init__(self, queue: "BatchQueue | None" = None, *, has_room: bool = True) -> None:
        self.thread = threading.get_ident()  # that loads it
        self.has_room = has_room
        self.result: Any = None
        self.nbytes: int | None = None  # None until it is loaded
        self.dropped = False
        self._queue = queue
        self._waited_seconds = 0.0

    def wait_for_room(self) -> None:
        """Call this before allocating the batch's memory."""
        if not self.has_room:
            self._wait(alone=False)

    def wait_for_earlier(self) -> None:
        """Call this before the user's code, which runs for one batch at a time, and in order."""
        self._wait(alone=True)

    def clock(self) -> float:
        """Seconds, on a clock that stops while this batch waits in the queue."""
        return time.perf_counter() - self._waited_seconds

    def _wait(self, *, alone: bool) -> None:
        if self._queue is not None:
            began = time.perf_counter()
            self._queue.wait(self, alone=alone)
            self.has_room = True
            self._waited_seconds += time.perf_counter() - began


ALONE = Turn()  # of a read outside any loader


class BatchQueue:
    """With `overlap`, one batch more than the limits allow may plan and fetch, and await room."""

    def __init__(self, limits: Limits, overlap: bool) -> None:
        self.limits = limits
        self.closed = False
        self._overlap = overlap
        self._changed = threading.Condition()
        self._turns: list[Turn] = []
        self._last_nbytes: int | None = None
        self._admitting = True  # False while a thread takes its item from the shared iterator
        self._ended = False

    def next_turn(self) -> Turn | None:
        """The calling thread's next turn, or None at the end. Others wait for its `admit_next`."""

        def may_enter() -> bool:
            index = len(self._turns) - 1 if self._overlap else len(self._turns)
            return self._admitting and self._fits(index, if_unknown=self._overlap)

        with self._changed:
            self._changed.wait_for(lambda: self._ended or may_enter())
            if self._ended:
                return None
            # With no overlap there is one thread, and it has entered because there is room.
            self._turns.append(turn := Turn(self, has_room=not self._overlap))
            self._admitting = not self._overlap
        return turn

    def admit_next(self) -> None:
        if self._overlap:
            with self._changed:
                self._admitting = True
                self._changed.notify_all()

    def finish(self, turn: Turn, result: Any, nbytes: int, *, last: bool = False) -> None:
        """Store a turn's result. If it is the `last`, as after an error, drop later turns."""
        with self._changed:
            if turn.dropped:
                return
            turn.result = result
            turn.nbytes = self._last_nbytes = nbytes
            if last:
                self._drop(self._turns.index(turn) + 1)
            self._changed.notify_all()

    def take(self, timeout: float) -> Any:
        """The first batch's result, or None if it does not come in time. It stays queued."""
        with self._changed:
            if timeout > 0:
                self._changed.wait_for(self._is_ready, timeout)
            if self.closed or not self._is_ready():
                return None
            result, self._turns[0].result = self._turns[0].result, None
            return result

    def mark_delivered(self) -> None:
        """The loop has received the first batch."""
        with self._changed:
            del self._turns[:1]
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._drop(0)
            self._changed.notify_all()

    @property
    def awaited_thread(self) -> int:
        """The thread that loads the first batch."""
        with self._changed:
            return self._turns[0].thread if self._turns else 0

    def wait(self, turn: Turn, *, alone: bool) -> None:
        """Wait until this batch has room and, if `alone`, the earlier ones are loaded."""

        def may_go() -> bool:
            if turn.dropped:
                raise Stopped
            index = self._turns.index(turn)
            loaded = all(other.nbytes is not None for other in self._turns[:index])
            return (turn.has_room or self._fits(index)) and (loaded or not alone)

        with self._changed:
            self._changed.wait_for(may_go)

    def _is_ready(self) -> bool:
        return self.closed or (bool(self._turns) and self._turns[0].nbytes is not None)

    def _fits(self, index: int, *, if_unknown: bool = False) -> bool:
        """Whether the batch at `index` has room. It is assumed to be as large as the last one."""
        if index <= 0 or index >= self.limits.depth:
            return index <= 0
        if (last := self._last_nbytes) is None:
            return if_unknown
        before = sum(last if each.nbytes is None else each.nbytes for each in self._turns[:index])
        return before + last <= self.limits.nbytes

    def _drop(self, index: int) -> None:
        self._ended = True
        for turn in self._turns[index:]:
            turn.dropped = True
            turn.result = None
        del self._turns[index:]
