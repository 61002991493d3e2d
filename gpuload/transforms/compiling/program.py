"""A compiled pipeline as plain data, which can be saved."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor


class Program(NamedTuple):
    """Inductor's code for a pipeline.

    The source defines `call([batch_size, keys, numbers, *entries])`, which returns tensors.
    """

    source: str
    constants: dict[str, Tensor]  # global variables that the source expects
    libraries: list[bytes]  # on a CPU, the machine code of each of the source's C++ kernels
    reads: list[Hashable]  # the names of the entries that `call` takes
    # For each entry of the result, its name and where it comes from: ("output", a position in what
    # `call` returns) or ("input", an entry's name). The name None stands for a bare tensor.
    results: list[tuple[Hashable, tuple[str, Hashable]]]
    # What the code assumes of the batch size, as an expression. On a GPU it has 32-bit indices
    # wherever they suffice for the first batch, and a far larger batch then needs other code.
    condition: str

    def accepts(self, size: int) -> bool:
        return bool(eval(self.condition, {"L": {"t0": size}, "math": math, "torch": torch}))
