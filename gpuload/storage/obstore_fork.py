"""A workaround that lets a forked process use obstore.

obstore's threads do not survive `fork`, so every request in the child would hang. The child
therefore imports a temporary copy of the package, which starts threads of its own. This depends
on how obstore is built, which is why `pyproject.toml` sets an upper bound on its version.
"""

import functools
import importlib
import os
import shutil
import sys
import tempfile
import threading
from typing import Any

from gpuload.common.optional import require
from gpuload.runtime.fork import after_fork
from gpuload.runtime.private import private_folder

lock = threading.Lock()  # hold it while calling `load`
_INHERITED: list[Any] = []  # the parent's modules, which must never be freed or used


@functools.lru_cache(1)
def load(process_id: int) -> Any:
    """An `obstore.store` module that works in this process."""
    module = require("obstore.store", "read from buckets")
    if not _INHERITED:
        return module
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "obstore"]
    _INHERITED[:] = map(sys.modules.pop, names)
    package = os.path.dirname(module.__file__)
    with (
        private_folder(tempfile.gettempdir()) as private,
        tempfile.TemporaryDirectory(dir=private) as folder,
    ):
        shutil.copytree(package, f"{folder}/obstore")
        sys.path.insert(0, folder)
        try:
            fresh = importlib.import_module("obstore.store")
            sys.modules["obstore"].__path__ = [package]  # later imports must outlive the copy
            return fresh
        finally:
            sys.path.remove(folder)


@after_fork
def _after_fork() -> None:
    global lock
    lock = threading.Lock()
    if "obstore" in sys.modules:
        _INHERITED.append(sys.modules["obstore"])
