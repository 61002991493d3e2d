"""Open what the commands are pointed at, and the patches that they are asked about."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpuload.sources.images.collection import Images, images
from gpuload.sources.images.opening import AxesError
from gpuload.sources.patches.aligned import PatchTooLarge
from gpuload.sources.patches.anywhere import anywhere
from gpuload.sources.patches.source import Patches, patches

Patch = int | str | Sequence[int] | Mapping[str, int]


def open_images(store: Any, options: Mapping[str, Any]) -> Images:
    """Axes that have no names get their numbers, since a patch can do without names."""
    try:
        return images(store, **options)
    except AxesError as error:
        if options.get("axes") is not None:
            raise
        return images(store, **{**options, "axes": [f"d{i}" for i in range(error.ndim)]})


def _parsed(patch: Patch) -> Sequence[int] | Mapping[str, int]:
    if not isinstance(patch, str):
        return [patch] if isinstance(patch, int) else patch
    if re.fullmatch(r"[(\[]?\s*\d+(\s*[,x× ]\s*\d+)*\s*,?[)\]]?", patch.strip()):
        return [int(length) for length in re.findall(r"\d+", patch)]
    if re.fullmatch(r"(\s*\w+\s*[=:]\s*\d+\s*,?)+", patch):
        return {axis: int(n) for axis, n in re.findall(r"(\w+)\s*[=:]\s*(\d+)", patch)}
    raise ValueError(f"the patch {patch!r} must be like 15,256,256 or z=15,y=256,x=256")


def random_patches(store: Any, options: Mapping[str, Any], patch: Patch, count: int) -> Patches:
    """Bare lengths are for the last axes but the channels', or for every axis."""
    found = open_images(store, options)
    first = found[0]
    size = _parsed(patch)
    if not isinstance(size, Mapping) and len(size) == 1:  # a square
        size = [size[0]] * min(len(first.lengths), 2)
    if not isinstance(size, Mapping):
        axes = first.axes if len(size) == len(first.axes) else tuple(first.lengths)
        if not 0 < len(size) <= len(axes):
            raise ValueError(f"the patch {patch} has more axes than {first.array.name}: {axes}")
        size = dict(zip(axes[-len(size) :], size, strict=True))
    size = dict(size)
    if "c" in size:
        wanted = size.pop("c")
        if not 0 < wanted <= len(first.channels):
            raise ValueError(
                f"the patch has {wanted} channels, but there are {len(first.channels)}"
            )
        found = open_images(store, {**options, "channels": first.channels[:wanted]})
    try:
        return patches(found, size, anywhere(count))
    except PatchTooLarge as error:
        hint = "; or name the axes, as in --axes xyc" if first.axes[0] == "d0" else ""
        raise ValueError(error.problem + hint) from None
