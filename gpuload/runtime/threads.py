"""The threads that fetch and decode. They start at first use, and a stalled one blocks no exit."""

import contextlib
import ctypes
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from gpuload.runtime import h5py_lock
from gpuload.runtime.cores import thread_count
from gpuload.runtime.fork import after_fork

T = TypeVar("T")
WAITING_THREADS = 16  # for calls that wait on a file system
REQUESTS_A_CALL = 64  # requests to servers that one call has in flight
POLL_SECONDS = 0.05
_JOIN_SECONDS = 0.3
_EXIT_SECONDS = 20.0  # that the program's exit waits for a call that is computing
_IDLE_SECONDS = 0.01  # of CPU time in `_JOIN_SECONDS`, below which nothing is computing
_MAX_REQUESTS = 256  # that all calls together have in flight
_LOOKUP_SECONDS = 150e-6  # a lookup that takes longer than this is waiting
_GRACE_SECONDS = 1e-3  # by which lookups may fall behind that rate
_LOCAL = threading.local()
_OWNERS: dict[int, int] = {}  # for each helper thread, the thread that it works for


class Stopped(BaseException):
    """Nobody waits for this thread's work any more."""


def stop_with(event: threading.Event | None) -> None:
    """Once `event` is set, jobs of the calling thread start no more tasks, and raise `Stopped`."""
    _LOCAL.stop = event


def check_stop() -> None:
    if (event := getattr(_LOCAL, "stop", None)) is not None and event.is_set():
        raise Stopped


def helpers_of(thread: int) -> list[int]:
    """The threads that work for this one, directly or through others."""
    found = [thread]
    owners = dict(_OWNERS)  # a copy, since other threads change it
    for each in found:
        found += [helper for helper in owners if owners[helper] == each and helper not in found]
    return found[1:]


def wait_for(thread: threading.Thread) -> None:
    """Wait until it ends, or the caller is stopped. It counts as the caller's helper meanwhile."""
    _OWNERS[thread.ident or 0] = threading.get_ident()
    try:
        while thread.is_alive():
            check_stop()
            thread.join(POLL_SECONDS)
    finally:
        _OWNERS.pop(thread.ident or 0, None)


def join_briefly(workers: Sequence[threading.Thread]) -> None:
    """Give stopped threads a moment to end. A stalled one is left to end by itself."""
    if threading.current_thread() not in workers:
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in workers:
            thread.join(max(deadline - time.monotonic(), 0))


def end_at_exit(workers: Sequence[threading.Thread]) -> None:
    """End stopped threads that are still in a call, and their helpers.

    A thread that returns from torch while the interpreter shuts down aborts the process. So this
    waits as long as they compute. Those that only wait are left behind.
    """
    owners = [thread.ident or 0 for thread in workers if thread.is_alive()]
    helpers = [helper for owner in owners for helper in helpers_of(owner)]
    for each in owners + helpers:  # it is raised at the thread's next line of Python
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(each), ctypes.py_object(SystemExit)
        )
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(thread.is_alive() for thread in workers) or any(each in _OWNERS for each in helpers):
        used_before = time.process_time()
        time.sleep(_JOIN_SECONDS)
        if time.process_time() - used_before < _IDLE_SECONDS or time.monotonic() > deadline:
            return


class _Job:
    """Tasks 0 to count - 1, taken in order by whichever threads come to help."""

    def __init__(self, task: Callable[[int], None], count: int) -> None:
        self._task: Callable[[int], None] | None = task
        self._numbers = iter(range(count))
        self._helpers = 0
        self.stop = getattr(_LOCAL, "stop", None)
        self.owner = threading.get_ident()
        self._idle = threading.Condition()
        self._errors: list[tuple[int, BaseException]] = []

    def work(self) -> None:
        with self._idle:
            task = self._task
            if task is None:
                return
            self._helpers += 1
        number = -1
        try:
            while not self._errors and (number := next(self._numbers, -1)) >= 0:
                check_stop()
                task(number)
        except BaseException as error:
            self._errors.append((number if isinstance(error, Exception) else -1, error))
        finally:
            with self._idle:
                del task  # it refers to the output, which must be free to go back to its pool
                self._helpers -= 1
                self._idle.notify_all()

    def finish(self) -> None:
        """Wait until nothing runs, so that nothing is written after the caller has moved on."""
        with self._idle:
            self._task = None
            self._idle.wait_for(lambda: self._helpers == 0)
        errors, self._errors = self._errors, []
        if errors:
            try:
                raise min(errors, key=lambda pair: pair[0])[1]
            finally:
                errors.clear()


class _Pool:
    """Daemon threads, since `ThreadPoolExecutor` would join a stalled one at exit."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._size = 0
        self._requests = 0

    @contextlib.contextmanager
    def waiting(self, requests: int) -> Iterator[None]:
        """Threads that wait for a server use no core, so each caller gets threads of its own."""
        with self._lock:
            self._requests += requests
        try:
            yield
        finally:
            with self._lock:
                self._requests -= requests

    def offer(self, job: _Job, helpers: int) -> None:
        with self._lock:
            while self._size < max(helpers, min(self._requests, _MAX_REQUESTS)):
                self._size += 1
                threading.Thread(target=self._serve, name="gpuload-read", daemon=True).start()
        for _ in range(helpers):
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            job = self._jobs.get()
            stop_with(job.stop)
            _OWNERS[threading.get_ident()] = job.owner
            job.work()
            _OWNERS.pop(threading.get_ident(), None)
            del job


_POOL = _Pool()
after_fork(_POOL.reset)


def run_all(task: Callable[[int], None], count: int, threads: int | None = None) -> None:
    """Call `task(0)` to `task(count - 1)` in parallel, and raise the error of the first to fail.

    The caller works too, so a busy or stalled pool slows a job down but cannot block it.
    """
    job = _Job(task, count)
    if not h5py_lock.is_held():  # or a helper that calls h5py would wait for the caller forever
        _POOL.offer(job, min(count, threads or thread_count()) - 1)
    job.work()
    job.finish()


def map_all(
    function: Callable[[Any], T], items: Sequence[Any], threads: int | None = None
) -> list[T]:
    """`[function(item) for item in items]` in parallel."""
    results: list[Any] = [None] * len(items)
    run_all(lambda i: results.__setitem__(i, function(items[i])), len(items), threads)
    return results


def map_requests(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Like `map_all` for calls that each wait for a server."""
    with _POOL.waiting(max(min(len(items), REQUESTS_A_CALL) - 1, 0)):
        return map_all(function, items, REQUESTS_A_CALL)


def map_lookups(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Like `map_all` for calls that are brief unless they wait, as on a network file system.

    Threads that contend for the GIL slow brief calls down, so they join only once calls are slow.
    """
    results: list[T] = []
    due = time.perf_counter() + _GRACE_SECONDS
    for item in items:
        results.append(function(item))
        if time.perf_counter() > due + len(results) * _LOOKUP_SECONDS:
            return results + map_all(function, items[len(results) :], WAITING_THREADS)
    return results
