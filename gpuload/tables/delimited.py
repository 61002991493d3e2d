"""CSV as people save it. This finds the encoding, the delimiter and the header; Arrow parses."""

import codecs
import collections
import csv
import functools
import io
import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from gpuload.common.optional import require
from gpuload.tables.converting import MISSING, arrow

_HEAD_BYTES, _HEAD_ROWS = 1 << 20, 200
_DELIMITERS = ",;\t|"


class Sheet(NamedTuple):
    cells: Any  # an Arrow table of text
    lines: np.ndarray  # each row's line in the file, from 1
    delimiter: str


def read_csv(path: str) -> Sheet:
    """A name that ends in .gz, .bz2 or .zst is decompressed."""
    pa, _ = arrow()
    with pa.input_stream(path) as stream:
        head = stream.read(_HEAD_BYTES)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _read(path, head, "utf-16")
    if b"\0" in head or head.startswith(b"PK\3\4"):
        raise ValueError(
            f"{path} is not a CSV, Parquet or SQLite file: save it as one, or pass a data frame"
        )
    try:
        return _read(path, head, "utf-8")
    except UnicodeError:
        return _read(path, head, "cp1252")  # what Excel writes on Windows


def _read(path: str, head: bytes, encoding: str) -> Sheet:
    pa, pc = arrow()
    parser = require("pyarrow.csv", "read tables")
    text = codecs.getincrementaldecoder(encoding)().decode(head).removeprefix("\ufeff")
    delimiter, skipped, names = _header(text, path)
    passed: list[int] = []
    uneven: list[Any] = []

    def on_uneven(row: Any) -> str:
        harmless = not row.text.strip(f' \t\x1a"{delimiter}') or row.text.startswith("#")
        passed.append(row.number) if harmless else uneven.append(row)
        return "skip" if harmless else "error"

    places = [str(i) for i in range(len(names))]
    try:
        cells = parser.read_csv(
            path,
            # Only with one thread does Arrow know the number of a row.
            parser.ReadOptions(
                use_threads=False, skip_rows=skipped, column_names=places, encoding=encoding
            ),
            parser.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_uneven,
            ),
            parser.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if uneven:
            row = uneven[0]
            raise ValueError(
                f"line {row.number} of {path} has {row.actual_columns} cells, but the header has "
                f"{row.expected_columns}: {row.text[:80]!r}"
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from error
        if "Empty CSV" in str(error) or "Could not skip" in str(error):
            raise ValueError(f"{path} has a header, but no rows") from None
        raise ValueError(f"{path} cannot be read as CSV: {error}") from None
    lines = np.arange(skipped + 1, skipped + 1 + len(cells) + len(passed), dtype=np.int32)
    lines = np.delete(lines, np.array(passed, int) - skipped - 1)
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in cells.columns]
    kept = functools.reduce(pc.or_, filled).to_numpy(zero_copy_only=False)
    if not kept.all():
        cells, lines = cells.filter(kept), lines[kept]
    named = [i for i, name in enumerate(names) if name]
    if not named:
        raise ValueError(f"{path} has no header that names its columns")
    return Sheet(cells.select(named).rename_columns([names[i] for i in named]), lines, delimiter)


def _header(text: str, path: str) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines before the first row, and the columns' names."""
    stated = re.match(r'"?sep=(.)"?\s*[\r\n]', text)
    best: tuple[tuple[bool, int, int], str, list[tuple[int, list[str]]]] | None = None
    for delimiter in stated[1] if stated else _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, row) for row in itertools.islice(reader, _HEAD_ROWS)]
        except csv.Error:
            continue
        rows = [(line, row) for line, row in rows[bool(stated) :] if "".join(row).strip()]
        if not rows:
            raise ValueError(f"{path} is empty")
        counts = collections.Counter(len(row) for _, row in rows)
        width = max(counts, key=lambda n: (counts[n], n))
        # Decimal commas split rows evenly too, but leave the header out.
        headed = _first_named(rows, width) is not None
        score = (width > 1 and headed, counts[width], width)
        if best is None or score > best[0]:
            best = score, delimiter, rows
    found = best and _first_named(best[2], best[0][2])
    if not best or not found or (best[0][2] == 1 and _splits(found[1][0])):
        raise ValueError(
            f"{path} has no header with a name for each cell of its rows: add one. If numbers "
            "have decimal commas, separate the cells by semicolons"
        )
    line, names = found
    return best[1], line, [name.strip().removeprefix("#").strip() for name in names]


def _splits(name: str) -> bool:
    return any(delimiter in name for delimiter in _DELIMITERS)


def _first_named(rows: list[tuple[int, list[str]]], width: int) -> tuple[int, list[str]] | None:
    """The header: the first row that is about as full as the data. A title is shorter."""
    even = [(line, row) for line, row in rows if len(row) == width]
    used = [i for i in range(width) if any(row[i].strip() for _, row in even)]
    for position, (line, row) in enumerate(even):
        names = [row[i].strip() for i in used if row[i].strip()]
        indexed = used[0] == 0 and not row[0].strip()  # pandas leaves its index unnamed
        if len(names) >= len(used) - indexed or (len(names) > 2 and 2 * len(names) > len(used)):
            if _is_header([row for _, row in even[position + 1 :]], used):  # so this is a title
                continue
            return None if _is_data(row) else (line, row)
    return None


def _is_header(rows: list[list[str]], used: list[int]) -> bool:
    """Whether the first row has only words, above a column that has only numbers."""
    if len(rows) < 2 or not all(re.search(r"[^\W\d]", rows[0][i]) for i in used):
        return False
    if any(rows[0][i].strip().lower() in MISSING or _is_data([rows[0][i]]) for i in used):
        return False
    return any(all(row[i].strip() and _is_data([row[i]]) for row in rows[1:]) for i in used)


def _is_data(row: list[str]) -> bool:
    """Columns may be called "0" and "1", but not every one, and none by a fraction."""
    cells = [cell.strip() for cell in row if cell.strip()]
    numeric = [re.fullmatch(r"[-+\d.,;\t|]+", cell) is not None for cell in cells]
    return all(numeric) or any(re.fullmatch(r"-?\d+[.,]\d+", cell) for cell in cells)
