"""`gl.stitch`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch

from gpuload.common.options import (
    DTypeLike,
    as_dtype,
    as_names,
    check_choice,
    check_int,
    parse_bytes,
)
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.sources.core.source import Source
from gpuload.sources.patches.aligned import AlignedImages
from gpuload.storage import paths
from gpuload.tools.stitch.blender import Blender
from gpuload.tools.stitch.ome_image import OmeOutput
from gpuload.tools.stitch.ome_label import LabelOutput
from gpuload.tools.stitch.outputs import Output, ZarrOutput
from gpuload.tools.stitch.writer import Download, Writer

Blend = Literal["gaussian", "mean"]


class Stitcher:
    """See `gl.stitch`.

    Attributes:
        names: For several images, each one's array within the group.
        path: The store, or None.
    """

    def __init__(self, blender: Blender) -> None:
        self._blender, self._output = blender, blender.output
        self.names = blender.names
        self.path = getattr(blender.output, "path", None)
        self._writer = Writer()  # its jobs never refer to this stitcher, so dropping it ends them
        self._done = False

    @property
    def result(self) -> np.ndarray | dict[str, np.ndarray]:
        """With no path, once it is closed: the array, or for several images a dict by name."""
        if self.path is not None or not self._done:
            raise ValueError("only gl.stitch(source, None) has a result, once it is closed")
        arrays = self._output.arrays
        return arrays[None] if None in arrays else {n: arrays[n] for n in self.names if n in arrays}

    def add(self, batch: Mapping[str, Any], predictions: torch.Tensor | np.ndarray) -> None:
        """Blend in a batch's predictions: (B, C, *size) or (B, *size), on any device.

        They may also be coarser by a whole factor, scores (B,) or (B, C), or a volume's centre
        slice. Tiles may come in any order. One that comes more than `passes` times is refused,
        unless it only repeats its single prediction.

        It queues a copy on the current stream, and a thread blends and writes. `predictions` may
        be changed as soon as it returns. A wrong shape or dtype raises at once. Wrong values and
        failed writes are raised by a later `add`, which then takes no batch, or by `close`.
        """
        if self._done:
            raise ValueError(f"{self._output} is finished, and takes no more tiles")
        names = ["index", "origin", *[name for name in self._blender.place_names if name in batch]]
        tensors = {name: torch.as_tensor(batch[name]).detach() for name in names}
        count = len(tensors["index"])
        tensors["predictions"] = self._blender.tiles(torch.as_tensor(predictions), count)
        self._writer.collect()
        self._writer.submit(self._blender.add, Download(tensors))

    def close(self) -> None:
        """Finish writing, and give the result its name. It raises while tiles are missing."""
        if self._done:
            return
        self._writer.stop()
        self._writer.collect()
        self._blender.publish()
        self._done = True

    def __enter__(self) -> "Stitcher":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, *_: object) -> None:
        try:
            if kind is None:
                self.close()
        finally:
            self._writer.stop()
        if error is not None and (unseen := self._writer.errors()):
            error.add_note(f"gl.stitch also failed on a batch: {unseen[0]!r}")

    def __repr__(self) -> str:
        added = self._blender.added
        whole = np.count_nonzero(added == self._blender.passes)
        return f"<Stitcher: {whole:,} of {len(added):,} tiles for {self._output}>"


def stitch(
    source: Source,
    path: str | os.PathLike[str] | None,
    *,
    ome: bool = False,
    channels: Sequence[str] | None = None,
    label: str | None = None,
    passes: int = 1,
    blend: Blend | None = None,
    dtype: DTypeLike | None = None,
    memory: int | str = "1GB",
    overwrite: bool = False,
) -> Stitcher:
    """Collect predictions for a source's tiles into zarr. Use it in a `with` block, and `add` each.

    One image gives an array (*other axes, C, *size's axes), and several give a group of those.
    Overlapping floats are averaged by weight, and of integers the heaviest wins. Where no tile
    lies, the result is 0. It grows in a hidden folder, and is renamed once it is whole.

    Args:
        source: From `gl.patches`, at `gl.grid` or at a table; or a split or subset of that.
        path: Where to write. None keeps the arrays in memory, as `result`.
        ome: Write an OME-Zarr image or plate, with the voxel size and a pyramid.
        channels: Their names, for `ome`.
        label: Add a label of this name to the OME-Zarr images that were read from `path`.
        passes: Every tile comes this many times, and the predictions are averaged.
        blend: "gaussian", the default, trusts a tile's middle most, and "mean" all of it alike.
            It must be given to average floats into an integer `dtype`, since they may be classes.
        dtype: To store, if not the predictions'. Floats are rounded and clipped to an integer type,
            and NaN is then refused.
        memory: For chunks that wait for more tiles. The rest wait on disk.
        overwrite: Replace a zarr store at `path`, or the label, once the result is whole.
    """
    fixed = isinstance(source, BuiltinSource) and source._fixed_tiles(np.arange(len(source)))
    if not fixed:
        raise TypeError(
            "stitch needs tiles with fixed places: gl.patches(..., at=gl.grid()), or a part of "
            "those"
        )
    if blend is not None:
        check_choice("blend", blend, get_args(Blend))
    dtype, passes = as_dtype(dtype), check_int("passes", passes)
    budget = parse_bytes(memory, "memory")
    names = None if channels is None else as_names(channels)
    output = _output(fixed[0]._aligned, path, ome, names, label, overwrite)
    return Stitcher(Blender(*fixed, output, blend, dtype, budget, passes))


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
