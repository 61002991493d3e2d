"""Compile the C++ kernels of a program for the CPU."""

import ast
import contextlib
import platform
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch._inductor import config, cpu_vec_isa, exc
from torch._inductor.codecache import CppPythonBindingsCodeCache

from gpuload.runtime import cores
from gpuload.transforms.compiling import caches

Kernel = tuple[list[str], str]  # the types of its arguments, and its code
# Nobody reads the warnings or the debug information, and they take an eighth of the time.
_FLAGS = ("-w", "-g0")


@contextlib.contextmanager
def toolchain() -> Iterator[None]:
    """Generate and build code inside this block, which saves two long waits for the compiler."""
    # Inductor would compile a trial program for each vector extension of the CPU, at four seconds
    # or more each. Every compiler that it supports has those of x86, and a build is a trial too.
    skips_trials = platform.machine() == "x86_64" and config.cpp.vec_isa_ok is None
    options = {"cpp.vec_isa_ok": True} if skips_trials else {}
    options |= caches.header_options()
    with config.patch(options):
        try:
            cpu_vec_isa.pick_vec_isa()
            with ThreadPoolExecutor(1) as background:
                # While Python traces, the compiler has time to precompile torch's header.
                background.submit(_precompile_header, options)
                yield
        except exc.CppCompileError:
            _reset_vector_extensions()
            raise


def _precompile_header(options: dict[str, bool]) -> None:
    """Asking for any kernel does that. An error here shows again when real kernels are built."""
    with config.patch(options):  # from torch 2.13 on, each thread has its own settings
        empty = 'extern "C" void kernel() {}'
        CppPythonBindingsCodeCache.load_pybinding_async([], empty, extra_flags=_FLAGS)


def _reset_vector_extensions() -> None:
    """Make Inductor try them after all, when it next compiles."""
    cpu_vec_isa.valid_vec_isa_list.cache_clear()
    for extension in cpu_vec_isa.supported_vec_isa_list:
        if clear := getattr(type(extension).__bool__, "cache_clear", None):
            clear()


def build(source: str) -> list[bytes]:
    """A shared library for each C++ kernel in a program's source, in their order."""
    kernels = [
        (ast.literal_eval(node.value.args[0]), ast.literal_eval(node.value.args[1]))
        for node in ast.parse(source).body
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Call)
        and ast.unparse(node.value.func) == "async_compile.cpp_pybinding"
    ]
    try:
        return _build(kernels)
    except exc.CppCompileError:  # the precompiled header may be corrupted
        with config.patch(cpp_cache_precompile_headers=False):
            return _build(kernels)


def _build(kernels: list[Kernel]) -> list[bytes]:
    # Inductor loads the libraries in its cache unchecked, and a truncated one crashes Python.
    # A comment that is new each time keeps it from finding any.
    comment = f"\n// {uuid.uuid4()}\n"
    with ThreadPoolExecutor(cores.thread_count()) as pool:
        pending = [
            CppPythonBindingsCodeCache.load_pybinding_async(
                types, code + comment, submit_fn=pool.submit, extra_flags=_FLAGS
            )
            for types, code in kernels
        ]
        paths = [Path(result().__self__.__file__) for result in pending]
    libraries = [path.read_bytes() for path in paths]
    for path in set(paths):
        path.unlink()
        path.with_suffix(".cpp").unlink(missing_ok=True)
    return libraries
