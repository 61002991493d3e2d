"""Sources of what users hold already: the rows of a table, and the items of any sequence."""

import functools
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpuload.common.fingerprint import digest
from gpuload.reading.reader import Reader
from gpuload.runtime import turns
from gpuload.sources.core.batch import Parts
from gpuload.sources.core.collate import Results
from gpuload.sources.core.source import Source
from gpuload.tables.column import Column
from gpuload.tables.opening import is_table, table
from gpuload.tables.table import Table

_PROBES = 64  # items that stand for a whole sequence in its identity


class Records(Source):
    """An entry for each column, with `row` for the row's number before any filter."""

    def __init__(self, rows: Table) -> None:
        self.table = rows

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return repr(self.table)

    @functools.cached_property
    def _columns(self) -> dict[str, Column]:
        own = {name: self.table.column(name) for name in self.table.names}
        return {"row": Column(self.table.rows)} | own

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        return {name: column.take(indices) for name, column in self._columns.items()}

    def samples(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> list[Any]:
        """Plain Python values, as a function of a row expects them."""
        found = {"index": indices} | self.gather(indices, keys, reader)
        lists = [part if isinstance(part, list) else part.tolist() for part in found.values()]
        return [dict(zip(found, values, strict=True)) for values in zip(*lists, strict=True)]

    def identity(self) -> dict[str, Any]:
        probes = [
            np.asarray(column.take(_probes(len(self))), object).tolist()
            for column in self._columns.values()
        ]
        return {"kind": "table", "rows": digest(self.table.rows, probes)}

    def column(self, name: str) -> Column:
        return self.table.column(name)

    def part(self, kept: np.ndarray) -> Source:
        return Records(self.table.take(np.flatnonzero(kept)))

    def table_entries(self) -> dict[str, Column]:
        return self._columns


class Items(Source):
    """Any sequence or map-style dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __repr__(self) -> str:
        return f"<{type(self.dataset).__name__}>"

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        return {"": Results(self.samples(indices, keys, reader))}

    def samples(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> list[Any]:
        turns.await_turn()
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices.tolist())
        return [self.dataset[index] for index in indices.tolist()]

    def identity(self) -> dict[str, Any]:
        """Only data that lies in memory is looked at, since a dataset's items may cost or vary."""
        data = self.dataset
        data = data.tensors[0] if type(data) is torch.utils.data.TensorDataset else data
        if type(data) in (list, tuple, range, np.ndarray, torch.Tensor):
            items = [data[i] for i in _probes(len(data)).tolist()]
            if type(data) in (np.ndarray, torch.Tensor):
                items = [
                    item.reshape(-1)[:4].tolist() if hasattr(item, "shape") else 0 for item in items
                ]
                return {"kind": "dataset", "values": digest(items)}
            if all(isinstance(item, numbers.Number) for item in items):
                return {"kind": "dataset", "values": digest([[np.array(i).item()] for i in items])}
            if all(isinstance(item, str | os.PathLike) for item in items):
                return {"kind": "dataset", "names": digest([*map(os.path.basename, items)])}
        return {"kind": "dataset"}

    @property
    def follows_epoch(self) -> bool:
        """Whether the dataset, or one that it wraps as torch's do, has a `set_epoch`."""
        found = [self.dataset]
        for each in found:
            if isinstance(each, torch.utils.data.Subset | torch.utils.data.ConcatDataset):
                found += getattr(each, "datasets", None) or [getattr(each, "dataset", None)]
        return any(hasattr(each, "set_epoch") for each in found)

    @property
    def title(self) -> str:
        return f"a {type(self.dataset).__name__}"


def _probes(length: int) -> np.ndarray:
    count = min(length, _PROBES)
    return np.array([i * length // count for i in range(count)], np.int64)


def as_source(value: Any) -> Source:
    """A path, or a dict of named columns, is taken for a table."""
    if isinstance(value, Source):
        return value
    columns = isinstance(value, Mapping) and all(isinstance(name, str) for name in value)
    if is_table(value) or columns or isinstance(value, str | os.PathLike):
        return Records(table(value))
    if not (hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")):
        raise TypeError(
            "a source must have a length and be indexable, as gl.patches(...) is, but this is a "
            f"{type(value).__name__}. Wrap an iterable of samples in gl.indexed, and give one of "
            "batches to gl.prefetch"
        )
    return Items(value)
