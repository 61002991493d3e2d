"""Share `device_memory` among the waves of all the batches that a reader has in flight."""

import threading
from dataclasses import dataclass

from torch import Tensor

from gpuload.runtime import threads
from gpuload.runtime.device import Cuda, Event


@dataclass(eq=False)
class Claim:
    """What one wave takes."""

    fetched_nbytes: int
    work_nbytes: int  # for decoding
    buffer: Tensor | None = None  # of the copy stream, so it must outlive the decode stream's use
    done: Event = None  # set once its work is queued


class DeviceMemory:
    """Each wave keeps its fetch buffer until it is decoded.

    Waves decode in turn on one stream, so they reuse the same working memory.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._claims: list[Claim] = []
        self._changed = threading.Condition()

    def claim(self, gpu: Cuda, fetched_nbytes: int, work_nbytes: int) -> Claim:
        """Wait until a wave fits beside the others. Alone, it always does."""
        claim = Claim(fetched_nbytes, work_nbytes)
        while True:
            threads.check_stop()
            with self._changed:
                claims = [*self._claims, claim]
                fetched = sum(each.fetched_nbytes for each in claims)
                if not self._claims or fetched + max(c.work_nbytes for c in claims) <= self.budget:
                    self._claims = claims
                    return claim
                oldest = next((each for each in self._claims if each.done is not None), None)
                if oldest is None:
                    self._changed.wait(threads.POLL_SECONDS)
                    continue
            self.release(gpu, oldest)

    def queued(self, claim: Claim, done: Event) -> None:
        with self._changed:
            claim.done = done
            self._changed.notify_all()

    def release(self, gpu: Cuda, claim: Claim) -> None:
        """Wait for the wave, and free its memory. Any thread may do so, and more than once."""
        if claim.done is not None:
            gpu.block(claim.done)
        with self._changed:
            claim.buffer = None
            self._claims = [each for each in self._claims if each is not claim]
            self._changed.notify_all()
