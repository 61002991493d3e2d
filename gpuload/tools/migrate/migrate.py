"""Load an old file with stand-ins for gpuload's objects, and save it again without them."""

import inspect
import os
import pickle
import tempfile
import types
import warnings
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch.types import Storage

from gpuload import transforms as T
from gpuload.storage import paths
from gpuload.tools.migrate.recipes import remake
from gpuload.tools.migrate.stand_ins import is_stand_in, kind, reconstruct, stand_in_for

_OLD_TRANSFORM = ("gpuload.transforms.pipeline", "gpuload.transforms.engine.transform")
_PUBLIC_MODULES = (T.__name__, T.functional.__name__, "gpuload.random", "gpuload.errors")
_TORCH_STARTS = (b"PK\3\4", pickle.dumps(torch.serialization.MAGIC_NUMBER, 2))  # new, and old


class Migrated(TypedDict):
    file: str
    dropped: list[str]


class _Unpickler(pickle.Unpickler):
    """Makes each old recipe again. gpuload's other objects become stand-ins."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("copy_reg", "_reconstructor"):
            return reconstruct
        if not module.startswith("gpuload.") or module in _PUBLIC_MODULES:
            return self._import(module, name)
        if module in _OLD_TRANSFORM and name == "Transform":
            return remake
        public = T.functional if module.startswith("gpuload.transforms.functional") else T
        is_public = module.startswith("gpuload.transforms.") and name in public.__all__
        if is_public and inspect.isfunction(getattr(public, name)):
            return getattr(public, name)
        return stand_in_for(name)

    def _import(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"the file needs {name} from {module}, which cannot be imported ({error}): put its "
                "module on PYTHONPATH, or call gl.migrate(old, new) in the script that defines it"
            ) from None


def _pickle_module(dropped: set[str]) -> types.ModuleType:
    """What `torch.load` and `torch.save` take in place of `pickle`. It adds to `dropped`."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not is_stand_in(value):
                return NotImplemented
            state = getattr(value, "state", {})
            if kind(value) == "Compiled" and state:
                made = T.compile(state["uncompiled"], backend=state["_backend"])
            elif kind(value) == "Repeated" and state:
                made = T.repeat(state["transform"], state["count"])
            else:
                dropped.add(kind(value))
                return type(None), ()
            return made.__reduce_ex__(2)

    module = types.ModuleType(__name__)
    vars(module).update(Unpickler=_Unpickler, Pickler=Pickler, load=pickle.load)
    return module


def _convert_pickle(old: Path, new: Path, module: types.ModuleType) -> None:
    with old.open("rb") as file:
        content = module.Unpickler(file).load()
        if file.read(1):
            raise pickle.UnpicklingError("more follows its first pickle")
    with new.open("wb") as file:
        module.Pickler(file).dump(content)


def _convert_torch_file(old: Path, new: Path, module: types.ModuleType) -> None:
    devices = set()

    def on_cpu(storage: Storage, device: str) -> Storage:
        devices.add(device)
        return storage

    content = torch.load(old, on_cpu, module, weights_only=False)
    torch.save(content, new, module)
    if others := sorted(devices - {"cpu"}):
        message = f"tensors that were saved from {', '.join(others)} now load on the CPU"
        warnings.warn(f"{message}: map_location= moves them", stacklevel=3)


def migrate(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> Migrated:
    """Copy a pickle or a `torch.save` file, and convert the recipes of earlier releases in it.

    Weights, loader states and all that is not gpuload's stay as they are. A pickled source, loader
    or array becomes None, and a warning names it. Like `pickle.load`, this runs code that the file
    names, so the file must be one that you trust.

    Args:
        old: It is only read.
        new: It must not exist. It appears only once it is complete.

    Returns:
        The new file's path, and the names of the classes that were dropped.
    """
    source, target = Path(paths.local_path(old)), Path(paths.local_path(new))
    if os.path.lexists(target):
        raise FileExistsError(f"{target} exists: give the new file another name")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder {target.parent} does not exist: make it first")
    with source.open("rb") as file:
        is_torch = file.read(32).startswith(_TORCH_STARTS)
    convert = _convert_torch_file if is_torch else _convert_pickle
    dropped: set[str] = set()
    with tempfile.TemporaryDirectory(prefix=f"{target.name}.", dir=target.parent) as folder:
        unfinished = Path(folder) / target.name
        try:
            convert(source, unfinished, _pickle_module(dropped))
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(
                f"{source} is not one whole pickle, nor a file from torch.save: {error}"
            ) from None
        unfinished.replace(target)
    names = sorted(dropped)
    if names:
        warnings.warn(
            f"{target} has None in place of gpuload's {', '.join(names)}: only recipes are "
            "converted, so make these again in your program",
            stacklevel=2,
        )
    return {"file": str(target), "dropped": names}
