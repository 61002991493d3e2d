"""The cache key of a saved program. It covers everything that decides the program's code."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import marshal
import os
import platform
import sys
import types
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpuload.transforms.compiling.common import Input, torch_settings
from gpuload.transforms.running.transform import Transform

# The modules that run while a pipeline is traced, with all modules below them.
_TRACED = ("transforms", "random", "common.dtypes", "common.inductor", "common.names")
TRACED_MODULES = tuple(f"gpuload.{name}" for name in _TRACED)
# These are imported only on some occasions. A graph merely calls the first, and never the second.
_NEVER_TRACED = (
    "gpuload.transforms.functional.bracket_kernels",
    "gpuload.transforms.combining.sample_keys",
)
_IMPORTED_LATE = tuple(f"{__package__}.{name}" for name in ("building", "generating"))
_PACKAGES = ("kornia", "numpy", "sympy", "triton")
_SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part", "cpu", "isa")
# Inductor sets these itself as it goes, and none of them changes the code.
_IGNORED_SETTINGS = ("TORCHINDUCTOR_CACHE_DIR", "compile_threads", "worker_", "aot_inductor.")


class Uncacheable(Exception):
    """Something in a pipeline, such as a user's function, whose behaviour no key can capture."""


def describe(value: Any) -> str:
    """Text that is the same in every process for equal structures, and differs for others."""
    kind = type(value)
    if kind in _SCALARS:
        return repr(value)
    if isinstance(value, np.number):
        return f"{kind.__name__}({value.item()!r})"
    if kind is tuple or (isinstance(value, tuple) and _is_builtin(kind)):
        return f"{kind.__name__}({', '.join(map(describe, value))})"
    if dataclasses.is_dataclass(kind) and _is_builtin(kind):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(kind))
        return f"{kind.__module__}.{kind.__qualname__}:{describe(fields)}"
    if kind is types.FunctionType and _is_builtin(value):
        return f"{value.__module__}.{value.__qualname__}"
    raise Uncacheable(value)


def _is_builtin(definition: Any) -> bool:
    """Whether its name identifies a class or function. That of a closure or lambda does not."""
    module = definition.__module__
    return _is_traced(module) and (
        getattr(sys.modules.get(module), definition.__qualname__, None) is definition
    )


def _is_traced(module: str) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in TRACED_MODULES)


def key(transform: Transform, inputs: Sequence[Input], device: torch.device) -> str:
    parts = [
        describe((transform.structure, len(transform.numbers), tuple(inputs), device)),
        describe(torch_settings(device)),
        _SOURCE_AT_IMPORT,
        _source_digest(),
        _loaded_code_digest(),
        _versions(),
        _processor(),
        str(torch.cuda.get_device_name(device)) if device.type == "cuda" else "",
        *_inductor_settings(),
    ]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _source_digest() -> str:
    package = Path(__file__).parents[3]
    digest = hashlib.sha256()
    for stem in [package / name.replace(".", "/") for name in _TRACED]:
        for path in sorted([*stem.rglob("*.py"), *stem.parent.glob(f"{stem.name}.py")]):
            digest.update(f"{path.relative_to(package)}\n".encode() + path.read_bytes())
    return digest.hexdigest()


# If the files change under a running process, its programs must not pass for those of the new ones.
_SOURCE_AT_IMPORT = _source_digest()


def _loaded_code_digest() -> str:
    """What is in memory can differ from the files: it may have been patched, or reloaded."""
    digest = hashlib.sha256()
    for name, module in sorted(sys.modules.copy().items()):
        if _is_traced(name) and name not in (*_NEVER_TRACED, *_IMPORTED_LATE):
            for part in _definitions(module):
                digest.update(part)
    return digest.hexdigest()


def _definitions(owner: Any) -> Iterator[bytes]:
    """The functions and constants of a module or a class."""
    for name, value in list(vars(owner).items()):
        if isinstance(owner, types.ModuleType) and name.startswith("__"):
            continue  # Dynamo keeps its graphs among a module's globals
        if isinstance(value, types.FunctionType):
            # Later versions of the format also record which objects happen to be shared.
            yield name.encode() + marshal.dumps(value.__code__, 2)
        elif isinstance(owner, types.ModuleType):
            if isinstance(value, type) and value.__module__ == owner.__name__:
                yield from _definitions(value)
            elif name.isupper() and isinstance(value, (*_SCALARS, tuple, list, dict, np.ndarray)):
                yield f"{name}={value!r}".encode()


@functools.cache
def _versions() -> str:
    versions = [sys.version, torch.__version__, torch.version.git_version]
    for package in _PACKAGES:
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"no {package}")
    return " ".join(versions)


@functools.cache
def _processor() -> str:
    """Libraries are built for exactly this CPU, and the nodes of a cluster may share a cache."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    stable = {line for line in lines if line.partition(":")[0].strip() in _CPU_FIELDS}
    return " ".join([platform.machine(), *platform.libc_ver(), *sorted(stable)])


def _inductor_settings() -> list[str]:
    from torch._inductor import config

    prefixes = ("TORCHINDUCTOR_", "ATEN_CPU_CAPABILITY", "CXX")
    settings = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    settings |= config.get_config_copy()  # type: ignore[attr-defined]
    return sorted(
        # A custom pass is a user's function, so nothing that was compiled with one is found again.
        f"{name}={uuid.uuid4() if callable(value) else value!r}"
        for name, value in settings.items()
        if not any(word in name for word in _IGNORED_SETTINGS)
    )
