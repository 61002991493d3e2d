"""Check the arguments of `gl.patches`."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuload.common.names import is_mask_name
from gpuload.common.options import as_names, check_int
from gpuload.formats.meaning import has_palette
from gpuload.formats.space import check_unit
from gpuload.reading.plan.windows import Pad, padding
from gpuload.sources.images.collection import Images
from gpuload.sources.patches.aligned import by_axis


def parse_size(size: Any) -> dict[str, int]:
    if not isinstance(size, Mapping):
        if not isinstance(size, Sequence) or len(size) not in (2, 3):
            raise TypeError(f"size={size!r} must name its axes, such as {{'y': 256, 'x': 256}}")
        size = dict(zip("zyx"[-len(size) :], size, strict=True))
    lengths = by_axis(size)
    if not size or len(lengths) != len(size) or "c" in lengths:
        raise ValueError(
            f"size={size} must name each axis once, and not 'c': use channels= for that"
        )
    return {axis: check_int(f"size[{axis!r}]", n) for axis, n in lengths.items()}


def parse_range(axis: str, bounds: Any) -> tuple[int, int | None]:
    option = f"within[{axis!r}]"
    if isinstance(bounds, numbers.Integral):
        bounds = (bounds, int(bounds) + 1)
    elif isinstance(bounds, slice | range) and bounds.step in (None, 1):
        bounds = (bounds.start or 0, bounds.stop)
    if not isinstance(bounds, Sequence) or len(bounds) != 2 or isinstance(bounds, range):
        raise TypeError(f"{option}={bounds!r} must be (start, stop), or one position")
    start = check_int(f"the start of {option}", bounds[0], 0)
    if bounds[1] is None:
        return start, None
    return start, check_int(f"the stop of {option}", bounds[1], start + 1)


def parse_pads(pad: Any, fields: dict[str, Images]) -> dict[str, Pad]:
    pads = dict(pad) if isinstance(pad, Mapping) else dict.fromkeys(fields, pad)
    if pads.keys() != fields.keys() or (isinstance(pad, Mapping) and None in pads.values()):
        raise ValueError(f"pad={pad} must give a value or a mode for each of {list(fields)}")
    for name, each in pads.items():
        try:
            padding(each, fields[name].dtype)
        except ValueError as error:
            raise ValueError(f"for {name!r}, {error}") from None
    return pads


def parse_spacings(
    given: Any, unit: str | None, size: dict[str, int], pads: dict[str, Pad]
) -> dict[str, dict[str, float]]:
    """For each field, in micrometres. A field that a dict leaves out follows the first."""
    factor = check_unit(unit or "um")
    if given is None:
        return {}
    lead = next(iter(pads))
    if not (isinstance(given, Mapping) and given.keys() <= pads.keys() - size.keys()):
        given = {lead: given}
    if lead not in given:
        raise ValueError(f"spacing={given!r} must have a value for the first field, {lead!r}")
    result = {name: _parse_spacing(given.get(name, given[lead]), factor, size) for name in pads}
    for name, own in result.items():
        if own.keys() != result[lead].keys():
            raise ValueError(f"spacing={given!r} must name the same axes for every field")
        if pads[name] is None and any(own[axis] > result[lead][axis] for axis in own):
            raise ValueError(
                f"at its spacing, {name!r} covers more than {lead!r}, so it leaves the image near "
                "a border: pass pad=, such as 0 or 'reflect'"
            )
    return result


def _parse_spacing(spacing: Any, factor: float, size: dict[str, int]) -> dict[str, float]:
    """One number is for every axis of space, and a tuple for the last axes."""
    if isinstance(spacing, numbers.Real):
        spacing = {axis: spacing for axis in size if axis != "t"}
    sizes = _for_axes("spacing", spacing, size)
    if not all(isinstance(n, numbers.Real) and 0 < float(n) < math.inf for n in sizes.values()):
        raise ValueError(f"spacing={spacing!r} must hold numbers above 0")
    return {axis: float(each) * factor for axis, each in sizes.items()}


def _for_axes(option: str, given: Any, size: dict[str, int]) -> dict[str, Any]:
    if isinstance(given, Mapping) and by_axis(given).keys() <= size.keys():
        return by_axis(given)
    if isinstance(given, Sequence) and 0 < len(given) <= len(size):
        return dict(zip(list(size)[-len(given) :], given, strict=True))
    raise ValueError(f"{option}={given!r} must have values for the axes of size, {list(size)}")


def parse_read_sizes(
    given: Any, size: dict[str, int], pads: dict[str, Pad]
) -> dict[str, tuple[int, ...]]:
    """For each field that has one, the length along every axis of `size`."""
    if given is None:
        return {}
    by_field = isinstance(given, Mapping) and given.keys() <= pads.keys()
    result = {}
    for name, each in (given if by_field else dict.fromkeys(pads, given)).items():
        lengths = size | _for_axes("read_size", each, size)
        result[name] = tuple(check_int("read_size", n) for n in lengths.values())
        if pads[name] is None and any(lengths[axis] > n for axis, n in size.items()):
            raise ValueError(
                f"read_size={each!r} is larger than size={size}, so it leaves the image near a "
                "border: pass pad=, such as 0 or 'reflect'"
            )
    return result


def parse_masks(given: Any, fields: dict[str, Images], resampled: bool) -> frozenset[str]:
    """The fields that hold labels, and so must not be interpolated."""
    if unknown := set(as_names(given)) - fields.keys():
        raise ValueError(f"masks names {unknown.pop()!r}, but the fields are {list(fields)}")
    masks = {n for n, f in fields.items() if f[0].is_label or f.dtype.kind == "b"}
    if given is not None:
        return frozenset(masks | set(as_names(given)))
    masks |= fields.keys() & {"mask", "label"}
    main = "image" if "image" in fields else next(iter(fields))
    for name, field in fields.items():
        is_indexed = has_palette(field[0].array)
        if name in masks or not (resampled or is_indexed):
            continue
        if is_mask_name(name) or not _same_data(field, fields[main]):
            cause = "a palette would colour" if is_indexed else "spacing= would resample"
            raise ValueError(
                f"{cause} {name!r}, which may be an image or a mask. If it holds "
                f"labels, pass masks={sorted({*masks, name})}. If not, pass masks={sorted(masks)}"
            )
    return frozenset(masks)


def _same_data(field: Images, other: Images) -> bool:
    """Whether two fields show the same channels of the same files."""
    ours, theirs = field[0], other[0]
    same_first = (ours.array.name, ours.channels) == (theirs.array.name, theirs.channels)
    return same_first and np.array_equal(field.identities(), other.identities())
