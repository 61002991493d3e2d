"""Worker processes that each call one function. A thread borrows one for each call."""

import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpuload.runtime import threads

_POLL_SECONDS = 0.1


class WorkerError(RuntimeError):
    """A worker has died, or its error cannot be pickled."""


def _serve(function: Callable[..., Any], connection: Any, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    threads.stop_with(None)
    os.environ["GPULOAD_THREADS"] = "1"
    with contextlib.suppress(EOFError, OSError):
        while os.name == "nt" or os.getppid() == parent:
            if connection.poll(1):
                connection.send_bytes(_reply(function, connection.recv_bytes()))


def _reply(function: Callable[..., Any], request: bytes) -> bytes:
    # Plain pickle, since multiprocessing's would keep a file open for each tensor.
    try:
        return pickle.dumps((function(*pickle.loads(request)), None))
    except Exception as error:
        trace = traceback.format_exc()
        error.add_note(f"In the worker process:\n{trace}")
        try:
            pickle.loads(reply := pickle.dumps((None, error)))
        except Exception:
            reply = pickle.dumps((None, WorkerError(trace)))
        return reply


class _Worker:
    def __init__(self, function: Callable[..., Any]) -> None:
        # With fork nothing is pickled, so a function from a notebook works. Only on Linux is it
        # safe.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._connection, theirs = context.Pipe()
        arguments = (function, theirs, os.getpid())
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self.end = weakref.finalize(self, _end, self._process, self._connection, os.getpid())

    def call(self, request: bytes) -> bytes:
        with contextlib.suppress(EOFError, OSError):
            self._connection.send_bytes(request)
            while not self._connection.poll(_POLL_SECONDS) and self._process.is_alive():
                threads.check_stop()
            if self._connection.poll():
                return self._connection.recv_bytes()
        self._process.join(1)
        raise WorkerError(f"the worker process has died, with exit code {self._process.exitcode}")


def _end(process: Any, connection: Any, owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.join()
        connection.close()


class Workers:
    """They end with `close`, when this is dropped, and when the parent dies."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._process = function, os.getpid()
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._made: list[weakref.finalize] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._function,)

    def start(self, count: int) -> None:
        if self._inline():
            return
        self._made = [end for end in self._made if end.alive]
        for _ in range(count - len(self._made)):
            self._idle.put(self._new())

    def _inline(self) -> bool:
        """A forked copy has none of the workers, and a `DataLoader`'s worker may not have any."""
        if self._process != os.getpid():
            self._process, self._idle, self._made = os.getpid(), queue.SimpleQueue(), []
        return multiprocessing.current_process().daemon

    def _new(self) -> _Worker:
        worker = _Worker(self._function)
        self._made.append(worker.end)
        return worker

    def __call__(self, *arguments: Any) -> Any:
        if self._inline():
            return self._function(*arguments)
        request, idle = pickle.dumps(arguments), self._idle
        try:
            worker = idle.get_nowait()
        except queue.Empty:
            worker = self._new()
        try:
            result, error = pickle.loads(worker.call(request))
        except BaseException:
            worker.end()
            raise
        idle.put(worker)  # after `close` this is an old queue, which takes the worker with it
        if error is not None:
            try:
                raise error
            finally:
                del error, worker, idle
        return result

    def close(self) -> None:
        idle, self._idle = self._idle, queue.SimpleQueue()
        with contextlib.suppress(queue.Empty):
            while True:
                idle.get_nowait().end()
