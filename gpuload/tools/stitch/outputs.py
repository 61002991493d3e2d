"""Where a stitcher's arrays go: into memory, or into a zarr store that appears once it is whole."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.codecs import BloscCodec

from gpuload.sources.patches.aligned import AlignedImages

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


def partial_folder(owner: object, beside: Path) -> Path:
    beside.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(".partial", f"{beside.name}.", beside.parent))
    weakref.finalize(owner, _remove_if_empty, folder)
    return folder


def _remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


class ZarrOutput(Output):
    """An array, or a group of arrays."""

    folder: Path

    def __init__(self, path: Path, aligned: AlignedImages, overwrite: bool) -> None:
        self.path = path
        self._aligned = aligned
        self._overwrite = overwrite
        self._check_target()
        self.folder = partial_folder(self, path)
        self._root = self.folder / path.name
        self._renaming = False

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
        return zarr.create_array(
            self._root,
            name=spec.name,
            shape=spec.shape,
            chunks=spec.chunks,
            dtype=spec.dtype,
            compressors=CODEC,
            dimension_names=spec.axes,
            overwrite=True,  # what an interrupted `close` has left
        )

    def _finish(self) -> None:
        """Add what the store needs beside its arrays."""

    def publish(self) -> None:
        if self._root.exists() or not self._renaming:  # or else an interrupt came just after it
            self._finish()
            self._rename()
        shutil.rmtree(self.folder)

    def _rename(self) -> None:
        """Move the result to `path`. If that fails, the store that was there is put back."""
        try:
            self._check_target()
        except FileExistsError as error:
            raise FileExistsError(f"{error}. The result is in {self._root}") from None
        replaced = self.folder / f"{self.path.name}.replaced"
        self._renaming = self._root.exists()
        try:
            if os.path.lexists(self.path):
                os.rename(self.path, replaced)
            os.rename(self._root, self.path)
        finally:
            if os.path.lexists(replaced) and not os.path.lexists(self.path):
                os.rename(replaced, self.path)
