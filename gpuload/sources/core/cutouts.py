"""Boxes of images that are yet to be read. Kept so, they can be joined into one plan."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpuload.common.segments import c_strides, changes, expand, starts
from gpuload.formats.array import Array
from gpuload.reading.plan.windows import Pad, Windows
from gpuload.reading.reader import Reader


class Template(NamedTuple):
    """The windows of a box at an array's origin: one for each run of adjacent channels."""

    windows: Windows
    follows: np.ndarray  # like `windows.origin`: which coordinate moves each axis; -1 for none


@functools.lru_cache(4096)
def template(
    stored: tuple[str, ...],
    channels: tuple[int, ...],
    axes: tuple[str, ...],
    size: tuple[int, ...],
) -> Template:
    """For the output (C, *size), from an array with the axes `stored`.

    `axes` names the coordinates of a corner. `size` covers the first few, and the others are 1
    long.
    """
    lengths = dict(zip(axes, size, strict=False))
    strides = dict(zip(("c", *axes), c_strides(np.array([1, *size])).tolist(), strict=False))
    numbers = np.array(channels)
    heads = np.flatnonzero(changes(numbers - np.arange(len(numbers))))
    is_channel = np.array(stored) == "c"

    def rows(values: list[int]) -> np.ndarray:
        return np.tile(values, (len(heads), 1))

    # With no channel axis, channel 0 can only be repeated, and each repeat is a run of one.
    run = np.diff(heads, append=len(numbers))[:, None]
    windows = Windows(
        array=np.zeros_like(heads),
        origin=numbers[heads, None] * is_channel,
        extent=np.where(is_channel, run, [lengths.get(axis, 1) for axis in stored]),
        target=heads * strides["c"],
        stride=rows([strides.get(axis, 0) for axis in stored]),
    )
    return Template(windows, rows([axes.index(a) if a in axes else -1 for a in stored]))


@dataclass
class Cutouts:
    """One box of `shape` for each sample."""

    origins: list[tuple[Array, Template]]
    corners: np.ndarray  # (B, coordinates)
    shape: tuple[int, ...]
    pads: list[Pad]

    def __len__(self) -> int:
        return len(self.origins)

    def take(self, rows: np.ndarray) -> "Cutouts":
        origins, pads = ([each[i] for i in rows.tolist()] for each in (self.origins, self.pads))
        return Cutouts(origins, self.corners[rows], self.shape, pads)

    @classmethod
    def join(cls, parts: Sequence["Cutouts"]) -> "Cutouts":
        width = max(part.corners.shape[1] for part in parts)
        return cls(
            [origin for part in parts for origin in part.origins],
            np.concatenate([_widened(part.corners, width, 0, right=True) for part in parts]),
            parts[0].shape,
            [pad for part in parts for pad in part.pads],
        )


def _widened(columns: np.ndarray, width: int, fill: int, *, right: bool = False) -> np.ndarray:
    more = width - columns.shape[1]
    sides = (0, more) if right else (more, 0)
    return np.pad(columns, [(0, 0), sides], constant_values=fill) if more else columns


def _identity(array: Array) -> Hashable:
    """Two fields that opened the same files each have an `Array` of their own."""
    return (array.name, array.missing, array.shape) if array.anchor else id(array)


def read_all(parts: Sequence[Cutouts], reader: Reader, *, together: bool = False) -> list[Tensor]:
    """Each as (B, *shape). Those that have an array in common share a plan, and so its decoding.

    Others have their own, and so their own route, unless `together`.
    """
    groups: list[tuple[Hashable, set[Hashable], list[int]]] = []
    for number, part in enumerate(parts):
        kind = part.origins[0][0].dtype
        arrays = {_identity(array) for array, _ in part.origins} if len(parts) > 1 else set()
        for other, known, members in groups:
            if other == kind and (together or known & arrays):
                known |= arrays
                members.append(number)
                break
        else:
            groups.append((kind, arrays, [number]))
    results: dict[int, Tensor] = {}
    for _, _, members in groups:
        results.update(zip(members, _read([parts[i] for i in members], reader), strict=True))
    return [results[number] for number in range(len(parts))]


def _read(parts: Sequence[Cutouts], reader: Reader) -> list[Tensor]:
    joined = Cutouts.join(parts)
    # Many samples have the same array and template, so each such pair is looked at once.
    pairs = [(id(array), id(each)) for array, each in joined.origins]
    distinct = dict(zip(pairs, joined.origins, strict=True))
    places = {pair: place for place, pair in enumerate(distinct)}
    kind = np.array([places[pair] for pair in pairs])
    numbers: dict[Hashable, int] = {}
    which = [numbers.setdefault(_identity(array), len(numbers)) for array, _ in distinct.values()]
    arrays = dict(zip(which, (array for array, _ in distinct.values()), strict=True))
    width = max(array.ndim for array in arrays.values())
    templates = [_with_axes(each, width) for _, each in distinct.values()]
    counts = np.array([len(each.follows) for each in templates])
    sample, number = expand(counts[kind])
    rows = starts(counts)[kind[sample]] + number
    windows = Windows.join([each.windows for each in templates])[rows]
    follows = np.concatenate([each.follows for each in templates])[rows]
    sizes = np.repeat([math.prod(part.shape) for part in parts], [len(part) for part in parts])
    windows.array = np.array(which)[kind[sample]]
    windows.origin += joined.corners[sample[:, None], follows] * (follows >= 0)
    windows.target += (np.cumsum(sizes) - sizes)[sample]
    pads = joined.pads
    pad = pads[0] if pads.count(pads[0]) == len(pads) else [pads[i] for i in sample.tolist()]
    flat = reader.read(list(arrays.values()), windows, (int(sizes.sum()),), pad)
    ends = np.cumsum([len(part) * math.prod(part.shape) for part in parts]).tolist()
    pieces = [flat[low:high] for low, high in itertools.pairwise([0, *ends])]
    return [piece.view(len(part), *part.shape) for piece, part in zip(pieces, parts, strict=True)]


def _with_axes(template: Template, width: int) -> Template:
    windows, follows = template
    if follows.shape[1] == width:
        return template
    origin, extent, stride = (
        _widened(column, width, fill)
        for column, fill in ((windows.origin, 0), (windows.extent, 1), (windows.stride, 0))
    )
    widened = Windows(windows.array, origin, extent, windows.target, stride)
    return Template(widened, _widened(follows, width, -1))
