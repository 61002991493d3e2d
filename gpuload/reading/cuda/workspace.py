"""The one block of GPU memory that reading uses. Every buffer of every wave is a part of it.

    | compressed bytes |      | decoded bytes, tables and scratch |      | compressed bytes |

Waves take the two ends in turn, so one is uploaded while another decodes. They all decode on one
stream, so they share the middle.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from gpuload.common.segments import round_up
from gpuload.runtime import threads
from gpuload.runtime.device import Cuda, Event, Stream

PAGE_BYTES = 4096  # GPUDirect Storage wants its targets aligned to this
_PART_ALIGNMENT = 512
Sizes = dict[str, int]  # the bytes of each buffer that a wave uses while it decodes


def needed_nbytes(fetched_nbytes: int, sizes: Sizes) -> int:
    """The smallest workspace that holds a wave, and the compressed bytes of another like it."""
    return 2 * round_up(fetched_nbytes, PAGE_BYTES) + round_up(_offsets(sizes)[-1], PAGE_BYTES)


def _offsets(sizes: Sizes) -> list[int]:
    """Where each buffer begins if they are laid end to end, and where the last ends."""
    padded = [nbytes + -nbytes % _PART_ALIGNMENT for nbytes in sizes.values()]
    return list(itertools.accumulate(padded, initial=0))


class Block:
    """The workspace's memory. It goes back to torch when the last reader lets go of this."""

    def __init__(self) -> None:
        self.memory: Tensor | None = None
        self.address = self.nbytes = 0
        self.is_registered: bool | None = None  # with cuFile; None until that was tried
        self.before_free = contextlib.ExitStack()
        weakref.finalize(self, self.before_free.close).atexit = False

    def free(self) -> None:
        self.before_free.close()
        self.memory, self.nbytes, self.is_registered = None, 0, None


class Claim:
    """The parts of the block that one wave has."""

    def __init__(self, block: Block, fetched_nbytes: int, sizes: Sizes, *, on_left: bool) -> None:
        self.block, self.sizes, self.on_left = block, sizes, on_left
        self.done: Event = None  # set once all its work is queued
        *offsets, work_nbytes = _offsets(sizes)
        usable = block.nbytes // PAGE_BYTES * PAGE_BYTES
        fetched = block.address + (0 if on_left else usable - round_up(fetched_nbytes, PAGE_BYTES))
        work = block.address + (usable - work_nbytes) // 2
        self.addresses = dict(zip(sizes, map(work.__add__, offsets), strict=True), fetched=fetched)
        self._fetched = range(fetched, fetched + fetched_nbytes)
        self._work = range(work, work + work_nbytes)

    def collides(self, other: "Claim") -> bool:
        pairs = (
            (self._fetched, other._fetched),
            (self._fetched, other._work),
            (self._work, other._fetched),
        )
        return any([max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs])

    def tensor(self, address: int, nbytes: int) -> Tensor:
        """Bytes of the block, for a copy. Keep it no longer than the claim."""
        assert self.block.memory is not None
        start = address - self.block.address
        return self.block.memory[start : start + nbytes]


class Workspace:
    """Shared by every reader of one GPU. It grows as reads need, up to their `device_memory`."""

    def __init__(self, gpu: Cuda, stream: Stream) -> None:
        self._gpu = gpu
        self._stream = stream  # nothing else is allocated on it, so torch never splits the block
        self._block: Callable[[], Block | None] = lambda: None
        self._nbytes = 0  # of the latest block
        self._awaited_nbytes = 0  # that must be free before `auto` tries again
        self._claims: list[Claim] = []
        self._changed = threading.Condition()

    def block(self) -> Block:
        with self._changed:
            if (block := self._block()) is None:
                self._block = weakref.ref(block := Block())
            return block

    def claim(self, fetched_nbytes: int, sizes: Sizes, budget: int) -> Claim:
        """Wait until a wave has room. It must need no more than `budget`."""
        block = self.block()
        needed = needed_nbytes(fetched_nbytes, sizes)
        while True:
            threads.check_stop()
            with self._changed:
                if block.nbytes < needed and not self._claims:
                    self._allocate(block, min(max(1 << needed.bit_length(), self._nbytes), budget))
                on_left = not (self._claims and self._claims[-1].on_left)
                claim = Claim(block, fetched_nbytes, sizes, on_left=on_left)
                in_the_way = [c for c in self._claims if block.nbytes < needed or c.collides(claim)]
                if not in_the_way:
                    self._claims.append(claim)
                    return claim
            self._wait_for(in_the_way[0])

    def mark_queued(self, claim: Claim, done: Event) -> None:
        with self._changed:
            claim.done = done
            self._changed.notify_all()

    def release(self, claims: list[Claim]) -> None:
        """Their work must have ended. Any thread may release a claim, and more than once."""
        with self._changed:
            self._claims = [each for each in self._claims if each not in claims]
            self._changed.notify_all()

    def give_up(self) -> None:
        """The GPU is full. Free the block, and be `short` until the GPU has room for it."""
        while True:
            threads.check_stop()
            with self._changed:
                if not (oldest := self._claims[:1]):
                    self.block().free()
                    self._awaited_nbytes = self._nbytes
                    return
            self._wait_for(*oldest)

    def is_short(self) -> bool:
        """A failed allocation makes torch empty its pools, so it must not fail for every batch."""
        if self._awaited_nbytes and self._gpu.free_bytes() >= self._awaited_nbytes:
            self._awaited_nbytes = 0
        return self._awaited_nbytes > 0

    def _allocate(self, block: Block, nbytes: int) -> None:
        block.free()
        if 0 < self._nbytes < nbytes:
            self._gpu.empty_cache()  # or torch would keep the smaller block reserved as well
        self._nbytes = nbytes
        with self._gpu.use(self._stream), torch.inference_mode(False):
            block.memory = self._gpu.empty((nbytes,), torch.uint8)
        block.address, block.nbytes = block.memory.data_ptr(), nbytes

    def _wait_for(self, claim: Claim) -> None:
        """Wait until this wave has ended, or for a moment if it is not queued yet."""
        with self._changed:
            if claim.done is None and claim in self._claims:
                self._changed.wait(threads.POLL_SECONDS)
        if claim.done is not None:
            self._gpu.block(claim.done)
            self.release([claim])
