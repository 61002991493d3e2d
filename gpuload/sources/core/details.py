"""What a saved state records of its data, beyond the sources' `identity`.

Each detail has a name. A state is compared only in those that both sides have, so one may be
added at any time. `identity` cannot grow like that: `gl.concat` hashes its members'.
"""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from gpuload.common.fingerprint import digest
from gpuload.formats.array import Array
from gpuload.formats.registry import format_of
from gpuload.tables.column import Column

Details = dict[str, Callable[[], Any]]  # what `digest` hashes for each name
SAMPLES_PROBED = 3


def hash_details(sources: Iterable[Details]) -> dict[str, str]:
    """A hash for each name, over all sources. What cannot be read now is left out."""
    by_name = collections.defaultdict(list)
    for details in sources:
        for name, compute in details.items():
            by_name[name].append(compute)
    hashes = {}
    for name, functions in by_name.items():
        try:
            hashes[name] = digest([compute() for compute in functions])
        except (OSError, ValueError, TypeError, IndexError):  # a batch will report it
            continue
    return hashes


def evenly_spaced(length: int, most: int) -> np.ndarray:
    """Numbers below `length`, with the first and the last."""
    count = min(length, most)
    return np.array([i * (length - 1) // max(count - 1, 1) for i in range(count)], np.int64)


def hash_values(values: np.ndarray) -> str:
    """Equal for equal values, whatever their width or byte order."""
    values = np.ravel(values)
    parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
    return digest(*parts)


def hash_columns(columns: Mapping[str, Column]) -> list[str]:
    hashes = []
    for name, column in sorted(columns.items()):
        if column.labels is None:
            hashes.append(digest(name, hash_values(column.values)))
        else:
            codes, first = column.groups()
            hashes.append(digest(name, codes, column.take(first)))
    return hashes


def describe_array(array: Array) -> tuple[Any, ...]:
    """Its shape and dtype, and its path from its file or store on, so that the data may move."""
    parts = array.name.replace("\\", "/").split("/")
    files = [i for i, part in enumerate(parts) if part.endswith(".zarr") or format_of(part)]
    return parts[files[-1] if files else -1 :], list(map(int, array.shape)), array.dtype.name
