"""Every use of a sample's key in a source. Each folds in a number of its own.

| Folded in | By |
|---|---|
| 0 and up | The innermost source: a placement, `gl.time_windows`, or a user's `gl.Source` |
| Below 0 | The sources around it, as `Stream` lists |

Outer sources pass the key on unchanged, so wrapping a source does not change its crops. Transforms
get other keys, and the order draws from the seed: see `sampling/batching.py`.
"""

import enum

import numpy as np

from gpuload import random


class Stream(enum.IntEnum):
    """Saved states depend on these numbers."""

    REPLACEMENT = -1  # the sample that takes a failed one's place, and its key
    SEED = -2  # what `gl.map` passes to its function
    REDRAW = -3  # the samples that a weighted `gl.concat` takes at random
    PARTNER = -4  # of `gl.views`
    NESTED = -5  # keeps apart several users of one of the above


def stream_keys(keys: np.ndarray, stream: Stream, depth: int | np.ndarray = 0) -> np.ndarray:
    """The keys to draw from, for a source with `depth` users of the same stream inside it."""
    own = random.fold(keys, stream.value)
    if not np.any(depth):
        return own
    nested = random.fold(random.fold(keys, Stream.NESTED.value), stream.value)
    return np.where(depth, random.fold(nested, depth), own)
