"""Stay a bounded number of batches ahead of a loop.

A background thread loads batches and uploads them on a side stream. A transform runs on that
stream too, but is called from the loop's thread: compiled functions keep state per thread, and in
torch 2.11 they fail if called while another thread compiles.
"""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from gpuload import device as devices
from gpuload import nested
from gpuload.device import Cuda, DeviceLike, Event, Stream

Stage = Callable[[Any], Any]
_STOP_SECONDS = 0.5  # after this a stalled thread is left to end by itself


class _Slot(NamedTuple):
    batch: Any = None
    error: BaseException | None = None  # StopIteration marks the end
    ready: Event = None


class _Feed:
    """What the background thread uses. It knows nothing of the iterator, so that can be dropped."""

    def __init__(self, gpu: Cuda | None, stream: Stream, depth: int) -> None:
        self.gpu, self.stream = gpu, stream
        self.slots: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        self.room = threading.Semaphore(depth)
        self.stopped = False

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        return self.gpu.use(self.stream) if self.gpu else contextlib.nullcontext()

    def produce(self, items: Iterator[Any], load: Stage | None) -> None:
        try:
            if self.gpu is not None:
                self.gpu.select()  # a new thread starts on GPU 0, whatever the rank
            # Room is reserved before a batch is made, so at most `depth` exist.
            while self.room.acquire() and not self.stopped:
                self.slots.put(self._make(next(items), load))
        except BaseException as error:
            self.slots.put(_Slot(error=error))

    def _make(self, item: Any, load: Stage | None) -> _Slot:
        gpu = self.gpu
        if gpu is None:
            return _Slot(nested.map_tensors(Tensor.cpu, load(item) if load else item))
        # The iterable ran on this thread's own stream, and may have left work queued there.
        resident = [tensor for tensor in nested.tensors(item) if gpu.holds(tensor)]
        made = gpu.record() if resident else None
        with self.on_stream():
            if resident:
                gpu.wait(made)
            for tensor in resident:
                gpu.keep(tensor)
            batch = load(item) if load else item
            batch = nested.map_tensors(lambda t: t if gpu.holds(t) else gpu.upload(t), batch)
            return _Slot(batch, ready=gpu.record())

    def stop(self, thread: threading.Thread) -> None:
        self.stopped = True
        self.room.release()
        if thread is not threading.current_thread():
            thread.join(_STOP_SECONDS)
        self.slots, waiting = queue.SimpleQueue(), self.slots
        waiting.put(_Slot(error=StopIteration()))  # wakes a loop that another thread has closed


class Prefetching(Iterator[Any]):
    """One pass. It stops when it ends, fails, is closed, or is dropped, as after `break`.

    `load` runs in the background thread and `transform` in the loop's, both on the side stream.
    """

    def __init__(
        self,
        items: Iterable[Any],
        gpu: Cuda | None,
        stream: Stream,
        depth: int,
        load: Stage | None = None,
        transform: Stage | None = None,
    ) -> None:
        self._feed = feed = _Feed(gpu, stream, depth)
        self._transform = transform
        self._ahead: _Slot | None = None
        iterator = iter(items)
        if gpu is not None:  # the stages may use tensors that the loop's stream is still making
            earlier = gpu.record()
            with feed.on_stream():
                gpu.wait(earlier)
        thread = threading.Thread(
            target=feed.produce, args=(iterator, load), name="gpuload-prefetch", daemon=True
        )
        thread.start()
        self._stop = weakref.finalize(self, feed.stop, thread)

    def __next__(self) -> Any:
        if not self._stop.alive:
            raise StopIteration
        feed = self._feed
        try:
            batch, error, ready = self._ahead or self._finish(feed.slots.get())
            self._ahead = None
            if error is not None:
                raise error
            feed.room.release()
            if feed.gpu is not None:
                feed.gpu.wait(ready)
                for tensor in filter(feed.gpu.holds, nested.tensors(batch)):
                    feed.gpu.keep(tensor)
                # Queue the next transform now, so that it runs beside this batch's step.
                if self._transform is not None and not feed.slots.empty():
                    self._ahead = self._finish(feed.slots.get())
            return batch
        except BaseException:
            error = None  # or its traceback would hold this frame, and the frame the error
            self.close()
            raise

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

    def __init__(self, iterable: Iterable[Any], gpu: Cuda | None, depth: int) -> None:
        self._iterable, self._gpu, self._depth = iterable, gpu, checked_depth(depth)
        self._stream = gpu and gpu.new_stream()
        self._passes: weakref.WeakSet[Prefetching] = weakref.WeakSet()
        self._own: Prefetching | None = None

    def __iter__(self) -> Prefetching:
        if self._own is not None and isinstance(self._iterable, Iterator):
            return self._own  # go on from where `next` left off
        started = Prefetching(self._iterable, self._gpu, self._stream, self._depth)
        self._passes.add(started)
        return started

    def __next__(self) -> Any:
        self._own = self._own or iter(self)
        return next(self._own)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Stop every pass that is under way."""
        for started in list(self._passes):
            started.close()
        self._own = None

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def checked_depth(depth: int) -> int:
    if not isinstance(depth, int) or depth < 1:
        raise ValueError(f"depth={depth!r} must be a whole number of batches, at least 1")
    return depth


def prefetch(iterable: Iterable[Any], device: DeviceLike = None, depth: int = 2) -> Prefetcher:
    """Iterate in a background thread, and move each item to `device` on a side stream.

    Dicts, lists, tuples and dataclasses keep their structure. Tensors and numeric NumPy arrays
    become tensors on the device, and anything else passes through. The loop's current stream may
    use an item at once, and owns it. An error is raised at the item that it spoiled.

    Args:
        device: None means CUDA where there is one, else the CPU.
        depth: How many items may exist that the loop has not received. After a `break` they are
            dropped, so a one-shot iterator loses them.
    """
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"prefetch needs an iterable, not a {type(iterable).__name__}")
    return Prefetcher(iterable, devices.resolve(device), depth)
