"""`gl.table`: choose the reader for a frame or a file."""

import collections
import contextlib
import functools
import os
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from gpuload.common.optional import require
from gpuload.common.options import as_names, check_choice, check_int
from gpuload.storage import paths, patterns
from gpuload.storage.location import LocalPath
from gpuload.tables import stray_rows, workbook
from gpuload.tables.arrow import pa, pa_parquet
from gpuload.tables.converting import Cells
from gpuload.tables.delimited import Sheet, read_csv
from gpuload.tables.snapshot import Snapshot
from gpuload.tables.table import Origin, Table, plain_name

_FETCHED_ROWS = 1 << 16


class _Frame(Protocol):
    """A frame of pandas, polars or Arrow."""

    @property
    def columns(self) -> Any: ...


class _ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


TableLike = Table | str | os.PathLike[str] | Mapping[Any, Any] | np.ndarray | _Frame | _ArrowStream


class _Options(NamedTuple):
    """The arguments of `gl.table` that say how to read a file."""

    name: str | int | None
    text: tuple[str, ...]
    decimal: str | None
    header: int | None
    skip_rows: Sequence[int]

    def is_text(self, column: str) -> bool:
        return plain_name(column) in map(plain_name, map(str, self.text))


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
    skip_rows: int | Iterable[int] | None = None,
) -> Table:
    """Open a table of samples. Functions that take a table also take its frame or its path.

    Args:
        where: A pandas, polars or Arrow frame; a dict of columns; or the path of a CSV, Excel,
            Parquet or SQLite file. A glob joins several files, and each placeholder of a template,
            such as "tracks/{image}/*.csv", becomes a column.
        name: The sheet or table to take from a workbook or an SQLite file that has several.
        text: Columns to keep as text, though they look like numbers. "007" stays text anyway.
        decimal: "." or ",", for a CSV file in which "1,234" could be read in two ways.
        header: The line of a CSV file or sheet, from 1, that names the columns. By default it is
            found.
        skip_rows: Rows to leave out of each CSV file or sheet: 0 is the first below the header, and
            -1 the last. By default a row that looks like units or totals is an error.
    """
    check_choice("decimal", decimal, (None, ".", ","))
    header = None if header is None else check_int("header", header)
    options = _Options(name, as_names(text), decimal, header, _positions(skip_rows))
    if options.skip_rows and not isinstance(where, str | os.PathLike):
        raise TypeError("skip_rows= is for CSV files and workbooks: use filter")
    if isinstance(where, Table):
        return where
    if isinstance(where, str | os.PathLike):
        raw, origin = _from_files(where, options)
    else:
        raw = _from_memory(where)
        origin = Origin("the table")
    if not raw:
        raise ValueError(f"{origin.name} has no columns")
    result = Table(raw, origin, options.text)
    if origin.lines is not None and skip_rows is None:
        untyped = {n: v for n, v in raw.items() if isinstance(v, Cells) and not options.is_text(n)}
        stray_rows.check_edges(result, untyped, origin.ends)
    return result


def _positions(skip_rows: Any) -> list[int]:
    positions = np.ravel([] if skip_rows is None else skip_rows)
    if positions.size and positions.dtype.kind not in "iu":
        raise TypeError(f"skip_rows={skip_rows!r} must list positions, such as [0, -1]")
    return positions.tolist()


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
            "the path of a CSV, Excel, Parquet or SQLite file"
        )
    columns = pa.table(frame)
    return _by_name(columns.column_names, columns.columns)


def _from_files(where: str | os.PathLike[str], options: _Options) -> tuple[dict[str, Any], Origin]:
    require("pyarrow", "read tables")
    if paths.is_url(where):
        raise ValueError("a table must be a local file: read a remote one into a data frame first")
    path = paths.local_path(where)
    matches = [patterns.Match(path, "", {})] if os.path.exists(path) else patterns.expand(where)
    if not matches:
        raise LocalPath(path).not_found()
    read = functools.partial(_join_files, path, matches, options)
    snapshot = Snapshot([match.path for match in matches], read)
    return snapshot.raw, snapshot.origin._replace(check=snapshot.check)


def _join_files(
    path: str, matches: Sequence[patterns.Match], options: _Options
) -> tuple[dict[str, Any], Origin]:
    parts, sheets = zip(*[_read_file(match, options) for match in matches], strict=True)
    try:
        if any(sheets) and not all(sheets):
            raise TypeError("only some are CSV files or workbooks")
        joined = pa.concat_tables(parts, promote_options="permissive")
    except (TypeError, ValueError) as error:
        raise ValueError(f"the files of {path} do not make one table: {error}") from None
    raw = dict(zip(joined.column_names, joined.columns, strict=True))
    origin = Origin(path, tuple(match.path for match in matches), np.cumsum([*map(len, parts)]))
    if not any(sheets):
        return raw, origin
    numbers = [-1 if sheet.delimiter == ";" else n for n, sheet in enumerate(sheets)]
    files = np.repeat(np.array(numbers, np.int32), [*map(len, parts)])
    raw |= {n: Cells(raw[n], files, options.decimal) for n in raw if n not in matches[0].named}
    lines = np.concatenate([sheet.lines for sheet in sheets])
    text_columns = tuple(n for n in raw if all(n in sheet.text_columns for sheet in sheets))
    return raw, origin._replace(lines=lines, text_columns=text_columns)


def _read_file(match: patterns.Match, options: _Options) -> tuple[Any, Sheet | None]:
    """An Arrow table, with a column for each placeholder; and its `Sheet`, if it has one."""
    part = _read_by_format(match.path, options)
    sheet = None
    if isinstance(part, Sheet):
        sheet = _without_rows(part, options.skip_rows, match.path)
        part = sheet.cells
    elif options.skip_rows:
        raise ValueError(f"skip_rows= is for CSV files and workbooks, not {match.path}: use filter")
    _by_name(part.column_names, part.columns, match.path)  # refuses repeated names
    for placeholder, value in match.named.items():
        if placeholder not in part.column_names:
            part = part.append_column(placeholder, pa.repeat(value, len(part)))
    return part, sheet


def _without_rows(sheet: Sheet, positions: Sequence[int], path: str) -> Sheet:
    if not positions:
        return sheet
    count = len(sheet.lines)
    if not all(-count <= position < count for position in positions):
        raise ValueError(f"skip_rows={positions} does not fit {path}, which has {count} rows")
    kept = np.delete(np.arange(count), positions)
    return sheet._replace(cells=sheet.cells.take(kept), lines=sheet.lines[kept])


def _read_by_format(path: str, options: _Options) -> Any:
    """A `Sheet`; or an Arrow table, for SQLite and for a file or folder of Parquet."""
    name = options.name
    start = b"PAR1"
    if not os.path.isdir(path):
        with open(path, "rb") as file:
            start = file.read(16)
    if start.startswith(workbook.SIGNATURES):
        return workbook.read_workbook(path, name, options.header)
    try:
        if start.startswith(b"SQLite format 3"):
            return _read_sqlite(path, name)
        if name is not None:
            raise ValueError(f"name={name!r} is for workbooks and SQLite, which {path} is not")
        if start.startswith(b"PAR1") or path.lower().endswith((".parquet", ".pq")):
            found = pa_parquet.read_table(path)
            return found.select([n for n in found.column_names if not n.startswith("__index_")])
    except (sqlite3.Error, pa.ArrowException) as error:
        raise ValueError(f"{path} cannot be read as a table: {error}") from None
    return read_csv(path, options.header, options.is_text)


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
