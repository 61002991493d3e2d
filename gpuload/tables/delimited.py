"""CSV as people save it. Arrow parses it, and this checks that no row was lost."""

import codecs
import csv
import functools
import io
import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np

from gpuload.tables.arrow import pa, pa_csv, pc
from gpuload.tables.header import find_header, long_cells

_HEAD_BYTES = 1 << 20  # how much of a file is examined for its header
_BLOCK_BYTES = 64 << 20  # Arrow refuses a longer row


class Sheet(NamedTuple):
    cells: Any  # an Arrow table of text
    lines: np.ndarray  # each row's line in the file, from 1
    delimiter: str


def read_csv(path: str, header: int | None = None) -> Sheet:
    """`header` is its line, from 1. A name that ends in .gz, .bz2 or .zst is decompressed."""
    with pa.input_stream(path) as stream:
        head = stream.read(_HEAD_BYTES)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _read(path, head, "utf-16", header)
    if b"\0" in head or head.startswith(b"PK\3\4"):
        raise ValueError(
            f"{path} is not a CSV, Parquet or SQLite file: save it as one, or pass a data frame"
        )
    try:
        return _read(path, head, "utf-8", header)
    except UnicodeError:
        return _read(path, head, "cp1252", header)  # what Excel writes on Windows


def _read(path: str, head: bytes, encoding: str, header: int | None) -> Sheet:
    text = codecs.getincrementaldecoder(encoding)().decode(head).removeprefix("\ufeff")
    delimiter, header_line, names = find_header(text, path, header, len(head) == _HEAD_BYTES)
    try:
        cells, lines = _parse(path, encoding, delimiter, header_line, len(names))
    except pa.ArrowInvalid as error:  # Arrow has one type for every fault, so look for the cause
        _check_encoding(path, encoding)
        if len(io.StringIO(text, newline="").readlines()) <= header_line:
            raise ValueError(f"{path} has a header, but no rows") from None
        raise ValueError(f"{path} cannot be read as CSV: {error}") from None
    if any(
        pc.any(pc.match_substring_regex(each, r"\S\s*[\r\n]|[\r\n]\s*\S")).as_py()
        for each in cells.columns
    ):
        lines = _check_quotes(Sheet(cells, lines, delimiter), path, encoding)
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
        is_comment = row.text.startswith("#") and len(row.text.splitlines()) == 1
        harmless = not row.text.strip(f' \t\x1a"{delimiter}') or is_comment
        ignored.append(row.number) if harmless else refused.append(row)
        return "skip" if harmless else "error"

    names = [str(i) for i in range(width)]
    reading = pa_csv.ReadOptions(skip_rows=skip, column_names=names, encoding=encoding)
    reading.block_size = _BLOCK_BYTES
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


def _check_quotes(sheet: Sheet, path: str, encoding: str) -> np.ndarray:
    """Arrow lets a stray quote take the next rows into one cell. Returns each row's true line."""
    counts = [pc.count_substring_regex(each, r"\r\n|\r|\n") for each in sheet.cells.columns]
    breaks = functools.reduce(pc.add, counts).to_numpy()
    lines = sheet.lines + breaks.cumsum() - breaks
    with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as stream, long_cells():
        position = 1
        for row in np.flatnonzero(breaks).tolist():
            line, count = int(lines[row]), int(breaks[row]) + 1
            written = list(itertools.islice(stream, line - position, line - position + count))
            position = line + count
            _check_record(written, sheet, f"line {line} of {path}")
    return lines


def _check_record(written: list[str], sheet: Sheet, where: str) -> None:
    """One row that goes on over several lines."""
    rest = [each for each in written[1:] if each.strip()]
    advice = "close it, or write a quote that is part of a cell twice, within quotes"
    try:
        next(csv.reader(written, delimiter=sheet.delimiter, strict=True))
    except csv.Error:
        if rest:
            raise ValueError(f"a quote in {where} takes in the lines after it: {advice}") from None
    width = sheet.cells.num_columns
    if rest and width > 1 and all(each.count(sheet.delimiter) == width - 1 for each in written):
        message = f"a quoted cell in {where} holds lines that look like rows. If they are, {advice}"
        warnings.warn(message, stacklevel=1)
