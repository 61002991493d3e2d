"""`gpuload stats`: normalization statistics, in a side file that `gl.images` reads."""

import collections
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuload.common.moments import Moments
from gpuload.common.progress import progress
from gpuload.sources.images import scan
from gpuload.sources.images.collection import Images, images
from gpuload.sources.images.discover import ImagesLike
from gpuload.sources.images.image import Image
from gpuload.sources.images.stored_stats import FILE_VERSION, SCOPES, default_file, evidence, within
from gpuload.storage import paths
from gpuload.tools import quantiles
from gpuload.tools.quantiles import Quantiles

_CHANNELS_AT_ONCE = 4  # each takes about 20 MB in the second pass
Scope = tuple[int, ...]  # () for the dataset, (image,) or (image, timepoint)
Summary = dict[str, float | None]
Key = tuple[int, Scope]  # a channel's number, and a scope


def _sweep(found: Images, channels: range, doing: str) -> Iterator[tuple[Key, np.ndarray | None]]:
    """Each block of a channel with its timepoint's key; then each complete key with None."""
    first = found[0]
    times = [found[i].lengths.get("t", 1) for i in range(len(found))]
    timepoints = ((number, t) for number, count in enumerate(times) for t in range(count))
    for number, t in progress(timepoints, doing, "timepoint", sum(times)):
        image = found[number]
        if image.channel_keys != first.channel_keys:
            raise ValueError(
                f"{image.array.name} has the channels {image.channel_keys}, but {first.array.name} "
                f"has {first.channel_keys}: choose some that all have"
            )
        for block in _blocks(image, channels, t):
            values = block.astype(found.dtype, copy=False)
            yield from (((c, (number, t)), v) for c, v in zip(channels, values, strict=True))
        yield from (((c, (number, t)), None) for c in channels)
        if t + 1 == times[number]:
            yield from (((c, (number,)), None) for c in channels)
    yield from (((c, ()), None) for c in channels)


def _blocks(image: Image, channels: range, t: int) -> Iterator[np.ndarray]:
    """One timepoint of these channels, a block at a time."""
    image = image._replace(channels=image.channels[channels.start : channels.stop])
    axes = tuple(image.lengths)
    low = np.array([t if axis == "t" else 0 for axis in axes])
    high = np.array([t + 1 if axis == "t" else n for axis, n in image.lengths.items()])
    for block in progress(list(scan.blocks(image, axes, low, high)), "this image", "block"):
        yield scan.read_patches([block], axes)[0]


def _count(found: Images, channels: range) -> tuple[dict[Key, Moments], dict[Key, Quantiles]]:
    """The first pass. A scope that is complete is added to the one that encloses it."""
    moments: dict[Key, Moments] = collections.defaultdict(Moments)
    histograms: dict[Key, Any] = collections.defaultdict(int)
    coarse = {}
    for key, values in _sweep(found, channels, "counting"):
        if values is not None:
            moments[key].add(values)
            histograms[key] += quantiles.histogram(values)
            continue
        channel, scope = key
        histogram = histograms.pop(key)
        coarse[key] = Quantiles(histogram, found.dtype)
        if scope:
            moments[channel, scope[:-1]].merge(moments[key])
            histograms[channel, scope[:-1]] += histogram
    return moments, coarse


def _refine(found: Images, channels: range, coarse: dict[Key, Quantiles]) -> Iterator[Any]:
    """The second pass, for wide types. It yields each key with its percentiles."""
    for (channel, scope), values in _sweep(found, channels, "ranking"):
        if values is None:
            yield (channel, scope), coarse[channel, scope].finish()
            continue
        enclosing = [coarse[channel, scope[:depth]] for depth in range(3)]
        wanted = np.zeros(quantiles.BUCKETS, bool)
        wanted[np.array([each.buckets for each in enclosing])] = True
        codes = quantiles.sortable(values)
        codes = codes[wanted[codes >> 16]]
        for each in enclosing:
            each.refine(codes)


def _measure(found: Images, channels: range) -> dict[Key, Summary]:
    moments, coarse = _count(found, channels)
    if quantiles.is_short(found.dtype):
        return {key: _summary(moments[key], each.finish()) for key, each in coarse.items()}
    return {key: _summary(moments[key], p) for key, p in _refine(found, channels, coarse)}


def _summary(moments: Moments, p: dict[int, float]) -> Summary:
    """VisCy's names. With no finite value, each is None."""
    values = moments.summary() | {"median": p[50], "iqr": p[75] - p[25]}
    values |= {f"p{n}": p[n] for n in (1, 5, 95, 99)}
    values |= {"p95_p5": p[95] - p[5], "p99_p1": p[99] - p[1]}
    return {name: value if moments.count else None for name, value in values.items()}


def _image_entry(found: Images, number: int, summaries: dict[Key, Summary]) -> dict[str, Any]:
    image = found[number]
    times = range(image.lengths.get("t", 1))
    channels = {
        name: {
            SCOPES["image"]: summaries[c, (number,)],
            SCOPES["timepoint"]: {str(t): summaries[c, (number, t)] for t in times},
        }
        for c, name in enumerate(image.channel_keys)
    }
    array = within(found.paths[number] or "", image.array)
    return {"array": array, "shape": list(image.array.shape), "channels": channels}


def stats(
    store: ImagesLike,
    output: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    channels: Sequence[str | int] | None = None,
    level: int | str | None = None,
    axes: str | None = None,
) -> dict[str, Any]:
    """Compute each channel's statistics by dataset, image and timepoint, and write them as JSON.

    Every finite voxel counts, and percentiles are exact, to float32 for wider types. The store is
    read once if it holds 8- or 16-bit integers, and else twice. It is never changed.

    Args:
        store, channels, level, axes: As in `gl.images`.
        output: By default STORE.stats.json, where `gl.images(store, statistics=...)` finds it.

    Returns:
        The file's content, with its path as "file".
    """
    found = images(store, channels, level=level, axes=axes)
    first = found[0]
    path = default_file(store) if output is None else paths.local_path(output)
    if path is None or not all(found.paths):
        raise ValueError(
            "statistics need stored images and, for a glob, list or URL, an output file"
        )
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists: pass --overwrite, or choose another output")
    if os.path.isdir(path) or not os.access(os.path.dirname(path), os.W_OK):
        raise OSError(f"{path} cannot be written: choose another output")
    if first.array.dtype.kind == "c" or 0 in first.array.shape:
        raise ValueError(f"{first.array.name} is empty or complex, and so has no percentiles")
    # This comes first, so that a change during the passes shows too.
    numbers = progress(range(len(found)), "opening", "image")
    seen = [evidence(found.paths[i] or "", found[i], path) for i in numbers]
    names = first.channel_keys
    summaries: dict[Key, Summary] = {}
    for start in range(0, len(names), _CHANNELS_AT_ONCE):
        summaries |= _measure(found, range(len(names))[start : start + _CHANNELS_AT_ONCE])
    dataset = {name: summaries[c, ()] for c, name in enumerate(names)}
    names = found.image_paths.endings()
    entries = {name: _image_entry(found, i, summaries) | seen[i] for i, name in enumerate(names)}
    content = {"version": FILE_VERSION, "dataset": dataset, "images": entries}
    with tempfile.TemporaryDirectory(".partial", dir=os.path.dirname(path)) as scratch:
        with open(partial := os.path.join(scratch, "stats"), "w", encoding="utf-8") as file:
            json.dump(content, file, allow_nan=False)
        os.replace(partial, path)
    return {"file": path, **content}
