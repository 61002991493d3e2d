"""`StandIn`: what is unpickled in place of an object of an earlier release."""

import copyreg
from typing import Any, Self


class StandIn:
    """It only keeps what the pickle gives it. Each old class or function gets a subclass.

    Attributes:
        arguments: What it was called with, such as the items of a named tuple.
        state: Its old attributes, by name.
    """

    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        made = super().__new__(cls)
        made.arguments, made.state = arguments, {}
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __getattr__(self, name: str) -> Self:
        """A pickle finds a bound method as an attribute of its object."""
        if name.startswith("__") and name != "__call__":
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> Any:
        """A pickled `functools.partial` only loads if what it holds is callable."""
        raise TypeError(f"{kind(self)} is from an earlier release of gpuload, and cannot run")


def stand_in_for(name: str) -> type[StandIn]:
    return type(name, (StandIn,), {})


def reconstruct(cls: type, base: type, items: Any) -> Any:
    """In place of `copyreg._reconstructor`, with which protocols 0 and 1 make each object."""
    if is_stand_in(cls):
        return cls(*items) if base is tuple else cls()
    return copyreg._reconstructor(cls, base, items)  # type: ignore[attr-defined]


def is_stand_in(value: Any) -> bool:
    """Whether it stands for an old object, class or function."""
    return issubclass(value if isinstance(value, type) else type(value), StandIn)


def kind(value: Any) -> str:
    """The old name of a stand-in's class, or of the function that it stands for."""
    return (value if isinstance(value, type) else type(value)).__name__
