"""Import an optional package where it is first needed, or say how to install it."""

import importlib
from typing import Any


def require(module: str, purpose: str, package: str | None = None) -> Any:
    """Import `module`. `purpose` completes "... is needed to"; `package` is its name for pip."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        name = package or module.partition(".")[0]
        raise ImportError(f"{name} is needed to {purpose}: run `pip install {name}`") from error
