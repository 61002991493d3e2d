"""Which chunks the coming steps will read again, and which part of each.

A *stay* is all the uses of one chunk within `horizon` steps of the first. It is complete by the
time that its first step is read, since the steps are added that far ahead.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from gpuload.common.segments import Columns, c_strides, changes
from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec
from gpuload.reading.plan.array_info import ArrayInfo, array_info
from gpuload.reading.plan.pieces import touched_chunks
from gpuload.reading.plan.windows import Pad, Windows, confine

Read = tuple[Sequence[Array], Windows, Pad | list[Pad]]
_AXES = 8  # an array with fewer has leading axes of length 1
# A larger blosc chunk is read in part, and a patch then decodes a few times its own size.
_PARTLY_READ_BYTES = 1 << 20
_PART_COST = 3


@dataclasses.dataclass
class StayTable(Columns):
    """A row with no uses left is free."""

    key: np.ndarray  # of the chunk
    first_step: np.ndarray
    uses: np.ndarray  # the steps that have yet to read it
    low: np.ndarray  # (n, _AXES) the box around all that they read
    high: np.ndarray
    itemsize: np.ndarray
    nbytes: np.ndarray  # of the box
    saved_nbytes: np.ndarray  # about how much its steps would decode if it were not held
    # The rest is for `HeldChunks`.
    place: np.ndarray  # 0 unless it is held
    offset: np.ndarray  # in that place's memory
    version: np.ndarray  # a hash of its file's
    filling: np.ndarray  # 1 while it is being decoded

    @classmethod
    def zeros(cls, count: int) -> "StayTable":
        names = [field.name for field in dataclasses.fields(cls)]
        shapes = [(count, _AXES) if name in ("low", "high") else count for name in names]
        return cls(*[np.zeros(shape, np.int64) for shape in shapes])

    def worth_holding(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return (self.uses[rows] > 1) & (self.saved_nbytes[rows] >= self.nbytes[rows])


def can_stay(array: Array) -> bool:
    """The operating system keeps local files already, so those gain only if they are compressed."""
    layout = array.layout
    plain = layout is not None and layout.codec == Codec.RAW and not layout.blosc
    return array.chunked and array.ndim <= _AXES and (array.remote or not plain)


def chunk_keys(
    arrays: Sequence[Array], info: ArrayInfo, array_id: np.ndarray, index: np.ndarray
) -> np.ndarray:
    """The same for all objects that opened one array."""
    names = np.array([hash((array.name, array.shape, array.encoding)) for array in arrays])
    grid = -(-info.shape // info.chunk_shape)
    return names[array_id] + np.vecdot(index, c_strides(grid)[array_id])


def uses_of(reads: Sequence[Read]) -> StayTable:
    """A stay of one use for each chunk that these reads touch, sorted by key. No file is opened."""
    pieces = StayTable.join([StayTable.zeros(0), *[_pieces(*read) for read in reads]])
    if not len(pieces):
        return pieces
    pieces = pieces[pieces.key.argsort()]
    heads = changes(pieces.key).nonzero()[0]
    uses = pieces[heads]
    uses.low = np.minimum.reduceat(pieces.low, heads)
    uses.high = np.maximum.reduceat(pieces.high, heads)
    uses.saved_nbytes = np.add.reduceat(pieces.saved_nbytes, heads)
    return uses


def _pieces(arrays: Sequence[Array], windows: Windows, pad: Pad | list[Pad]) -> StayTable:
    ndim = windows.origin.shape[1]
    if ndim > _AXES:
        return StayTable.zeros(0)
    info = array_info(arrays, ndim)
    inner, _ = confine(arrays, info.shape, windows, pad)
    inner = inner[np.array(list(map(can_stay, arrays)))[inner.array]]
    window, index = touched_chunks(inner, info)
    array_id, origin = inner.array[window], inner.origin[window]
    shape = info.chunk_shape[array_id]

    pieces = StayTable.zeros(len(window))
    pieces.key = chunk_keys(arrays, info, array_id, index)
    pieces.high[:] = 1
    pieces.low[:, -ndim:] = np.maximum(origin, index * shape)
    pieces.high[:, -ndim:] = np.minimum(origin + inner.extent[window], (index + 1) * shape)
    pieces.itemsize[:] = arrays[0].dtype.itemsize
    whole = info.chunk_nbytes[array_id]
    in_part = (info.blosc[array_id] != 0) | (info.codec[array_id] == Codec.RAW.value)
    own = (pieces.high - pieces.low).prod(axis=1) * pieces.itemsize
    pieces.saved_nbytes = np.where(in_part & (whole > _PARTLY_READ_BYTES), _PART_COST * own, whole)
    return pieces


class Stays:
    """The stays of the steps that were added, and have not ended. It is not safe for threads."""

    def __init__(self, horizon: int) -> None:
        self.table = StayTable.zeros(0)
        self._horizon = horizon
        self._newest: dict[
            int, int
        ] = {}  # each chunk's latest row, which may since have been freed
        self._steps: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # sorted keys, and their rows

    def add(self, step: int, uses: StayTable) -> None:
        """Steps come in order."""
        if step % self._horizon == 0:
            is_open = (self.table.uses > 0) & (self.table.first_step >= step - self._horizon)
            keys, rows = self.table.key[is_open], is_open.nonzero()[0]
            self._newest = dict(zip(keys.tolist(), rows.tolist(), strict=True))
        free = self._free_rows(len(uses))
        table = self.table
        rows = np.array(list(map(self._newest.get, uses.key.tolist(), free.tolist())), np.int64)
        is_new = (table.key[rows] != uses.key) | (table.uses[rows] == 0)
        is_new |= table.first_step[rows] < step - self._horizon

        new = rows[is_new] = free[is_new]
        table.key[new], table.itemsize[new] = uses.key[is_new], uses.itemsize[is_new]
        table.low[new], table.high[new] = uses.low[is_new], uses.high[is_new]
        table.first_step[new], table.saved_nbytes[new] = step, 0
        self._newest.update(zip(table.key[new].tolist(), new.tolist(), strict=True))

        low = table.low[rows] = np.minimum(table.low[rows], uses.low)
        high = table.high[rows] = np.maximum(table.high[rows], uses.high)
        table.nbytes[rows] = (high - low).prod(axis=1) * uses.itemsize
        table.saved_nbytes[rows] += uses.saved_nbytes
        table.uses[rows] += 1
        self._steps[step] = uses.key, rows

    def _free_rows(self, count: int) -> np.ndarray:
        if np.count_nonzero(self.table.uses) + count > len(self.table):
            self.table = StayTable.join([self.table, StayTable.zeros(len(self.table) + count)])
        return (self.table.uses == 0).nonzero()[0][:count]

    def find(self, step: int, keys: np.ndarray) -> np.ndarray:
        """The rows of these chunks, or -1 for those that the step was not expected to read."""
        expected, rows = self._steps[step]
        if not len(expected):
            return np.full(len(keys), -1)
        at = expected.searchsorted(keys).clip(max=len(expected) - 1)
        return np.where(expected[at] == keys, rows[at], -1)

    def end(self, step: int) -> None:
        """A chunk's memory is free once its last step has ended."""
        _, rows = self._steps.pop(step)
        self.table.uses[rows] -= 1
        self.table.place[rows[self.table.uses[rows] == 0]] = 0
