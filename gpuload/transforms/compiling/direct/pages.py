"""Ask Linux for huge pages under large tensors on the CPU, as NumPy does and torch does not.

The C library takes each large block anew from the system. Paging it in 4 KiB at a time takes a
fifth of a pipeline's time.
"""

import ctypes
import functools
import mmap
from typing import Any

from torch import Tensor

_LARGE_BYTES = 4 << 20  # wherever such a block begins, it holds a whole huge page


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def on_huge_pages(empty: Tensor) -> Tensor:
    """The same tensor. The system may ignore the advice."""
    if empty.nbytes >= _LARGE_BYTES:
        before = empty.data_ptr() % mmap.PAGESIZE
        _madvise()(empty.data_ptr() - before, before + empty.nbytes, mmap.MADV_HUGEPAGE)
    return empty
