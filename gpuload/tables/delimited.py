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

from gpuload.tables.arrow import pa, pa_csv, pc
from gpuload.tables.converting import MISSING

_HEAD_BYTES, _HEAD_ROWS = 1 << 20, 200  # how much of a file is examined for its header
_DELIMITERS = ",;\t|"

_Row = tuple[int, list[str]]  # its line number, and its cells


class Sheet(NamedTuple):
    cells: Any  # an Arrow table of text
    lines: np.ndarray  # each row's line in the file, from 1
    delimiter: str


def read_csv(path: str) -> Sheet:
    """A name that ends in .gz, .bz2 or .zst is decompressed."""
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
    text = codecs.getincrementaldecoder(encoding)().decode(head).removeprefix("\ufeff")
    delimiter, header_line, names = _header(text, path)
    try:
        cells, lines = _parse(path, encoding, delimiter, header_line, len(names))
    except pa.ArrowInvalid as error:  # Arrow has one type for every fault, so look for the cause
        _check_encoding(path, encoding)
        if len(io.StringIO(text, newline="").readlines()) <= header_line:
            raise ValueError(f"{path} has a header, but no rows") from None
        raise ValueError(f"{path} cannot be read as CSV: {error}") from None
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in cells.columns]
    kept = functools.reduce(pc.or_, filled).to_numpy(zero_copy_only=False)
    if not kept.all():
        cells, lines = cells.filter(kept), lines[kept]
    named = [i for i, name in enumerate(names) if name]
    if not named:
        raise ValueError(f"{path} has no header that names its columns")
    return Sheet(cells.select(named).rename_columns([names[i] for i in named]), lines, delimiter)


def _parse(path: str, encoding: str, delimiter: str, skip: int, width: int) -> tuple[Any, Any]:
    """The cells after the first `skip` lines, as text, and the line number of each row."""
    ignored: list[int] = []
    refused: list[Any] = []

    def on_wrong_width(row: Any) -> str:
        harmless = not row.text.strip(f' \t\x1a"{delimiter}') or row.text.startswith("#")
        ignored.append(row.number) if harmless else refused.append(row)
        return "skip" if harmless else "error"

    names = [str(i) for i in range(width)]
    reading = pa_csv.ReadOptions(skip_rows=skip, column_names=names, encoding=encoding)
    reading.use_threads = False  # only then does Arrow know the number of a row
    parsing = pa_csv.ParseOptions(delimiter=delimiter, invalid_row_handler=on_wrong_width)
    parsing.newlines_in_values = True
    parsing.ignore_empty_lines = False
    as_text = pa_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        cells = pa_csv.read_csv(path, reading, parsing, as_text)
    except pa.ArrowInvalid:
        if not refused:
            raise
        raise ValueError(
            f"line {refused[0].number} of {path} has {refused[0].actual_columns} cells, but the "
            f"header has {refused[0].expected_columns}: {refused[0].text[:80]!r}"
        ) from None
    lines = np.arange(skip + 1, skip + 1 + len(cells) + len(ignored), dtype=np.int32)
    return cells, np.delete(lines, np.array(ignored, int) - skip - 1)


def _check_encoding(path: str, encoding: str) -> None:
    """Raise `UnicodeError` unless the whole file has this encoding."""
    with io.TextIOWrapper(pa.input_stream(path), encoding) as stream:
        while stream.read(_HEAD_BYTES):
            pass


def _header(text: str, path: str) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line number, and the columns' names."""
    stated = re.match(r'"?sep=(.)"?\s*[\r\n]', text)
    best_score, best_delimiter, best_header = (False, 0, 0), "", None
    for delimiter in stated[1] if stated else _DELIMITERS:
        stream = io.StringIO(text, newline="")
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, row) for row in itertools.islice(reader, _HEAD_ROWS)]
        except csv.Error:
            continue
        rows = [(line, row) for line, row in rows[1 if stated else 0 :] if "".join(row).strip()]
        if not rows:
            raise ValueError(f"{path} is empty")
        widths = collections.Counter(len(row) for _, row in rows)
        width = max(widths, key=lambda n: (widths[n], n))
        header = _find_header([(line, row) for line, row in rows if len(row) == width], width)
        # Decimal commas split rows evenly too, but leave the header out.
        score = (width > 1 and header is not None, widths[width], width)
        if score > best_score:
            best_score, best_delimiter, best_header = score, delimiter, header
    line, names = best_header or (0, [])
    unsplit = len(names) == 1 and any(delimiter in names[0] for delimiter in _DELIMITERS)
    if not names or unsplit:
        raise ValueError(
            f"{path} has no header with a name for each cell of its rows: add one. If numbers "
            "have decimal commas, separate the cells by semicolons"
        )
    return best_delimiter, line, [name.strip().removeprefix("#").strip() for name in names]


def _find_header(rows: list[_Row], width: int) -> _Row | None:
    """The first row that is about as full as the data. A title is shorter, or above a header."""
    used = [i for i in range(width) if any(row[i].strip() for _, row in rows)]
    for position, (line, row) in enumerate(rows):
        filled = sum(bool(row[i].strip()) for i in used)
        has_index = used[0] == 0 and not row[0].strip()  # pandas leaves its index unnamed
        full = filled >= len(used) - has_index or (filled > 2 and 2 * filled > len(used))
        if full and not _starts_with_header([row for _, row in rows[position + 1 :]], used):
            return None if _is_data(row) else (line, row)
    return None


def _starts_with_header(rows: list[list[str]], used: list[int]) -> bool:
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
