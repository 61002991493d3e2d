"""`gl.stitch`."""

import functools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpuload.common.options import as_dtype, as_names, check_choice, check_int, parse_bytes
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.sources.core.source import Source
from gpuload.sources.patches.aligned import AlignedImages
from gpuload.sources.patches.source import Patches
from gpuload.storage import paths
from gpuload.tools.stitch.canvas import Canvas, Pending
from gpuload.tools.stitch.cells import Cells, cells_for, with_tile_axes
from gpuload.tools.stitch.ome_image import OmeOutput
from gpuload.tools.stitch.ome_label import LabelOutput
from gpuload.tools.stitch.outputs import ArraySpec, Output, ZarrOutput
from gpuload.tools.stitch.sketches import Sketches

_SIGMA = 1 / 8  # of a tile's length
_CHUNK_VOXELS = 1 << 18
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2  # for a repeated prediction, in 32 and in 16 bits


def _weights(size: list[int], blend: str) -> np.ndarray:
    along = [np.exp(-0.5 * ((np.arange(n) + 0.5 - n / 2) / (n * _SIGMA)) ** 2) for n in size]
    bell = functools.reduce(np.multiply.outer, along)
    return (bell if blend == "gaussian" else np.ones_like(bell)).astype(np.float32)


def _array_names(endings: list[str]) -> list[str]:
    bare = [re.sub(r"(?<=[^/])(\.ome)?\.[A-Za-z]\w*(?=/|$)", "", name) for name in endings]
    return bare if len(set(bare)) == len(bare) else endings


class Stitcher:
    """See `gl.stitch`.

    Attributes:
        names: For several images, each one's array within the group.
        path: The store, or None.
    """

    def __init__(
        self,
        source: Patches,
        tiles: np.ndarray,
        output: Output,
        blend: str,
        dtype: Any,
        budget: int,
        passes: int,
    ) -> None:
        self.path = getattr(output, "path", None)
        self.names = _array_names(source.aligned.lead.endings(above=0))
        self._aligned = aligned = source.aligned
        self._read_size = source.read_sizes.get(aligned.lead_name) or tuple(source.size.values())
        self._output, self._blend, self._dtype, self._passes = output, blend, dtype, passes
        self._all = len(tiles) == len(source)  # and not a subset
        self._image, self._corner, _ = source.places.corners_without_keys(tiles)
        self._by_image = self._image.argsort(kind="stable")
        self._bounds = self._image[self._by_image].searchsorted(np.arange(len(self.names) + 1))
        self._added = np.zeros(len(tiles), np.int32)  # how many predictions each tile has had
        self._canvases: dict[int, Canvas] = {}
        self._pending = Pending(output.folder, budget)
        # These are known from the first predictions on.
        self._kind: tuple[tuple[int, ...], np.dtype] | None = None  # their shape and dtype
        self._cells = Cells((), (), ())
        self._weights = np.empty(0)
        self._sketches: Sketches | None = None
        self._warned = False
        self._blending = False  # it stays true if blending a tile is cut short
        self._done = False

    @property
    def result(self) -> np.ndarray | dict[str, np.ndarray]:
        """With no path, once it is closed: the array, or for several images a dict by name."""
        if self.path is not None or not self._done:
            raise ValueError("only gl.stitch(source, None) has a result, once it is closed")
        arrays = self._output.arrays
        return arrays[None] if None in arrays else {n: arrays[n] for n in self.names if n in arrays}

    def add(self, batch: Mapping[str, Any], predictions: Any) -> None:
        """Blend in a batch's predictions: (B, C, *size) or (B, *size), on any device.

        They may also be coarser by a whole factor, scores (B,) or (B, C), or a volume's centre
        slice. Tiles may come in any order. One that comes more than `passes` times is ignored,
        with a warning if its prediction differs from its first.
        """
        if self._done:
            raise ValueError(f"{self._output} is finished, and takes no more tiles")
        self._check_intact()
        indices = self._indices(batch)
        predictions = torch.as_tensor(predictions)
        values = self._checked(predictions, len(indices))
        tolerance = _HALF_TOLERANCE if predictions.element_size() < 4 else _TOLERANCE
        self._sketches = self._sketches or Sketches(len(self._added), values.shape[1:])
        differing = []
        for index, tile in zip(indices.tolist(), values, strict=True):
            if not self._added[index]:
                self._sketches.keep(index, tile)
            if self._added[index] < self._passes:
                self._add_tile(index, tile)
            elif not self._sketches.matches(index, tile, tolerance):
                differing.append(index)
        if differing and not self._warned:
            self._warned = True
            warnings.warn(
                f"sample {differing[0]} already has another prediction in {self._output}, so "
                f"this one is ignored. To average more than {self._passes}, give gl.stitch passes=",
                stacklevel=2,
            )

    def _check_intact(self) -> None:
        if self._blending:
            raise ValueError(
                f"an earlier add failed or was interrupted halfway through a tile, so "
                f"{self._output} would be wrong: start again with a new gl.stitch"
                + (f", and delete {self._output.folder}" if self.path else "")
            )

    def _indices(self, batch: Mapping[str, Any]) -> np.ndarray:
        """The batch's sample numbers, if those samples lie where the batch says."""
        refusal = "this batch is not from the source that gl.stitch was given"
        remedy = "give the loader and gl.stitch the same source, or the same part of it"
        indices = torch.as_tensor(batch["index"]).cpu().numpy()
        if ((indices < 0) | (indices >= len(self._added))).any():
            raise ValueError(f"{refusal}, which has {len(self._added):,} tiles: {remedy}")
        corners, sized = self._corner[indices], len(self._aligned.size)
        places = {"origin": corners[:, :sized], "image_index": self._image[indices]}
        places |= dict(zip(self._aligned.axes[sized:], corners[:, sized:].T, strict=True))
        for name, expected in places.items():
            if name == "origin" or name in batch:
                given = torch.as_tensor(batch[name]).cpu()
                if given.tolist() != expected.tolist():
                    raise ValueError(f"{refusal}, since its {name!r} differs: {remedy}")
        return indices

    def _add_tile(self, index: int, tile: np.ndarray) -> None:
        self._blending = True
        number = int(self._image[index])
        canvas = self._canvases[number] = self._canvases.get(number) or self._create(number)
        corner = self._corners(np.array([index]))[0].tolist()
        canvas.add(corner, self._cells.spread(tile), self._pending)
        self._added[index] += 1
        if not canvas.due:
            del self._canvases[number]
        self._blending = False

    def _corners(self, tiles: np.ndarray) -> np.ndarray:
        """As a canvas takes them."""
        own, outer = np.split(self._corner[tiles], [len(self._aligned.size)], axis=1)
        return np.column_stack([outer, self._cells.corners(own)])

    def _checked(self, predictions: torch.Tensor, count: int) -> np.ndarray:
        """The predictions as (B, C, *spatial), if they agree with the earlier ones."""
        size = tuple(self._aligned.size.values())
        tiles = with_tile_axes(predictions.detach().cpu(), size, self._read_size)
        fits = tiles.ndim == len(size) + 2 and len(tiles) == count and tiles.numel()
        if not fits or tiles.is_complex() or np.mod(size, tiles.shape[2:]).any():
            raise ValueError(
                f"the predictions are {tuple(predictions.shape)}, but must be real and as large as "
                f"the tiles, ({count}, C, {', '.join(map(str, size))}), or coarser by a whole "
                "factor. If the model drops a margin, read that with gl.patches(read_size=)"
            )
        narrow = tiles.is_floating_point() and tiles.element_size() < 4
        values = (tiles.float() if narrow else tiles).numpy()
        kind = values.shape[1:], values.dtype
        if self._kind not in (None, kind):
            raise ValueError(
                f"these predictions are {values.shape[1]} × {values.dtype} of {values.shape[2:]}, "
                f"not {self._kind}"
            )
        self._check_values(values)
        if self._kind is None:
            corners = self._corner[:, : len(size)]
            self._cells = cells_for(self._aligned, self._image, corners, values.shape[2:])
            lengths = np.multiply(values.shape[2:], self._cells.repeats).tolist()
            self._weights, self._kind = _weights(lengths, self._blend), kind
        return values

    def _check_values(self, values: np.ndarray) -> None:
        stored = np.dtype(self._dtype or values.dtype)
        self._output.check(values.shape[1], stored)
        if values.dtype.kind != "f" and self._passes > 1:
            raise ValueError(
                f"passes={self._passes} takes a mean, but the predictions are {values.dtype}: add "
                "probabilities as floats"
            )
        if values.dtype.kind != "f" and (values.astype(stored) != values).any():
            raise ValueError(f"the predictions reach {values.max()}, which {stored} cannot hold")
        if values.dtype.kind == "f" and stored.kind in "biu" and np.isnan(values).any():
            raise ValueError(
                f"the predictions hold NaN, which {stored} cannot: replace it, as with "
                "torch.nan_to_num, or store floats"
            )

    def _create(self, number: int) -> Canvas:
        assert self._kind is not None
        (channels, *_), dtype = self._kind
        aligned = self._aligned
        sized = len(aligned.size)
        lengths = aligned.lengths(np.array([number]))[0].tolist()
        own, outer = self._cells.lengths(lengths[:sized]), lengths[sized:]
        side = round(_CHUNK_VOXELS ** (1 / sized))
        ratios = aligned.voxels_per_voxel(number)
        cells = zip(aligned.size, self._cells.sizes, strict=True)
        spec = ArraySpec(
            number,
            name=self.names[number] if len(self.names) > 1 else None,
            axes=(*aligned.axes[sized:], "c", *aligned.size),
            shape=(*outer, channels, *own),
            chunks=(*[1] * len(outer), channels, *[min(side, n) for n in own]),
            dtype=np.dtype(self._dtype or dtype),
            voxels={axis: cell * ratios.get(axis, 1) for axis, cell in cells},
            is_averaged=dtype.kind == "f",
        )
        tiles = self._by_image[self._bounds[number] : self._bounds[number + 1]]
        corners = self._corners(tiles).repeat(self._passes, axis=0)
        return Canvas(spec, self._output.create(spec), corners, self._weights)

    def close(self) -> None:
        """Give the result its name. It raises, and stays open, while tiles are missing."""
        if self._done:
            return
        self._check_intact()
        if (absent := np.flatnonzero(self._added < self._passes)).size:
            often = f" {self._passes} times" if self._passes > 1 else ""
            kept = f". The finished chunks are in {self._output.folder}" if self.path else ""
            raise ValueError(
                f"{len(absent):,} of {len(self._added):,} tiles have not been added{often}, such "
                f"as sample {absent[0]}: use a loader with world_size=1, and no drop_last or "
                f"sampler{kept}"
            )
        for number in np.flatnonzero((np.diff(self._bounds) == 0) & self._all).tolist():
            self._create(number)  # an image that is all background
        self._bounds = np.arange(len(self._bounds))
        self._output.publish()
        self._done = True

    def __enter__(self) -> "Stitcher":
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None:
            self.close()

    def __repr__(self) -> str:
        whole = np.count_nonzero(self._added == self._passes)
        return f"<Stitcher: {whole:,} of {len(self._added):,} tiles for {self._output}>"


def stitch(
    source: Source,
    path: str | os.PathLike[str] | None,
    *,
    ome: bool = False,
    channels: Sequence[str] | None = None,
    label: str | None = None,
    passes: int = 1,
    blend: str = "gaussian",
    dtype: Any = None,
    memory: int | str = "1GB",
    overwrite: bool = False,
) -> Stitcher:
    """Collect predictions for a source's tiles into zarr. Use it in a `with` block, and `add` each.

    One image gives an array (*other axes, C, *size's axes), and several give a group of those.
    Overlapping floats are averaged by weight, and of integers the heaviest wins. Where no tile
    lies, the result is 0. It grows in a ".partial" folder beside `path`, and is renamed once it is
    whole.

    Args:
        source: From `gl.patches`, at `gl.grid` or at a table; or a split or subset of that.
        path: Where to write. None keeps the arrays in memory, as `result`.
        ome: Write an OME-Zarr image or plate, with the voxel size and a pyramid.
        channels: Their names, for `ome`.
        label: Add a label of this name to the OME-Zarr images that were read from `path`.
        passes: Every tile comes this many times, and the predictions are averaged.
        blend: "gaussian" trusts a tile's middle most, and "mean" all of it alike.
        dtype: To store, if not the predictions'. Floats are rounded and clipped to an integer type,
            and NaN is then refused.
        memory: For chunks that wait for more tiles. The rest wait on disk.
        overwrite: Replace a zarr store at `path`, or the label, once the result is whole.
    """
    fixed = isinstance(source, BuiltinSource) and source.fixed_tiles(np.arange(len(source)))
    if not fixed:
        raise TypeError(
            "stitch needs tiles with fixed places: gl.patches(..., at=gl.grid()), or a part of "
            "those"
        )
    check_choice("blend", blend, ("gaussian", "mean"))
    dtype, passes = as_dtype(dtype), check_int("passes", passes)
    budget = parse_bytes(memory, "memory")
    names = None if channels is None else as_names(channels)
    output = _output(fixed[0].aligned, path, ome, names, label, overwrite)
    return Stitcher(*fixed, output, blend, dtype, budget, passes)


def _output(
    aligned: AlignedImages,
    path: Any,
    ome: bool,
    channels: Sequence[str] | None,
    label: str | None,
    overwrite: bool,
) -> Output:
    if channels is not None and (not ome or label is not None):
        raise ValueError("channels= names those of an OME-Zarr image: pass ome=True, and no label")
    if path is None:
        if ome or label is not None:
            raise ValueError("ome= and label= write a store, so they need a path")
        return Output()
    if paths.is_url(path):
        raise ValueError("stitch writes to a local path")
    target = Path(paths.local_path(path))
    if label is not None:
        return LabelOutput(target, aligned, overwrite, str(label))
    if ome:
        return OmeOutput(target, aligned, overwrite, channels)
    return ZarrOutput(target, aligned, overwrite)
