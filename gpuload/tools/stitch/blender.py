"""Check each tile, blend it into its image's canvas, and publish the result once it is whole."""

import collections
import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload.sources.patches.source import Patches
from gpuload.tools.stitch.canvas import Canvas, Pending
from gpuload.tools.stitch.cells import Cells, cells_for, with_tile_axes
from gpuload.tools.stitch.outputs import ArraySpec, Output
from gpuload.tools.stitch.pyramid import Transposed
from gpuload.tools.stitch.sketches import Sketches
from gpuload.tools.stitch.writer import Download

_SIGMA = 1 / 8  # of a tile's length
_CHUNK_VOXELS = 1 << 18
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2  # for a repeated prediction, in 32 and in 16 bits


def _weights(size: list[int], blend: str | None) -> np.ndarray:
    along = [np.exp(-0.5 * ((np.arange(n) + 0.5 - n / 2) / (n * _SIGMA)) ** 2) for n in size]
    bell = functools.reduce(np.multiply.outer, along)
    return (np.ones_like(bell) if blend == "mean" else bell).astype(np.float32)


def _array_names(endings: list[str]) -> list[str]:
    bare = [re.sub(r"(?<=[^/])(\.ome)?\.[A-Za-z]\w*(?=/|$)", "", name) for name in endings]
    return bare if len(set(bare)) == len(bare) else endings


def _blended_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


class Blender:
    """`add` runs on the writer's thread, and the other methods on the caller's.

    Attributes:
        added: How many predictions each tile has had.
        place_names: The entries of a batch that say where its tiles lie.
    """

    def __init__(
        self,
        source: Patches,
        tiles: np.ndarray,
        output: Output,
        blend: str | None,
        dtype: Any,
        budget: int,
        passes: int,
    ) -> None:
        self.names = _array_names(source._aligned.lead.image_paths.endings(above=0))
        self._aligned = aligned = source._aligned
        self._size = tuple(aligned.size.values())
        self._read_size = source._read_sizes.get(aligned.lead_name) or self._size
        self.place_names = ("origin", "image_index", *aligned.axes[len(aligned.size) :])
        self.output, self._blend, self._dtype, self.passes = output, blend, dtype, passes
        self._all = len(tiles) == len(source)  # and not a subset
        self._image, self._corner, _ = source._places.corners_without_keys(tiles)
        self._by_image = self._image.argsort(kind="stable")
        self._bounds = self._image[self._by_image].searchsorted(np.arange(len(self.names) + 1))
        self.added = np.zeros(len(tiles), np.int32)
        self._canvases: dict[int, Canvas] = {}
        self._pending = Pending(output.folder, budget)
        # These are known from the first predictions on.
        self._kind: tuple[tuple[int, ...], np.dtype] | None = None  # their shape and dtype
        self._cells = Cells((), (), ())
        self._weights = np.empty(0)
        self._sketches: Sketches | None = None
        self._blending = False  # it stays true if blending a tile is cut short

    def tiles(self, predictions: Tensor, count: int) -> Tensor:
        """The predictions as (B, C, *spatial), if their shape and dtype fit."""
        size = self._size
        tiles = with_tile_axes(predictions.detach(), size, self._read_size)
        fits = tiles.ndim == len(size) + 2 and len(tiles) == count and tiles.numel()
        if not fits or tiles.is_complex() or np.mod(size, tiles.shape[2:]).any():
            raise ValueError(
                f"the predictions are {tuple(predictions.shape)}, but must be real and as large as "
                f"the tiles, ({count}, C, {', '.join(map(str, size))}), or coarser by a whole "
                "factor. If the model drops a margin, read that with gl.patches(read_size=)"
            )
        self._expect(tuple(tiles.shape[1:]), tiles.dtype)
        return tiles

    def _expect(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """Refuse predictions whose (C, *spatial) or dtype is unfit. The first ones set both."""
        blended = torch.empty(0, dtype=_blended_dtype(dtype), device="cpu").numpy().dtype
        if self._kind == (shape, blended):
            return
        if self._kind is not None:
            raise ValueError(
                f"these predictions are {shape[0]} × {blended} of {shape[1:]}, not {self._kind}"
            )
        self.output.check(shape[0], np.dtype(self._dtype or blended))
        if blended.kind != "f" and self.passes > 1:
            raise ValueError(
                f"passes={self.passes} takes a mean, but the predictions are {blended}: add "
                "probabilities as floats"
            )
        corners = self._corner[:, : len(self._aligned.size)]
        self._cells = cells_for(self._aligned, self._image, corners, shape[1:])
        lengths = np.multiply(shape[1:], self._cells.repeats).tolist()
        if blended.kind == "f" and self._may_be_classes and self._may_overlap(lengths):
            raise ValueError(
                f"the predictions are floats, and their mean over overlapping tiles or passes "
                f"would be rounded to {self._dtype}, which makes class 2 of 1 and 3. Add classes "
                'as integers. For intensities or probabilities, give gl.stitch blend="gaussian"'
            )
        self._weights, self._kind = _weights(lengths, self._blend), (shape, blended)

    @property
    def _may_be_classes(self) -> bool:
        """Integers are stored, and nobody has said that floats may be averaged for them."""
        return self._blend is None and self._dtype is not None and self._dtype.kind in "biu"

    def _may_overlap(self, lengths: list[int]) -> bool:
        """Tiles cannot, if each comes once and has its own place on one lattice."""
        corners = self._corners(np.arange(len(self.added)))
        is_lattice = not np.ptp(corners[:, -len(lengths) :] % lengths, axis=0).any()
        places = np.unique(np.column_stack([self._image, corners]), axis=0)
        return self.passes > 1 or not is_lattice or len(places) < len(corners)

    def add(self, download: Download) -> None:
        """Blend in a batch. If it is refused, none of its tiles counts.

        `download` has "predictions" as (B, C, *spatial), "index", and some of `place_names`.
        """
        self._check_intact()
        batch = download.wait()
        indices, predictions = self._indices(batch), batch["predictions"]
        values = predictions.to(_blended_dtype(predictions.dtype)).numpy()
        for index, tile in zip(indices, values, strict=True):
            self._check_values(index, tile)
        tolerance = _HALF_TOLERANCE if predictions.element_size() < 4 else _TOLERANCE
        self._check_repeats(indices, values, tolerance)
        for index, tile in zip(indices, values, strict=True):
            if self.added[index] < self.passes:
                self._add_tile(index, tile)

    def _check_repeats(self, indices: list[int], values: np.ndarray, tolerance: float) -> None:
        """A tile may come once too often only if that would not change its mean."""
        self._sketches = self._sketches or Sketches(len(self.added), values.shape[1:])
        in_batch: collections.Counter[int] = collections.Counter()
        for index, tile in zip(indices, values, strict=True):
            in_batch[index] += 1
            count = self.added[index] + in_batch[index]
            if count == 1:
                self._sketches.keep(index, tile)
            if count <= self.passes:
                continue
            if self.passes > 1 or not self._sketches.matches(index, tile, tolerance):
                raise ValueError(
                    f"sample {index} has more predictions than passes={self.passes} in "
                    f"{self.output}: to average them all, give gl.stitch their number as passes="
                )

    def _check_intact(self) -> None:
        if self._blending:
            raise ValueError(
                f"an earlier batch failed halfway through a tile, so {self.output} would be "
                "wrong: start again with a new gl.stitch"
            )

    def _indices(self, batch: Mapping[str, Tensor]) -> list[int]:
        """The batch's sample numbers, if those samples lie where the batch says."""
        refusal = "a batch is not from the source that gl.stitch was given"
        remedy = "give the loader and gl.stitch the same source, or the same part of it"
        indices = batch["index"].numpy()
        if ((indices < 0) | (indices >= len(self.added))).any():
            raise ValueError(f"{refusal}, which has {len(self.added):,} tiles: {remedy}")
        corners, sized = self._corner[indices], len(self._aligned.size)
        places = corners[:, :sized], self._image[indices], *corners[:, sized:].T
        for name, expected in zip(self.place_names, places, strict=True):
            if name in batch and batch[name].tolist() != expected.tolist():
                raise ValueError(f"{refusal}, since its {name!r} differs: {remedy}")
        return indices.tolist()

    def _check_values(self, index: int, tile: np.ndarray) -> None:
        stored = np.dtype(self._dtype or tile.dtype)
        if tile.dtype.kind != "f" and (lost := tile[tile.astype(stored) != tile]).size:
            raise ValueError(
                f"the prediction for sample {index} has the value {lost[0]}, which {stored} "
                "cannot hold: give gl.stitch a wider dtype="
            )
        if tile.dtype.kind == "f" and stored.kind in "biu" and np.isnan(tile).any():
            raise ValueError(
                f"the prediction for sample {index} holds NaN, which {stored} cannot: replace it, "
                "as with torch.nan_to_num, or store floats"
            )

    def _add_tile(self, index: int, tile: np.ndarray) -> None:
        self._blending = True
        number = int(self._image[index])
        canvas = self._canvases[number] = self._canvases.get(number) or self._create(number)
        corner = self._corners(np.array([index]))[0].tolist()
        canvas.add(corner, self._cells.spread(tile), self._pending)
        self.added[index] += 1
        if not canvas.due:
            del self._canvases[number]
        self._blending = False

    def _corners(self, tiles: np.ndarray) -> np.ndarray:
        """As a canvas takes them."""
        own, outer = np.split(self._corner[tiles], [len(self._aligned.size)], axis=1)
        return np.column_stack([outer, self._cells.corners(own)])

    def _create(self, number: int) -> Canvas:
        assert self._kind is not None
        (channels, *_), dtype = self._kind
        aligned = self._aligned
        sized = len(aligned.size)
        lengths = aligned.lengths(np.array([number]))[0].tolist()
        own, outer = self._cells.lengths(lengths[:sized]), lengths[sized:]
        side = round(_CHUNK_VOXELS ** (1 / sized))
        voxels = aligned.ratios(np.array([number]))[0, :sized] * self._cells.sizes
        spec = ArraySpec(
            number,
            name=self.names[number] if len(self.names) > 1 else None,
            axes=(*aligned.axes[sized:], "c", *aligned.size),
            shape=(*outer, channels, *own),
            chunks=(*[1] * len(outer), channels, *[min(side, n) for n in own]),
            dtype=np.dtype(self._dtype or dtype),
            voxels=dict(zip(aligned.size, voxels.tolist(), strict=True)),
            is_averaged=dtype.kind == "f" and not self._may_be_classes,
        )
        tiles = self._by_image[self._bounds[number] : self._bounds[number + 1]]
        corners = self._corners(tiles).repeat(self.passes, axis=0)
        stored = {} if self.output.has_map else aligned.reference(number).space.stored
        turns = [stored.get(axis, (axis, False)) for axis in spec.axes]
        flipped = np.array([is_flipped for name, is_flipped in turns if name != "c"])
        array = self._new_array(spec, [name for name, _ in turns])
        return Canvas(spec, array, corners, self._weights, flipped)

    def _new_array(self, spec: ArraySpec, names: list[str]) -> Any:
        """The output's array, in which the axes of `spec` have these names."""
        order = [names.index(axis) for axis in spec.axes]
        shape, chunks = (tuple(each[at] for at in order) for each in (spec.shape, spec.chunks))
        array = self.output.create(spec._replace(shape=shape, chunks=chunks))
        is_turned = order != sorted(order)
        return Transposed(array, spec.axes, names, len(spec.voxels)) if is_turned else array

    def publish(self) -> None:
        """It raises while tiles are missing. No `add` may be running."""
        self._check_intact()
        if (absent := np.flatnonzero(self.added < self.passes)).size:
            often = f" {self.passes} times" if self.passes > 1 else ""
            raise ValueError(
                f"{len(absent):,} of {len(self.added):,} tiles have not been added{often}, such "
                f"as sample {absent[0]}: use a loader with world_size=1, and no drop_last or "
                "sampler"
            )
        for number in np.flatnonzero((np.diff(self._bounds) == 0) & self._all).tolist():
            self._create(number)  # an image that is all background
        self._bounds = np.arange(len(self._bounds))
        self.output.publish()
