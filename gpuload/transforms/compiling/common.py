"""What both ways of compiling share."""

import contextlib
import os
import shutil
import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

# By default Inductor stores any value that reads more than a few buffers. A warp reads its input
# eight times, so that would write temporaries where none is needed. The limit on operations stays:
# without it, compile time doubles with every step.
INDUCTOR_OPTIONS: dict[str, Any] = {
    "realize_reads_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
}
_NO_COMPILER = ("InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton")
Tensors = dict[Hashable, torch.Tensor]  # a batch's tensors; a bare one has the name None


class Input(NamedTuple):
    """All that a graph may assume about one tensor of a batch."""

    name: Hashable  # None for a batch that is a bare tensor
    per_sample: bool
    shape: tuple[int, ...]  # without the first axis, if it is per sample
    dtype: torch.dtype
    device: torch.device


Inputs = tuple[Input, ...]


def announce(device: torch.device) -> None:
    notice = f"gpuload: compiling a transform for {device}, which can take a minute"
    print(notice, file=sys.stderr, flush=True)


def lacks_compiler(error: BaseException | None, device: torch.device) -> bool:
    # Triton needs a C compiler, but has no error type for lacking one. It looks in these places.
    has_c_compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    if device.type == "cuda" and sys.platform == "linux" and not has_c_compiler:
        return True
    while error is not None:
        if type(error).__name__ in _NO_COMPILER:
            return True
        error = getattr(error, "inner_exception", None) or error.__cause__
    return False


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
