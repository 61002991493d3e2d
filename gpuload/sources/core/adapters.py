"""Sources made of what users pass in: a table, a dataset, or a `gl.Source` of their own."""

import functools
import json
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, default_collate

from gpuload.common.fingerprint import digest
from gpuload.reading.reader import Reader
from gpuload.runtime import threads
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.builtin import BuiltinSource, Partition, numeric
from gpuload.sources.core.collate import Uncollated
from gpuload.sources.core.details import Details, evenly_spaced, hash_columns, hash_values
from gpuload.sources.core.source import Source, checked_gather
from gpuload.tables.column import Column
from gpuload.tables.converting import convert
from gpuload.tables.opening import is_table, table
from gpuload.tables.table import Table

Collate = Callable[[list[Any]], Any]
_VALUES_HASHED = 1 << 22  # of an array that serves as a dataset
_PROBES = 64  # items that stand for a whole sequence in its identity


class Indexable(Protocol):
    """A sequence, an array or a map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


SourceLike = Source | Indexable | Dataset[Any] | Table | str | os.PathLike[str]


class TableSource(BuiltinSource):
    """An entry for each column, with `row` for the row's number before any filter."""

    _table: Table

    def __init__(self, rows: Table) -> None:
        self._table = rows

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return repr(self._table)

    def _refresh(self) -> None:
        self._table._check_files()

    @functools.cached_property
    def _columns(self) -> dict[str, Column]:
        columns = {name: self._table.column(name) for name in self._table.names}
        return {"row": Column(self._table.rows)} | columns

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        return {name: column.take(indices) for name, column in self._columns.items()}

    def _samples(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> list[Any]:
        """Dicts of plain Python values, as a function of a row expects."""
        entries = {"index": indices} | self._gather_entries(indices, keys, reader)
        lists = [each if isinstance(each, list) else each.tolist() for each in entries.values()]
        return [dict(zip(entries, row, strict=True)) for row in zip(*lists, strict=True)]

    def identity(self) -> dict[str, Any]:
        rows = _probes(len(self))
        values = [np.asarray(each.take(rows), object).tolist() for each in self._columns.values()]
        return {"kind": "table", "rows": digest(self._table.rows, values)}

    def _details(self) -> Details:
        return {"table values": lambda: hash_columns(self._columns)}

    def column(self, name: str) -> Column:
        return self._table.column(name)

    def _partition(self, by: tuple[str, ...]) -> Partition:
        columns = super()._partition(by).columns
        return Partition(columns, lambda kept: TableSource(self._table.take(np.flatnonzero(kept))))

    def _numeric_columns(self) -> Iterator[tuple[str, np.ndarray]]:
        return numeric(self._columns)


class DatasetSource(BuiltinSource):
    """Any sequence or map-style dataset. As the outermost source, it collates as torch does."""

    _runs_user_code = True

    def __init__(self, dataset: Any, collate: Collate | None = None, thread_count: int = 1) -> None:
        self.dataset = dataset
        self._collate = collate
        self._thread_count = thread_count

    def __len__(self) -> int:
        return len(self.dataset)

    def __repr__(self) -> str:
        return f"<{type(self.dataset).__name__}>"

    def _load(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Any:
        return (self._collate or default_collate)(self._samples(indices, keys, reader))

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        return {"": Uncollated(self._samples(indices, keys, reader))}

    def _samples(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> list[Any]:
        reader.turn.wait_for_earlier()
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices.tolist())

        def fetch(index: int) -> Any:
            try:
                threads.check_stop()
                if reader.gpu is not None and self._thread_count > 1:
                    reader.gpu.select()  # a thread starts on GPU 0, whatever the rank
                return self.dataset[index]
            except Exception as error:
                error.add_note(f"This is sample {index}.")
                raise

        if self._thread_count == 1:
            return [fetch(index) for index in indices.tolist()]
        return threads.map_all(fetch, indices.tolist(), self._thread_count)

    def identity(self) -> dict[str, Any]:
        """It looks only at data in memory, since a dataset's items may be costly or random."""
        data = self.dataset.tensors[0] if type(self.dataset) is TensorDataset else self.dataset
        if type(data) not in (list, tuple, range, np.ndarray, Tensor):
            return {"kind": "dataset"}
        items = [data[i] for i in _probes(len(data)).tolist()]
        if type(data) in (np.ndarray, Tensor):
            heads = [
                each.reshape(-1)[:4].tolist() if hasattr(each, "shape") else 0 for each in items
            ]
            return {"kind": "dataset", "values": digest(heads)}
        if all(isinstance(item, numbers.Number) for item in items):
            return {"kind": "dataset", "values": digest([[np.array(i).item()] for i in items])}
        if all(isinstance(item, str | os.PathLike) for item in items):
            return {"kind": "dataset", "names": digest([*map(os.path.basename, items)])}
        return {"kind": "dataset"}

    def _details(self) -> Details:
        """All of a plain sequence, and which samples torch's wrappers take."""
        return {"items": lambda: _hash_dataset(self.dataset)}

    @property
    def _title(self) -> str:
        return f"a {type(self.dataset).__name__}"


class UserSource(BuiltinSource):
    """A user's subclass of `gl.Source`. What its methods return is checked here."""

    _runs_user_code = True

    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __repr__(self) -> str:
        return repr(self.source)

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        reader.turn.wait_for_earlier()
        return checked_gather(self.source, indices, keys)

    def identity(self) -> dict[str, Any]:
        given = self.source.identity()
        try:
            return {"kind": "source", "identity": json.loads(json.dumps(given, allow_nan=False))}
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self._title}.identity must return JSON values: {error}") from None

    def column(self, name: str) -> Column:
        values = self.source.column(name)
        if values is None:
            raise ValueError(f"{self._title}.column({name!r}) returned None")
        column = values if isinstance(values, Column) else convert(values)
        if column.values.shape != (len(self),):
            raise ValueError(
                f"{self._title}.column({name!r}) returned the shape {column.values.shape}, but "
                f"must return one value for each of {len(self):,} samples"
            )
        return column

    @property
    def _title(self) -> str:
        return type(self.source).__name__


def _hash_dataset(data: Any) -> Any:
    if type(data) is Subset:
        return digest(np.asarray(data.indices)), _hash_dataset(data.dataset)
    if type(data) in (ConcatDataset, TensorDataset):
        members: Any = data.datasets if type(data) is ConcatDataset else data.tensors
        return [(len(each), _hash_dataset(each)) for each in members]
    if type(data) in (np.ndarray, Tensor):
        rows = evenly_spaced(len(data), max(_VALUES_HASHED // max(math.prod(data.shape[1:]), 1), 2))
        values = data[rows]
        if isinstance(values, Tensor):
            values = values.detach().cpu()
            values = (values.double() if values.is_floating_point() else values).numpy()
        return values.shape, hash_values(values) if values.dtype.kind in "biufc" else None
    if type(data) in (list, tuple) or (type(data) is range and len(data) <= _VALUES_HASHED):
        return digest([_plain_value(item) for item in data])
    return None


def _plain_value(item: Any) -> Any:
    if isinstance(item, str | os.PathLike):
        return os.path.basename(item)
    return np.array(item).item() if isinstance(item, numbers.Number) else None


def _probes(length: int) -> np.ndarray:
    """Evenly spaced sample numbers."""
    count = min(length, _PROBES)
    return np.array([i * length // count for i in range(count)], np.int64)


def as_source(value: Any, collate: Collate | None = None, thread_count: int = 1) -> BuiltinSource:
    """Adapt whatever a user gives as a source. A path, or a dict of named columns, is a table.

    `collate` and `thread_count` are the loader's options for datasets.
    """
    has_columns = isinstance(value, Mapping) and all(isinstance(name, str) for name in value)
    if isinstance(value, Source):
        source = value if isinstance(value, BuiltinSource) else UserSource(value)
    elif is_table(value) or has_columns or isinstance(value, str | os.PathLike):
        source = TableSource(table(value))
    elif hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__"):
        return DatasetSource(value, collate, thread_count)
    else:
        raise TypeError(
            "a source must have a length and be indexable, as gl.patches(...) is, but this is a "
            f"{type(value).__name__}. Subclass gl.Source, wrap an iterable of samples in "
            "gl.indexed, or give an iterable of batches to gl.prefetch"
        )
    if collate is not None or thread_count != 1:
        raise TypeError(
            "collate_fn and threads are for datasets: a source makes whole batches. gpuload's own "
            "use every core, and GPULOAD_THREADS sets how many"
        )
    return source
