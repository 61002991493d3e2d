"""Add predictions to the OME-Zarr images that were read, as a label with each image's own levels.

The labels grow in a hidden folder within the store, which may be a mount of its own.
"""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from gpuload.formats.open import open_array
from gpuload.formats.space import level_factor
from gpuload.formats.zarr import ome
from gpuload.sources.patches.aligned import AlignedImages
from gpuload.storage.location import LocalPath
from gpuload.tools.stitch import label_lists, pyramid
from gpuload.tools.stitch.draft import Draft
from gpuload.tools.stitch.outputs import METADATA, ArraySpec, Output
from gpuload.tools.stitch.workspace import Workspace, marked_unfinished, marker


class LabelOutput(Output):
    folder: Path

    def __init__(self, path: Path, aligned: AlignedImages, overwrite: bool, label: str) -> None:
        if not re.fullmatch(r"\w[\w .-]*", label) or label in METADATA:
            raise ValueError(f"label={label!r} must be a plain name, such as 'predicted'")
        self.path = path.resolve()
        self._aligned, self._overwrite, self._label = aligned, overwrite, label
        self._images = [Path(each or "").resolve() for each in aligned.lead.paths]
        for number in range(len(aligned)):
            self._check_image(number)
        self._workspace = Workspace(self.path, label, list(map(self._target, range(len(aligned)))))
        self.folder = self._workspace.folder
        self._canvases: dict[int, tuple[ArraySpec, Any]] = {}

    def __str__(self) -> str:
        return f"the label {self._label!r} of {self.path}"

    def _target(self, number: int) -> Path:
        return self._images[number] / "labels" / self._label

    def _version(self, number: int) -> int:
        return 3 if (self._images[number] / "zarr.json").exists() else 2

    def _check_image(self, number: int) -> None:
        image, name = self._images[number], self._aligned.lead.names[number]
        if not (
            image.is_relative_to(self.path)
            and image.is_dir()
            and ome.is_image(LocalPath(str(image)))
        ):
            raise ValueError(
                f"label= adds to the OME-Zarr images that were read, but {name} is not one within "
                f"{self.path}: give its store, or pass ome=True for a new one"
            )
        stored = ome.multiscale(LocalPath(str(image))).axes
        if "axes" not in _multiscale(image) or stored != self._aligned.lead[number].axes:
            raise ValueError(
                f"a label is added only to OME-Zarr 0.3 to 0.5, read with its own axes, which "
                f"{name} is not: pass ome=True and another path"
            )
        if os.path.lexists(target := self._target(number)):
            fields = self._aligned.fields
            inputs = [Path(self._aligned.image(field, number).array.name) for field in fields]
            if any(each.resolve().is_relative_to(target) for each in inputs):
                raise FileExistsError(f"{target} is an input, so it is not overwritten")
            if not self._overwrite and not marker(target).exists():  # a killed run's is redone
                raise FileExistsError(
                    f"{target} exists: choose another label, or pass overwrite=True"
                )

    def check(self, channels: int, dtype: np.dtype) -> None:
        if dtype.kind not in "biu" or channels != 1:
            raise ValueError(
                f"a label is one channel of integers, not {channels} of {dtype}: take the argmax "
                "or a threshold, pass dtype=, or write an image with ome=True"
            )

    def create(self, spec: ArraySpec) -> Any:
        axes = self._aligned.lead[spec.number].axes
        if extra := set(spec.axes) - {"c", *axes}:
            raise ValueError(f"the image has no axis {extra.pop()!r}, so its label can have none")
        shape, chunks = (
            [each[spec.axes.index(a)] for a in axes] for each in (spec.shape, spec.chunks)
        )
        dtype = np.uint8 if spec.dtype == bool else spec.dtype
        draft = Draft(self.folder / "canvases")
        array = pyramid.new_level(draft, str(spec.number), axes, shape, chunks, dtype)
        self._canvases[spec.number] = spec, array
        return pyramid.Transposed(array, axes, spec.axes, len(spec.voxels))

    def _make_levels(self, spec: ArraySpec, canvas: Any) -> Path:
        """A whole label, on the grids of the image's levels."""
        image, version = self._aligned.lead[spec.number], self._version(spec.number)
        draft = Draft(self.folder / "result" / str(spec.number), version)
        multiscale = _multiscale(self._images[spec.number])
        spelled = [axis if isinstance(axis, str) else axis["name"] for axis in multiscale["axes"]]
        source, source_voxels = canvas, [spec.voxels.get(axis, 1) for axis in image.axes]
        levels = ome.multiscale(LocalPath(str(self._images[spec.number]))).levels
        for number, level in enumerate(levels):
            lengths = zip(image.axes, open_array(level.path).shape, strict=True)
            shape = [1 if axis == "c" else length for axis, length in lengths]
            voxels = [_voxels(image, level, *pair) for pair in zip(image.axes, shape, strict=True)]
            if min(np.divide(voxels, source_voxels)) < 1:
                source, source_voxels = canvas, [spec.voxels.get(axis, 1) for axis in image.axes]
            chunks = [256 if a in ("y", "x") else 16 if a == "z" else 1 for a in image.axes]
            array = pyramid.new_level(draft, str(number), spelled, shape, chunks, canvas.dtype)
            pyramid.copy_nearest(source, array, np.divide(voxels, source_voxels).tolist())
            source, source_voxels = array, voxels
        datasets = [each | {"path": str(n)} for n, each in enumerate(multiscale["datasets"])]
        kept = {
            k: multiscale[k]
            for k in ("version", "axes", "coordinateTransformations")
            if k in multiscale
        }
        described = {
            "multiscales": [kept | {"name": self._label, "datasets": datasets}],
            "image-label": {
                "version": multiscale.get("version", "0.5" if version == 3 else "0.4"),
                "source": {"image": "../../"},
            },
        }
        attributes = {"ome": {"version": "0.5"} | described} if version == 3 else described
        draft.create_group("", attributes)
        draft.complete()
        return draft.folder

    def publish(self) -> None:
        if not self._workspace.is_published:
            made = {self._target(n): self._make_levels(*each) for n, each in self._canvases.items()}
            with self._workspace.turn():
                for number in self._canvases:
                    self._check_image(number)
                for number in self._canvases:  # first, so that readers miss a label that is absent
                    label_lists.add_to_list(self._target(number), self._version(number))
                with marked_unfinished(made), label_lists.left_out_of_copies(made):
                    self._workspace.swap(made)
        self._workspace.delete()


def _multiscale(image: Path) -> dict[str, Any]:
    return ome.attributes(LocalPath(str(image)))["multiscales"][0]


def _voxels(image: Any, level: ome.Level, axis: str, length: int) -> float:
    """How many voxels of the image that was read make one of this level."""
    if axis == "c" or length == image.lengths[axis]:
        return 1
    own = image.space.scale.get(axis)
    stated = level.space.scale.get(axis, 0) / own if own else 0
    if length < image.lengths[axis]:
        return level_factor(image.lengths[axis], length, stated)
    return 1 / level_factor(length, image.lengths[axis], stated and 1 / stated)
