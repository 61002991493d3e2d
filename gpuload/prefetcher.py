"""`gl.prefetch`: stay a bounded number of batches ahead of a loop.

Background threads load batches and upload them on a side stream. A transform runs on that
stream too, but is called from the loop's thread: compiled functions keep state per thread, and in
torch 2.11 they fail if called while another thread compiles.
"""

import atexit
import collections
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from gpuload.runtime import device as devices
from gpuload.runtime import modes, pytree, stalls, threads, turns
from gpuload.runtime.device import Cuda, DeviceLike, Event
from gpuload.runtime.turns import Limits, Turn

Load = Callable[[Any, Turn], Any]  # of an item, and its batch's turn
Stage = Callable[[Any], Any]
MEMORY = "4GiB"
_MAX_THREADS = 9  # more batches at once would gain nothing, even from a distant server


class _Result(NamedTuple):
    batch: Any = None
    error: BaseException | None = None  # StopIteration marks the end
    ready: Event = None  # the GPU's work on the batch ends here


class _Feed:
    """What the background threads use. It does not refer to the iterator, so that can be freed."""

    def __init__(self, gpu: Cuda | None, queue: turns.BatchQueue) -> None:
        self.gpu = gpu
        self.stream = gpu and gpu.side_stream
        self.queue = queue
        self.stopped = threading.Event()
        self.pid = os.getpid()
        self.threads: list[threading.Thread] = []
        _FEEDS.add(self)

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        return self.gpu.use(self.stream) if self.gpu else contextlib.nullcontext()

    def produce(self, items: Iterator[Any], load: Load | None, earlier: Event) -> None:
        """The body of each background thread. Its GPU work follows the event `earlier`."""
        threads.stop_with(self.stopped)
        prepared = False
        while turn := self.queue.next_turn():
            try:
                if not prepared:
                    self._prepare_thread(earlier)
                    prepared = True
                self.queue.finish(turn, *self._load_next(items, load, turn))
            except BaseException as error:
                self.queue.finish(turn, _Result(error=error), 0, last=True)

    def _prepare_thread(self, earlier: Event) -> None:
        if self.gpu is None:
            return
        self.gpu.select()  # a new thread starts on GPU 0, whatever the rank
        if earlier is not None:
            for stream in (self.gpu.current_stream(), self.stream):
                with self.gpu.use(stream):
                    self.gpu.wait(earlier)

    def _load_next(
        self, items: Iterator[Any], load: Load | None, turn: Turn
    ) -> tuple[_Result, int]:
        gpu = self.gpu
        item = next(items)
        self.queue.admit_next()
        # The iterable ran on this thread's own stream, and may have left work queued there.
        on_gpu = list(filter(gpu.holds, pytree.tensors(item))) if gpu else []
        made = gpu.record() if gpu and on_gpu else None
        with self.on_stream():
            if gpu and on_gpu:
                gpu.wait(made)
                for tensor in on_gpu:
                    gpu.keep(tensor)
            batch = load(item, turn) if load else item
            turn.wait_for_room()
            batch, nbytes = pytree.to_device(batch, gpu)
            return _Result(batch, ready=gpu and gpu.record()), nbytes

    def stop(self) -> None:
        if os.getpid() == self.pid:  # a forked child has none of the threads
            self.stopped.set()
            self.queue.close()
            threads.join_briefly(self.threads)


_FEEDS: weakref.WeakSet[_Feed] = weakref.WeakSet()  # a running thread keeps its feed here


@atexit.register
def _end_all() -> None:
    feeds = list(_FEEDS)
    for feed in feeds:
        feed.stop()
    threads.end_at_exit([thread for feed in feeds for thread in feed.threads])


class PrefetchIterator(Iterator[Any]):
    """One pass over `items`. It stops when it ends, fails, is closed, or is dropped by `break`.

    `load` runs in a background thread and `transform` in the loop's, both on the side stream.
    If `ordered`, their work follows what the calling thread's stream has queued so far.
    With `overlap`, `load` runs for several batches at once, and must wait for its turn's room.

    Attributes:
        held_seconds: How long the loop was held back for the GPU to catch up with its steps.
    """

    def __init__(
        self,
        items: Iterable[Any],
        gpu: Cuda | None,
        limits: Limits,
        load: Load | None = None,
        transform: Stage | None = None,
        ordered: bool = True,
        overlap: bool = False,
    ) -> None:
        self._feed = feed = _Feed(gpu, turns.BatchQueue(limits, overlap))
        self._transform = transform
        self._modes = modes.current()
        self._steps: collections.deque[Event] = collections.deque()
        self.held_seconds = 0.0
        self._ahead: _Result | None = None  # the next batch, if it is transformed already
        args = iter(items), load, gpu.record() if gpu and ordered else None
        self.threads = [
            threading.Thread(target=feed.produce, args=args, name="gpuload-prefetch", daemon=True)
            for _ in range(min(limits.depth + 1, _MAX_THREADS) if overlap else 1)
        ]
        for thread in self.threads:
            thread.start()
            feed.threads.append(thread)
        self._stop = weakref.finalize(self, feed.stop)
        self._stop.atexit = False  # `_end_all` does that

    def __next__(self) -> Any:
        feed = self._feed
        if not self._stop.alive:
            raise StopIteration
        if os.getpid() != feed.pid:
            raise RuntimeError(
                "this pass began before a fork, and its threads are in the parent: start a new loop"
            )
        try:
            if feed.gpu is not None:
                self._keep_pace(feed.gpu)
            batch, error, ready = self._ahead or self._transformed(stalls.take_or_warn(feed.queue))
            self._ahead = None
            if error is not None:
                raise error
            feed.queue.mark_delivered()
            if feed.gpu is not None:
                feed.gpu.wait(ready)
                for tensor in filter(feed.gpu.holds, pytree.tensors(batch)):
                    feed.gpu.keep(tensor)
                # Queue the next transform now, so that it runs beside this batch's step.
                if self._transform is not None and (loaded := feed.queue.take(0)):
                    self._ahead = self._transformed(loaded)
            return batch
        except BaseException:
            error = loaded = None  # or the error and this frame would form a reference cycle
            self.close()
            raise

    def _keep_pace(self, gpu: Cuda) -> None:
        """A batch takes memory until its step has run, so only `depth` steps may be queued."""
        self._steps.append(gpu.record())
        if len(self._steps) > self._feed.queue.limits.depth:
            began = time.perf_counter()
            gpu.block(self._steps.popleft())
            self.held_seconds += time.perf_counter() - began

    def _transformed(self, loaded: _Result) -> _Result:
        if self._transform is None or loaded.error is not None:
            return loaded
        feed = self._feed
        try:
            with feed.on_stream(), modes.restored(self._modes):
                return _Result(self._transform(loaded.batch), ready=feed.gpu and feed.gpu.record())
        except Exception as error:
            return _Result(error=error)

    def close(self) -> None:
        self._stop()
        self._ahead = None


class Prefetcher(contextlib.AbstractContextManager["Prefetcher"]):
    """What `gl.prefetch` returns. Each `for` loop over it starts a pass."""

    def __init__(self, iterable: Iterable[Any], device: DeviceLike, limits: Limits) -> None:
        self._iterable = iterable
        self._device = devices.Deferred(device)
        self._limits = limits
        self._passes: weakref.WeakSet[PrefetchIterator] = weakref.WeakSet()
        self._current: PrefetchIterator | None = None  # the pass that `next(self)` advances

    def __iter__(self) -> PrefetchIterator:
        is_one_shot = isinstance(self._iterable, Iterator)
        if self._current is not None and is_one_shot:
            return self._current
        started = PrefetchIterator(self._iterable, self._device.settle(), self._limits)
        self._passes.add(started)
        if is_one_shot:  # after a `break`, the next loop gets the items that were fetched ahead
            self._current = started
        return started

    def __next__(self) -> Any:
        self._current = self._current or iter(self)
        return next(self._current)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Prefetcher of a {type(self._iterable).__name__}, onto {self._device}>"

    def close(self) -> None:
        """Stop every pass that is running."""
        for started in list(self._passes):
            started.close()
        self._current = None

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
    become tensors on the device, and anything else passes through. The loop owns each item, and
    its current stream may use it at once. An error is raised in place of the item that failed.

    Args:
        device: None means CUDA where there is one, else the CPU.
        depth: How many items to prepare ahead of the loop. To go on with a one-shot iterator after
            a `break`, loop over the same prefetcher again: it has those items.
        memory: The most memory that those items may take together. One item is always allowed.
        timeout: Raise `TimeoutError` after waiting this many seconds for an item.
    """
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"prefetch needs an iterable, not a {type(iterable).__name__}")
    return Prefetcher(iterable, device, Limits.of(depth, memory, timeout))
