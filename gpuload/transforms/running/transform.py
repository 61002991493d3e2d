"""`Transform`: a sequence of steps, with their numbers, as a callable."""

import functools
import itertools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, overload

import torch
from torch import Tensor

from gpuload import random
from gpuload.transforms.running import calls
from gpuload.transforms.running.run import DEFAULT_ROLES, Log, Stage, run_stages
from gpuload.transforms.steps import tuples
from gpuload.transforms.steps.entries import with_untouched_images_float
from gpuload.transforms.steps.step import Roles

Keys = Tensor | torch.Generator  # a key for each sample, or a generator that makes them
AnyBatch = Tensor | Mapping[str, Any] | tuple[Any, ...] | list[Any]
AnyStep = Callable[..., Any]  # a transform, or any function `f(batch, keys) -> batch`
_serial = itertools.count()


class BatchFunction(Protocol):
    """The type of a transform's call. A batch comes back in the form in which it was given."""

    @overload
    def __call__(self, batch: Tensor, keys: Keys | None = None) -> Tensor: ...
    @overload
    def __call__(self, batch: Mapping[str, Any], keys: Keys | None = None) -> dict[str, Any]: ...
    @overload
    def __call__(self, batch: tuple[Any, ...], keys: Keys | None = None) -> tuple[Any, ...]: ...
    @overload
    def __call__(self, batch: list[Any], keys: Keys | None = None) -> list[Any]: ...


def batch_function(method: Callable[..., Any]) -> BatchFunction:
    """Give a `__call__` that type."""
    return method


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

    `keys` has a random key for each sample, or is a `torch.Generator` that makes them.

    It has no state. It is a module only because `torch.compile` then enters it through `forward`,
    which can have a code object for each structure.
    """

    __call__: BatchFunction
    call: calls.Call  # the public call that made it

    def __init__(self, stages: tuple[Stage, ...], roles: Roles, numbers: Tensor, text: str) -> None:
        super().__init__()
        self.stages = stages
        self.roles = roles
        self.numbers = numbers
        self.text = text
        self.needs_keys = False  # fresh keys do not serve the inverse of a random step
        self._numbers_by_device = {numbers.device: numbers}
        self.forward = types.MethodType(private_copy(_forward, self.structure), self)

    @property
    def structure(self) -> Hashable:
        return self.stages, self.roles

    def __reduce__(self) -> calls.Reduced:
        return self.call.__reduce__()

    __deepcopy__ = calls.deep_copy

    def __repr__(self) -> str:
        return self.text

    def numbers_on(self, device: torch.device) -> Tensor:
        """The numbers, uploaded once for each GPU."""
        if torch.compiler.is_compiling() or device.type != "cuda":
            return self.numbers.to(device)
        if device not in self._numbers_by_device:
            with torch.inference_mode(False):
                self._numbers_by_device[device] = self.numbers.to(device)
        return self._numbers_by_device[device]

    def run(self, batch: Any, keys: Tensor, numbers: Tensor, log: Log | None = None) -> Any:
        """Apply the steps. `keys` and `numbers` are on the batch's device."""
        images = self.roles.within(DEFAULT_ROLES).images or ()
        if isinstance(batch, Tensor):
            if len(images) != 1:
                raise TypeError(f"a bare tensor is one image, not {list(images)}: pass a dict")
            result = self.run({images[0]: batch}, keys, numbers, log)
            return result.get(images[0], result)  # `views` leaves no single image
        result = run_stages(self.stages, dict(batch), DEFAULT_ROLES, keys, numbers, log)
        return with_untouched_images_float(result, batch, images)


def _forward(self: Transform, batch: Any, keys: Keys | None = None) -> Any:
    if isinstance(batch, (tuple, list)):
        return tuples.like(batch, self.forward(tuples.as_dict(batch), keys))
    lead = leading_tensor(batch, self)
    keys = checked_keys(keys, lead, self)
    numbers = self.numbers_on(lead.device)
    if lead.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(lead.device.type):
        with torch.autocast(lead.device.type, enabled=False):  # a user's step may convolve
            return self.run(batch, keys, numbers)
    return self.run(batch, keys, numbers)


def leading_tensor(batch: Any, transform: Any) -> Tensor:
    """The tensor whose length and device are the batch's: its image, or the one with most axes."""
    if isinstance(batch, Tensor) and batch.ndim:
        return batch
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"a batch is a dict or tuple of tensors, or a tensor, not a {type(batch).__name__}"
        )
    tensors = {name: v for name, v in batch.items() if isinstance(v, Tensor) and v.ndim}
    transform = uncompiled(transform)
    images = transform.roles.images if isinstance(transform, Transform) else None
    for name in ("image",) if images is None else images:
        if name in tensors:
            return tensors[name]
    if not tensors:
        kinds = [f"{name!r} is {type(value).__name__}" for name, value in batch.items()]
        raise TypeError(f"the batch holds no tensor with a batch axis: {kinds}")
    ndims = [tensor.ndim for tensor in tensors.values()]
    return list(tensors.values())[ndims.index(max(ndims))]


def checked_keys(keys: Keys | None, lead: Tensor, transform: Any) -> Tensor:
    """The caller's keys or fresh ones, on the batch's device."""
    if not isinstance(keys, Tensor) and getattr(uncompiled(transform), "needs_keys", False):
        raise TypeError(
            "T.invert needs the keys of the draw that it undoes, and a generator has moved on. "
            "Make keys = gl.random.keys(B, seed_or_generator), and pass them to both: "
            "T.invert(f)(f(batch, keys), keys)"
        )
    return random.keys_for(lead, keys)


def uncompiled(transform: Any) -> Any:
    return getattr(transform, "uncompiled", transform)


def all_roles(transform: Any) -> Roles:
    """The roles that any step gives, also under the names that views give their entries."""
    transform = uncompiled(transform)
    stages = transform.stages if isinstance(transform, Transform) else ()
    found = zip(DEFAULT_ROLES, *_each_roles(stages, DEFAULT_ROLES), strict=True)
    known = [[names for names in role if names is not None] for role in found]
    return Roles(*[sum(role, ()) if role else None for role in known])


def _each_roles(stages: Sequence[Stage], outer: Roles) -> list[Roles]:
    found = []
    for stage in stages:
        found.append(roles := stage.roles.within(outer))
        for view, _, inner in getattr(stage.step, "views", ()):
            for own in _each_roles(inner, roles):
                renamed = [names and tuple([f"{view}_{n}" for n in names]) for names in own]
                found += [own, Roles(*renamed)]
    return found


def as_numbers(numbers: Sequence[float]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")


class Identity:
    """Makes any callable hashable, by identity."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __hash__(self) -> int:
        return id(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.function is self.function
