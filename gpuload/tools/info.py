"""`gpuload info`: how a store is laid out, and what reading patches of it costs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuload import random
from gpuload.reading.read import explain_route
from gpuload.runtime.device import DeviceLike
from gpuload.sources.core import tree
from gpuload.sources.images.discover import ImagesLike
from gpuload.tools.stores import Patch, open_images, random_patches

_PLANNED = 64  # patches, each alone


def info(
    store: ImagesLike,
    patch: Patch | None = None,
    *,
    device: DeviceLike = None,
    channels: Sequence[str | int] | None = None,
    level: int | str | None = None,
    axes: str | None = None,
) -> dict[str, Any]:
    """The layout of a store's first image, and the route that reading it takes. Nothing is decoded.

    Args:
        store, channels, level, axes: As in `gl.images`.
        patch: A size, such as `(15, 256, 256)` or "z=15,y=256,x=256". It adds `amplification`: the
            bytes that are decoded for each one delivered, over patches at random places.
    """
    options = {"channels": channels, "level": level, "axes": axes}
    found = open_images(store, options)
    first = found[0]
    array = first.array
    route = explain_route(array, device)
    sharded = array.layout and array.layout.sharding
    result = {
        "images": len(found),
        "first": array.name,
        "axes": list(first.axes),
        "shape": list(array.shape),
        "dtype": array.dtype.name,
        "channels": list(first.channel_names or first.channels),
        "spacing_um": {axis: round(size, 6) for axis, size in first.spacing.items()} or None,
        "offset_um": {axis: round(start, 6) for axis, start in first.offset.items()} or None,
        "labels": found.labels,
        "chunks": list(array.chunks) if array.chunked else None,
        "shards": np.multiply(array.chunks, array.grid).tolist() if sharded else None,
        "codecs": array.codecs,
        "route": route.name,
        "reason": route.reason,
    }
    if patch is not None:
        source = random_patches(store, options, patch, _PLANNED)
        indices = np.arange(_PLANNED)[:, None]
        keys = random.fold(random.key_of(0), indices)
        costs = map(functools.partial(tree.read_cost, source), indices, keys)
        decoded, delivered = map(sum, zip(*costs, strict=True))
        result |= {"patch": source._size, "amplification": round(decoded / delivered, 2)}
    return result
