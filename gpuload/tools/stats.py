"""`gpuload stats`: normalization statistics, in a side file that `gl.images` reads."""

import collections
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuload.common.moments import Moments
from gpuload.common.progress import progress
from gpuload.sources.images import scan
from gpuload.sources.images.collection import Images, images
from gpuload.sources.images.stored_stats import FILE_VERSION, SCOPES, default_file, within
from gpuload.storage import paths
from gpuload.tools import quantiles
from gpuload.tools.quantiles import Quantiles

_CHANNELS_AT_ONCE = 4  # each takes about 20 MB in the second pass
Scope = tuple[int, ...]  # () for the dataset, (image,) or (image, timepoint)


def _sweep(found: Images, group: range, doing: str) -> Iterator[tuple[Scope, np.ndarray | None]]:
    """Each block with its timepoint's scope; and each scope with None, once it is complete."""
    first = found[0]
    times = [found[i].lengths.get("t", 1) for i in progress(range(len(found)), "opening", "image")]
    steps = ((number, t) for number, count in enumerate(times) for t in range(count))
    for number, t in progress(steps, doing, "timepoint", sum(times)):
        image = found[number]
        if image.channel_keys != first.channel_keys:
            raise ValueError(
                f"{image.array.name} has the channels {image.channel_keys}, but {first.array.name} "
                f"has {first.channel_keys}: choose some that all have"
            )
        image, axes = (
            image._replace(channels=image.channels[group.start : group.stop]),
            tuple(image.lengths),
        )
        low = np.array([t if axis == "t" else 0 for axis in axes])
        high = np.array([t + 1 if axis == "t" else n for axis, n in image.lengths.items()])
        for block in progress(list(scan.blocks(image, axes, low, high)), "this image", "block"):
            yield (number, t), scan.read_patches([block], axes)[0]
        yield (number, t), None
        if t + 1 == times[number]:
            yield (number,), None
    yield (), None


def _measure(found: Images, group: range) -> dict[tuple[int, Scope], dict[str, float | None]]:
    dtype = found[0].array.dtype
    moments: dict[tuple[int, Scope], Moments] = collections.defaultdict(Moments)
    counts: dict[tuple[int, Scope], np.ndarray] = {}
    ranked, results = {}, {}
    for scope, block in _sweep(found, group, "counting"):
        for c, values in zip(group, [None] * len(group) if block is None else block, strict=True):
            if values is not None:
                moments[c, scope].add(values)
                counts[c, scope] = counts.get((c, scope), 0) + quantiles.histogram(
                    quantiles.sortable(values)
                )
                continue
            ranked[c, scope] = Quantiles(own := counts.pop((c, scope)), dtype)
            if scope:
                moments[c, scope[:-1]].merge(moments[c, scope])
                counts[c, scope[:-1]] = counts.get((c, scope[:-1]), 0) + own
    for scope, block in () if quantiles.is_short(dtype) else _sweep(found, group, "ranking"):
        for i, c in enumerate(group):
            if block is None:
                results[c, scope] = ranked.pop((c, scope)).finish()
                continue
            enclosing = [ranked[c, scope[:depth]] for depth in range(3)]
            wanted = np.zeros(1 << 16, bool)
            wanted[np.array([each.buckets for each in enclosing])] = True
            keys = quantiles.sortable(block[i])
            keys = keys[wanted[keys >> 16]]
            for each in enclosing:
                each.refine(keys)
    results |= {key: each.finish() for key, each in ranked.items()}
    return {key: _named(moments[key], p) for key, p in results.items()}


def _named(moments: Moments, p: dict[int, float]) -> dict[str, float | None]:
    """VisCy's names. With no finite value, each is None."""
    values = moments.summary() | {"median": p[50], "iqr": p[75] - p[25]}
    values |= {f"p{n}": p[n] for n in (1, 5, 95, 99)} | {
        "p95_p5": p[95] - p[5],
        "p99_p1": p[99] - p[1],
    }
    return {name: value if moments.count else None for name, value in values.items()}


def stats(
    store: Any,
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
    first, path = found[0], default_file(store) if output is None else paths.local_path(output)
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
    names, values = first.channel_keys, dict[tuple[int, Scope], Any]()
    for low in range(0, len(names), _CHANNELS_AT_ONCE):
        values |= _measure(found, range(len(names))[low : low + _CHANNELS_AT_ONCE])
    entries: dict[str, Any] = {}
    for (number, name), (c, channel) in itertools.product(
        enumerate(found.endings()), enumerate(names)
    ):
        image = found[number]
        times = {str(t): values[c, (number, t)] for t in range(image.lengths.get("t", 1))}
        entry = entries.setdefault(
            name,
            {
                "array": within(found.paths[number] or "", image.array),
                "shape": list(image.array.shape),
                "channels": {},
            },
        )
        entry["channels"][channel] = {
            SCOPES["image"]: values[c, (number,)],
            SCOPES["timepoint"]: times,
        }
    dataset = {channel: values[c, ()] for c, channel in enumerate(names)}
    content = {"version": FILE_VERSION, "dataset": dataset, "images": entries}
    with open(partial := f"{path}.{os.getpid()}.partial", "x", encoding="utf-8") as file:
        json.dump(content, file, allow_nan=False)
    os.replace(partial, path)
    return {"file": path, **content}
