"""`gl.stitch`."""

import functools
import os
import re
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr
from zarr.codecs import BloscCodec

from gpuload.common.options import as_dtype, check_choice, parse_bytes
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.sources.core.source import Source
from gpuload.sources.patches.source import Patches
from gpuload.storage import paths
from gpuload.tools.stitch.canvas import Canvas, Pending
from gpuload.tools.stitch.sketches import Sketches

_SIGMA = 1 / 8  # of a tile's length
_CHUNK_VOXELS = 1 << 18
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2  # for a repeated prediction, in 32 and in 16 bits
_METADATA = ("zarr.json", ".zarray", ".zgroup")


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
    """

    def __init__(
        self,
        source: Patches,
        tiles: np.ndarray,
        path: Path,
        blend: str,
        dtype: Any,
        budget: int,
        overwrite: bool,
    ) -> None:
        self.path = path
        self.names = _array_names(source.aligned.lead.endings(above=0))
        self._aligned = source.aligned
        self._dtype = dtype
        self._overwrite = overwrite
        self._check_target()
        self._all = len(tiles) == len(source)  # and not a subset
        sized = len(source.size)
        self._image, corner, _ = source.places.corners_without_keys(tiles)
        self._places = {"origin": corner[:, :sized], "image_index": self._image}
        self._places |= dict(zip(source.aligned.axes[sized:], corner[:, sized:].T, strict=True))
        self._corner = np.roll(corner, -sized, axis=1)
        self._by_image = self._image.argsort(kind="stable")
        self._bounds = self._image[self._by_image].searchsorted(np.arange(len(self.names) + 1))
        self._seen = np.zeros(len(tiles), bool)
        self._weights = _weights(list(source.size.values()), blend)
        self._canvases: dict[int, Canvas] = {}
        self._kind: tuple[int, np.dtype] | None = None  # channels and dtype of the predictions
        path.parent.mkdir(parents=True, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(".partial", f"{path.name}.", path.parent))
        self._pending = Pending(self._folder, budget)
        self._root = self._folder / path.name
        self._sketches: Sketches | None = None
        self._warned = False
        self._blending = False  # it stays true if blending a tile is cut short
        self._renaming = False
        self._done = False
        weakref.finalize(self, _remove_if_empty, self._folder)

    def _check_target(self) -> None:
        if not os.path.lexists(self.path):
            return
        if not self._overwrite:
            raise FileExistsError(
                f"{self.path} exists: choose another path, or pass overwrite=True"
            )
        if not any((self.path / name).exists() for name in _METADATA):
            raise FileExistsError(f"{self.path} is no zarr store, so it is not overwritten")
        ours = self.path.resolve()
        for name in (p for field in self._aligned.fields.values() for p in field.paths if p):
            if ours.is_relative_to(theirs := Path(name).resolve()) or theirs.is_relative_to(ours):
                raise FileExistsError(
                    f"{self.path} holds the input {name}, so it is not overwritten"
                )

    def add(self, batch: Mapping[str, Any], predictions: Any) -> None:
        """Blend in a batch's predictions: (B, C, *size) or (B, *size), on any device.

        Tiles may come in any order. One that comes again is ignored, with a warning if its
        prediction differs.
        """
        if self._done:
            raise ValueError(f"{self.path} is finished, and takes no more tiles")
        self._check_intact()
        indices = self._indices(batch)
        predictions = torch.as_tensor(predictions)
        values = self._checked(predictions, len(indices))
        tolerance = _HALF_TOLERANCE if predictions.element_size() < 4 else _TOLERANCE
        self._sketches = self._sketches or Sketches(len(self._seen), values.shape[1:])
        differing = []
        for index, tile in zip(indices.tolist(), values, strict=True):
            if not self._seen[index]:
                self._sketches.keep(index, tile)
                self._blend(index, tile)
            elif not self._sketches.matches(index, tile, tolerance):
                differing.append(index)
        if differing and not self._warned:
            self._warned = True
            warnings.warn(
                f"sample {differing[0]} already has another prediction in {self.path}. Only a "
                "tile's first is kept: average several before add, or use a stitcher for each",
                stacklevel=2,
            )

    def _check_intact(self) -> None:
        if self._blending:
            raise ValueError(
                f"an earlier add failed or was interrupted halfway through a tile, so {self.path} "
                f"would be wrong: start again with a new gl.stitch, and delete {self._folder}"
            )

    def _indices(self, batch: Mapping[str, Any]) -> np.ndarray:
        """The batch's sample numbers, if those samples lie where the batch says."""
        refusal = "this batch is not from the source that gl.stitch was given"
        remedy = "give the loader and gl.stitch the same source, or the same part of it"
        indices = torch.as_tensor(batch["index"]).cpu().numpy()
        if ((indices < 0) | (indices >= len(self._seen))).any():
            raise ValueError(f"{refusal}, which has {len(self._seen):,} tiles: {remedy}")
        for name, expected in self._places.items():
            if name == "origin" or name in batch:
                given = torch.as_tensor(batch[name]).cpu()
                if given.tolist() != expected[indices].tolist():
                    raise ValueError(f"{refusal}, since its {name!r} differs: {remedy}")
        return indices

    def _blend(self, index: int, tile: np.ndarray) -> None:
        self._blending = True
        number = int(self._image[index])
        canvas = self._canvases[number] = self._canvases.get(number) or self._create(number)
        canvas.add(self._corner[index].tolist(), tile, self._pending)
        self._seen[index] = True
        if not canvas.due:
            del self._canvases[number]
        self._blending = False

    def _checked(self, predictions: torch.Tensor, count: int) -> np.ndarray:
        """The predictions as (B, C, *size), if they agree with the earlier ones."""
        tiles = predictions.detach().cpu()
        size = self._weights.shape
        tiles = tiles[:, None] if tiles.ndim == len(size) + 1 else tiles
        if (len(tiles), *tiles.shape[2:]) != (count, *size) or tiles.is_complex():
            raise ValueError(
                f"the predictions are {tuple(predictions.shape)}, but must be real and as large as "
                f"the tiles: ({count}, C, {', '.join(map(str, size))})"
            )
        narrow = tiles.is_floating_point() and tiles.element_size() < 4
        values = (tiles.float() if narrow else tiles).numpy()
        kind = values.shape[1], values.dtype
        if self._kind not in (None, kind):
            raise ValueError(
                f"these predictions are {values.shape[1]} × {values.dtype}, not {self._kind}"
            )
        stored = np.dtype(self._dtype or values.dtype)
        if values.dtype.kind != "f" and (values.astype(stored) != values).any():
            raise ValueError(f"the predictions reach {values.max()}, which {stored} cannot hold")
        if values.dtype.kind == "f" and stored.kind in "biu" and np.isnan(values).any():
            raise ValueError(
                f"the predictions hold NaN, which {stored} cannot: replace it, as with "
                "torch.nan_to_num, or store floats"
            )
        self._kind = kind
        return values

    def _create(self, number: int) -> Canvas:
        assert self._kind is not None
        channels, dtype = self._kind
        aligned = self._aligned
        sized = self._weights.ndim
        lengths = aligned.lengths(np.array([number]))[0].tolist()
        side = round(_CHUNK_VOXELS ** (1 / sized))
        chunks = [min(side, n) for n in lengths[:sized]]
        array = zarr.create_array(
            self._root,
            name=self.names[number] if len(self.names) > 1 else None,
            shape=(*lengths[sized:], channels, *lengths[:sized]),
            chunks=(*[1] * len(lengths[sized:]), channels, *chunks),
            dtype=self._dtype or dtype,
            compressors=BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"),
            dimension_names=(*aligned.axes[sized:], "c", *aligned.axes[:sized]),
            overwrite=True,  # what an interrupted `close` has left
        )
        tiles = self._by_image[self._bounds[number] : self._bounds[number + 1]]
        return Canvas(number, array, self._corner[tiles], self._weights)

    def close(self) -> None:
        """Give the result its name. It raises, and stays open, while tiles are missing."""
        if self._done:
            return
        self._check_intact()
        if (absent := np.flatnonzero(~self._seen)).size:
            raise ValueError(
                f"{len(absent):,} of {len(self._seen):,} tiles have not been added, such as sample "
                f"{absent[0]}: use a loader with world_size=1, and no drop_last or sampler. The "
                f"finished chunks are in {self._root}"
            )
        for number in np.flatnonzero((np.diff(self._bounds) == 0) & self._all).tolist():
            self._create(number)  # an image that is all background
        self._bounds = np.arange(len(self._bounds))
        if self._root.exists() or not self._renaming:  # or else an interrupt came just after it
            self._rename()
        self._done = True
        shutil.rmtree(self._folder)

    def _rename(self) -> None:
        """Move the result to `path`. If that fails, the store that was there is put back."""
        try:
            self._check_target()
        except FileExistsError as error:
            raise FileExistsError(f"{error}. The result is in {self._root}") from None
        replaced = self._folder / f"{self.path.name}.replaced"
        self._renaming = self._root.exists()
        try:
            if os.path.lexists(self.path):
                os.rename(self.path, replaced)
            os.rename(self._root, self.path)
        finally:
            if os.path.lexists(replaced) and not os.path.lexists(self.path):
                os.rename(replaced, self.path)

    def __enter__(self) -> "Stitcher":
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None:
            self.close()

    def __repr__(self) -> str:
        return f"<Stitcher: {self._seen.sum():,} of {len(self._seen):,} tiles for {self.path}>"


def _remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def stitch(
    source: Source,
    path: str | os.PathLike[str],
    *,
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
        blend: "gaussian" trusts a tile's middle most, and "mean" all of it alike.
        dtype: To store, if not the predictions'. Floats are rounded and clipped to an integer type,
            and NaN is then refused.
        memory: For chunks that wait for more tiles. The rest wait on disk.
        overwrite: Replace a zarr store at `path`, once the result is whole.
    """
    fixed = isinstance(source, BuiltinSource) and source.fixed_tiles(np.arange(len(source)))
    if not fixed:
        raise TypeError(
            "stitch needs tiles with fixed places: gl.patches(..., at=gl.grid()), or a part of "
            "those"
        )
    if paths.is_url(path):
        raise ValueError("stitch writes to a local path")
    check_choice("blend", blend, ("gaussian", "mean"))
    target = Path(paths.local_path(path))
    budget = parse_bytes(memory, "memory")
    return Stitcher(*fixed, target, blend, as_dtype(dtype), budget, overwrite)
