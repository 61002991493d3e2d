"""`@T.step`: an intensity step from a user's function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, overload

from torch import Tensor

from gpuload.transforms.intensity.base import Target, intensity_step
from gpuload.transforms.running import user_function
from gpuload.transforms.running.calls import Call
from gpuload.transforms.running.factory import Spec, bind, factory
from gpuload.transforms.running.transform import Transform
from gpuload.transforms.running.user_function import UserFunction
from gpuload.transforms.steps.options import Names
from gpuload.transforms.steps.step import Draws

Function = Callable[..., Tensor]
Factory = Callable[..., Transform]
_OPTIONS = {"p": 1.0, "channels": None, "on": None}


def _call(target: Target, draws: Draws, user: UserFunction) -> Tensor:
    image = target.image.float().clone()  # in case it works in place; compiling drops the copy
    result = user.call(image, draws, image.ndim)
    if not isinstance(result, Tensor):
        raise TypeError(f"{user.name} must return the image, not a {type(result).__name__}")
    if result.shape != image.shape:
        raise ValueError(
            f"{user.name} must keep the shape {tuple(image.shape)}, but returned "
            f"{tuple(result.shape)}: use T.apply for a function that changes it"
        )
    return result.float()


@overload
def step(function: Function, *, static: Names = None) -> Factory: ...
@overload
def step(function: None = None, *, static: Names = None) -> Callable[[Function], Factory]: ...
def step(
    function: Function | None = None, *, static: Names = None
) -> Factory | Callable[[Function], Factory]:
    """Decorate `f(image, **parameters) -> image`, so that calling it makes an intensity step.

    The call takes the function's parameters, and `p=`, `channels=` and `on=` as other steps do.

    The function gets each image as float32, (B, C, *spatial), and must keep that shape. It must not
    move voxels, since masks would not follow: use `T.warp` for that.

    A parameter that is a `(low, high)` range is drawn for each sample, and a number is that exact
    value. Both arrive as float32 tensors, (B, 1, ...), that broadcast against the image, so a new
    number compiles nothing. None, booleans and strings arrive as they are. A function that has an
    argument `keys` gets int64 keys, (B,), to draw from with `gl.random`. All images of a sample get
    the same parameters and keys.

    The step pickles if the function is defined at the top level of a module.

    Args:
        static: The names of other parameters that arrive as they are, such as a kernel's size:
            `@T.step(static=["size"])`. They must be hashable, and a new value compiles again.
    """
    if function is None:
        return functools.partial(step, static=static)
    name = user_function.name_of(function)
    own = user_function.open_parameters(function, ("keys",), tuple(_OPTIONS))
    static_names = user_function.check_static(function, static, [each.name for each in own])
    keyword = inspect.Parameter.KEYWORD_ONLY
    shared = [inspect.Parameter(option, keyword, default=d) for option, d in _OPTIONS.items()]
    signature = inspect.Signature(sorted([*own, *shared], key=lambda each: each.kind))

    @functools.wraps(function, updated=())
    def define(*args: Any, **kwargs: Any) -> Spec:
        given = bind(name, signature, args, kwargs)
        arguments = {option: value for option, value in given.items() if option not in _OPTIONS}
        user, ranges = user_function.prepare(function, arguments, static_names)
        return intensity_step(_call, ranges, user=user)

    vars(define)["__signature__"] = signature
    define.__name__ = name
    make = factory(define)
    made_by = Call(step, (function,), {"static": static_names})
    vars(make).update(__wrapped__=function, made_by=made_by)
    return make
