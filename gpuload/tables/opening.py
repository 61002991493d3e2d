"""`gl.table`: choose the reader for a frame or a file."""

import collections
import contextlib
import os
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from gpuload.common.optional import require
from gpuload.common.options import as_names, check_choice, check_int
from gpuload.storage import paths, patterns
from gpuload.storage.location import LocalPath
from gpuload.tables.arrow import pa, pa_parquet
from gpuload.tables.converting import Cells
from gpuload.tables.delimited import Sheet, read_csv
from gpuload.tables.table import Origin, Table

_FETCHED_ROWS = 1 << 16


class _Frame(Protocol):
    """A frame of pandas, polars or Arrow."""

    @property
    def columns(self) -> Any: ...


class _ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


TableLike = Table | str | os.PathLike[str] | Mapping[Any, Any] | np.ndarray | _Frame | _ArrowStream


def is_table(value: Any) -> bool:
    """Whether it is a table and could be nothing else. A dict or a path might be."""
    return isinstance(value, Table) or type(value).__name__ in ("DataFrame", "LazyFrame", "Table")


def table(
    where: TableLike,
    name: str | int | None = None,
    *,
    text: str | Iterable[str] = (),
    decimal: Literal[".", ","] | None = None,
    header: int | None = None,
) -> Table:
    """Open a table of samples. Functions that take a table also take its frame or its path.

    Args:
        where: A pandas, polars or Arrow frame; a dict of columns; or the path of a CSV, Parquet or
            SQLite file. A glob joins several files, and each placeholder of a template, such as
            "tracks/{image}/*.csv", becomes a column.
        name: The table to take from an SQLite file that has several.
        text: Columns to keep as text, though they look like numbers. "007" stays text anyway.
        decimal: "." or ",", for a CSV file in which "1,234" could be read in two ways.
        header: The line of a CSV file, from 1, that names the columns. By default it is found.
    """
    check_choice("decimal", decimal, (None, ".", ","))
    header = None if header is None else check_int("header", header)
    if isinstance(where, Table):
        return where
    if isinstance(where, str | os.PathLike):
        raw, origin = _from_files(where, name, decimal, header)
    else:
        raw = _from_memory(where)
        origin = Origin("the table")
    if not raw:
        raise ValueError(f"{origin.name} has no columns")
    return Table(raw, origin, as_names(text))


def _by_name(
    names: Iterable[Any], columns: Iterable[Any], where: str = "the table"
) -> dict[str, Any]:
    names = [str(name) for name in names]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"{where} has more than one column named {repeated[0]!r}: rename one")
    return dict(zip(names, columns, strict=True))


def _from_memory(frame: Any) -> dict[str, Any]:
    if hasattr(frame, "reset_index") and hasattr(frame, "columns"):  # pandas
        if any(name is not None and name not in frame.columns for name in frame.index.names):
            frame = frame.reset_index()
        return _by_name(frame.columns, [column for _, column in frame.items()])
    if isinstance(frame, np.ndarray) and frame.dtype.names:
        frame = {name: frame[name] for name in frame.dtype.names}
    if isinstance(frame, Mapping):
        for name, column in frame.items():
            if isinstance(column, str) or not hasattr(column, "__len__"):
                raise TypeError(f"the column {name!r} is {column!r}: give a value for each row")
        return _by_name(frame, frame.values())
    frame = frame.collect() if type(frame).__name__ == "LazyFrame" else frame
    if not hasattr(frame, "__arrow_c_stream__"):
        raise TypeError(
            f"a {type(frame).__name__} is not a table: give a data frame, a dict of columns, or "
            "the path of a CSV, Parquet or SQLite file"
        )
    columns = pa.table(frame)
    return _by_name(columns.column_names, columns.columns)


def _from_files(
    where: str | os.PathLike[str], name: str | int | None, decimal: str | None, header: int | None
) -> tuple[dict[str, Any], Origin]:
    require("pyarrow", "read tables")
    if paths.is_url(where):
        raise ValueError("a table must be a local file: read a remote one into a data frame first")
    path = paths.local_path(where)
    matches = [patterns.Match(path, "", {})] if os.path.exists(path) else patterns.expand(where)
    if not matches:
        raise LocalPath(path).not_found()
    parts, sheets = zip(*[_read_file(match, name, header) for match in matches], strict=True)
    try:
        if any(sheets) and not all(sheets):
            raise TypeError("only some are CSV")
        joined = pa.concat_tables(parts, promote_options="permissive")
    except (TypeError, ValueError) as error:
        raise ValueError(f"the files of {path} do not make one table: {error}") from None
    raw = dict(zip(joined.column_names, joined.columns, strict=True))
    origin = Origin(path, tuple(match.path for match in matches), np.cumsum([*map(len, parts)]))
    if not any(sheets):
        return raw, origin
    numbers = [-1 if sheet.delimiter == ";" else n for n, sheet in enumerate(sheets)]
    files = np.repeat(np.array(numbers, np.int32), [*map(len, parts)])
    raw |= {n: Cells(raw[n], files, decimal) for n in raw if n not in matches[0].named}
    return raw, origin._replace(lines=np.concatenate([sheet.lines for sheet in sheets]))


def _read_file(
    match: patterns.Match, name: str | int | None, header: int | None
) -> tuple[Any, Sheet | None]:
    """An Arrow table, with a column for each placeholder; and for a CSV file, its `Sheet`."""
    part = _read_binary(match.path, name)
    sheet = read_csv(match.path, header) if part is None else None
    part = sheet.cells if sheet else part
    _by_name(part.column_names, part.columns, match.path)  # refuses repeated names
    for placeholder, value in match.named.items():
        if placeholder not in part.column_names:
            part = part.append_column(placeholder, pa.repeat(value, len(part)))
    return part, sheet


def _read_binary(path: str, name: str | int | None) -> Any:
    """An Arrow table of a Parquet or SQLite file, or of a folder of Parquet. None for another."""
    start = b"PAR1"
    if not os.path.isdir(path):
        with open(path, "rb") as file:
            start = file.read(16)
    try:
        if start.startswith(b"SQLite format 3"):
            return _read_sqlite(path, name)
        if name is not None:
            raise ValueError(f"name={name!r} is for SQLite, which {path} is not")
        if start.startswith(b"PAR1") or path.lower().endswith((".parquet", ".pq")):
            found = pa_parquet.read_table(path)
            return found.select([n for n in found.column_names if not n.startswith("__index_")])
    except (sqlite3.Error, pa.ArrowException) as error:
        raise ValueError(f"{path} cannot be read as a table: {error}") from None
    return None


def _read_sqlite(path: str, name: str | int | None) -> Any:
    with contextlib.closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)) as db:
        listing = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
        known = [each for (each,) in db.execute(listing) if not each.startswith("sqlite_")]
        chosen = known[0] if name is None and len(known) == 1 else str(name)
        if chosen not in known:
            raise ValueError(f"{path} holds the tables {known}: choose with gl.table(path, name)")
        cursor = db.execute('SELECT * FROM "{}"'.format(chosen.replace('"', '""')))
        names = [description[0] for description in cursor.description]
        columns: list[list[Any]] = [[] for _ in names]
        while rows := cursor.fetchmany(_FETCHED_ROWS):
            for chunks, values in zip(columns, zip(*rows, strict=True), strict=True):
                try:
                    chunks.append(pa.array(values))
                except (TypeError, ValueError):  # any cell may have any type
                    chunks.append(pa.array([v if v is None else str(v) for v in values]))
    return pa.table([_join_chunks(chunks) for chunks in columns], names)


def _join_chunks(chunks: list[Any]) -> Any:
    """Chunks of differing types become floats if all hold numbers, and else text."""
    types = {chunk.type for chunk in chunks} - {pa.null()}
    mixed = pa.float64() if types <= {pa.int64(), pa.float64()} else pa.string()
    common = types.pop() if len(types) == 1 else mixed
    return pa.chunked_array([chunk.cast(common) for chunk in chunks], common)
