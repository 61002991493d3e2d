"""Hand tables to the core, and run its tasks on its threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuload import threads
from gpuload.cores import thread_count
from gpuload.reading.core import library
from gpuload.reading.tables import Table

_SLICE_MS = 50  # this often, the caller comes back to Python to see whether it should stop
_PATIENCE_MS = 5  # look-ups that take longer are waiting for a network file system
WAITING_THREADS = 16


class Struct:
    """A struct of the core's. A number is passed as it is, and anything else by its address.

    It keeps alive what it points to. An array that the core writes must be contiguous.
    """

    def __init__(self, name: str, **values: Any) -> None:
        self._fields = library.SOURCE.fields(name)
        self._kept: list[Any] = []
        words = []
        for field in self._fields:
            value = values[field]
            if isinstance(value, Struct):
                self._kept.append(value)
                value = value.address
            elif isinstance(value, np.ndarray):
                self._kept.append(value := np.ascontiguousarray(value))
                value = value.ctypes.data
            words.append(value or 0)
        self._words = np.array(words, np.int64)
        self.address: int = self._words.ctypes.data

    @classmethod
    def of(cls, name: str, table: Table) -> "Struct":
        """A table's count and its columns, which must all be int64."""
        columns = vars(table)
        wanted = library.SOURCE.fields(name)[1:]
        exact = {n: columns[n].astype(np.int64, casting="safe", copy=False) for n in wanted}
        return cls(name, count=len(table), **exact)

    def keep(self, other: Any) -> None:
        """Keep alive something that one of its tables points to."""
        self._kept.append(other)

    def __getitem__(self, field: str) -> int:
        return int(self._words[self._fields.index(field)])


class Job:
    """Tasks 0 to `count - 1` of one function of the core.

    Args:
        urgent: It is brief and something waits for it, so it goes before the decoding of batches.
        reading: Gives the files that its threads are at, for the report of a stall.
    """

    def __init__(
        self,
        task: str,
        arguments: Struct,
        count: int,
        *,
        urgent: bool,
        reading: Callable[[], list[str]] = list,
    ) -> None:
        core = library.load()
        assert core is not None
        self.task, self._library, self._reading = task, core.library, reading
        state = dict.fromkeys(("threads", "taken", "running", "failed", "busy_ns", "next"), 0)
        self._job = Struct(
            "Job", task=core.tasks[task], arguments=arguments, count=count, urgent=urgent, **state
        )
        self.width = max(min(thread_count(), count), 1)

    @property
    def name(self) -> str:
        return ", ".join(self._reading()[:3])

    @property
    def seconds(self) -> float:
        """How long it would have taken with the threads to itself."""
        return self._job["busy_ns"] / 1e9 / self.width

    def run(self, *, waits: bool = False) -> bool:
        """Returns whether every task succeeded. None is running when this returns or raises.

        If the tasks may be waiting for storage, more threads join once they prove slow.
        """
        address, count = self._job.address, thread_count()
        advance, finish = self._library.advance, self._library.finish
        threads.check_stop()
        try:
            ended = waits and advance(address, count, _PATIENCE_MS)
            count = max(count, WAITING_THREADS) if waits else count
            while not (ended or advance(address, count, _SLICE_MS)):
                threads.check_stop()
        finally:
            finish(address)
        return not self._job["failed"]
