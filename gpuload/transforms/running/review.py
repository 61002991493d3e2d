"""Warn of steps that almost surely do not suit a batch. The steps still run as written.

This looks only at names, shapes and dtypes, once for each kind of batch, and never inside a graph.
"""

import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuload.transforms.running.run import DEFAULT_ROLES, Gate, Stage
from gpuload.transforms.steps.step import Roles, Step
from gpuload.transforms.warping.geometric import Geometric, Inverse, Values

Tensors = dict[str, Tensor]
Findings = Iterator[tuple[Hashable, str]]  # each warning's subject and text

_MASK_NAME = r"(?i)(^|[\W_])(mask|label|seg|segmentation)s?\d*$"
_POINTS_NAME = r"(?i)(point|landmark)s$"
_LABEL_DTYPES = (torch.bool, torch.int32, torch.int64)
_COLOR_STEPS = ("random_color_jitter", "random_hsv", "random_stain_jitter")
_NEUTRAL = ("blur", "contrast", "cutout", "invert", "low_resolution", "noise", "offset", "sharpen")
_KEEP_SCALE = (*_COLOR_STEPS, "project_z", *[f"random_{name}" for name in _NEUTRAL])


class Reviewer:
    """Gives each of a transform's warnings once."""

    def __init__(self, stages: Sequence[Stage], roles: Roles, numbers: Tensor) -> None:
        self._stages = stages
        self._roles = roles
        self._numbers = numbers
        self._done: set[Hashable] = set()

    def _is_new(self, what: Hashable) -> bool:
        is_new = what not in self._done
        self._done.add(what)
        return is_new

    def check_batch(self, batch: Any) -> None:
        if isinstance(batch, Tensor):
            batch = dict.fromkeys(self._roles.within(DEFAULT_ROLES).images or (), batch)
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        if not self._is_new(tuple([(name, t.ndim, t.dtype) for name, t in tensors.items()])):
            return
        tensors = {name: value for name, value in tensors.items() if isinstance(name, str)}
        unscaled = {n for n, t in tensors.items() if not t.is_floating_point() and _is_image(t)}
        numbers = self._numbers.tolist()
        for subject, message in _review(self._stages, DEFAULT_ROLES, numbers, tensors, unscaled):
            if self._is_new(subject):
                warnings.warn(message, stacklevel=1)

    def check_missing_keys(self) -> None:
        if not self._is_new("keys") or not any(isinstance(s.step, Inverse) for s in self._stages):
            return
        numbers = self._numbers.tolist()
        if any(_is_random(stage.step, _values(stage, numbers)) for stage in self._stages):
            warnings.warn(
                "T.invert was called without keys, so it undoes a new draw, not the one that was "
                "applied. Make keys = gl.random.keys(B, seed), and pass them to both: "
                "T.invert(f)(f(batch, keys), keys)",
                stacklevel=1,
            )


def _is_image(tensor: Tensor) -> bool:
    return tensor.ndim >= 4 and tensor.dtype != torch.bool


def _values(stage: Stage, numbers: list[float]) -> Values:
    own = numbers[stage.first : stage.last]
    return {name: own[stage.step.span(name)] for name in set(stage.step.layout)}


def _is_random(step: Step, values: Values) -> bool:
    if values.get("p", [0]) == [0]:
        return False
    is_exact = all(min(ends) == max(ends) for ends in values.values())
    draws_more = step.name in ("random_crop", "random_elastic", "random_quarter_turn")
    return values["p"] != [1] or draws_more or not is_exact


def _review(
    stages: Sequence[Stage], outer: Roles, numbers: list[float], batch: Tensors, unscaled: set[str]
) -> Findings:
    """`unscaled` names the images that hold stored integers."""
    named = {n for s in stages for ns in (*s.roles.within(outer), s.step.on) for n in ns or ()}
    unlisted = {name: value for name, value in batch.items() if name not in named}
    centred: set[str] = set()
    for stage in stages:
        step, roles = stage.step, stage.roles.within(outer)
        targets = [n for n in (roles.images if step.on is None else step.on) or () if n in batch]
        if step.name == "a function":  # it may change, move or remove any entry
            unscaled, centred, unlisted = set(), set(), {}
        elif step.name == "views":
            yield from _review_views(step, roles, numbers[stage.first :], batch, unscaled)
            return
        elif isinstance(step, Geometric):
            yield from _labels_as_images(step, roles, targets, batch)
            if step.on is None and targets:
                yield from _left_behind(step, batch[targets[0]], unlisted)
        elif not isinstance(step, Gate):
            yield from _out_of_range(stage, numbers, batch, unscaled & {*targets})
            yield from _clipped(step, centred & {*targets})
            if step.name not in _KEEP_SCALE:
                unscaled, centred = unscaled - {*targets}, centred - {*targets}
            if step.name == "standardize" and getattr(step, "channels", None) is None:
                centred |= {*targets}


def _clipped(step: Step, centred: set[str]) -> Findings:
    for name in sorted(centred) if step.name in _COLOR_STEPS else ():
        advice = "so half of its values are lost: put the colour step first"
        yield (step, name), f"{step.name} clips the standardized {name!r} at 0, {advice}"


def _review_views(
    step: Any, roles: Roles, numbers: list[float], batch: Tensors, unscaled: set[str]
) -> Findings:
    prefixes = tuple(f"{view}_" for view, _, _ in step.views)
    shared = {name: name for name in batch if not name.startswith(prefixes)}
    for prefix, (_, _, stages) in zip(prefixes, step.views, strict=True):
        names = shared | {n.removeprefix(prefix): n for n in batch if n.startswith(prefix)}
        own = {inner: batch[name] for inner, name in names.items()}
        yield from _review(stages, roles, numbers, own, {n for n in own if names[n] in unscaled})


def _labels_as_images(
    step: Step, roles: Roles, targets: Sequence[str], batch: Mapping[str, Tensor]
) -> Findings:
    for name in targets:
        if any(name in names for names in roles if names):
            continue
        dtype = batch[name].dtype
        is_odd_one = not dtype.is_floating_point and dtype != batch[targets[0]].dtype
        if dtype in _LABEL_DTYPES or is_odd_one or re.search(_MASK_NAME, name):
            message = (
                f"{step.name} takes {name!r} for an image, since on= gives it no role: it is "
                f"interpolated and becomes float32. For labels, write T.compose(..., "
                f"masks=[{name!r}]). If it is an image, list it under images="
            )
            yield ("role", name), message


def _left_behind(step: Step, image: Tensor, unlisted: Tensors) -> Findings:
    spatial = image.shape[2:]
    for name, value in unlisted.items():
        if value.ndim < 3 or value.shape[-len(spatial) :] == spatial:  # the step refuses those
            continue
        if value.shape[-1] == len(spatial) and re.search(_POINTS_NAME, name):
            remedy = "list it under points= in compose"
        elif value.shape[-2:] == spatial[-2:]:
            remedy = "list it under masks= or images= in compose"
        elif value.ndim >= 4 and re.search(_MASK_NAME, name):
            remedy = "list it under masks= in compose"
        else:
            continue
        message = (
            f"{step.name} moves the image, but not {name!r}: {remedy}. To leave it where it is, "
            "name the entries that move in on="
        )
        yield ("unlisted", name), message


def _out_of_range(stage: Stage, numbers: list[float], batch: Tensors, names: set[str]) -> Findings:
    """For images of stored integers: numbers that suit only values from 0 to 1."""
    largest = {name: max(map(abs, ends)) for name, ends in _values(stage, numbers).items()}
    match stage.step.name:
        case name if name in _COLOR_STEPS and largest.get("white", 255) <= 1:
            option, remedy = "white", "write white=255 for uint8"
        case "random_invert" if largest.get("maximum") == 1:
            option, remedy = "maximum", "write maximum=255 for uint8"
        case "normalize" if largest.get("center", 255) <= 1 and largest.get("width", 255) < 1:
            option, remedy = "width", "multiply center and width by 255 for uint8"
        case "random_noise" if 0 < largest.get("std", 0) < 0.25:
            option, remedy = "std", "give std in stored units"
        case "random_offset" if 0 < largest.get("offset", 0) < 0.25:
            option, remedy = "offset", "give offset in stored units"
        case _:
            return
    for name in sorted(names):
        message = (
            f"{name!r} is {batch[name].dtype} and is not rescaled, but {stage.step.name} has "
            f"{option}={largest[option]:g}, which suits values from 0 to 1: {remedy}, or put a "
            "step such as T.normalize_range(0, 255) first"
        )
        yield (stage.step, name), message
