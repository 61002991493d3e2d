"""Make an old recipe again, by calling today's public functions.

The releases 924aafd and 60f4ece pickled `Transform(stages, roles, numbers, text)`. `text` is the
public call. What it lacks comes from the stages: the user's functions, the arguments of `invert`,
and the last digits of arrays.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpuload import transforms as T
from gpuload.tools.migrate import printed
from gpuload.tools.migrate.stand_ins import StandIn, is_stand_in, kind

_ROLES = ("images", "masks", "points", "valid", "vectors")
_STATISTICS = {"normalize": ("center", "width"), "normalize_range": ("low", "high")}


class _Stage(NamedTuple):
    step: StandIn
    path: tuple[int, ...]  # its position in each enclosing group, outermost first
    numbers: list[float]

    def named(self, parameter: str) -> list[float]:
        """The numbers of one parameter. Only 60f4ece has their names."""
        pairs = zip(self.step.state["layout"], self.numbers, strict=True)
        return [number for name, number in pairs if name == parameter]


def remake(stages: Sequence[StandIn], roles: StandIn, numbers: Tensor, text: str) -> T.Transform:
    """It takes the arguments that an old pickle gives to `Transform`."""
    parts = _with_numbers(stages, numbers.tolist())
    if text.startswith("invert("):
        return _inverse(text, parts, dict(zip(_ROLES, roles.arguments, strict=False)))
    return _member(text, parts)


def _with_numbers(stages: Sequence[StandIn], numbers: list[float]) -> list[_Stage]:
    items = [stage.arguments for stage in stages]
    return [_Stage(step, path, numbers[first:last]) for step, path, _, first, last in items]


def _stages_of_member(position: int, stages: list[_Stage]) -> list[_Stage]:
    return [each._replace(path=each.path[1:]) for each in stages if each.path[:1] == (position,)]


def _member(text: str, stages: list[_Stage]) -> Any:
    """A step, a group, or a user's `f(batch, keys)`."""
    own = next((stage for stage in stages if not stage.path), None)
    if own and kind(own.step) == "_Function":
        return _function(own.step.state["user"])
    if own and kind(own.step) == "_Views":
        return _views(text, own)
    if text.startswith(("compose(\n", "one_of(\n")):
        return _group(text, stages, own)
    if text.startswith("invert("):
        return _inverse(text, stages, {})
    if own is None:
        return T.compose()  # an inverse has only the geometric steps. This keeps the others' places
    try:
        return _checked(_step(text, own), own.numbers)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"the step {text} cannot be made again: {error}") from None


def _checked(step: T.Transform, numbers: list[float]) -> T.Transform:
    found = step.numbers.tolist()
    if not found and numbers == [0]:  # 924aafd gave `resize` and `zoom` a fill that they never used
        return step
    if len(found) != len(numbers) or not np.allclose(found, numbers, 1e-6, 1e-8, equal_nan=True):
        raise ValueError(f"its numbers were {numbers}, and would now be {found}")
    return step


def _group(text: str, stages: list[_Stage], gate: _Stage | None) -> T.Transform:
    members, options = [], {}
    for position, line in enumerate(printed.lines_of_group(text)):
        name, _, value = line.partition("=")
        if name not in (*_ROLES, "weights", "p"):
            members.append(_member(line, _stages_of_member(position, stages)))
        elif gate and name == "weights" and not printed.is_literal(value):
            options[name] = np.diff(gate.numbers[1:], prepend=0).tolist()  # they were summed
        else:
            options[name] = printed.value_of(value)
    return getattr(T, text.partition("(")[0])(*members, **options)


def _views(text: str, own: _Stage) -> T.Transform:
    views = {}
    counts = own.step.state.get("counts")
    for position, line in enumerate(printed.lines_of_group(text)):
        name, _, stages = own.step.state["views"][position]
        parts = _stages_of_member(position, _with_numbers(stages, own.numbers))
        shown = line.removeprefix(f"{name}=")
        if counts and counts[position] > 1:
            repeated = shown.removeprefix("repeat(").rpartition(", ")[0]
            views[name] = T.repeat(_member(repeated, parts), counts[position])
        else:
            views[name] = _member(shown, parts)
    return T.views(**views)


def _inverse(text: str, stages: list[_Stage], roles: dict[str, Any]) -> T.Transform:
    gates = [stage for stage in stages if kind(stage.step) == "Gate"]
    undone = [stage for stage in reversed(stages) if kind(stage.step) != "Gate"]
    originals = [stage._replace(step=stage.step.state["original"]) for stage in undone]
    original = _member(text.removeprefix("invert(").removesuffix(")"), gates + originals)
    first = undone[0].step.state if undone else {}
    options = {role: names for role, names in roles.items() if names is not None}
    if valid := options.pop("valid", None):
        valid = valid[0]
    if not options and not first.get("inherits_roles"):
        options["images"] = ["image"]  # without names, 924aafd moved nothing else
    return T.invert(original, first.get("shape"), valid=valid, **options)


def _step(text: str, stage: _Stage) -> T.Transform:
    state = stage.step.state
    if kind(stage.step) in ("Apply", "_Apply"):
        return _apply(stage)
    if kind(stage.step) == "_Warp":
        return _warp(stage)
    if is_stand_in(state.get("function")) and kind(state["function"]) == "_call":
        return _own_step(stage)
    factory = getattr(T, text.partition("(")[0])
    options = {}
    stored = _stored_options(factory.__name__, stage)
    for name, shown in printed.options_of_step(text, inspect.signature(factory).parameters).items():
        if name in stored and not printed.is_literal(shown):
            options[name] = stored[name]
        else:
            options[name] = printed.value_of(shown, stage.numbers)
    return factory(**options)


def _stored_options(step: str, stage: _Stage) -> dict[str, Any]:
    """Options that a stage holds whole. The text of a long array leaves values out."""
    state = stage.step.state
    if step == "zoom":
        return {"factor": state["target"]}
    names = _STATISTICS.get(step, ())
    if "layout" in state:
        return {name: stage.named(name) for name in names}
    places = zip(names, state.get("settings", ()), strict=False)  # an entry's name, or a span
    return {name: stage.numbers[slice(*at)] for name, at in places if isinstance(at, tuple)}


def _function(held: StandIn) -> Any:
    """The user's function or callable object."""
    function = held.arguments[0] if held.arguments else held.state["function"]
    if is_stand_in(function) and kind(function) not in ("Compiled", "Repeated"):
        raise ValueError(f"a step calls gpuload's {kind(function)}, which is not public now")
    return function


def _apply(stage: _Stage) -> T.Transform:
    state = stage.step.state
    draw = {}
    for name, parts in state.get("drawn", ()):
        ranges = [tuple(stage.named(part)) for part in parts]
        draw[name] = ranges[0] if parts == (name,) else ranges
    return T.apply(
        _function(state["user"]),
        state["on"],
        per_slice=state["per_slice"],
        draw=draw or None,
        moves=state.get("moves", False),
        p=stage.named("p")[0] if "p" in state.get("layout", ()) else None,
    )


def _parameters(user: StandIn, stage: _Stage) -> dict[str, Any]:
    """What a `T.step` or a `T.warp` was given for the user's function, with `p` and `on`."""
    ranges = {name: tuple(stage.named(name)) for name in user.state["drawn"]}
    shared = {"p": stage.named("p")[0], "on": stage.step.state["on"]}
    return ranges | dict(user.state["settings"]) | shared


def _static(user: StandIn) -> list[str] | None:
    return [name for name, _ in user.state["settings"]] or None


def _own_step(stage: _Stage) -> T.Transform:
    state = stage.step.state
    user = dict(state["settings"])["user"]
    factory = _function(user.state["held"])
    if kind(user.state["held"]) != "_held_by_factory":  # it was not decorated where it is defined
        factory = T.step(factory, static=_static(user))
    return factory(**_parameters(user, stage), channels=state["channels"])


def _warp(stage: _Stage) -> T.Transform:
    state = stage.step.state
    to_input, to_output = state["to_input"], state["to_output"]
    padding, mask_fill, _ = state["padding"].arguments
    return T.warp(
        _function(to_input.state["held"]),
        None if to_output is None else _function(to_output.state["held"]),
        axes=state["axes"],
        static=_static(to_input),
        padding=padding,
        fill=stage.named("fill")[0],
        mask_fill=mask_fill,
        **_parameters(to_input, stage),
    )
