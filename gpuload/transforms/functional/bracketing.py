"""The percentile method of NVIDIA GPUs, as an operator that a compiled graph calls whole."""

import warnings

import torch
from torch import Tensor

from gpuload.errors import FallbackWarning
from gpuload.transforms.functional import selection

# Each fraction takes scratch memory of an eighth of the row, and a copy of a kernel's code.
_MAX_FRACTIONS = 8
_devices_without_triton: set[torch.device] = set()


def by_bracket(rows: Tensor, q: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    """One pass over the data, in Triton. Arguments and results are as in `selection.py`."""
    # The division stays outside the kernels. On a GPU torch multiplies by 0.01 instead, and
    # `selection.position` must arrive at the same rank as they do.
    return torch.ops.gpuload.bracket_select.default(rows, q / 100, counted)


def _bracket_select(
    rows: Tensor, fractions: Tensor, counted: Tensor | None
) -> tuple[Tensor, Tensor]:
    if not rows.numel() or not fractions.numel():
        pairs, counts = selection.empty_results(rows, fractions, counted)
        return pairs.zero_(), counts.zero_()
    if rows.device not in _devices_without_triton:
        try:
            return _with_triton(rows, fractions, counted)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton is absent, finds no C compiler, or rejects an old card
            _devices_without_triton.add(rows.device)
            problem = f"percentiles on {rows.device} come from histograms, several times slower"
            cause = f"Triton does not run there: {error!r}"
            warnings.warn(f"{problem}, because {cause}", FallbackWarning, stacklevel=2)
    return selection.fractions_by_histogram(rows, fractions, counted)


def _with_triton(rows: Tensor, fractions: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    from gpuload.transforms.functional.bracket_kernels import select

    with torch.cuda.device_of(rows):
        if len(fractions) <= _MAX_FRACTIONS:
            return select(rows, fractions, counted)
        parts = [select(rows, some, counted) for some in fractions.split(_MAX_FRACTIONS)]
    return torch.cat([pairs for pairs, _ in parts], -2), parts[0][1]


_SCHEMA = "bracket_select(Tensor rows, Tensor fractions, Tensor? counted) -> (Tensor, Tensor)"
selection.define_operator(_SCHEMA, _bracket_select, ["cuda", "cpu"])  # Triton interprets on the CPU
