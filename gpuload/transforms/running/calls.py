"""A transform is pickled as the public call that made it, so its private parts are free to move."""

import copy
import functools
import operator
import pkgutil
from collections.abc import Callable, Hashable, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass
from typing import Any

Reduced = tuple[Callable[[], Any], tuple[()]]


@dataclass(frozen=True)
class Call:
    """It is pickled as it stands, and unpickled as its result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: Mapping[str, Any]  # with the defaults, which a later release may change

    def __reduce__(self) -> Reduced:
        function, args = self.function, self.args
        # Unless `T.step` was a decorator, its result has no name that pickle could look up.
        if (made_by := getattr(function, "made_by", None)) and not _has_own_name(function):
            function, args = operator.call, (made_by, *args)
        return functools.partial(function, *args, **self.options), ()


def _has_own_name(function: Callable[..., Any]) -> bool:
    try:
        return pkgutil.resolve_name(f"{function.__module__}:{function.__qualname__}") is function
    except (AttributeError, ImportError, ValueError):
        return False


def snapshot(value: Any) -> Any:
    """A copy of an argument, which its owner cannot change. Functions and modules are shared."""
    if callable(value):
        return value
    if type(value) is tuple:
        return tuple(map(snapshot, value))
    if isinstance(value, list | Iterator | KeysView | ValuesView):
        return list(map(snapshot, value))
    if isinstance(value, Hashable):
        return value
    if isinstance(value, Mapping):
        return {name: snapshot(each) for name, each in value.items()}
    return copy.deepcopy(value)


def deep_copy(transform: Any, memo: dict[int, Any]) -> Any:
    """Make a transform's call again, with copies of any modules among its arguments."""
    make, _ = transform.__reduce__()
    return copy.deepcopy(make, memo)()
