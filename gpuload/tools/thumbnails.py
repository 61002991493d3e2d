"""Small pictures of whole images, of one size, for `gl.show`."""

from collections.abc import Mapping

import numpy as np

from gpuload.sources.core.details import evenly_spaced
from gpuload.sources.images import grids, scan
from gpuload.sources.images.collection import Images
from gpuload.sources.images.image import Image

_SIDE = 256


def thumbnails(fields: Mapping[str, Images], count: int, all_planes: bool) -> dict[str, np.ndarray]:
    """Evenly spaced images of each field: (B, C, Y, X), or with `all_planes` (B, C, Z, Y, X)."""
    lead_name, lead = next(iter(fields.items()))
    numbers = evenly_spaced(len(lead), count).tolist()
    depth = max(lead[n].lengths.get("z", 0) for n in numbers) if all_planes else 0
    result = {}
    for name, field in fields.items():
        partners = lead.partners(lead_name, field, name)
        pictures = []
        for number in numbers:
            image = grids.at_own_size(field[partners[number]], lead[number])
            levels = [] if image.grid else field.coarser_levels(partners[number])
            level = next((e for e in levels[::-1] if max(e.lengths.values()) >= _SIDE), image)
            pictures.append(_thumbnail(level, _shape(lead[number]), depth))
        result[name] = np.stack(pictures) if depth else np.stack(pictures)[:, :, 0]
    return result


def _shape(image: Image) -> list[int]:
    """With the proportions of the specimen."""
    if not {"y", "x"} <= image.lengths.keys():
        raise ValueError(f"{image.array.name} has the axes {image.axes}, but y and x are drawn")
    sizes = image.spacing if {"y", "x"} <= image.spacing.keys() else {"y": 1, "x": 1}
    extents = [image.lengths[axis] * sizes[axis] for axis in "yx"]
    return [max(round(_SIDE * extent / max(extents)), 1) for extent in extents]


def _thumbnail(image: Image, shape: list[int], depth: int) -> np.ndarray:
    """The nearest voxels, read block by block. On any other axis it takes the middle."""
    axes = tuple(dict.fromkeys(["z", "y", "x", *image.lengths]))
    counts = [depth or 1, *shape, *[1] * (len(axes) - 3)]
    wanted = [
        ((np.arange(n) + 0.5) * image.lengths.get(axis, 1) / n).astype(np.int64)
        for axis, n in zip(axes, counts, strict=True)
    ]
    result = np.zeros((len(image.channels), counts[0], _SIDE, _SIDE), image.array.dtype)
    low, high = (np.array([each[end] for each in wanted]) for end in (0, -1))
    for block in scan.blocks(image, axes, low, high + 1):
        _, starts, ends = block
        bounds = zip(wanted, starts, ends, strict=True)
        inside = [np.flatnonzero((each >= start) & (each < end)) for each, start, end in bounds]
        if all(map(len, inside)):
            picks = [
                each[at] - start for each, at, start in zip(wanted, inside, starts, strict=True)
            ]
            values = scan.read_patches([block], axes)[0]
            values = values[np.ix_(np.arange(len(values)), *picks)]
            result[np.ix_(np.arange(len(values)), *inside[:3])] = values.reshape(values.shape[:4])
    return result
