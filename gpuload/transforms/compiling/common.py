"""What both ways of compiling share."""

import contextlib
import os
import shutil
import sys
import sysconfig
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

# By default Inductor stores any value that reads more than a few buffers. A warp reads its input
# eight times, so that would write temporaries where none is needed. The limit on operations stays:
# without it, compile time doubles with every step.
INDUCTOR_OPTIONS: dict[str, Any] = {
    "realize_reads_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
}
_MISSING_TOOLS = {  # by the names of Inductor's errors
    "InvalidCxxCompiler": "Inductor finds no C++ compiler. Install g++, or set CXX",
    "TritonMissing": "Triton is missing. Install the version that torch asks for",
    "GPUTooOldForTriton": "this GPU is too old for Triton",
}
Tensors = dict[Hashable, torch.Tensor]  # a batch's tensors; a bare one has the name None


class Input(NamedTuple):
    """All that a graph may assume about one tensor of a batch."""

    name: Hashable  # None for a batch that is a bare tensor
    per_sample: bool  # its first axis varies with the batch's size, or with its ragged rows
    shape: tuple[int, ...]  # without the first axis, if it is per sample
    dtype: torch.dtype
    device: torch.device


Inputs = tuple[Input, ...]


class Graph(Protocol):
    """What either way makes of one structure and one set of inputs."""

    failed: bool  # then `torch.compile` takes over

    def __call__(self, transform: Any, tensors: Tensors, keys: torch.Tensor) -> Any: ...


class CompileError(Exception):
    """The direct way could make no working program. Its cause says why."""


def announce(device: torch.device) -> None:
    notice = f"gpuload: compiling a transform for {device}, which can take a minute"
    print(notice, file=sys.stderr, flush=True)


def torch_settings(device: torch.device) -> tuple[Any, ...]:
    """The settings that shape a graph, and that a program may well change between two calls."""
    threads = torch.get_num_threads() if device.type == "cpu" else None
    return threads, torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()


def missing_tool(error: BaseException | None, device: torch.device) -> str | None:
    """After Inductor has failed: what this machine lacks and how to get it, or else None."""
    # Triton needs a C compiler, but has no error type for lacking one. It looks in these places.
    has_c_compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    if device.type == "cuda" and sys.platform == "linux" and not has_c_compiler:
        return "Triton finds no C compiler. Install gcc, or set CC"
    while error is not None:
        if problem := _MISSING_TOOLS.get(type(error).__name__):
            return problem
        error = getattr(error, "inner_exception", None) or error.__cause__
    if not _has_python_headers():
        return (
            f"Python.h is missing. Install the headers of Python {sysconfig.get_python_version()}: "
            "python3-dev on Debian and Ubuntu, or python3-devel on Fedora and Red Hat"
        )
    return None


def _has_python_headers() -> bool:
    """Inductor's C++ and Triton's driver both include Python.h, and neither has an error for it."""
    folders = [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]
    for variable in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        folders += os.environ.get(variable, "").split(os.pathsep)
    return any(Path(folder, "Python.h").exists() for folder in folders if folder)


def default_modes() -> contextlib.AbstractContextManager[Any]:
    """No gradients, no inference mode and no autocast, whatever the caller has set."""
    are_default = (
        not torch.is_inference_mode_enabled()
        and not torch._C._is_any_autocast_enabled()
        and torch.is_autocast_cache_enabled()
        and torch.get_autocast_dtype("cpu") is torch.bfloat16
        and torch.get_autocast_dtype("cuda") is torch.float16
    )
    return torch.no_grad() if are_default else _reset_all_modes()  # the second is much slower


@contextlib.contextmanager
def _reset_all_modes() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", torch.bfloat16, enabled=False, cache_enabled=True),
        torch.autocast("cuda", torch.float16, enabled=False, cache_enabled=True),
    ):
        yield
