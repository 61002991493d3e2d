"""What `T.step` and `T.warp` share: calling a user's function with drawn parameters."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gpuload.transforms.functional.tensors import append_axes
from gpuload.transforms.running.transform import Identity
from gpuload.transforms.steps import options
from gpuload.transforms.steps.options import Interval
from gpuload.transforms.steps.step import FIRST_UNIFORM, Draws


@dataclass(frozen=True)
class UserFunction:
    name: str
    held: Identity  # it keeps a pipeline out of the saved programs, which could be stale
    drawn: tuple[str, ...]
    settings: tuple[tuple[str, Hashable], ...]
    takes: tuple[str, ...]  # the names of all of its parameters but the first

    def call(self, first: Any, draws: Draws, ndim: int, **extras: Any) -> Any:
        """Drawn parameters get `ndim` axes. `keys` and `extras` are passed if it takes them."""
        # Not the step's own keys: what `gl.random` draws from those also decides `p`.
        extras["keys"] = draws.bits[:, FIRST_UNIFORM]
        arguments = {name: value for name, value in extras.items() if name in self.takes}
        arguments.update(dict(self.settings))
        for name in self.drawn:  # copies, in case the function works in place
            arguments[name] = append_axes(draws.draw(name), ndim).clone()
        if torch.compiler.is_compiling():
            return self.held.function(first, **arguments)
        try:
            return self.held.function(first, **arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            if isinstance(first, tuple):
                error.add_note(
                    f"{self.name} gets the coordinates of {len(first)} axes, as tensors whose "
                    "shapes broadcast. To warp only Y and X, pass axes=(-2, -1)"
                )
            if self.drawn:
                error.add_note(
                    f"{self.name} gets {list(self.drawn)} as tensors with a value for each sample. "
                    "List those that must stay Python values under static="
                )
            raise


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def open_parameters(
    function: Any, supplied: Sequence[str] = (), reserved: Sequence[str] = ()
) -> list[inspect.Parameter]:
    """The parameters after a function's first, without those in `supplied`."""
    try:
        _, *others = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise TypeError(f"{function!r} must be a Python function with an argument") from None
    if clashes := [each.name for each in others if each.name in reserved]:
        raise TypeError(
            f"{name_of(function)} has the parameters {clashes}, which the step uses as its own "
            "options: rename them"
        )
    return [e for e in others if e.name not in supplied and e.kind is not e.VAR_POSITIONAL]


def check_static(function: Any, static: options.Names, known: Sequence[str]) -> tuple[str, ...]:
    names = options.names("static", static) or ()
    if unknown := [name for name in names if name not in known]:
        raise TypeError(f"static= lists {unknown}, but {name_of(function)} takes {list(known)}")
    return names


def prepare(
    function: Callable[..., Any], arguments: Mapping[str, Any], static: Sequence[str]
) -> tuple[UserFunction, dict[str, Interval]]:
    """Split the arguments into settings, which are structure, and ranges, which are data."""
    settings, ranges = {}, {}
    for name, value in arguments.items():
        if name in static or value is None or isinstance(value, bool | str):
            if not isinstance(value, Hashable):
                raise TypeError(f"{name}={value!r} is static, so it must be hashable: use a tuple")
            settings[name] = value
            continue
        try:
            ranges[name] = options.interval(name, value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{error}. To pass it as it is, list it under static=") from None
    takes = tuple(each.name for each in open_parameters(function))
    held = Identity(function)
    return UserFunction(name_of(function), held, (*ranges,), (*settings.items(),), takes), ranges
