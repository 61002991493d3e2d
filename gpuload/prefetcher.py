"""Stay a bounded number of batches ahead of a loop.

Background threads load batches and upload them on a side stream. A transform runs on that
stream too, but is called from the loop's thread: compiled functions keep state per thread, and in
torch 2.11 they fail if called while another thread compiles.
"""

import contextlib
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from gpuload.common.options import check_int, parse_bytes
from gpuload.errors import StallWarning
from gpuload.runtime import device as devices
from gpuload.runtime import pytree, stalls, threads, turns
from gpuload.runtime.device import Cuda, DeviceLike, Event, Stream

Stage = Callable[[Any], Any]
MEMORY = "4GiB"
_STOP_SECONDS = 0.3  # after this a stalled thread is left to end by itself
_MOST_THREADS = 9  # more batches at once would gain nothing, even from a distant server
_STALL_SECONDS = 30.0  # before the first warning; each later one waits twice as long


class Limits(NamedTuple):
    depth: int
    nbytes: int
    timeout: float | None

    @classmethod
    def of(cls, depth: int, memory: int | str, timeout: float | None) -> "Limits":
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout={timeout!r} must be a number of seconds, or None")
        return cls(check_int("depth", depth), parse_bytes(memory, "memory"), timeout or None)


class _Slot(NamedTuple):
    batch: Any = None
    error: BaseException | None = None  # StopIteration marks the end
    ready: Event = None


class _Feed:
    """What the background threads use. It knows nothing of the iterator, so that can be dropped."""

    def __init__(self, gpu: Cuda | None, stream: Stream, limits: Limits, lead: int) -> None:
        self.gpu, self.stream, self.limits = gpu, stream, limits
        self.line = turns.Line(limits.depth, limits.nbytes, lead)
        self.stopped = threading.Event()
        self._process = os.getpid()

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        return self.gpu.use(self.stream) if self.gpu else contextlib.nullcontext()

    def produce(self, items: Iterator[Any], load: Stage | None, earlier: Event) -> None:
        threads.stop_with(self.stopped)
        prepared = False
        while turn := self.line.join():
            try:
                if not prepared:
                    self._prepare(earlier)
                    prepared = True
                self.line.finish(turn, *self._make(self._draw(items), load))
            except BaseException as error:
                self.line.finish(turn, _Slot(error=error), 0, last=True)

    def _prepare(self, earlier: Event) -> None:
        if self.gpu is not None:
            self.gpu.select()  # a new thread starts on GPU 0, whatever the rank
            for stream in () if earlier is None else (self.gpu.current_stream(), self.stream):
                with self.gpu.use(stream):
                    self.gpu.wait(earlier)

    def _draw(self, items: Iterator[Any]) -> Any:
        item = next(items)
        self.line.drawn()
        return item

    def _make(self, item: Any, load: Stage | None) -> tuple[_Slot, int]:
        gpu, nbytes = self.gpu, 0

        def place(tensor: Tensor) -> Tensor:
            nonlocal nbytes
            nbytes += pytree.nbytes(tensor)
            return (
                tensor.cpu() if gpu is None else tensor if gpu.holds(tensor) else gpu.upload(tensor)
            )

        # The iterable ran on this thread's own stream, and may have left work queued there.
        resident = list(filter(gpu.holds, pytree.tensors(item))) if gpu else []
        made = gpu.record() if gpu and resident else None
        with self.on_stream():
            if gpu and resident:
                gpu.wait(made)
                for tensor in resident:
                    gpu.keep(tensor)
            batch = load(item) if load else item
            turns.await_room()
            batch = pytree.map_tensors(place, batch)
            return _Slot(batch, ready=gpu and gpu.record()), nbytes

    def stop(self, workers: list[threading.Thread]) -> None:
        if os.getpid() != self._process:  # a forked child has none of the threads
            return
        self.stopped.set()
        self.line.close()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in () if threading.current_thread() in workers else workers:
            thread.join(max(deadline - time.monotonic(), 0))


class Prefetching(Iterator[Any]):
    """One pass. It stops when it ends, fails, is closed, or is dropped, as after `break`.

    `load` runs in a background thread and `transform` in the loop's, both on the side stream.
    With `overlap`, `load` runs for several batches at once, and must call `turns.await_room`.
    If `ordered`, all its work comes after what the calling thread's stream has queued so far.
    """

    def __init__(
        self,
        items: Iterable[Any],
        gpu: Cuda | None,
        stream: Stream,
        limits: Limits,
        load: Stage | None = None,
        transform: Stage | None = None,
        ordered: bool = True,
        overlap: bool = False,
    ) -> None:
        self._feed = feed = _Feed(gpu, stream, limits, lead=int(overlap))
        self._transform = transform
        self._ahead: _Slot | None = None
        iterator = iter(items)
        earlier = gpu.record() if gpu and ordered else None
        self.threads = [
            threading.Thread(
                target=feed.produce,
                args=(iterator, load, earlier),
                name="gpuload-prefetch",
                daemon=True,
            )
            for _ in range(min(limits.depth + 1, _MOST_THREADS) if overlap else 1)
        ]
        for thread in self.threads:
            thread.start()
        self._stop = weakref.finalize(self, feed.stop, self.threads)

    def __next__(self) -> Any:
        feed = self._feed
        if not self._stop.alive:
            raise StopIteration
        try:
            batch, error, ready = self._ahead or self._finish(self._wait())
            self._ahead = None
            if error is not None:
                raise error
            feed.line.hand_out()
            if feed.gpu is not None:
                feed.gpu.wait(ready)
                for tensor in filter(feed.gpu.holds, pytree.tensors(batch)):
                    feed.gpu.keep(tensor)
                # Queue the next transform now, so that it runs beside this batch's step.
                if self._transform is not None and (slot := feed.line.take(0)):
                    self._ahead = self._finish(slot)
            return batch
        except BaseException:
            error = slot = None  # or its traceback would hold this frame, and the frame the error
            self.close()
            raise

    def _wait(self) -> _Slot:
        feed = self._feed
        began, due, timeout = time.monotonic(), _STALL_SECONDS, feed.limits.timeout
        while True:
            try:
                if slot := feed.line.take(began + min(due, timeout or due) - time.monotonic()):
                    return slot
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(self._stall(began))
                raise
            if feed.stopped.is_set():  # another thread has closed this pass
                raise StopIteration
            message = self._stall(began)
            if timeout is not None and timeout <= due:
                raise TimeoutError(message)
            warnings.warn(message, StallWarning, stacklevel=1)
            due *= 2

    def _stall(self, began: float) -> str:
        cause = stalls.describe(self._feed.line.awaited_thread)
        return f"no batch has come for {time.monotonic() - began:.1f} s: it waits for {cause}"

    def _finish(self, slot: _Slot) -> _Slot:
        if self._transform is None or slot.error is not None:
            return slot
        feed = self._feed
        try:
            with feed.on_stream():
                return _Slot(self._transform(slot.batch), ready=feed.gpu and feed.gpu.record())
        except Exception as error:
            return _Slot(error=error)

    def close(self) -> None:
        self._stop()
        self._ahead = None


class Prefetcher:
    """See `gl.prefetch`."""

    def __init__(self, iterable: Iterable[Any], gpu: Cuda | None, limits: Limits) -> None:
        self._iterable, self._gpu, self._limits = iterable, gpu, limits
        self._stream = gpu and gpu.new_stream()
        self._passes: weakref.WeakSet[Prefetching] = weakref.WeakSet()
        self._own: Prefetching | None = None

    def __iter__(self) -> Prefetching:
        if self._own is not None and isinstance(self._iterable, Iterator):
            return self._own  # go on from where `next` left off
        started = Prefetching(self._iterable, self._gpu, self._stream, self._limits)
        self._passes.add(started)
        return started

    def __next__(self) -> Any:
        self._own = self._own or iter(self)
        return next(self._own)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        device = self._gpu.device if self._gpu else "cpu"
        return f"<Prefetcher of a {type(self._iterable).__name__}, onto {device}>"

    def close(self) -> None:
        """Stop every pass that is under way."""
        for started in list(self._passes):
            started.close()
        self._own = None

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prefetch(
    iterable: Iterable[Any],
    device: DeviceLike = None,
    depth: int = 2,
    *,
    memory: int | str = MEMORY,
    timeout: float | None = None,
) -> Prefetcher:
    """Iterate in a background thread, and move each item to `device` on a side stream.

    Dicts, lists, tuples and dataclasses keep their structure. Tensors and numeric NumPy arrays
    become tensors on the device, and anything else passes through. The loop's current stream may
    use an item at once, and owns it. An error is raised at the item that it spoiled.

    Args:
        device: None means CUDA where there is one, else the CPU.
        depth: How many items may exist that the loop has not received. After a `break` they are
            dropped, so a one-shot iterator loses them.
        memory: The most that those items may take together. One is always allowed.
        timeout: Raise `TimeoutError` after waiting this many seconds for an item.
    """
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"prefetch needs an iterable, not a {type(iterable).__name__}")
    return Prefetcher(iterable, devices.resolve(device), Limits.of(depth, memory, timeout))
