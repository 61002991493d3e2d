"""Keeps old pickles and old import paths working. Nothing is imported until it is asked for.

A pickle holds the module and name of each class and function, and each instance's attribute names.
When you change one, add a line to your area's table in this folder. Paths leave out "gpuload.".

`MOVED` says where an old module or name is today. A name's own line comes before its module's.

    "loading.loader": "loader.loader",                           # a module
    "sampling.selections:InTurn": "sampling.orders:EpochOrder",  # a class or function

`STATES` updates the attributes of a class, and of its subclasses. Name the class by today's path.

    "tables.table:Table": {"_kept": "_selected"},  # renamed attributes
    "reading.cache:Cache": _upgrade_cache,         # any other change

Such a function takes the attributes as a dict, and returns them as they should be. It also sees
new pickles and copies, and must leave those as they are.

A NamedTuple is pickled by position: rename its fields freely, and give new last ones a default.
If an object must become something else, let `MOVED` point at a stand-in in the table's own file.
Those files import the rest of gpuload only inside functions. tests/compat checks the result.
"""

import functools
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpuload.compat import formats, loader, reading, sources, transforms

_TABLES = (formats, loader, reading, sources, transforms)
_MOVED = {f"gpuload.{old}": f"gpuload.{new}" for t in _TABLES for old, new in t.MOVED.items()}
_STATES = {f"gpuload.{path}": change for t in _TABLES for path, change in t.STATES.items()}
_OLD_MODULES = {path.partition(":")[0] for path in _MOVED}
_MODULES = _OLD_MODULES | {path.partition(":")[0] for path in _STATES}
_WATCHED = {name.rsplit(".", up)[0] for name in _MODULES for up in range(name.count("."))}


def _old_name(module: ModuleType, name: str) -> Any:
    """The `__getattr__` of an old module, or of the module or package that has taken its name."""
    old = module.__name__
    path = _MOVED.get(f"{old}:{name}") or _MOVED.get(old)
    is_submodule = "__path__" in vars(module) and importlib.util.find_spec(f"{old}.{name}")
    if path is None or is_submodule or name.startswith("__"):
        raise AttributeError(f"module {old!r} has no attribute {name!r}")
    new_module, _, new_name = path.partition(":")
    return getattr(importlib.import_module(new_module), new_name or name)


def _upgrade_states(cls: Any, change: Any) -> None:
    own = vars(cls).get("__setstate__")

    def set_state(self: Any, state: Any) -> None:
        if callable(change):
            state = change(state)
        else:
            renamed = {old: new for old, new in change.items() if new not in state}
            state = {renamed.get(name, name): value for name, value in state.items()}
        if own is not None:
            own(self, state)
        else:
            getattr(super(cls, self), "__setstate__", vars(self).update)(state)

    cls.__setstate__ = set_state


def _apply_tables(module: ModuleType) -> None:
    if module.__name__ in _OLD_MODULES:
        vars(module).setdefault("__getattr__", functools.partial(_old_name, module))
    for path, change in _STATES.items():
        home, _, name = path.partition(":")
        if home == module.__name__:
            _upgrade_states(getattr(module, name), change)
    # Importing `cli.main` would replace the function `main` of `cli`, unless it is loaded already.
    for old in _OLD_MODULES:
        parent, _, name = old.rpartition(".")
        clashes = name in vars(module) or "__path__" not in vars(module)
        if parent == module.__name__ and clashes and old not in sys.modules:
            sys.modules[old] = ModuleType(old)
            _apply_tables(sys.modules[old])


class _Importer:
    """Imports a watched module, as an empty one if it is gone, and applies the tables to it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _WATCHED:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.origin is None:  # a folder with only __pycache__ has no origin
            spec = ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        if self._usual is not None:
            module.__loader__ = module.__spec__.loader = self._usual
            self._usual.exec_module(module)
        _apply_tables(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)  # such as `get_code`, for `python -m`


sys.meta_path.insert(0, _Importer())
