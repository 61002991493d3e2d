"""Join steps, choose among them, and make steps of plain functions."""

import inspect
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuload import random
from gpuload.transforms.combining.repeat import Repeated
from gpuload.transforms.running.factory import Parameters, Spec, factory, recorded, single
from gpuload.transforms.running.run import Gate, Log, Stage, flat_log, run_stages
from gpuload.transforms.running.transform import (
    AnyStep,
    Identity,
    Transform,
    as_numbers,
    uncompiled,
)
from gpuload.transforms.steps import entries, options, ragged
from gpuload.transforms.steps.entries import Batch
from gpuload.transforms.steps.options import Names
from gpuload.transforms.steps.step import Draws, Roles, Step
from gpuload.transforms.warping.geometric import Inverse


@dataclass(frozen=True)
class _Function(Step):
    user: Identity

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        batch = entries.with_float_images(batch, roles.images or ())
        result = self.user.function(batch, draws.keys)
        if not isinstance(result, Mapping):
            raise TypeError(
                f"a step must return the batch as a dict, not a {type(result).__name__}: wrap a "
                "tensor-to-tensor function in T.apply"
            )
        return dict(result)


def _as_transform(step: Any) -> Transform:
    step = uncompiled(step)
    if isinstance(step, Repeated):
        raise TypeError("repeat changes the batch size, so it goes around compose or into T.views")
    if isinstance(step, Transform):
        if any(isinstance(stage.step, Inverse) for stage in step.stages):
            raise TypeError("an inverse needs its original's keys, so call it outside compose")
        return step
    label = getattr(step, "__name__", None) or repr(step)
    if not callable(step):
        raise TypeError(f"steps are given one by one, as compose(*steps), but got {label}")
    is_builtin = (getattr(step, "__module__", None) or "").startswith("gpuload.transforms")
    if is_builtin or hasattr(step, "makes_step"):
        raise TypeError(f"{label} makes a step but is not one: call it, as {label}(...)")
    try:
        inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step).bind(0, 0)
    except (TypeError, ValueError):
        raise TypeError(
            f"{label} is not an f(batch, keys): wrap a tensor-to-tensor function in T.apply"
        ) from None
    return single(_Function(Identity(step), name="a function"), {}, label)


def _text(name: str, lines: Sequence[str], **settings: Any) -> str:
    lines = [*lines, *[f"{key}={value!r}" for key, value in settings.items() if value is not None]]
    return f"{name}(\n" + textwrap.indent("".join(f"{line},\n" for line in lines), "    ") + ")"


def _group(
    name: str, steps: Sequence[AnyStep], roles: Roles, gate: Parameters, **shown: Any
) -> Transform:
    """Join the stages of `steps` into one flat list. With `gate`, a `Gate` comes first."""
    members = [_as_transform(step) for step in steps]
    stages, numbers = [], []
    if gate:
        alone = single(Gate(name=name), gate, name)
        stages.append(alone.stages[0]._replace(roles=roles))
        numbers += alone.numbers.tolist()
    for position, member in enumerate(members):
        for step, path, inner, first, last in member.stages:
            span = first + len(numbers), last + len(numbers)
            stages.append(Stage(step, (position, *path), inner.within(roles), *span))
        numbers += member.numbers.tolist()
    text = _text(name, [member.text for member in members], **shown)
    return Transform(tuple(stages), roles, as_numbers(numbers), text)


@recorded
def compose(
    *steps: AnyStep,
    images: Names = None,
    masks: Names = None,
    points: Names = None,
    boxes: Names = None,
    valid: str | None = None,
    p: float | None = None,
    vectors: Names = None,
    ragged: Names = None,
) -> Transform:
    """Run steps in order. Neighbouring geometric steps resample once, even across nesting.

    For the names, None inherits from the enclosing `compose`. Outermost, it means `["image"]` and
    nothing else. Numbers name the items of a tuple, whose first is the image by default.

    Args:
        steps: Transforms, or any function `f(batch, keys) -> batch`. Each gets the keys folded
            with its position.
        images: Entries that are interpolated. They come out as float32.
        masks: Entries that move by nearest neighbour, and keep their dtype.
        points: Entries (B, ..., ndim) of positions in voxels, in array order, that move too.
        boxes: Entries (B, N, 2, ndim): the lowest and the highest corner, as points. After a warp,
            each box is the one around the warped box.
        valid: An entry for geometric steps to write: bool, (B, 1, *spatial), false at padding.
        p: The probability that a sample gets the group at all.
        vectors: Entries (B, 2 or 3, *spatial) whose channels are directions in array order, such
            as Cellpose's flows. They move, and turn with the image. Their lengths stay.
        ragged: All entries that hold the rows of the samples joined, as in `gl.map(ragged=)`. It
            is needed only where shapes cannot tell, and an error then asks for it.
    """
    roles = options.roles(
        valid,
        images=images,
        masks=masks,
        points=points,
        boxes=boxes,
        vectors=vectors,
        ragged=ragged,
    )
    shown = {role: list(names) for role, names in roles._asdict().items() if names is not None}
    gate = {} if p is None else {"p": options.fraction("p", p)}
    return _group("compose", steps, roles, gate, **shown | {"valid": valid, "p": p})


@recorded
def one_of(*steps: AnyStep, weights: Sequence[float] | None = None, p: float = 1.0) -> Transform:
    """Give each sample one of the steps, or with probability `1 - p` none.

    The steps must keep shapes and dtypes. Geometric ones still fuse. The others all run on the
    whole batch, and each sample keeps one result.
    """
    given = [1.0] * len(steps) if weights is None else weights
    totals = list(itertools.accumulate(options.number("weights", w, 0) for w in given))
    if not steps or len(totals) != len(steps) or totals[-1] == 0:
        raise ValueError(f"one_of needs steps, and weights={weights} one for each, not all 0")
    cumulative = [total / totals[-1] for total in totals]
    gate: Parameters = {"p": options.fraction("p", p), "cumulative_weights": cumulative}
    return _group("one_of", steps, Roles(), gate, weights=weights, p=None if p == 1 else p)


@dataclass(frozen=True)
class _Views(Step):
    views: tuple[tuple[str, Roles, tuple[Stage, ...]], ...]
    counts: tuple[int, ...] = ()  # how often each view repeats a sample; empty if none does

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        self._check_views(batch)
        # A source's views have inputs of their own, which the other views do not see.
        prefixes = tuple([f"{view}_" for view, _, _ in self.views])
        shared = {name: value for name, value in batch.items() if not name.startswith(prefixes)}
        made = {}
        replaced = set()
        for position, (view, view_roles, stages) in enumerate(self.views):
            prefix = f"{view}_"
            own = {name[len(prefix) :]: batch[name] for name in batch if name.startswith(prefix)}
            given, keys = shared | own, draws.keys
            resolved = view_roles.within(roles)
            joined = {}
            if self.counts and (count := self.counts[position]) > 1:
                joined = ragged.side_by_side([given] * count, resolved, keys.shape[0])
                given, keys = _repeated(given, keys, joined, count)
            log: Log | None = None if draws.log is None else {}
            outer = {name: prefix + name if name in own else name for name in given}
            scales = {n: draws.scales[outer[n]] for n in given if outer[n] in draws.scales}
            result = run_stages(stages, given, roles, keys, draws.numbers, log, scales)
            result = entries.with_untouched_images_float(result, given, resolved.images or ())
            for name, value in result.items():
                if name in resolved.listed() or value is not given.get(name):
                    made[prefix + name] = value
                    replaced.add(outer.get(name, name))
            made |= {prefix + name: result[name] for name in joined if name in result}
            for name, value in flat_log(stages, log or {}).items():
                draws.record(f"{view}/{name.partition('.')[2]}", value)
        return {name: value for name, value in batch.items() if name not in replaced} | made

    def _check_views(self, batch: Batch) -> None:
        mine = [view for view, _, _ in self.views]
        read = [name.removesuffix("_origin") for name in batch if name.endswith("_origin")]
        if "anchor" in read and sorted(read) != sorted(mine):
            raise ValueError(
                f"the batch has the views {read}, but T.views has {mine}: give a transform for each"
            )


def _repeated(batch: Batch, keys: Tensor, joined: Batch, count: int) -> tuple[Batch, Tensor]:
    """Each sample `count` times in a row, with the keys that `T.repeat` gives.

    Args:
        joined: The ragged entries, which are repeated already.
    """

    def repeat(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape[:1] != keys.shape:
            return value
        return value.unsqueeze(1).expand(-1, count, *value.shape[1:]).flatten(0, 1)

    folded = random.fold(keys[:, None], torch.arange(count, device=keys.device))
    repeated = {name: joined[name] if name in joined else repeat(batch[name]) for name in batch}
    return repeated, folded.flatten()


@recorded
def views(**transforms: AnyStep) -> Transform:
    """Independent views of one input, as in `views(anchor=augment, positive=augment)`.

    Each entry that has a role is replaced by one entry per view, such as "anchor_image".
    Where the batch has such entries already, as from `gl.views`, each view starts from its own, and
    its steps know them as "image", "image_mean" and so on.

    A view that is `T.repeat(f, n)` has B × n samples, as for the crops of DINO. Entries that it
    does not change, such as a class, keep B. In a ragged batch, such a view gets its own copy of
    each ragged entry, and its own layout, such as "anchor_batch" and "anchor_ptr".
    """
    if not transforms:
        raise TypeError("views needs a transform for each view, as views(a=augment, b=augment)")
    repeats = {n: t if isinstance(t, Repeated) else Repeated(t, 1) for n, t in transforms.items()}
    members = {name: _as_transform(each.transform) for name, each in repeats.items()}
    counts = tuple(each.count for each in repeats.values())
    joined = _group("views", list(members.values()), Roles(), {})
    parts = tuple(
        (name, member.roles, tuple(stage for stage in joined.stages if stage.path[0] == i))
        for i, (name, member) in enumerate(members.items())
    )
    shown = [
        each if n == 1 else Repeated(each, n)
        for each, n in zip(members.values(), counts, strict=True)
    ]
    text = _text("views", [f"{name}={each}" for name, each in zip(members, shown, strict=True)])
    step = _Views(parts, counts if max(counts) > 1 else (), name="views")
    return single(step, {"members": joined.numbers.tolist()}, text)


@dataclass(frozen=True)
class _Cast(Step):
    dtype: torch.dtype
    channels_last: bool

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = dict(batch)
        for name in self.targets(batch, roles.images):
            layout = torch.contiguous_format
            if self.channels_last:
                planar = entries.image_entry(batch, name, self.name).ndim == 4
                layout = torch.channels_last if planar else torch.channels_last_3d
            # Always a new tensor: an image that is returned as it came is made float32.
            result[name] = batch[name].to(self.dtype, memory_format=layout, copy=True)
        return result


@factory
def cast(
    dtype: torch.dtype = torch.float32, *, channels_last: bool = False, on: Names = None
) -> Spec:
    """Convert the images, or the entries named in `on`. For images it belongs last."""
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype={dtype!r} must be torch's, such as torch.bfloat16")
    return _Cast(dtype, bool(channels_last)), {}
