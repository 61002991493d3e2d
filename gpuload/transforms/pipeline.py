"""`Transform`, which runs a sequence of steps, and `compose`, which joins sequences."""

import functools
import inspect
import itertools
import textwrap
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuload import random
from gpuload.fusion import stored
from gpuload.transforms import options
from gpuload.transforms.step import SPARE_DRAWS, Batch, Draws, Geometric, Roles, Step
from gpuload.transforms.warping import warp

_OUTERMOST = Roles(("image",), ())
_serial = itertools.count()


class Stage(NamedTuple):
    """A step in its place in a pipeline."""

    step: Step
    path: tuple[int, ...]  # its position in each enclosing compose, outermost first
    roles: Roles
    first: int  # its numbers are `numbers[first:last]`
    last: int


@functools.lru_cache(maxsize=256)
def private_copy(function: Callable[..., Any], owner: Hashable) -> Callable[..., Any]:
    """`function` with a code object of its own for each `owner`.

    Dynamo keeps its graphs on the code object, and allows each only eight.
    """
    name = f"{function.__name__}_{next(_serial)}"
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, function.__globals__, name, function.__defaults__)


class Transform(torch.nn.Module):
    """A pure function `f(batch, keys=None) -> batch`. Every step and every `compose` is one.

    It has no state. It is a module only because `torch.compile` then enters it through `forward`,
    which can have a code object for each structure.
    """

    def __init__(self, stages: tuple[Stage, ...], roles: Roles, numbers: Tensor, text: str) -> None:
        super().__init__()
        self.stages = stages
        self.roles = roles
        self.numbers = numbers
        self.text = text
        self._placed = {numbers.device: numbers}
        self.forward = types.MethodType(private_copy(_forward, self.structure), self)

    @property
    def structure(self) -> Hashable:
        return self.stages, self.roles

    def __reduce__(self) -> tuple[Any, ...]:
        return Transform, (self.stages, self.roles, self.numbers, self.text)

    def __repr__(self) -> str:
        return self.text

    def numbers_on(self, device: torch.device) -> Tensor:
        """The numbers, uploaded once for each GPU."""
        if torch.compiler.is_compiling() or device.type != "cuda":
            return self.numbers.to(device)
        if device not in self._placed:
            with torch.inference_mode(False):
                self._placed[device] = self.numbers.to(device)
        return self._placed[device]

    def run(self, batch: Any, keys: Tensor, numbers: Tensor) -> Any:
        """Apply the steps. `keys` and `numbers` are on the batch's device."""
        images = self.roles.within(_OUTERMOST).images or ()
        if isinstance(batch, Tensor):
            if len(images) != 1:
                raise TypeError(
                    f"a bare tensor is one image, but images={list(images)}: pass a dict"
                )
            return self.run({images[0]: batch}, keys, numbers)[images[0]]
        result = dict(batch)
        stage_keys, uniforms = _draw(self.stages, keys)
        waiting: list[tuple[Geometric, Draws]] = []
        for i, stage in enumerate(self.stages):
            draws = Draws(numbers[stage.first : stage.last], stage_keys[:, i], uniforms[:, i])
            roles = stage.roles.within(_OUTERMOST)
            if not isinstance(stage.step, Geometric):
                result = stage.step.run(result, roles, draws)
                continue
            waiting.append((stage.step, draws))
            if i + 1 == len(self.stages) or not _fuses(stage, self.stages[i + 1]):
                result, waiting = warp(result, roles, waiting), []
        # Steps get the stored dtype, which some exploit, and convert only what they touch.
        untouched = [name for name in images if name in batch and result.get(name) is batch[name]]
        return with_float_images(result, untouched)


def _forward(self: Transform, batch: Any, keys: Tensor | None = None) -> Any:
    lead = leading_tensor(batch, self)
    return self.run(batch, checked_keys(keys, lead), self.numbers_on(lead.device))


def _draw(stages: Sequence[Stage], keys: Tensor) -> tuple[Tensor, Tensor]:
    """Every stage's keys, (B, S), and per-sample draws, (B, S, n), from one chain of hashes."""
    column = torch.arange(len(stages), device=keys.device)
    folded = keys.unsqueeze(1).expand(-1, len(stages))
    for level in range(max([0, *[len(stage.path) for stage in stages]])):
        position = torch.full_like(column, -1)
        for i, stage in enumerate(stages):
            if level < len(stage.path):
                position = torch.where(column == i, stage.path[level], position)
        folded = stored(torch.where(position < 0, folded, random.fold(folded, stored(position))))
    width = SPARE_DRAWS + max([0, *[stage.last - stage.first for stage in stages]])
    return folded, stored(random.uniform(folded, width))


def _fuses(stage: Stage, following: Stage) -> bool:
    return (
        isinstance(following.step, Geometric)
        and following.step.on == stage.step.on
        and following.roles.within(_OUTERMOST) == stage.roles.within(_OUTERMOST)
    )


def with_float_images(batch: Batch, images: Sequence[str]) -> Batch:
    return {
        name: value.float() if name in images and isinstance(value, Tensor) else value
        for name, value in batch.items()
    }


def leading_tensor(batch: Any, transform: Any) -> Tensor:
    """The tensor whose length and device are the batch's: its image, or else its largest entry."""
    if isinstance(batch, Tensor) and batch.ndim:
        return batch
    if not isinstance(batch, Mapping):
        raise TypeError(f"a batch is a dict of tensors or one tensor, not a {type(batch).__name__}")
    tensors = {name: v for name, v in batch.items() if isinstance(v, Tensor) and v.ndim}
    roles = transform.roles if isinstance(transform, Transform) else Roles()
    for name in roles.within(_OUTERMOST).images or ():
        if name in tensors:
            return tensors[name]
    if not tensors:
        kinds = [f"{name!r} is {type(value).__name__}" for name, value in batch.items()]
        raise TypeError(f"the batch holds no tensor with a batch axis: {kinds}")
    most = max([tensor.ndim for tensor in tensors.values()])
    return [tensor for tensor in tensors.values() if tensor.ndim == most][0]  # noqa: RUF015


def checked_keys(keys: Tensor | None, lead: Tensor) -> Tensor:
    """The caller's keys or fresh ones, on the batch's device."""
    if keys is None:
        keys = random.keys(lead.shape[0])
    if not isinstance(keys, Tensor) or keys.dtype != torch.int64:
        kind = keys.dtype if isinstance(keys, Tensor) else type(keys).__name__
        raise TypeError(f"keys must be an int64 tensor, not {kind}: use gl.random.keys(B, seed)")
    if keys.shape != lead.shape[:1]:
        raise ValueError(
            f"keys has shape {tuple(keys.shape)}, but the batch is {tuple(lead.shape)}: give one "
            "key for each sample"
        )
    return keys.to(lead.device, non_blocking=lead.device.type != "cpu")


def single(step: Step, numbers: Sequence[float], text: str) -> Transform:
    """The transform that is one step."""
    stage = Stage(step, (), Roles(), 0, len(numbers))
    with torch.inference_mode(False):
        table = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    return Transform((stage,), Roles(), table, text)


class Identity:
    """Makes any callable hashable, by identity."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __hash__(self) -> int:
        return id(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.function is self.function


@dataclass(frozen=True)
class _Function(Step):
    name = "a function"
    user: Identity

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = self.user.function(with_float_images(batch, roles.images or ()), draws.keys)
        if not isinstance(result, Mapping):
            raise TypeError(
                f"a step must return the batch as a dict, not a {type(result).__name__}: wrap a "
                "tensor-to-tensor function in T.apply"
            )
        return dict(result)


@dataclass(frozen=True)
class _Apply(Step):
    name = "apply"
    user: Identity

    def run(self, batch: Batch, roles: Roles, draws: Draws) -> Batch:
        result = dict(batch)
        for name in self.targets(batch, roles.images):
            value = batch[name].float() if name in (roles.images or ()) else batch[name]
            result[name] = self.user.function(value)
        return result


def apply(fn: Callable[[Tensor], Tensor], on: options.Names = None) -> Transform:
    """Make a step of a tensor-to-tensor function, which must leave its argument unchanged.

    It is called on each image, or on each entry named in `on`. Images reach it as float32.
    """
    if not callable(fn):
        raise TypeError(f"fn={fn!r} must be a function from a tensor to a tensor")
    return single(
        _Apply(options.names("on", on), Identity(fn)), (), options.describe(apply, locals())
    )


def _as_transform(step: Any) -> Transform:
    step = getattr(step, "uncompiled", step)
    if isinstance(step, Transform):
        return step
    label = getattr(step, "__name__", None) or repr(step)
    if not callable(step):
        raise TypeError(f"compose takes steps one by one, as compose(*steps), but got {label}")
    if getattr(step, "__module__", "").startswith(f"{__package__}."):
        raise TypeError(f"{label} makes a step but is not one: call it, as {label}(...)")
    try:
        inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step).bind(0, 0)
    except (TypeError, ValueError):
        raise TypeError(
            f"{label} is not an f(batch, keys): wrap a tensor-to-tensor function in T.apply"
        ) from None
    return single(_Function(None, Identity(step)), (), label)


def compose(
    *steps: Callable[..., Any], images: options.Names = None, masks: options.Names = None
) -> Transform:
    """Run steps in order. Neighbouring geometric steps resample once, even across nesting.

    Args:
        steps: Transforms, or any function `f(batch, keys) -> batch`. Each gets the keys folded
            with its position.
        images: The entries that are images. They come out as float32.
        masks: The entries that move with the images, by nearest neighbour, and keep their dtype.
            For both, None inherits from the enclosing `compose`; outermost, it means `["image"]`
            and no masks.
    """
    roles = Roles(options.names("images", images), options.names("masks", masks))
    if both := set(roles.images or ()) & set(roles.masks or ()):
        raise ValueError(f"{sorted(both)} cannot be under both images= and masks=")
    members = [_as_transform(step) for step in steps]
    stages, offset = [], 0
    for position, member in enumerate(members):
        for step, path, inner, first, last in member.stages:
            stages.append(
                Stage(step, (position, *path), inner.within(roles), first + offset, last + offset)
            )
        offset += len(member.numbers)
    with torch.inference_mode(False):
        numbers = torch.cat(
            [torch.empty(0, dtype=torch.float64, device="cpu"), *[m.numbers for m in members]]
        )
    lines = [member.text for member in members]
    lines += [
        f"{role}={list(names)}" for role, names in roles._asdict().items() if names is not None
    ]
    body = textwrap.indent("".join(f"{line},\n" for line in lines), "    ")
    return Transform(tuple(stages), roles, numbers, f"compose(\n{body})")
