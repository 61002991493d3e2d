"""Stay a bounded number of batches ahead of a loop.

A background thread loads batches and uploads them on a side stream. A transform runs on that
stream too, but is called from the loop's thread: compiled functions keep state per thread, and in
torch 2.11 they fail if called while another thread compiles.
"""

import collections
import contextlib
import queue
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from gpuload import arguments, nested, stalls, threads
from gpuload import device as devices
from gpuload.device import Cuda, DeviceLike, Event, Stream
from gpuload.errors import StallWarning
from gpuload.sizes import parse_bytes

Stage = Callable[[Any], Any]
MEMORY = "4GiB"
_STOP_SECONDS = 0.3  # after this a stalled thread is left to end by itself
_STALL_SECONDS = 30.0  # before the first warning; each later one waits twice as long


class Limits(NamedTuple):
    depth: int
    nbytes: int
    timeout: float | None

    @classmethod
    def of(cls, depth: int, memory: int | str, timeout: float | None) -> "Limits":
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout={timeout!r} must be a number of seconds, or None")
        return cls(arguments.whole("depth", depth), parse_bytes(memory, "memory"), timeout or None)


class _Slot(NamedTuple):
    batch: Any = None
    error: BaseException | None = None  # StopIteration marks the end
    ready: Event = None


class _Feed:
    """What the background thread uses. It knows nothing of the iterator, so that can be dropped."""

    def __init__(self, gpu: Cuda | None, stream: Stream, limits: Limits) -> None:
        self.gpu, self.stream, self.limits = gpu, stream, limits
        self.slots: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        self.taken: queue.SimpleQueue[None] = queue.SimpleQueue()  # one for each batch handed out
        self.stopped = threading.Event()

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        return self.gpu.use(self.stream) if self.gpu else contextlib.nullcontext()

    def produce(self, items: Iterator[Any], load: Stage | None, earlier: Event) -> None:
        depth, budget, _ = self.limits
        sizes: collections.deque[int] = collections.deque()
        try:
            threads.stop_with(self.stopped)
            if self.gpu is not None:
                self.gpu.select()  # a new thread starts on GPU 0, whatever the rank
                for stream in () if earlier is None else (self.gpu.current_stream(), self.stream):
                    with self.gpu.use(stream):
                        self.gpu.wait(earlier)
            while not self.stopped.is_set():
                # Room is found before a batch is made, which is taken to be as large as the last.
                if sizes and (len(sizes) >= depth or sum(sizes) + sizes[-1] > budget):
                    self.taken.get()
                    sizes.popleft()
                else:
                    sizes.append(self._make(next(items), load))
        except BaseException as error:
            if not self.stopped.is_set():
                self.slots.put(_Slot(error=error))

    def _make(self, item: Any, load: Stage | None) -> int:
        gpu, nbytes = self.gpu, 0

        def place(tensor: Tensor) -> Tensor:
            nonlocal nbytes
            nbytes += nested.nbytes(tensor)
            return (
                tensor.cpu() if gpu is None else tensor if gpu.holds(tensor) else gpu.upload(tensor)
            )

        # The iterable ran on this thread's own stream, and may have left work queued there.
        resident = list(filter(gpu.holds, nested.tensors(item))) if gpu else []
        made = gpu.record() if gpu and resident else None
        with self.on_stream():
            if gpu and resident:
                gpu.wait(made)
                for tensor in resident:
                    gpu.keep(tensor)
            batch = nested.map_tensors(place, load(item) if load else item)
            self.slots.put(_Slot(batch, ready=gpu and gpu.record()))
        return nbytes

    def stop(self, thread: threading.Thread) -> None:
        self.stopped.set()
        self.taken.put(None)
        self.slots, waiting = queue.SimpleQueue(), self.slots
        waiting.put(_Slot(error=StopIteration()))  # wakes a loop that another thread has closed
        if thread is not threading.current_thread():
            thread.join(_STOP_SECONDS)
        self.slots = queue.SimpleQueue()


class Prefetching(Iterator[Any]):
    """One pass. It stops when it ends, fails, is closed, or is dropped, as after `break`.

    `load` runs in the background thread and `transform` in the loop's, both on the side stream.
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
    ) -> None:
        self._feed = feed = _Feed(gpu, stream, limits)
        self._transform = transform
        self._ahead: _Slot | None = None
        iterator = iter(items)
        earlier = gpu.record() if gpu and ordered else None
        self.thread = threading.Thread(
            target=feed.produce,
            args=(iterator, load, earlier),
            name="gpuload-prefetch",
            daemon=True,
        )
        self.thread.start()
        self._stop = weakref.finalize(self, feed.stop, self.thread)

    def __next__(self) -> Any:
        feed, slots = self._feed, self._feed.slots
        if not self._stop.alive:
            raise StopIteration
        try:
            batch, error, ready = self._ahead or self._finish(self._wait(slots))
            self._ahead = None
            if error is not None:
                raise error
            feed.taken.put(None)
            if feed.gpu is not None:
                feed.gpu.wait(ready)
                for tensor in filter(feed.gpu.holds, nested.tensors(batch)):
                    feed.gpu.keep(tensor)
                # Queue the next transform now, so that it runs beside this batch's step.
                if self._transform is not None and not slots.empty():
                    self._ahead = self._finish(slots.get())
            return batch
        except BaseException:
            error = None  # or its traceback would hold this frame, and the frame the error
            self.close()
            raise

    def _wait(self, slots: queue.SimpleQueue[_Slot]) -> _Slot:
        began, due, timeout = time.monotonic(), _STALL_SECONDS, self._feed.limits.timeout
        while True:
            try:
                return slots.get(
                    timeout=max(began + min(due, timeout or due) - time.monotonic(), 0)
                )
            except queue.Empty:
                message = self._stall(began)
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(self._stall(began))
                raise
            if timeout is not None and timeout <= due:
                raise TimeoutError(message)
            warnings.warn(message, StallWarning, stacklevel=1)
            due *= 2

    def _stall(self, began: float) -> str:
        cause = stalls.describe(self.thread.ident or 0)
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
