"""Streams, events and memory that are as hostile as CUDA's rules allow.

* Queued work runs only when the host waits for it, or for something that depends on it.
* Memory is poisoned when it is allocated and when it is freed. Both count as writes on the
  allocating stream, which is exactly how far torch's caching allocator protects a block.
* A part of the workspace counts as an allocation of its own, until another part takes its place.
* Every access carries a vector clock. Two that overlap, with a write and no order, are a violation.
"""

import bisect
import collections
import contextlib
import ctypes
import itertools
import mmap
import threading
import weakref
from typing import NamedTuple

import numpy as np
import torch

from tests.simulated.allocator import Allocator

POISON = 0xA5
ALIGNMENT, SEGMENT_ALIGNMENT = 512, 4096  # as torch's allocator gives
_ACCESSES_KEPT = 200  # of one allocation, among those that the host has waited for
_POISONED_AT_ONCE = 1 << 16  # bytes; the rest is poisoned when its stream gets there
_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.free.argtypes = (ctypes.c_void_p,)


class Violation(AssertionError):
    pass


def memory_at(address, count, dtype=np.uint8):
    nbytes = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype)


class Stream:
    def __init__(self, handle, gpu):
        self.handle, self.gpu = handle, gpu
        self.clock = (
            collections.Counter()
        )  # for each stream, how much of it precedes this one's end
        self.queue = collections.deque()
        self.done = 0
        self.time = 0.0  # when its last work ends, under a virtual clock


class Moment(NamedTuple):
    """A place in a stream: one piece of work, or an event."""

    stream: Stream
    clock: collections.Counter
    label: str = "event"
    time: float = 0.0

    def precedes(self, other):
        return self.clock[self.stream] <= other.clock[self.stream]


class Allocation:
    def __init__(self, nbytes, stream, place):
        pointer = ctypes.c_void_p()
        alignment = ALIGNMENT if place[1] else SEGMENT_ALIGNMENT
        # Exactly sized, so that AddressSanitizer sees an overrun of a single byte.
        _libc.posix_memalign(ctypes.byref(pointer), alignment, ctypes.c_size_t(max(nbytes, 1)))
        self.address, self.nbytes, self.stream = pointer.value, nbytes, stream
        self.place = place  # in the allocator's model
        self.parts = ()  # (low, high) addresses, if it is the workspace
        self.accesses = []
        self.kept_for = set()
        weakref.finalize(self, _libc.free, self.address).atexit = False
        ctypes.memset(self.address, POISON, min(nbytes, _POISONED_AT_ONCE))

    def poison(self):
        if not self.parts:  # each part of the workspace is poisoned when it is made
            ctypes.memset(self.address, POISON, self.nbytes)

    def spoil(self):
        """Freed memory keeps its address, so that a late use is seen. A workspace's pages go."""
        self.poison()
        start = self.address + -self.address % mmap.PAGESIZE
        pages = (self.address + self.nbytes - start) // mmap.PAGESIZE
        if self.parts and pages > 0:
            _libc.madvise(start, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)


class _Thread(threading.local):
    def __init__(self):
        self.gpu = 0
        self.context = None  # the GPU whose context is current; a new thread has none
        self.streams = {}


class Machine:
    def __init__(self):
        self.lock = threading.RLock()
        self.thread = _Thread()
        self.streams = {}
        self.violations = []
        self.host_clock = collections.Counter()
        self.host_waits = []  # (thread, stream)
        self.log = []  # the label of all work, in the order in which it was queued
        self.live_bytes = self.peak_bytes = 0
        self.allocator = Allocator()
        self.timing = None  # a `Timing`, if work takes virtual time
        self._handles = itertools.count(0x1000, 0x10)
        self._defaults = {}
        self._addresses, self._allocations = [], {}
        self._live, self._dropped = set(), collections.deque()

    def violation(self, text):
        """Recorded too, since the library may catch the exception and fall back."""
        self.violations.append(text)
        return Violation(text)

    def new_stream(self, gpu):
        stream = Stream(next(self._handles), gpu)
        self.streams[stream.handle] = stream
        return stream

    def default_stream(self, gpu):
        with self.lock:
            if gpu not in self._defaults:
                self._defaults[gpu] = self.new_stream(gpu)
            return self._defaults[gpu]

    def current_stream(self, gpu):
        return self.thread.streams.get(gpu) or self.default_stream(gpu)

    def stream_for_library(self, handle):
        """Libraries work in whichever context is current in the calling thread."""
        stream = self.streams.get(handle)
        if stream is None or stream.gpu != self.thread.context:
            raise self.violation(f"stream {handle} is not of the context {self.thread.context}")
        return stream

    def enqueue(self, stream, label, run=None, after=None, cost=None):
        with self.lock:
            self._collect()
            if self.timing:
                stream.time = self.timing.end_of(cost, stream.time, after.time if after else 0.0)
            return self._append(stream, label, run, after)

    def _append(self, stream, label, run, after=None):
        stream.clock |= self.host_clock
        if after is not None:
            stream.clock |= after.clock
        stream.clock[stream] += 1
        moment = Moment(stream, stream.clock.copy(), label, stream.time)
        stream.queue.append((run, moment, after))
        self.log.append(label)
        return moment

    def run_until(self, moment):
        with self.lock:
            stream = moment.stream
            while stream.done < moment.clock[stream]:
                run, own, after = stream.queue.popleft()
                if after is not None:
                    self.run_until(after)
                stream.done += 1
                if run is not None:
                    run(own)

    def has_seen(self, moment):
        """Whether the host has waited for it."""
        return moment.clock[moment.stream] <= self.host_clock[moment.stream]

    def block(self, moment):
        if self.timing:
            self.timing.clock.sleep_until(moment.time)
        with self.lock:
            self.run_until(moment)
            self.host_clock |= moment.clock
            self.host_waits.append((threading.current_thread(), moment.stream))

    def allocate(self, nbytes, stream):
        """A NumPy array over fresh device memory, which is freed when the array is dropped."""
        with self.lock:
            self._collect()
            if not (place := self.allocator.take(max(nbytes, 1), stream)):
                raise torch.OutOfMemoryError(f"simulated: no room for {nbytes} bytes")
            allocation = Allocation(nbytes, stream, place)
            moment = self.enqueue(stream, "allocate", lambda _: allocation.poison())
            bisect.insort(self._addresses, allocation.address)
            self._allocations[allocation.address] = allocation
            self._live.add(allocation)
            self.access(moment, allocation.address, nbytes, write=True)
            self.live_bytes += nbytes
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        lease = memory_at(allocation.address, max(nbytes, 1))
        weakref.finalize(lease, self._dropped.append, allocation).atexit = False
        return lease[:nbytes]

    def make_part(self, address, nbytes, stream):
        with self.lock:
            allocation, high = self.find(address), address + nbytes
            moment = self.enqueue(stream, "part", lambda _: ctypes.memset(address, POISON, nbytes))
            self.access(moment, address, nbytes, write=True)
            others = [part for part in allocation.parts if part[1] <= address or high <= part[0]]
            allocation.parts = (*others, (address, high))

    def extents(self):
        """A function that gives the part or allocation around an address, as things are now."""
        with self.lock:
            parts = {each: each.parts for each in self._live if each.parts}

        def extent(address):
            if (each := self.find(address)) is None:
                return None
            whole = [(each.address, each.address + each.nbytes)]
            return next((p for p in parts.get(each, whole) if p[0] <= address < p[1]), None)

        return extent

    @contextlib.contextmanager
    def only_parts(self, extents):
        """Under AddressSanitizer, forbid all of the workspace but these (low, high) addresses."""
        if not hasattr(_libc, "__asan_poison_memory_region"):
            yield
            return

        def mark(verb, low, high):
            function = getattr(_libc, f"__asan_{verb}_memory_region")
            function(ctypes.c_void_p(low), ctypes.c_size_t(high - low))

        wholes = [(a.address, a.address + a.nbytes) for a in self._live if a.parts]
        for verb, ranges in (("poison", wholes), ("unpoison", extents)):
            for each in ranges:
                mark(verb, *each)
        yield
        for each in wholes:
            mark("unpoison", *each)

    def empty_cache(self):
        with self.lock:
            self._collect()
            self.allocator.empty_cache()

    def _collect(self):
        while self._dropped:
            allocation = self._dropped.popleft()
            self.live_bytes -= allocation.nbytes
            self._live.remove(allocation)
            self.allocator.give_back(*allocation.place)
            users = [Moment(s, s.clock.copy()) for s in allocation.kept_for - {allocation.stream}]
            if not users:  # otherwise torch holds the block back until those streams have passed
                moment = self._append(allocation.stream, "free", lambda _, a=allocation: a.spoil())
            else:
                clock = allocation.stream.clock | self.host_clock
                for user in users:
                    clock |= user.clock
                moment = Moment(Stream(0, allocation.stream.gpu), clock, "free")
                moment.clock[moment.stream] = 1
            self._check(allocation, moment, 0, allocation.nbytes, write=True)

    def find(self, address):
        with self.lock:
            at = bisect.bisect_right(self._addresses, address) - 1
            allocation = self._allocations[self._addresses[at]] if at >= 0 else None
            inside = allocation and address <= allocation.address + allocation.nbytes
            return allocation if inside else None

    def access(self, moment, address, nbytes=None, write=False):
        """Note that `moment` touches memory. With no size, the rest of its part or allocation."""
        with self.lock:
            allocation = self.find(address)
            if allocation is None or allocation.stream.gpu != moment.stream.gpu:
                raise self.violation(f"{moment.label} uses memory that is not on its GPU")
            low = address - allocation.address
            if nbytes is None and allocation.parts:
                if not (part := self.extents()(address)):
                    raise self.violation(f"{moment.label} uses memory between the parts")
                nbytes = part[1] - address
            high = allocation.nbytes if nbytes is None else low + nbytes
            if high > allocation.nbytes:
                raise self.violation(f"{moment.label} runs past the end of an allocation")
            self._check(allocation, moment, low, high, write)

    def _check(self, allocation, moment, low, high, write):
        for other, other_low, other_high, other_write in allocation.accesses:
            if not (write or other_write) or high <= other_low or other_high <= low:
                continue
            if other.label == "free" and not moment.precedes(other):
                self.violation(f"{moment.label} uses memory that may have been freed")
            elif not (other.precedes(moment) or moment.precedes(other)):
                self.violation(f"{moment.label} is not ordered against {other.label}")
        allocation.accesses.append((moment, low, high, write))
        if len(accesses := allocation.accesses) > 2 * _ACCESSES_KEPT and allocation.parts:
            older = accesses[:-_ACCESSES_KEPT]
            accesses[:-_ACCESSES_KEPT] = [each for each in older if not self.has_seen(each[0])]

    def finish(self):
        for stream in list(self.streams.values()):
            self.block(self.enqueue(stream, "finish"))
        if self.violations:
            raise Violation("; ".join(dict.fromkeys(self.violations)))
