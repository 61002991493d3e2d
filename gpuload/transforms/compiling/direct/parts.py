"""Run a long pipeline on a CPU a few samples at a time.

The C library returns large blocks of memory to the system, so the temporaries of a whole batch
would be paged in again at every call. That takes longer than the arithmetic. Built-in steps treat
each sample alone, so the results are the same.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpuload.transforms.compiling.direct.pages import on_huge_pages
from gpuload.transforms.compiling.direct.store import Program

_KEPT_BYTES = 16 << 20  # glibc keeps that much freed memory, and so does a processor's last cache


def split(program: Program, size: int) -> list[slice]:
    """The parts of a batch. Each has a sample for every thread, and at least two.

    `program.scratch` must not be 0.
    """
    threads = max(torch.get_num_threads(), 2)
    step = max(_KEPT_BYTES // (program.scratch * threads), 1) * threads
    ends = [*range(0, max(size - step + 1, 1), step), size]
    parts = [slice(*each) for each in itertools.pairwise(ends)]
    is_accepted = len(parts) > 1 and program.accepts(step) and program.accepts(size - ends[-2])
    return parts if is_accepted else [slice(0, size)]


def run(parts: Sequence[slice], call: Callable[[slice], Sequence[Tensor]]) -> list[Tensor]:
    """Join the outputs of all parts. An output may have several rows for each sample."""
    joined: list[Tensor] = []
    for part in parts:
        for i, output in enumerate(call(part)):
            rows = len(output) // (part.stop - part.start)
            if not part.start:
                shape = (rows * parts[-1].stop, *output.shape[1:])
                order = output.dim_order()
                whole = torch.empty_permuted(shape, order, dtype=output.dtype, device="cpu")
                joined.append(on_huge_pages(whole))
            joined[i][rows * part.start : rows * part.stop] = output
    return joined
