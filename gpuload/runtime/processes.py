"""Worker processes that each call one function. A thread borrows one for each call."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import queue
import random
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpuload.runtime import threads

_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h


class WorkerError(RuntimeError):
    """A worker has died, or its error cannot be pickled."""


def _watch(parent: int) -> None:
    """End this process once the parent is gone, even in the middle of a call."""
    if os.name == "nt":  # there, a dead parent keeps its number
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
    else:
        while os.getppid() == parent:
            time.sleep(0.5)
    os._exit(1)


def _serve(function: Callable[..., Any], connection: Any, parent: int, from_main: bool) -> None:
    # The kernel can also end a call that never releases the GIL. It does so when the thread that
    # forked ends, so that must be the main one.
    if from_main and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    threads.stop_with(None)
    os.environ["GPULOAD_THREADS"] = "1"
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.send_bytes(_reply(function, connection.recv_bytes()))


def _seed_generators(key: int) -> None:
    """Forked workers would all draw the same numbers.

    The three libraries have the same algorithm, so each gets its seed in another form.
    """
    bits = key % 2**64
    random.seed(bits)
    np.random.seed([*divmod(bits, 2**32), 0])
    torch.default_generator.manual_seed(bits)  # `torch.manual_seed` also visits every GPU


def _reply(function: Callable[..., Any], request: bytes) -> bytes:
    # Plain pickle, since multiprocessing's would keep a file open for each tensor.
    try:
        key, arguments = pickle.loads(request)
        _seed_generators(key)
        return pickle.dumps((function(*arguments), None))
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
        # Fork pickles nothing, so a function from a notebook works. It is safe only on Linux.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._connection, child_end = context.Pipe()
        from_main = threading.current_thread() is threading.main_thread()
        arguments = (function, child_end, os.getpid(), from_main)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        child_end.close()
        self.end = weakref.finalize(self, _end, self._process, self._connection, os.getpid())

    def call(self, request: bytes) -> bytes:
        with contextlib.suppress(EOFError, OSError):
            self._connection.send_bytes(request)
            while not self._connection.poll(threads.POLL_SECONDS) and self._process.is_alive():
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
    """A pool of processes. They end on `close`, when the pool is dropped, or with the parent."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._forget_workers()

    def _forget_workers(self) -> None:
        self._pid = os.getpid()
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._finalizers: list[weakref.finalize] = []  # one for each worker

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._function,)

    def start(self, count: int) -> None:
        if self._runs_inline():
            return
        self._finalizers = [end for end in self._finalizers if end.alive]
        for _ in range(count - len(self._finalizers)):
            self._idle.put(self._new())

    def _runs_inline(self) -> bool:
        """True in a daemon process, such as a `DataLoader`'s worker, which may have no children."""
        if self._pid != os.getpid():  # a forked copy has none of the workers
            self._forget_workers()
        return multiprocessing.current_process().daemon

    def _new(self) -> _Worker:
        worker = _Worker(self._function)
        self._finalizers.append(worker.end)
        return worker

    def __call__(self, key: int, *arguments: Any) -> Any:
        """Call the function in a worker, whose global random generators are seeded by `key`."""
        if self._runs_inline():
            return self._function(*arguments)
        request = pickle.dumps((key, arguments))
        idle = self._idle
        try:
            worker = idle.get_nowait()
        except queue.Empty:
            worker = self._new()
        try:
            result, error = pickle.loads(worker.call(request))
        except BaseException:
            worker.end()
            raise
        idle.put(worker)  # after `close` this queue is dropped, and that ends the worker
        if error is not None:
            try:
                raise error
            finally:
                del error, worker, idle  # or the traceback would keep them in a reference cycle
        return result

    def close(self) -> None:
        idle, self._idle = self._idle, queue.SimpleQueue()
        with contextlib.suppress(queue.Empty):
            while True:
                idle.get_nowait().end()
