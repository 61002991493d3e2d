"""`gl.show`: pictures of a batch."""

import functools
import io
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload import random
from gpuload.common.names import is_mask_name
from gpuload.common.optional import require
from gpuload.common.options import as_names, check_int
from gpuload.loader.keys import takes_keys
from gpuload.loader.loader import Loader
from gpuload.runtime import pytree
from gpuload.sources.core import tree
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.sources.core.source import Source
from gpuload.sources.images.collection import Images
from gpuload.tools import marks
from gpuload.tools.marks import Marks, Names
from gpuload.tools.thumbnails import thumbnails
from gpuload.transforms.combining.repeat import Repeated
from gpuload.transforms.running.transform import AnyBatch, AnyStep, all_roles
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.step import Roles
from gpuload.transforms.steps.tuples import as_dict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Depth = int | Literal["middle", "max", "mean"]
_FEW_LABELS = 16
_OUTLINES = ("#ffb000", "#00c8ff", "#ff50c8")
_INCHES = 1.5
_MAX_ROWS = 48
_PROJECTIONS: dict[str, Callable[..., np.ndarray]] = {"max": np.fmax.reduce, "mean": np.mean}


class _Row(NamedTuple):
    label: str
    planes: np.ndarray  # (B, Y, X), or (B, Y, X, 3)
    masks: list[np.ndarray]  # each (B, C, Y, X)
    marks: list[Marks]


class _Stage(NamedTuple):
    """The batch before or after the transform."""

    entries: Batch
    roles: Roles  # with the points and boxes to draw
    arrays: dict[str, np.ndarray]


def _entries(batch: Any) -> Batch:
    return as_dict(batch) if isinstance(batch, Mapping | tuple | list) else {"image": batch}


def _arrays(entries: Batch, roles: Roles, count: int) -> dict[str, np.ndarray]:
    """The entries that may be images or masks."""
    others = {name: value for name, value in entries.items() if name not in roles.positions()}
    tensors = {n: v for n, v in others.items() if isinstance(v, Tensor) and 3 <= v.ndim <= 5}
    hosted = {name: value[:count].detach().cpu() for name, value in tensors.items()}
    return {n: (v.float() if v.is_floating_point() else v).numpy() for n, v in hosted.items()}


def _guess_masks(arrays: dict[str, np.ndarray]) -> list[str]:
    """By name; or, after the first entry, by values that look like labels."""
    others = list(arrays)[1:]
    return [n for n in arrays if is_mask_name(str(n)) or (n in others and _is_labels(arrays[n]))]


def _is_labels(values: np.ndarray) -> bool:
    is_integer = values.dtype.kind in "biu"
    return is_integer and (values.itemsize >= 4 or len(np.unique(values)) <= _FEW_LABELS)


def _planes(volume: np.ndarray, z: Any, *, mask: bool = False) -> np.ndarray:
    """(B, C, Y, X) of (B, C, Z, Y, X)."""
    if volume.ndim < 5:
        return volume
    if z in _PROJECTIONS:
        return _PROJECTIONS["max" if mask else z](volume, axis=2)
    depth = volume.shape[2]
    if z != "middle" and not (isinstance(z, numbers.Integral) and -depth <= int(z) < depth):
        raise ValueError(f"z={z!r} must be 'middle', 'max', 'mean', or a slice below {depth}")
    return volume[:, :, depth // 2 if z == "middle" else z]


def _marks_by_image(entries: Batch, roles: Roles, images: Sequence[str]) -> dict[str, list[Marks]]:
    """Points and boxes are in the voxels of the first image, or of the first in their own view."""
    found: dict[str, list[Marks]] = {name: [] for name in images}
    for name in roles.positions():
        view = name.partition("_")[0] + "_"  # "anchor_points" goes with "anchor_image"
        own = [image for image in images if image.startswith(view)] or images
        shape = entries[own[0]].shape
        collected = marks.collect(entries, name, roles, shape[0])
        for image in own:
            if entries[image].shape[-2:] == shape[-2:]:
                found[image].append(collected)
    return found


def _in_plane(found: list[Marks], z: Any, depth: int) -> list[Marks]:
    if z is None or z in _PROJECTIONS:
        return found
    at = depth // 2 if z == "middle" else z % depth
    return [each.in_slice(at) if each.corners.shape[-1] == 3 else each for each in found]


def _rows(
    images: dict[str, np.ndarray],
    masks: dict[str, np.ndarray],
    marked: dict[str, list[Marks]],
    depths: Sequence[Any],
    channels: Mapping[str, Sequence[str]],
    rgb: bool,
) -> Iterator[_Row]:
    for name, values in images.items():
        image = values if values.ndim > 3 else values[:, None]
        shaped = {m: v if v.ndim == image.ndim else v[:, None] for m, v in masks.items()}
        fitting = {m: v for m, v in shaped.items() if v.shape[2:] == image.shape[2:]}
        view = name.rpartition("_")[0]  # "anchor_mask" goes with "anchor_image"
        own = [v for m, v in fitting.items() if m.rpartition("_")[0] == view] or [*fitting.values()]
        known = next((c for field, c in channels.items() if name.endswith(field)), ())
        for z in depths if image.ndim == 5 else [None]:
            planes = _planes(image, z)
            outlined = [_planes(m, z, mask=True) for m in own]
            shown = _in_plane(marked[name], z, image.shape[2])
            depth = "" if z is None else f"\nz: {z}"
            if rgb and image.shape[1] == 3:
                yield _Row(name + depth, np.moveaxis(planes, 1, -1), outlined, shown)
                continue
            for c in range(image.shape[1]):
                channel = known[c] if len(known) == image.shape[1] else f"channel {c}"
                yield _Row(f"{name}\n{channel}{depth}", planes[:, c], outlined, shown)


def _outline(labels: np.ndarray) -> np.ndarray:
    """The edges between pixels whose labels differ, as (n, 2 ends, xy)."""
    down = np.argwhere((labels[:, 1:] != labels[:, :-1]).any(axis=0))[:, None, ::-1]
    across = np.argwhere((labels[:, :, 1:] != labels[:, :, :-1]).any(axis=0))[:, None, ::-1]
    ends = np.array([[-0.5, 0.5], [0.5, 0.5]])
    return np.concatenate([down + ends, across + ends[:, ::-1]])


@functools.cache
def _figure_class() -> type:
    import matplotlib.pyplot as plt

    class Picture(plt.Figure):
        def _ipython_display_(self) -> None:
            """Once only, though a notebook shows both a cell's result and every open figure."""
            from IPython.display import Image, display

            self.savefig(png := io.BytesIO(), format="png")
            plt.close(self)
            display(Image(png.getvalue()))

    return Picture


def _contrast(planes: np.ndarray) -> tuple[float, float]:
    """The values to draw as black and white. Colours keep their scale, unless standardized."""
    finite = planes[np.isfinite(planes)]
    low, high = np.percentile(finite, [0.5, 99.5]) if finite.size else (0, 1)
    if planes.ndim < 4 or low < -0.5:
        return low, high
    return 0, 255 if 8 < high < 300 else max(high, 1)


def _draw(rows: list[_Row]) -> "Figure":
    plt = require("matplotlib.pyplot", "draw batches")
    lines = require("matplotlib.collections", "draw batches").LineCollection
    columns = max(len(row.planes) for row in rows)
    size = (_INCHES * columns + 0.8, _INCHES * len(rows))
    figure = plt.figure(figsize=size, layout="constrained", FigureClass=_figure_class())
    for row, axes in zip(rows, figure.subplots(len(rows), columns, squeeze=False), strict=True):
        planes = row.planes.astype(np.float32)
        low, high = _contrast(planes)
        scaled = ((planes - low) / (high - low or 1)).clip(0, 1)
        for sample, axis in enumerate(axes):
            axis.set(xticks=[], yticks=[], frame_on=False)
            if sample < len(planes):
                axis.imshow(scaled[sample], cmap="gray", vmin=0, vmax=1, interpolation="nearest")
                for mask, colour in zip(row.masks, _OUTLINES * len(row.masks), strict=False):
                    outline = lines(_outline(mask[sample]), colors=colour, linewidths=0.8)
                    axis.add_collection(outline, autolim=False)
                axis.set_autoscale_on(False)  # points and boxes may lie outside the image
                for each in row.marks:
                    each.draw(axis, sample)
        # Names come from users' files, so a dollar sign is no formula.
        axes[0].set_ylabel(f"{row.label}\n{low:.3g} to {high:.3g}", fontsize=7, parse_math=False)
    return figure


def _first_batch(
    given: Any, count: int, seed: int | torch.Generator, z: Any
) -> tuple[Any, dict[str, Images]]:
    """A batch of a source, a loader or collections, with their fields. A batch stays as it is."""
    named = {"image": given} if isinstance(given, Images) else given
    if isinstance(named, dict) and named and all(isinstance(v, Images) for v in named.values()):
        return thumbnails(named, count, all_planes=z != "middle"), named
    if isinstance(given, Source):
        seed = int(random.keys(1, seed)) if isinstance(seed, torch.Generator) else seed
        given = Loader(given, count, shuffle=True, seed=seed, device="cpu", world_size=1)
    if not isinstance(given, Loader):
        return given, {}
    sources = tree.walk(given.source) if isinstance(given.source, BuiltinSource) else ()
    return given.peek(), dict(field for source in sources for field in source._collections.items())


@torch.no_grad()
def _transformed(batch: Any, transform: Any, image_name: str, seed: int | torch.Generator) -> Any:
    batch = pytree.map_tensors(Tensor.clone, batch)
    count = len(batch if isinstance(batch, Tensor) else as_dict(batch)[image_name])
    return transform(batch, random.keys(count, seed)) if takes_keys(transform) else transform(batch)


def _choose(arrays: dict[str, np.ndarray], images: Any, masks: Any) -> list[dict[str, np.ndarray]]:
    """The arrays to draw, and those to outline."""
    outlined = _guess_masks(arrays) if masks is None else as_names(masks)
    drawn = as_names(images) or [name for name in arrays if name not in outlined] or list(arrays)
    return [{n: arrays[n] for n in names if n in arrays} for names in (drawn, outlined)]


def show(
    batch: AnyBatch | Source | Loader | Images,
    transform: AnyStep | AnyBatch | None = None,
    *,
    images: Names = None,
    masks: Names = None,
    points: Names = None,
    boxes: Names = None,
    z: Depth | Sequence[Depth] = "middle",
    channels: Sequence[str] | None = None,
    rgb: bool | None = None,
    samples: int = 8,
    seed: int | torch.Generator = 0,
) -> "Figure":
    """Draw a column for each sample and a row for each channel, with the masks outlined.

    The samples of a row share one contrast, whose range is in the row's label.

    Args:
        batch: A batch; or a source or a loader, which also give the channels' names. Of a
            collection from `gl.images`, or a dict of those, whole images are drawn small.
        transform: Draw the batch before and after this. It may also be the batch that came out.
        images, masks: The entries to draw and to outline. By default names and values decide.
        points, boxes: The entries to mark, as in `T.compose`. By default they are those that the
            transform lists, and those whose names end in "points" or "boxes".
        z: For volumes, a slice's number, "middle", or the projection "max" or "mean"; or a list.
        channels: Their names.
        rgb: Draw three channels as colour. By default, uint8 is.
        samples: The most to draw.
        seed: For the transform's draws, and a source's samples. A generator is advanced.

    Returns:
        The matplotlib figure. A notebook shows it; in a script, call its `savefig`.
    """
    count = check_int("samples", samples)
    recipe = batch.transform if isinstance(batch, Loader) and transform is None else transform
    roles = all_roles(recipe.transform if isinstance(recipe, Repeated) else recipe)
    batch, fields = _first_batch(batch, count, seed, z)
    channel_names: dict[str, Sequence[str]] = {n: f[0].channel_names for n, f in fields.items()}
    if channels is not None:
        channel_names = {"": channels}
    batch = pytree.map_tensors(Tensor.detach, batch)

    def stage_of(batch: Any) -> _Stage:
        entries = _entries(batch)
        chosen = marks.choose(entries, roles, points, boxes)
        return _Stage(entries, chosen, _arrays(entries, chosen, count))

    stages = {"": stage_of(batch)}
    before = stages[""].arrays
    if not before:
        raise ValueError(
            "the batch has no image: give (B, C, Y, X) or (B, C, Z, Y, X), a dict of those, or "
            "gl.patches(...)"
        )
    first = next(iter(before))
    if transform is not None:
        after = _transformed(batch, transform, first, seed) if callable(transform) else transform
        stages = {"before: ": stages[""], "after: ": stage_of(after)}
    known = [name for each in stages.values() for name in each.arrays]
    if unknown := {*as_names(images), *as_names(masks)} - set(known):
        raise ValueError(f"the batch has no image {min(unknown)!r}, only {known}")
    marked = [name for each in stages.values() for name in each.roles.positions()]
    if unknown := {*as_names(points), *as_names(boxes)} - set(marked):
        raise ValueError(f"the batch has no points or boxes {min(unknown)!r}")
    is_resampled = first in fields and before[first].dtype == np.float32
    colour = (
        (fields[first] if is_resampled else before[first]).dtype == np.uint8 if rgb is None else rgb
    )
    depths: Any = [z] if isinstance(z, str | numbers.Integral) else z
    rows = []
    for stage, (entries, chosen, arrays) in stages.items():
        drawn, outlined = _choose(arrays, images, masks)
        by_image = _marks_by_image(entries, chosen, list(drawn)) if drawn else {}
        found = _rows(drawn, outlined, by_image, depths, channel_names, colour)
        rows += [row._replace(label=stage + row.label) for row in found]
    if len(rows) > _MAX_ROWS:
        raise ValueError(f"that makes {len(rows)} rows: choose images=, or slice out some channels")
    return _draw(rows)
