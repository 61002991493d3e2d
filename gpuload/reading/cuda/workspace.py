"""The one block of GPU memory that reading uses. Every buffer of every wave is a part of it.

    | compressed bytes |      | decoded bytes, tables and scratch |      | compressed bytes |

Waves take the two ends in turn, so one is uploaded while another decodes. They all decode on one
stream, so they share the middle.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpuload.common.segments import round_up
from gpuload.runtime import threads
from gpuload.runtime.device import Cuda, Event, Stream

PAGE_BYTES = 4096  # GPUDirect Storage wants its targets aligned to this
_PART_ALIGNMENT = 512
Buffers = dict[str, tuple[int, torch.dtype]]  # the length and the dtype of each


def work_nbytes(buffers: Buffers) -> int:
    return sum([_padded(count * dtype.itemsize) for count, dtype in buffers.values()])


def needed_nbytes(fetched_nbytes: int, buffers: Buffers) -> int:
    """The smallest workspace that holds a wave, and the compressed bytes of another like it."""
    return 2 * round_up(fetched_nbytes, PAGE_BYTES) + round_up(work_nbytes(buffers), PAGE_BYTES)


def _padded(nbytes: int) -> int:
    return round_up(nbytes, _PART_ALIGNMENT)


class Block:
    """The workspace's memory. It goes back to torch when the last reader lets go of this."""

    def __init__(self) -> None:
        self.memory: Tensor | None = None
        self.nbytes = 0
        self.is_registered: bool | None = None  # with cuFile; None until that was tried
        self.before_free = contextlib.ExitStack()
        weakref.finalize(self, self.before_free.close).atexit = False

    def free(self) -> None:
        self.before_free.close()
        self.memory, self.nbytes, self.is_registered = None, 0, None


@dataclass(eq=False)
class Claim:
    """The bytes of the block that one wave has."""

    block: Block
    fetched: range
    work: range
    done: Event = None  # set once all its work is queued

    def collides(self, other: "Claim") -> bool:
        pairs = (
            (self.fetched, other.fetched),
            (self.fetched, other.work),
            (self.work, other.fetched),
        )
        return any([max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs])

    def parts(self, gpu: Cuda, start: int, buffers: Buffers) -> dict[str, Tensor]:
        """Lay buffers end to end."""
        assert self.block.memory is not None
        parts = {}
        for name, (count, dtype) in buffers.items():
            parts[name] = gpu.part(self.block.memory, start, count, dtype)
            start += _padded(count * dtype.itemsize)
        return parts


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

    def claim(self, fetched_nbytes: int, buffers: Buffers, budget: int) -> Claim:
        """Wait until a wave has room. It must need no more than `budget`."""
        block = self.block()
        needed = needed_nbytes(fetched_nbytes, buffers)
        sizes = round_up(fetched_nbytes, PAGE_BYTES), work_nbytes(buffers)

        def in_the_way() -> list[Claim]:
            if block.nbytes < needed:
                return self._claims
            return list(filter(self._place(block, *sizes).collides, self._claims))

        with self._once_clear_of(in_the_way):
            if block.nbytes < needed:
                self._allocate(block, min(max(1 << needed.bit_length(), self._nbytes), budget))
            self._claims.append(claim := self._place(block, *sizes))
        return claim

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
        with self._once_clear_of(lambda: self._claims):
            self.block().free()
            self._awaited_nbytes = self._nbytes

    def is_short(self) -> bool:
        """A failed allocation makes torch empty its pools, so it must not fail for every batch."""
        if self._awaited_nbytes and self._gpu.free_bytes() >= self._awaited_nbytes:
            self._awaited_nbytes = 0
        return self._awaited_nbytes > 0

    def _place(self, block: Block, fetched_nbytes: int, work_nbytes: int) -> Claim:
        end = block.nbytes // PAGE_BYTES * PAGE_BYTES
        left_is_taken = any([each.fetched and not each.fetched.start for each in self._claims[-1:]])
        first = end - fetched_nbytes if left_is_taken else 0
        middle = (end - work_nbytes) // 2
        return Claim(block, range(first, first + fetched_nbytes), range(middle, end - middle))

    def _allocate(self, block: Block, nbytes: int) -> None:
        block.free()
        if 0 < self._nbytes < nbytes:
            self._gpu.empty_cache()  # or torch would keep the smaller block reserved as well
        self._nbytes = nbytes
        with self._gpu.use(self._stream), torch.inference_mode(False):
            block.memory, block.nbytes = self._gpu.empty((nbytes,), torch.uint8), nbytes

    @contextlib.contextmanager
    def _once_clear_of(self, in_the_way: Callable[[], list[Claim]]) -> Iterator[None]:
        """Wait for those waves to end, oldest first, and then hold the lock."""
        while True:
            threads.check_stop()
            with self._changed:
                if not (oldest := in_the_way()[:1]):
                    yield
                    return
                if oldest[0].done is None:
                    self._changed.wait(threads.POLL_SECONDS)
                    continue
            self._gpu.block(oldest[0].done)
            self.release(oldest)
