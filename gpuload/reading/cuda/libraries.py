"""The only imports of CuPy, nvCOMP and kvikio. The simulated device replaces them."""

import importlib
import os
from typing import Any

import torch

from gpuload.errors import MissingLibrary
from gpuload.runtime.private import move_shared_cache


def _install_hint() -> str:
    extra = "cu12" if (torch.version.cuda or "").startswith("12") else "cu13"
    return f'install the {extra} extra, with `pip install ".[{extra}]"` in a clone of gpuload'


def _import(module: str, title: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a broken CUDA set-up raises more than ImportError
        raise MissingLibrary(f"{title} cannot be imported ({error})", _install_hint()) from error


def cupy() -> Any:
    move_shared_cache("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    return _import("cupy", "CuPy")


def nvcomp() -> Any:
    """The ctypes handle of libnvcomp."""
    package = _import("nvidia.libnvcomp", "nvCOMP")
    if not package.__version__.startswith("6."):
        raise MissingLibrary(
            f"nvCOMP 6 is needed, but {package.__version__} is here", _install_hint()
        )
    library = package.load_library()
    if library is None:
        raise MissingLibrary("nvCOMP's shared library does not load", _install_hint())
    return library


def kvikio() -> Any:
    for part in ("kvikio.defaults", "kvikio.cufile_driver"):
        _import(part, "kvikio")
    return _import("kvikio", "kvikio")
