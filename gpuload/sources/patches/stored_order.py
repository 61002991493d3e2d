"""Between a file's own voxels and those of patches, which are at a spacing, or turned to RAS+."""

import numpy as np

from gpuload.sources.patches.aligned import AlignedImages
from gpuload.sources.patches.placement import PatchCorners


def on_grid(
    aligned: AlignedImages, numbers: np.ndarray, axes: list[str], values: np.ndarray, centred: bool
) -> np.ndarray:
    """A table's centres or corners, (rows, axes), in the voxels of patches."""
    if not (aligned.spacing or _may_be_turned(aligned)):
        return values
    given = [aligned.axes.index(axis) for axis in axes]
    stored, flipped, lengths = (each[:, given] for each in aligned.stored_axes(numbers))
    columns = np.array([axes.index(a) if a in axes else -1 for a in aligned.axes])[stored]
    if (lacking := np.flatnonzero((columns < 0).any(axis=1))).size:
        image = aligned.reference(int(numbers[lacking[0]]))
        raise ValueError(
            f"{image.array.name} stores its axes in another order than RAS+, so the table needs "
            f"all of the columns {sorted(image.space.stored)}: add them, or pass coordinates="
        )
    half = 0.5 if centred else 0
    edges = np.take_along_axis(values, columns, axis=1) + half
    positions = np.where(flipped, lengths - edges, edges) / aligned.ratios(numbers)[:, given] - half
    # Along a flipped axis, a patch's first voxel in the file is its last.
    return positions if centred else positions - flipped * aligned.extent[given]


def _may_be_turned(aligned: AlignedImages) -> bool:
    """Without opening any image but the first."""
    paths = (path for field in aligned.fields.values() for path in field.paths)
    return bool(aligned.reference(0).space.stored) or any(".nii" in (e or "") for e in paths)


def stored_corners(aligned: AlignedImages, at: PatchCorners) -> np.ndarray:
    """The lowest voxel of each patch in its file, with the file's axes in the order of `size`."""
    stored, flipped, lengths = aligned.stored_axes(at.image)
    ratios = aligned.ratios(at.image)
    low = np.where(flipped, lengths - (at.corner + aligned.extent) * ratios, at.corner * ratios)
    corners = np.take_along_axis(low, stored.argsort(axis=1), axis=1)
    return np.floor(corners[:, : len(aligned.size)] + 0.5).astype(np.int64)
