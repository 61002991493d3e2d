"""Patches that are yet to be read, and how they become the windows that the reader takes.

Sources pass patches on unread, so that those of several fields and sources share one plan.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.common.dtypes import as_signed
from gpuload.common.segments import c_strides, changes, expand, starts
from gpuload.formats.array import Array, ReadMode
from gpuload.formats.single_file import SingleFileArray
from gpuload.reading.plan.locate import UNSTORED
from gpuload.reading.plan.pieces import split_windows
from gpuload.reading.plan.planner import plan_pieces
from gpuload.reading.plan.windows import Pad, Windows
from gpuload.reading.reader import Reader
from gpuload.reading.stays import Read
from gpuload.sources.core.resample import Grids, resample
from gpuload.storage.location import LocalPath


class PatchWindows(NamedTuple):
    """The windows of a patch at an array's origin: one for each run of adjacent channels."""

    windows: Windows
    # Shaped like `windows.origin`: the coordinate of a corner that moves each axis, and which way.
    moved_by: np.ndarray
    direction: np.ndarray  # 1, -1 for a flipped axis, or 0 if none moves it


@functools.lru_cache(4096)
def patch_windows(
    stored_axes: tuple[str, ...],
    channels: tuple[int, ...],
    axes: tuple[str, ...],
    size: tuple[int, ...],
    shift: tuple[int, ...] | int = 0,
    flipped: tuple[bool, ...] | bool = False,
) -> PatchWindows:
    """The windows that fill an output of (C, *size) from an array with `stored_axes`.

    `axes` names a corner's coordinates. `size` covers the first few, and the others have length 1.
    The array is repeated along those that it lacks. `shift` is added to a corner, by stored axis.
    Along a `flipped` axis, the coordinate `i` then means the array's voxel `-1 - i`.
    """
    lengths = dict(zip(axes, size, strict=False))
    strides = dict(zip(("c", *axes), c_strides(np.array([1, *size])).tolist(), strict=False))
    numbers = np.array(channels)
    run_starts = np.flatnonzero(changes(numbers - np.arange(len(numbers))))
    # With no channel axis, channel 0 can only be repeated, and each repeat is a run of one.
    run_lengths = np.diff(run_starts, append=len(numbers))[:, None]
    is_channel = np.array(stored_axes) == "c"
    per_run = (len(run_starts), 1)
    windows = Windows(
        array=np.zeros_like(run_starts),
        origin=numbers[run_starts, None] * is_channel + shift,
        extent=np.where(is_channel, run_lengths, [lengths.get(axis, 1) for axis in stored_axes]),
        target=run_starts * strides["c"],
        stride=np.tile([strides.get(axis, 0) for axis in stored_axes], per_run),
    )
    windows.origin = np.where(flipped, -windows.origin - windows.extent, windows.origin)
    windows.target += ((windows.extent - 1) * windows.stride * flipped).sum(axis=1)
    windows.stride = np.where(flipped, -windows.stride, windows.stride)
    moved_by = [axes.index(axis) if axis in axes else 0 for axis in stored_axes]
    direction = np.isin(stored_axes, axes) * np.where(flipped, -1, 1)
    for axis in lengths.keys() - set(stored_axes):
        plane, row = np.divmod(np.arange(lengths[axis] * len(windows)), len(windows))
        windows = windows[row]
        windows.target += plane * strides[axis]
    per_window = (len(windows), 1)
    return PatchWindows(windows, np.tile(moved_by, per_window), np.tile(direction, per_window))


@dataclass
class UnreadPatches:
    """One patch of `shape`, which is (C, *size), for each sample. It is delivered as `dtype`.

    With `grids`, the inputs and corners are those of stored windows, which are then resampled.
    """

    inputs: list[tuple[Array, PatchWindows]]
    corners: np.ndarray  # (B, coordinates)
    shape: tuple[int, ...]
    pads: list[Pad]
    dtype: np.dtype
    grids: Grids | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def numel(self) -> int:
        return len(self.inputs) * math.prod(self.shape)

    def take(self, rows: np.ndarray) -> "UnreadPatches":
        inputs = [self.inputs[row] for row in rows.tolist()]
        pads = [self.pads[row] for row in rows.tolist()]
        grids = self.grids and self.grids.take(rows)
        return UnreadPatches(inputs, self.corners[rows], self.shape, pads, self.dtype, grids)

    @classmethod
    def join(cls, entries: Sequence["UnreadPatches"]) -> "UnreadPatches":
        width = max(entry.corners.shape[1] for entry in entries)
        grids = None
        if any(entry.grids for entry in entries):
            grids = Grids.join([e.grids or Grids.unchanged(len(e), e.shape[1:]) for e in entries])
        return cls(
            [each for entry in entries for each in entry.inputs],
            np.concatenate([_widen(entry.corners, width, 0, right=True) for entry in entries]),
            entries[0].shape,
            [pad for entry in entries for pad in entry.pads],
            np.result_type(*[entry.dtype for entry in entries]),
            grids,
        )

    def as_stored(self) -> list[tuple[list[int], "UnreadPatches"]]:
        """The rows of each stored dtype and voxel size, and those patches as they are read."""
        kinds = self.grids.kinds() if self.grids else [()] * len(self)
        rows: dict[tuple[np.dtype, Any], list[int]] = {}
        for row, ((array, _), kind) in enumerate(zip(self.inputs, kinds, strict=True)):
            rows.setdefault((array.dtype, kind), []).append(row)
        groups = []
        for (dtype, _), each in rows.items():
            part = self if len(rows) == 1 else self.take(np.array(each))
            shape = (self.shape[0], *part.grids.sizes[0].tolist()) if part.grids else self.shape
            groups.append((each, replace(part, dtype=dtype, shape=shape, grids=None)))
        return groups


class ReadCost(NamedTuple):
    decoded_nbytes: int
    delivered_nbytes: int


def read_all(
    entries: Sequence[UnreadPatches], reader: Reader, *, together: bool = False
) -> list[Tensor]:
    """Read each as (B, *shape). Entries with an array in common share a plan, and so its decoding.

    The others each have their own plan, and so their own route, unless `together`.
    """
    groups = [entry.as_stored() for entry in entries]
    owners = [number for number, group in enumerate(groups) for _ in group]
    parts = [each for group in groups for _, each in group]
    stored = iter(_read_stored(parts, [0] * len(owners) if together else owners, reader))
    results = []
    for entry, group in zip(entries, groups, strict=True):
        finished = [_finish(next(stored), entry, rows, reader) for rows, _ in group]
        results.append(_in_order(finished, [rows for rows, _ in group], reader))
    return results


def _finish(stored: Tensor, entry: UnreadPatches, rows: list[int], reader: Reader) -> Tensor:
    if entry.grids is not None:
        return resample(stored, entry.grids.take(rows), entry.shape[1:], entry.dtype, reader.gpu)
    return stored.to(getattr(torch, entry.dtype.name))


def _in_order(parts: list[Tensor], rows: list[list[int]], reader: Reader) -> Tensor:
    """Join parts of a batch, given the rows that each belongs in."""
    if len(parts) == 1:
        return parts[0]
    joined = as_signed(parts[0]).new_empty((sum(map(len, rows)), *parts[0].shape[1:]))
    for part, each in zip(parts, map(torch.tensor, rows), strict=True):
        own = reader.gpu.upload(each) if reader.gpu and reader.gpu.holds(joined) else each
        joined.index_copy_(0, own, as_signed(part))
    return joined.view(parts[0].dtype)


def _read_stored(
    entries: Sequence[UnreadPatches], owners: list[int], reader: Reader
) -> list[Tensor]:
    results: dict[int, Tensor] = {}
    for group in _plan_groups(entries, owners):
        members = [entries[number] for number in group]
        sizes = [entry.numel for entry in members]
        arrays, windows, pad = _to_windows(members)
        flat = reader.read(arrays, windows, (sum(sizes),), pad)
        low = 0
        for number, entry, size in zip(group, members, sizes, strict=True):
            results[number] = flat[low : low + size].view(len(entry), *entry.shape)
            low += size
    return [results[number] for number in range(len(entries))]


def reads_of(entries: Sequence[UnreadPatches]) -> list[Read]:
    """What the reader would be asked for, with one read for each stored dtype."""
    stored = [each for entry in entries for _, each in entry.as_stored()]
    groups = _plan_groups(stored, [0] * len(stored))
    return [_to_windows([stored[i] for i in group]) for group in groups]


def cost_of(entries: Sequence[UnreadPatches]) -> ReadCost:
    """Plan the reading of these patches, but do not run the plans."""
    plans = (plan_pieces(split_windows(*read, sparing=True)) for read in reads_of(entries))
    decoded = sum(plan.decoded_nbytes() for plan in plans)
    return ReadCost(decoded, sum(entry.numel * entry.dtype.itemsize for entry in entries))


def version_of(patches: UnreadPatches) -> int | None:
    """A hash of where these patches lie, and of their files' versions. Nothing is decoded.

    None if a change could go unnoticed, as in memory, or in a file that was just written.
    """
    parts: list[Hashable] = [patches.corners.tobytes(), *[each.name for each, _ in patches.inputs]]
    for _, stored in patches.as_stored():
        at = split_windows(*_to_windows([stored]), sparing=True).locations
        written = at.file >= 0
        if (at.file == UNSTORED).any() or not at.files.settled[at.file[written]].all():
            return None
        parts += [written.tobytes(), *at.files.cache_keys(at.file[written], at.offset[written])]
    return hash(tuple(parts))


def array_version(array: Array) -> Hashable | None:
    """It differs after any change of the array's values. None where one could go unnoticed."""
    if array.mode is ReadMode.BY_WINDOW:
        return None
    if isinstance(array, SingleFileArray) and array.anchor:  # quick, for a great many files
        extent = LocalPath(array.anchor).find()
        return extent and extent.file.version
    if 0 in array.shape:
        return ()
    if array.ndim == 0:
        return None
    return version_of(unread_rows(array, np.zeros(1, np.int64), array.shape))


def unread_rows(array: Array, rows: np.ndarray, size: tuple[int, ...]) -> UnreadPatches:
    """A patch of `size` from each of these rows on."""
    axes = tuple(map(str, range(array.ndim)))
    corners = np.zeros((len(rows), array.ndim), np.int64)
    corners[:, 0] = rows
    inputs = [(array, patch_windows(axes, (0,), axes, size))] * len(rows)
    return UnreadPatches(inputs, corners, (1, *size), [None] * len(rows), array.dtype)


def _array_id(array: Array) -> Hashable:
    """Equal for the same stored data, though each field opens an `Array` of its own."""
    return (array.name, array.missing, array.shape) if array.anchor else id(array)


def _plan_groups(entries: Sequence[UnreadPatches], owners: list[int]) -> list[list[int]]:
    """The numbers of the entries in each plan. An owner's share one for each dtype."""
    groups: list[tuple[np.dtype, set[Hashable], list[int]]] = []
    for number, entry in enumerate(entries):
        arrays = {_array_id(array) for array, _ in entry.inputs} if len(entries) > 1 else set()
        arrays.add(("owner", owners[number]))
        for dtype, group_arrays, members in groups:
            if dtype == entry.dtype and group_arrays & arrays:
                group_arrays |= arrays
                members.append(number)
                break
        else:
            groups.append((entry.dtype, arrays, [number]))
    return [members for _, _, members in groups]


def _to_windows(entries: Sequence[UnreadPatches]) -> tuple[list[Array], Windows, Pad | list[Pad]]:
    """The arrays, windows and padding that put these patches one after another in a flat output."""
    patches = UnreadPatches.join(entries)
    # Many patches have the same input, so each distinct one is looked at once.
    ids = [(id(array), id(each)) for array, each in patches.inputs]
    inputs = dict(zip(ids, patches.inputs, strict=True))
    input_numbers = {key: number for number, key in enumerate(inputs)}
    input_of_patch = np.array([input_numbers[key] for key in ids])
    numbers: dict[Hashable, int] = {}
    array_of_input = [numbers.setdefault(_array_id(a), len(numbers)) for a, _ in inputs.values()]
    arrays = dict(zip(array_of_input, (array for array, _ in inputs.values()), strict=True))

    # Give each patch a copy of its input's windows.
    ndim = max(array.ndim for array in arrays.values())
    at_origin = [_with_ndim(each, ndim) for _, each in inputs.values()]
    window_counts = np.array([len(each.moved_by) for each in at_origin])
    patch, within_patch = expand(window_counts[input_of_patch])
    rows = starts(window_counts)[input_of_patch[patch]] + within_patch
    windows = Windows.join([each.windows for each in at_origin])[rows]
    moved_by = np.concatenate([each.moved_by for each in at_origin])[rows]
    direction = np.concatenate([each.direction for each in at_origin])[rows]

    # Move them to the patch's corner, and to its place in the output.
    sizes = np.repeat([math.prod(each.shape) for each in entries], [len(each) for each in entries])
    windows.array = np.array(array_of_input)[input_of_patch[patch]]
    windows.origin += patches.corners[patch[:, None], moved_by] * direction
    windows.target += starts(sizes)[patch]
    pads = patches.pads
    pad = pads[0] if pads.count(pads[0]) == len(pads) else [pads[i] for i in patch.tolist()]
    return list(arrays.values()), windows, pad


def _with_ndim(patch: PatchWindows, ndim: int) -> PatchWindows:
    """Add leading axes of length 1."""
    windows, moved_by, direction = patch
    if moved_by.shape[1] == ndim:
        return patch
    origin = _widen(windows.origin, ndim, 0)
    extent = _widen(windows.extent, ndim, 1)
    stride = _widen(windows.stride, ndim, 0)
    windows = Windows(windows.array, origin, extent, windows.target, stride)
    return PatchWindows(windows, _widen(moved_by, ndim, 0), _widen(direction, ndim, 0))


def _widen(values: np.ndarray, width: int, fill: int, *, right: bool = False) -> np.ndarray:
    more = width - values.shape[1]
    sides = (0, more) if right else (more, 0)
    return np.pad(values, [(0, 0), sides], constant_values=fill) if more else values
