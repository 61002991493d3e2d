"""Hand tables to the C core, and run its tasks on its threads."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuload.common.segments import Columns
from gpuload.reading.native import library
from gpuload.runtime import threads
from gpuload.runtime.cores import thread_count

_SLICE_MS = 50  # this often, the caller comes back to Python to see whether it should stop
_PATIENCE_MS = 5  # look-ups that take longer are waiting for a network file system


class Struct:
    """A struct of the C core's. A number is passed as it is, and anything else by its address.

    It keeps alive what it points to. Arrays must be contiguous.
    """

    def __init__(self, name: str, **values: Any) -> None:
        self._fields = library.SOURCE.fields(name)
        self._kept = [values[field] for field in self._fields]
        words = [_word(value) for value in self._kept]
        self._words = (ctypes.c_int64 * len(words))(*words)
        self.address = ctypes.addressof(self._words)

    @classmethod
    def of(cls, name: str, table: Columns) -> "Struct":
        """A table's count, and its columns as int64."""
        given, names = vars(table), library.SOURCE.fields(name)[1:]
        columns = {each: np.ascontiguousarray(given[each], np.int64) for each in names}
        return cls(name, count=len(table), **columns)

    def keep(self, other: Any) -> None:
        """Keep alive something that one of its tables points to."""
        self._kept.append(other)

    def __getitem__(self, field: str) -> int:
        return self._words[self._fields.index(field)]


def _word(value: Any) -> int:
    if not isinstance(value, np.ndarray):
        return value.address if isinstance(value, Struct) else value or 0
    try:
        # This is three times as fast as NumPy's own way.
        return ctypes.addressof(ctypes.c_char.from_buffer(value))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only, or empty
        if not value.flags.c_contiguous:
            raise
        return value.ctypes.data


class Job:
    """Tasks 0 to `count - 1` of one function of the C core.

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
        state = dict.fromkeys(("threads", "taken", "running", "failed", "next"), 0)
        self._job = Struct(
            "Job", task=core.tasks[task], arguments=arguments, count=count, urgent=urgent, **state
        )

    @property
    def name(self) -> str:
        return ", ".join(self._reading()[:3])

    def run(self, *, waits: bool = False) -> bool:
        """Returns whether every task succeeded. None is running when this returns or raises.

        If the tasks may be waiting for storage, more threads join once they prove slow.
        """
        address, count = self._job.address, thread_count()
        advance, finish = self._library.advance, self._library.finish
        threads.check_stop()
        try:
            ended = waits and advance(address, count, _PATIENCE_MS)
            count = max(count, threads.WAITING_THREADS) if waits else count
            while not (ended or advance(address, count, _SLICE_MS)):
                threads.check_stop()
        finally:
            finish(address)
        return not self._job["failed"]
