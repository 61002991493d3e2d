"""Join steps, choose among them, and make steps of plain functions."""

import inspect
import itertools
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuload.transforms.engine import options
from gpuload.transforms.engine import run as running
from gpuload.transforms.engine.entries import (
    Batch,
    image_entry,
    with_float_images,
    with_untouched_images_float,
)
from gpuload.transforms.engine.inspect import Inverse
from gpuload.transforms.engine.options import Names
from gpuload.transforms.engine.repeat import Repeated
from gpuload.transforms.engine.run import Gate, Stage
from gpuload.transforms.engine.step import Draws, Roles, Step
from gpuload.transforms.engine.transform import Identity, Transform, as_numbers, single

AnyStep = Callable[..., Any]


@dataclass(frozen=True)
class _Function(Step):
    user: Identity

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = self.user.function(with_float_images(batch, roles.images or ()), draws.keys)
        if not isinstance(result, Mapping):
            raise TypeError(
                f"a step must return the batch as a dict, not a {type(result).__name__}: wrap a "
                "tensor-to-tensor function in T.apply"
            )
        return dict(result)


def _as_transform(step: Any) -> Transform:
    step = getattr(step, "uncompiled", step)
    if isinstance(step, Repeated):
        raise TypeError("repeat changes the batch size, so it goes around compose, not into it")
    if isinstance(step, Transform):
        if any(isinstance(stage.step, Inverse) for stage in step.stages):
            raise TypeError(
                "an inverse needs its original's keys, so it cannot be composed: call it"
            )
        return step
    label = getattr(step, "__name__", None) or repr(step)
    if not callable(step):
        raise TypeError(f"steps are given one by one, as compose(*steps), but got {label}")
    if (getattr(step, "__module__", None) or "").startswith("gpuload.transforms."):
        raise TypeError(f"{label} makes a step but is not one: call it, as {label}(...)")
    try:
        inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step).bind(0, 0)
    except (TypeError, ValueError):
        raise TypeError(
            f"{label} is not an f(batch, keys): wrap a tensor-to-tensor function in T.apply"
        ) from None
    return single(_Function("a function", None, Identity(step)), (), label)


def _text(name: str, lines: Sequence[str], **settings: Any) -> str:
    lines = [*lines, *[f"{key}={value!r}" for key, value in settings.items() if value is not None]]
    return f"{name}(\n" + textwrap.indent("".join(f"{line},\n" for line in lines), "    ") + ")"


def _group(
    name: str, steps: Sequence[AnyStep], roles: Roles, gate: list[float], **shown: Any
) -> Transform:
    members, numbers = [_as_transform(step) for step in steps], list(gate)
    stages = [Stage(Gate(name, None), (), roles, 0, len(gate))] if gate else []
    for position, member in enumerate(members):
        for step, path, inner, first, last in member.stages:
            span = first + len(numbers), last + len(numbers)
            stages.append(Stage(step, (position, *path), inner.within(roles), *span))
        numbers += member.numbers.tolist()
    text = _text(name, [member.text for member in members], **shown)
    return Transform(tuple(stages), roles, as_numbers(numbers), text)


def compose(
    *steps: AnyStep,
    images: Names = None,
    masks: Names = None,
    points: Names = None,
    valid: str | None = None,
    p: float | None = None,
) -> Transform:
    """Run steps in order. Neighbouring geometric steps resample once, even across nesting.

    For the names, None inherits from the enclosing `compose`. Outermost, it means `["image"]` and
    nothing else.

    Args:
        steps: Transforms, or any function `f(batch, keys) -> batch`. Each gets the keys folded
            with its position.
        images: Entries that are interpolated. They come out as float32.
        masks: Entries that move by nearest neighbour, and keep their dtype.
        points: Entries (B, ..., ndim) of positions in voxels, in array order, that move too.
        valid: An entry for geometric steps to write: bool, (B, 1, *spatial), false at padding.
        p: The probability that a sample gets the group at all.
    """
    roles = options.roles(images, masks, points, valid)
    shown = {role: list(names) for role, names in roles._asdict().items() if names is not None}
    gate = [] if p is None else [options.probability(p)]
    return _group("compose", steps, roles, gate, **shown | {"valid": valid, "p": p})


def one_of(*steps: AnyStep, weights: Sequence[float] | None = None, p: float = 1.0) -> Transform:
    """Give each sample one of the steps, or with probability `1 - p` none.

    The steps must keep shapes and dtypes. Geometric ones still fuse; of the others, all run.
    """
    shares = (
        [1.0] * len(steps)
        if weights is None
        else [options.number("weights", w, 0) for w in weights]
    )
    if len(shares) != len(steps) or sum(shares) <= 0:
        raise ValueError(f"one_of needs steps, and weights={weights} one for each, not all 0")
    totals = list(itertools.accumulate(shares))
    gate = [options.probability(p), *[total / totals[-1] for total in totals]]
    return _group("one_of", steps, Roles(), gate, weights=weights, p=None if p == 1 else p)


@dataclass(frozen=True)
class _Views(Step):
    views: tuple[tuple[str, Roles, tuple[Stage, ...]], ...]

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        made, used = {}, set()
        read = [name.removesuffix("_origin") for name in batch if name.endswith("_origin")]
        if "anchor" in read and sorted(read) != sorted([view for view, _, _ in self.views]):
            raise ValueError(
                f"the batch has the views {read}, but T.views has {[v for v, _, _ in self.views]}: "
                "give a transform for each"
            )
        owned = [name for name in batch for view, _, _ in self.views if name.startswith(f"{view}_")]
        for view, own, stages in self.views:
            log: running.Log | None = None if draws.log is None else {}
            # A source's views have inputs of their own, which the other views do not see.
            mine = [name for name in batch if name.startswith(f"{view}_")]
            given = {name: value for name, value in batch.items() if name not in owned}
            given |= {name[len(view) + 1 :]: batch[name] for name in mine}
            result = running.run(stages, given, roles, draws.keys, draws.numbers, log)
            declared = [name for names in own.within(roles) for name in names or ()]
            result = with_untouched_images_float(result, given, own.within(roles).images or ())
            for name, value in result.items():
                if name in declared or value is not given.get(name):
                    made[f"{view}_{name}"] = value
                    used.add(f"{view}_{name}" if f"{view}_{name}" in mine else name)
            if log is not None:
                for key, value in running.flat_log(stages, log).items():
                    draws.note(f"{view}/{key.partition('.')[2]}", value)
        return {name: value for name, value in batch.items() if name not in used} | made


def views(**transforms: AnyStep) -> Transform:
    """Independent views of one input, as in `views(anchor=augment, positive=augment)`.

    Each image, mask and set of points is replaced by one entry per view, such as "anchor_image".
    Where the batch has such entries already, as from `gl.views`, each view starts from its own, and
    its steps know them as "image", "image_mean" and so on.
    """
    if not transforms:
        raise TypeError("views needs a transform for each view, as views(a=augment, b=augment)")
    members = {name: _as_transform(transform) for name, transform in transforms.items()}
    joined = _group("views", list(members.values()), Roles(), [])
    parts = tuple(
        (name, member.roles, tuple(stage for stage in joined.stages if stage.path[0] == i))
        for i, (name, member) in enumerate(members.items())
    )
    text = _text("views", [f"{name}={member.text}" for name, member in members.items()])
    return single(_Views("views", None, parts), joined.numbers.tolist(), text)


@dataclass(frozen=True)
class _Apply(Step):
    user: Identity
    per_slice: bool

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = dict(batch)
        for name in self.targets(batch, roles.images):
            value = batch[name].float() if name in (roles.images or ()) else batch[name]
            if self.per_slice and image_entry(batch, name, self.name).ndim == 5:
                slices = self.user.function(value.transpose(1, 2).flatten(0, 1))
                result[name] = slices.unflatten(0, (-1, value.shape[2])).transpose(1, 2)
            else:
                result[name] = self.user.function(value)
        return result


def apply(
    fn: Callable[[Tensor], Tensor], on: Names = None, *, per_slice: bool = False
) -> Transform:
    """Make a step of a tensor-to-tensor function, such as one of kornia's.

    It is called on each image, as float32, or on each entry named in `on`. It must leave its
    argument unchanged.

    Args:
        per_slice: Give it a volume as a batch of 2D images, (B * Z, C, Y, X).
    """
    if not callable(fn):
        raise TypeError(f"fn={fn!r} must be a function from a tensor to a tensor")
    step = _Apply("apply", options.names("on", on), Identity(fn), bool(per_slice))
    return single(step, (), options.describe(apply, locals()))


@dataclass(frozen=True)
class _Cast(Step):
    dtype: torch.dtype
    channels_last: bool

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = dict(batch)
        for name in self.targets(batch, roles.images):
            layout = torch.contiguous_format
            if self.channels_last:
                planar = image_entry(batch, name, self.name).ndim == 4
                layout = torch.channels_last if planar else torch.channels_last_3d
            # Always a new tensor: an image that is returned as it came is made float32.
            result[name] = batch[name].to(self.dtype, memory_format=layout, copy=True)
        return result


def cast(
    dtype: torch.dtype = torch.float32, *, channels_last: bool = False, on: Names = None
) -> Transform:
    """Convert the images, or the entries named in `on`. For images it belongs last."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype={dtype!r} must be torch's, such as torch.bfloat16")
    step = _Cast("cast", options.names("on", on), dtype, bool(channels_last))
    return single(step, (), options.describe(cast, locals()))
