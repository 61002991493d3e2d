"""`@factory`, which handles what the functions that make steps have in common."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

from gpuload.transforms.running.calls import Call, snapshot
from gpuload.transforms.running.run import Stage
from gpuload.transforms.running.transform import Transform, as_numbers
from gpuload.transforms.steps import habits, options
from gpuload.transforms.steps.step import Roles, Step

# By name, a number, a range or a vector. A range's position selects its random stream, so a new
# parameter goes last, or seeded batches change.
Parameters = Mapping[str, float | Sequence[float]]
Spec = tuple[Step, Parameters]
P = ParamSpec("P")


def factory(define: Callable[P, Spec]) -> Callable[P, Transform]:
    """Decorate a function that returns a step and its parameters, so that it returns a transform.

    The step takes the function's name, and prints as the call. The options `on`, `channels` and
    `p` are checked and applied here, so the function only lists them in its signature.
    """
    signature = inspect.signature(define)
    # The parameters of `T.step` and `T.warp` are the user's, and may mean anything.
    is_builtin = not define.__code__.co_flags & inspect.CO_VARKEYWORDS

    @functools.wraps(define)
    def make(*args: P.args, **kwargs: P.kwargs) -> Transform:
        args, kwargs = snapshot(args), snapshot(kwargs)
        given = bind(define.__name__, signature, args, kwargs)
        step, parameters = define(*args, **kwargs)
        fields: dict[str, Any] = {"name": define.__name__, "on": options.names("on", given["on"])}
        if "channels" in signature.parameters:
            fields["channels"] = options.optional_integers("channels", given["channels"])
        if "p" in signature.parameters and (given["p"], signature.parameters["p"].default) != (
            None,
            None,
        ):
            parameters = {"p": options.fraction("p", given["p"]), **parameters}
        if is_builtin:
            habits.warn_of_options(define.__name__, given)
        text = _describe(define.__name__, signature, given)
        transform = single(dataclasses.replace(step, **fields), parameters, text)
        transform.call = Call(make, (), given)
        return transform

    public = signature.replace(return_annotation=Transform)
    vars(make).update(__signature__=public, makes_step=True)
    return make


def recorded(combine: Callable[P, Transform]) -> Callable[P, Transform]:
    """Decorate a function such as `compose`, so that its result is pickled as the call."""
    signature = inspect.signature(combine)

    @functools.wraps(combine)
    def make(*args: P.args, **kwargs: P.kwargs) -> Transform:
        args, kwargs = snapshot(args), snapshot(kwargs)
        transform = combine(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        transform.call = Call(make, bound.args, bound.kwargs)
        return transform

    return make


def single(step: Step, parameters: Parameters, text: str) -> Transform:
    """The transform that is one step. If there is a parameter `p`, it must be the first."""
    layout, numbers = [], []
    for name, value in parameters.items():
        for number in value if isinstance(value, Sequence) else [value]:
            layout.append(name)
            numbers.append(number)
    stage = Stage(dataclasses.replace(step, layout=tuple(layout)), (), Roles(), 0, len(numbers))
    return Transform((stage,), Roles(), as_numbers(numbers), text)


def bind(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments by name, with the defaults and with those that `**` collects."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}: {error}. It takes {list(signature.parameters)}") from None
    bound.apply_defaults()
    return dict(zip(signature.parameters, bound.args, strict=False)) | bound.kwargs


def _describe(name: str, signature: inspect.Signature, given: dict[str, Any]) -> str:
    """The call that made a step, without the options that were left at their defaults."""
    defaults = {option: repr(each.default) for option, each in signature.parameters.items()}
    texts = {option: getattr(v, "__name__", None) or repr(v) for option, v in given.items()}
    shown = [f"{option}={text}" for option, text in texts.items() if text != defaults.get(option)]
    return f"{name}({', '.join(shown)})"
