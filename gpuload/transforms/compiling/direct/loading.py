"""Turn a program into a function, with as few imports as it can."""

import ast
import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpuload.runtime.private import private_folder
from gpuload.transforms.compiling.caches import inductor_folder
from gpuload.transforms.compiling.direct import store
from gpuload.transforms.compiling.direct.pages import on_huge_pages

Call = Callable[[list[Any]], Sequence[Tensor]]


def load(program: store.Program, device: torch.device) -> Call:
    """The program's `call`. On a GPU, Triton builds the kernels or finds them in its own cache."""
    module = ast.parse(program.source)
    names: dict[str, Any] = {"__name__": "gpuload_program"}
    names |= {name: constant.to(device) for name, constant in program.constants.items()}
    if device.type == "cpu":
        module.body = [node for node in module.body if not _assigns(node, "async_compile")]
        names["async_compile"] = _PrebuiltKernels(program.libraries)
    _drop_unused_imports(module)
    exec(compile(module, "<a compiled gpuload transform>", "exec"), names)
    if device.type == "cpu":
        empty = names["empty_strided_cpu"]
        names["empty_strided_cpu"] = lambda *layout: on_huge_pages(empty(*layout))
    return names["call"]


def _assigns(node: ast.stmt, name: str) -> bool:
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name


def _drop_unused_imports(module: ast.Module) -> None:
    """Inductor's code starts by importing all that any graph might need, which takes seconds."""
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    module.body = [
        node
        for node in module.body
        if not isinstance(node, ast.ImportFrom)
        or any((alias.asname or alias.name) in used for alias in node.names)
    ]


class _PrebuiltKernels:
    """Stands in for Inductor's `AsyncCompile`, and hands out libraries that are built already."""

    def __init__(self, libraries: list[bytes]) -> None:
        self._libraries = iter(libraries)

    def cpp_pybinding(self, argument_types: list[str], code: str) -> Callable[..., None]:
        from torch._inductor.codecache import CppPythonBindingsCodeCache

        with (
            private_folder(inductor_folder()) as private,
            tempfile.TemporaryDirectory(dir=private) as folder,
        ):
            path = Path(folder, "kernel.so")
            path.write_bytes(next(self._libraries))
            return CppPythonBindingsCodeCache._load_library(str(path), uuid.uuid4().hex).kernel

    def wait(self, names: dict[str, Any]) -> None:
        """Nothing is being compiled."""
