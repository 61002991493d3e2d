"""Decoded chunks that a loader holds from their first use to their last, within one pass.

`stays.py` knows which those are. Each lies where it was decoded, on the host or on the GPU, in one
allocation. The batches that load at once share them, and the first to come decodes.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.common.options import format_bytes
from gpuload.common.segments import changes, round_up, starts
from gpuload.errors import FallbackWarning
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.plan.boxes import Boxes, crops
from gpuload.reading.plan.locate import LAST_FOUND
from gpuload.reading.plan.pieces import ChunkedWindows
from gpuload.reading.plan.planner import Copies
from gpuload.reading.runner import host_memory
from gpuload.reading.stats import ReadStats
from gpuload.reading.stays import Read, Stays, chunk_keys, uses_of
from gpuload.runtime import threads
from gpuload.runtime.lru import Lru

_HOST, _GPU = 1, 2
_ALIGNMENT = 64
_GAPS_A_READ = 4  # each takes a plan of its own
_HEADROOM = 1.5  # for the gaps between chunks that leave at different times

Fill = Callable[[Boxes, np.ndarray, Tensor], object]  # reads some chunks' boxes into a tensor


class Holding(NamedTuple):
    """What is held of one read's chunks. It stays as it is until the step ends."""

    held: np.ndarray  # for each chunk
    copies: Copies  # of their pieces, out of `memory`
    memory: Tensor


class HeldChunks:
    """The chunks of one pass.

    Args:
        coming: The reads of each step of the pass, in order.
        horizon: How many steps it looks ahead.
        memory: The loader's limit, in bytes. `batches` batches come out of it first.

    Attributes:
        remote_files: Those that this pass has found, so that a held chunk costs no request.
    """

    def __init__(
        self,
        coming: Iterator[Sequence[Read]],
        horizon: int,
        memory: int,
        batches: int,
        stats: ReadStats,
    ) -> None:
        self._coming, self._horizon, self._stats = coming, horizon, stats
        self._limit, self._batches = memory, batches
        self._batches_nbytes = 0
        self.remote_files = Lru(LAST_FOUND.budget)
        self._stays = Stays(horizon)
        self._added = 0
        self._looking = threading.Lock()
        self._changed = threading.Condition()  # guards the stays and the memory
        self._memory: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def during(self, step: int) -> Iterator[None]:
        """Every step of the pass goes through this once, and reads within it."""
        with self._looking:
            while self._added <= step + self._horizon:
                threads.check_stop()
                self._add(next(self._coming, ()))
        try:
            yield
        finally:
            with self._changed:
                self._stays.end(step)

    def _add(self, reads: Sequence[Read]) -> None:
        try:
            uses = uses_of(reads)
        except IndexError:  # a window leaves its array, which its own batch will report
            uses = uses_of(())
        if not self._batches_nbytes:
            sizes = [w.extent.prod(axis=1).sum() * a[0].dtype.itemsize for a, w, _ in reads]
            self._batches_nbytes = self._batches * int(sum(sizes))
        with self._changed:
            self._stays.add(self._added, uses)
        self._added += 1

    def hold(
        self, step: int, chunked: ChunkedWindows, engine: Engine | None, fill: Fill
    ) -> Holding:
        """Decode the chunks that later steps will read too. With an `engine`, on its GPU."""
        place = _GPU if engine else _HOST
        keys = chunk_keys(chunked.arrays, chunked.info, chunked.chunk_array, chunked.chunk_index)
        versions = _versions(chunked)
        with self._changed:
            rows = self._stays.find(step, keys)
            boxes, chunks = self._foreseen(chunked, rows)
            entering = self._entering(chunks, rows)
            if len(entering) and place not in self._memory:
                self._memory[place] = self._allocate(engine)
            memory = self._memory.get(place, torch.empty(0, dtype=torch.uint8, device="cpu"))
            groups = self._make_room(step, place, len(memory), entering, rows, versions)
        try:
            while groups:
                group, offset, nbytes = groups[-1]
                fill(boxes, group, memory[offset : offset + nbytes])
                self._filled(rows[groups.pop()[0]], place)
        finally:
            for group, _, _ in groups:
                self._filled(rows[group], 0)

        own = rows[chunks]
        offsets = np.full(len(rows), -1)
        with self._changed:
            self._changed.wait_for(lambda: not self._stays.table.filling[own].any())
            table = self._stays.table
            # A chunk whose file has changed is read from it for the rest of its stay.
            usable = (table.place[own] == place) & (table.version[own] == versions[chunks])
            offsets[chunks[usable]] = table.offset[own[usable]]
        return Holding(offsets >= 0, crops(chunked, boxes, offsets), memory)

    def _foreseen(self, chunked: ChunkedWindows, rows: np.ndarray) -> tuple[Boxes, np.ndarray]:
        """The chunks' boxes, and which chunks are stored and have all their pieces in their box."""
        pieces, table = chunked.pieces, self._stays.table
        ndim = pieces.origin.shape[1]
        foreseen = (rows >= 0) & (chunked.locations.file >= 0)
        if not foreseen.any():
            return Boxes(chunked.chunk_index, chunked.chunk_index), rows[:0]
        low, high = table.low[rows, -ndim:], table.high[rows, -ndim:]
        before = pieces.origin < low[pieces.chunk]
        beyond = pieces.origin + pieces.extent > high[pieces.chunk]
        foreseen[pieces.chunk[(before | beyond).any(axis=1)]] = False
        return Boxes(low, high - low), foreseen.nonzero()[0]

    def _entering(self, chunks: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Those to hold that are not held yet. Those that save most for their size come first."""
        table = self._stays.table
        chunks = chunks[(table.place[rows[chunks]] == 0) & table.worth_holding(rows[chunks])]
        chunks = chunks[rows[chunks].argsort()]
        chunks = chunks[changes(rows[chunks])]  # two objects may have opened one array
        return chunks[(table.nbytes[rows[chunks]] / table.saved_nbytes[rows[chunks]]).argsort()]

    def _allocate(self, engine: Engine | None) -> Tensor:
        budget = max(self._limit - self._batches_nbytes, 0)
        if engine is None:  # a page takes memory only once it is written
            return torch.from_numpy(np.empty(min(budget, host_memory() // 2), np.uint8))
        table = self._stays.table
        in_sight = int(table.nbytes[table.worth_holding()].sum())
        nbytes = min(budget, round_up(int(_HEADROOM * in_sight), _ALIGNMENT))
        try:
            with engine.gpu.use(engine.decode_stream):
                return engine.gpu.empty((nbytes,), torch.uint8)
        except torch.OutOfMemoryError:
            warnings.warn(
                f"the GPU has no room for {format_bytes(nbytes)} of decoded chunks, so each batch "
                "decodes its own: lower memory=, or pass route='host' to hold them on the host",
                FallbackWarning,
                stacklevel=1,
            )
            return torch.empty(0, dtype=torch.uint8, device="cpu")

    def _make_room(
        self,
        step: int,
        place: int,
        capacity: int,
        chunks: np.ndarray,
        rows: np.ndarray,
        versions: np.ndarray,
    ) -> list[tuple[np.ndarray, int, int]]:
        """Give these chunks memory, as far as it goes: groups, each with its offset and size."""
        table = self._stays.table
        groups: list[tuple[np.ndarray, int, int]] = []
        while len(chunks) and len(groups) < _GAPS_A_READ:
            sizes = table.nbytes[rows[chunks]]
            offset, room = self._gap(place, capacity, int(sizes.sum()))
            fits = sizes <= room
            fits &= (sizes * fits).cumsum() <= room
            if not fits.any():
                break
            group, chunks = np.sort(chunks[fits]), chunks[~fits]
            own = rows[group]
            table.place[own], table.filling[own], table.version[own] = place, 1, versions[group]
            table.offset[own] = offset + starts(table.nbytes[own])
            groups.append((group, offset, int(table.nbytes[own].sum())))
        if groups:
            self._stats.note_peak(held_bytes=int(table.nbytes[table.place > 0].sum()))
        if len(chunks):
            wanted = table.nbytes[table.worth_holding() & (table.first_step <= step)].sum()
            if (memory := int(_HEADROOM * wanted) + self._batches_nbytes) > self._limit:
                self._stats.note_peak(wanted_memory=memory)
        return groups

    def _gap(self, place: int, capacity: int, nbytes: int) -> tuple[int, int]:
        """The offset and the size of the first gap that has room, or else of the largest."""
        table = self._stays.table
        held = (table.place == place).nonzero()[0]
        held = held[table.offset[held].argsort()]
        begins = round_up(np.append(0, table.offset[held] + table.nbytes[held]), _ALIGNMENT)
        sizes = np.append(table.offset[held], capacity) - begins
        best = np.minimum(sizes, nbytes).argmax()
        return int(begins[best]), int(sizes[best])

    def _filled(self, rows: np.ndarray, place: int) -> None:
        with self._changed:
            self._stays.table.filling[rows] = 0
            self._stays.table.place[rows] = place
            self._changed.notify_all()


def _versions(chunked: ChunkedWindows) -> np.ndarray:
    """For each chunk, a number that differs once its file has changed."""
    at = chunked.locations
    stored = at.file >= 0
    versions = np.zeros(len(stored), np.int64)
    versions[stored] = list(map(hash, at.files.cache_keys(at.file[stored], at.offset[stored])))
    return versions
