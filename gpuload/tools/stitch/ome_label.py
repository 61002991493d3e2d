"""Add predictions to the OME-Zarr images that were read, as a label with each image's own levels.

The labels grow outside the store. They are moved in at the end, and a failure undoes that.
"""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from gpuload.formats.open import open_array
from gpuload.formats.space import level_factor
from gpuload.formats.zarr import ome
from gpuload.sources.patches.aligned import AlignedImages
from gpuload.storage.location import LocalPath
from gpuload.tools.stitch import pyramid
from gpuload.tools.stitch.outputs import METADATA, ArraySpec, Output, partial_folder

_CANVAS = "canvas"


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
        self.folder = partial_folder(self, _groups_around(self.path)[-1])
        self._specs: dict[int, ArraySpec] = {}

    def __str__(self) -> str:
        return f"the label {self._label!r} of {self.path}"

    def _target(self, number: int) -> Path:
        return self._images[number] / "labels" / self._label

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
            if not self._overwrite:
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
        self._specs[spec.number] = spec
        version: Any = 3 if (self._images[spec.number] / "zarr.json").exists() else 2
        group = zarr.open_group(self.folder / str(spec.number), mode="w", zarr_format=version)
        axes = self._aligned.lead[spec.number].axes
        if extra := set(spec.axes) - {"c", *axes}:
            raise ValueError(f"the image has no axis {extra.pop()!r}, so its label can have none")
        shape, chunks = (
            [each[spec.axes.index(a)] for a in axes] for each in (spec.shape, spec.chunks)
        )
        dtype = np.uint8 if spec.dtype == bool else spec.dtype
        array = pyramid.new_level(group, _CANVAS, axes, shape, chunks, dtype)
        return pyramid.Transposed(array, axes, spec.axes, len(spec.voxels))

    def _make_levels(self, spec: ArraySpec) -> Path:
        """A label beside the canvas, on the grids of the image's levels."""
        folder, image = self.folder / str(spec.number), self._aligned.lead[spec.number]
        canvas: Any = zarr.open_array(folder / _CANVAS, mode="r")
        version = canvas.metadata.zarr_format
        group = zarr.open_group(folder / "label", mode="w", zarr_format=version)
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
            array = pyramid.new_level(group, str(number), spelled, shape, chunks, canvas.dtype)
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
        group.update_attributes(
            {"ome": {"version": "0.5"} | described} if version == 3 else described
        )
        return folder / "label"

    def publish(self) -> None:
        made = {number: self._make_levels(spec) for number, spec in self._specs.items()}
        with contextlib.ExitStack() as undo:
            for number, label in made.items():
                self._check_image(number)
                self._move_in(label, self._target(number), undo)
            around = [_groups_around(self._target(number).parent) for number in made]
            for group in sorted({each for groups in around for each in groups}, reverse=True):
                _consolidate_again(group, undo)
            undo.pop_all()
        shutil.rmtree(self.folder)

    def _move_in(self, label: Path, target: Path, undo: contextlib.ExitStack) -> None:
        """Each way back is noted before its step, since an interrupt may come right after that."""
        labels = target.parent
        if not labels.exists():
            undo.callback(shutil.rmtree, labels, ignore_errors=True)
            labels.mkdir()
        for old, new in ((target, label.with_name("replaced")), (label, target)):
            if os.path.lexists(old):
                undo.callback(_move_back, new, old)
                os.rename(old, new)
        is_v3 = (target / "zarr.json").exists()
        file = labels / ("zarr.json" if is_v3 else ".zattrs")
        document = {"zarr_format": 3, "node_type": "group"} if is_v3 else {}
        document = json.loads(file.read_bytes()) if file.exists() else document
        listing: Any = document
        if is_v3:
            listing = listing.setdefault("attributes", {}).setdefault("ome", {"version": "0.5"})
        elif not (labels / ".zgroup").exists():
            _write(labels / ".zgroup", {"zarr_format": 2}, undo)
        listing["labels"] = list(dict.fromkeys([*listing.get("labels", ()), self._label]))
        _write(file, document, undo)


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


def _groups_around(path: Path) -> list[Path]:
    """`path`, and the zarr groups that hold it, from the inside out."""
    found = [path]
    while any((found[-1].parent / name).exists() for name in METADATA) and found[-1].parent.name:
        found.append(found[-1].parent)
    return found


def _move_back(moved: Path, origin: Path) -> None:
    if os.path.lexists(moved) and not os.path.lexists(origin):
        os.rename(moved, origin)


def _keep_for_undo(file: Path, undo: contextlib.ExitStack) -> None:
    if file.exists():
        undo.callback(_replace, file, file.read_bytes())
    else:
        undo.callback(file.unlink, missing_ok=True)


def _replace(file: Path, content: bytes) -> None:
    if file.exists() and file.read_bytes() == content:
        return
    new = file.with_name(f"{file.name}.new")
    try:
        new.write_bytes(content)
        os.replace(new, file)
    finally:
        new.unlink(missing_ok=True)


def _write(file: Path, document: dict[str, Any], undo: contextlib.ExitStack) -> None:
    _keep_for_undo(file, undo)
    _replace(file, json.dumps(document, indent=2).encode())


def _consolidate_again(group: Path, undo: contextlib.ExitStack) -> None:
    """Other programs would not find the label in a stale copy of the metadata."""
    v3 = group / "zarr.json"
    is_v3 = v3.exists() and json.loads(v3.read_bytes()).get("consolidated_metadata")
    if is_v3 or (group / ".zmetadata").exists():
        for name in ("zarr.json", ".zmetadata", ".zattrs", ".zgroup"):
            _keep_for_undo(group / name, undo)
        zarr.consolidate_metadata(str(group), zarr_format=3 if is_v3 else 2)
