"""CSV as people save it. Arrow parses it, and this checks that no row was lost."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuload.common.optional import require
from gpuload.tables.arrow import pa, pa_csv, pc
from gpuload.tables.header import Row, find_header

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # what spreadsheets write
_BLOCK_BYTES = 64 << 20  # Arrow refuses a longer row


class Sheet(NamedTuple):
    cells: Any  # an Arrow table of text
    lines: np.ndarray  # each row's line in the file, from 1
    delimiter: str | None = None
    text_columns: tuple[str, ...] = ()  # of a workbook, which must stay text


def read_csv(path: str, header_line: int | None, is_text: Callable[[str], bool]) -> Sheet:
    """A name that ends in .gz, .bz2 or .zst is decompressed.

    `is_text` tells whether the user has named a column in `text=`.
    """
    text = _read_text(path)
    header, delimiter = find_header(text, path, header_line)
    cells, lines = _parse(text, delimiter, header.line, len(header.cells), path)
    cells = cells.rename_columns(header.names)
    for number, name in enumerate(header.names):
        if not is_text(name) and (row := _swallowing_row(cells, number, delimiter)) is not None:
            raise ValueError(
                f"a quote in line {lines[row]} of {path} takes in lines that look like rows. If "
                "they are, remove the stray quotes. If they are one cell, pass "
                f"gl.table(path, text={name!r})"
            )
    return Sheet(*named_and_filled(cells, lines), delimiter)


def named_and_filled(cells: Any, lines: np.ndarray) -> tuple[Any, np.ndarray]:
    """The cells and their lines, without empty rows and without columns that have no name."""
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in cells.columns]
    kept = functools.reduce(pc.or_, filled).to_numpy(zero_copy_only=False)
    named = [number for number, name in enumerate(cells.column_names) if name]
    return cells.select(named).filter(kept), lines[kept]


def _read_text(path: str) -> str:
    """Each line ends in a line feed, and an empty one comes last: Arrow needs a line to read."""
    with pa.input_stream(path) as stream:
        content = stream.read()
    # With a sample of one byte, the first encoding that is valid wins. Judging the text by how
    # natural it looks would take a short UTF-8 file with "×" or "€" for Windows-1252.
    decode = require("charset_normalizer", "read CSV files", "charset-normalizer").from_bytes
    options = {"steps": 1, "chunk_size": 1, "threshold": math.inf, "preemptive_behaviour": False}
    found = decode(content, cp_isolation=_ENCODINGS, **options).best()
    if found is None or "\0" in str(found):
        raise ValueError(
            f"{path} is not a CSV, Excel, Parquet or SQLite file: save it as CSV in UTF-8, or "
            "pass a data frame"
        )
    text = unicodedata.normalize("NFC", str(found))  # an accent can be written in two ways
    return text.replace("\r\n", "\n").replace("\r", "\n") + "\n\n"


def _parse(text: str, delimiter: str, skip: int, width: int, path: str) -> tuple[Any, np.ndarray]:
    """The cells after the first `skip` lines, as text, and the line number of each row."""
    ignored: list[int] = []
    refused: list[Any] = []

    def on_wrong_width(row: Any) -> str:
        is_comment = row.text.startswith("#") and "\n" not in row.text
        harmless = not row.text.strip(f' \t\x1a"{delimiter}') or is_comment
        ignored.append(row.number) if harmless else refused.append(row)
        return "skip" if harmless else "error"

    names = [str(i) for i in range(width)]
    reading = pa_csv.ReadOptions(skip_rows=skip, column_names=names, block_size=_BLOCK_BYTES)
    reading.use_threads = False  # only then does Arrow know the number of a row
    parsing = pa_csv.ParseOptions(delimiter=delimiter, invalid_row_handler=on_wrong_width)
    parsing.newlines_in_values = True
    parsing.ignore_empty_lines = False
    as_text = pa_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        cells = pa_csv.read_csv(pa.py_buffer(text.encode()), reading, parsing, as_text)
    except pa.ArrowInvalid as error:
        _check_quotes(text, delimiter, skip, path)
        if not refused:
            raise ValueError(f"{path} cannot be read as CSV: {error}") from None
        row = refused[0]
        line = text.count("\n", 0, text.find(f"\n{row.text}\n")) + 2
        raise ValueError(
            f"line {line} of {path} has {row.actual_columns} cells, but the header has {width}: "
            f"{row.text[:80]!r}"
        ) from None
    counts = [pc.count_substring(column, "\n") for column in cells.columns]
    breaks = functools.reduce(pc.add, counts).to_numpy()
    if breaks.any():
        _check_quotes(text, delimiter, skip, path)
    rows = np.arange(skip + 1, skip + 1 + len(cells) + len(ignored), dtype=np.int32)
    return cells, np.delete(rows, np.array(ignored, int) - skip - 1) + breaks.cumsum() - breaks


def _swallowing_row(cells: Any, column: int, delimiter: str) -> int | None:
    """A row whose cell in this column seems to lie between stray quotes, such as ditto marks."""
    text, width = cells[column], cells.num_columns
    if width == 1 or not pc.any(pc.match_substring(text, "\n")).as_py():
        return None
    breaks = pc.count_substring_regex(text, r"\n( *\n)*").to_numpy()
    delimiters = pc.count_substring(text, delimiter).to_numpy()
    for row in np.flatnonzero((breaks > 0) & (delimiters == breaks * (width - 1))):
        others = [re.sub(f"[{delimiter}\n]", "", each[row].as_py()) for each in cells.columns]
        unquoted = delimiter.join([*others[:column], text[row].as_py(), *others[column + 1 :]])
        lines = [line.split(delimiter) for line in unquoted.split("\n") if line.strip()]
        if _look_like_rows(lines, width, column):
            return int(row)
    return None


def _look_like_rows(lines: list[list[str]], width: int, column: int) -> bool:
    """Two lines may have the width by chance, so their other cells must agree in being numbers."""
    if any(len(line) != width for line in lines):
        return False
    pairs = [Row(0, list(pair)) for i, pair in enumerate(zip(*lines, strict=True)) if i != column]
    return len(lines) > 2 or all(pair.numbers in (0, pair.filled) for pair in pairs)


def _check_quotes(text: str, delimiter: str, skip: int, path: str) -> None:
    """Arrow lets a quote that is never closed take the next rows into one cell."""
    edge = rf"[{re.escape(delimiter)}\n]"
    quoted_cell = rf'(?<={edge})"((?:[^"]++|"")*+)(" *(?={edge}))?'
    body = "\n" + text.split("\n", skip)[-1]
    for cell in re.finditer(quoted_cell, body):
        if not cell[2] and "\n" in cell[1]:
            line = skip + body.count("\n", 0, cell.start())
            raise ValueError(
                f"a quote in line {line} of {path} takes in the lines after it: close it, or write "
                "a quote that is part of a cell twice, within quotes"
            )
