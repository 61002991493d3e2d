"""Where a stitcher's arrays go: into memory, or into a zarr store that appears once it is whole."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from zarr.codecs import BloscCodec

from gpuload.sources.patches.aligned import AlignedImages
from gpuload.tools.stitch.draft import Draft
from gpuload.tools.stitch.workspace import Workspace, marked_unfinished

METADATA = ("zarr.json", ".zarray", ".zgroup")
CODEC = BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")


class ArraySpec(NamedTuple):
    """The result for one image."""

    number: int
    name: str | None  # within the group; None if there is only one image
    axes: tuple[str, ...]  # those that a tile lacks, "c", and the tile's
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype
    voxels: Mapping[str, float]  # the image's voxels for each of the result's, along a tile's axes
    is_averaged: bool  # and so no labels


class Output:
    """In memory. Subclasses write stores."""

    folder: Path | None = None  # for unfinished work
    has_map = False  # it says where its voxels lie. If not, it takes its image's stored order

    def __init__(self) -> None:
        self.arrays: dict[str | None, np.ndarray] = {}

    def __str__(self) -> str:
        return "the result"

    def check(self, channels: int, dtype: np.dtype) -> None:
        """Refuse predictions that it cannot hold."""

    def create(self, spec: ArraySpec) -> Any:
        self.arrays[spec.name] = np.zeros(spec.shape, spec.dtype)
        return self.arrays[spec.name]

    def publish(self) -> None:
        """All chunks are written. After a failure, this may be called again."""


class ZarrOutput(Output):
    """An array, or a group of arrays."""

    folder: Path

    def __init__(self, path: Path, aligned: AlignedImages, overwrite: bool) -> None:
        self.path = path
        self._aligned = aligned
        self._overwrite = overwrite
        self._check_target()
        self._workspace = Workspace(path.parent, path.name, [path])
        self.folder = self._workspace.folder
        self._draft = Draft(self.folder / "result")
        self._is_complete = False

    def __str__(self) -> str:
        return str(self.path)

    def _check_target(self) -> None:
        if not os.path.lexists(self.path):
            return
        if not self._overwrite:
            raise FileExistsError(
                f"{self.path} exists: choose another path, or pass overwrite=True"
            )
        if not any((self.path / name).exists() for name in METADATA):
            raise FileExistsError(f"{self.path} is no zarr store, so it is not overwritten")
        ours = self.path.resolve()
        for name in (p for field in self._aligned.fields.values() for p in field.paths if p):
            if ours.is_relative_to(theirs := Path(name).resolve()) or theirs.is_relative_to(ours):
                raise FileExistsError(
                    f"{self.path} holds the input {name}, so it is not overwritten"
                )

    def create(self, spec: ArraySpec) -> Any:
        return self._draft.create_array(
            spec.name or "",
            shape=spec.shape,
            chunks=spec.chunks,
            dtype=spec.dtype,
            compressors=CODEC,
            dimension_names=spec.axes,
        )

    def _finish(self) -> None:
        """Add what the store needs beside its arrays."""

    def publish(self) -> None:
        if not self._is_complete:
            self._finish()
            self._draft.complete()
            self._is_complete = True
        if not self._workspace.is_published:
            with self._workspace.turn():
                due = {}
                if self._draft.folder.exists():  # or else an error came just after its renaming
                    self._check_target()
                    due[self.path] = self._draft.folder
                with marked_unfinished([self.path]):
                    self._workspace.swap(due)
        self._workspace.delete()
