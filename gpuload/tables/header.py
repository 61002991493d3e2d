"""Find the header of a CSV file, and its delimiter. Doubt about the header is an error."""

import csv
import io
import itertools
import re
import statistics
from typing import NamedTuple

_DELIMITERS = "\t;|,"  # where two fit, the first is taken: a comma may be a decimal mark
HEAD_ROWS = 200
_HEAD_LENGTH = 1 << 22
_ADVICE = "Give the header's line with gl.table(path, header=). It needs a name for each cell"


class Row(NamedTuple):
    line: int  # its last, from 1
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip(' "').removeprefix("#").strip() for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def numbers(self) -> int:
        return sum(bool(re.fullmatch(r"[-+ ]*\d[\d.,;\t| ]*", cell)) for cell in self.cells)

    @property
    def is_prose(self) -> bool:
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def find_header(text: str, path: str, line: int | None) -> tuple[Row, str]:
    """The header, which is at `line` or else the first row below any title; and the delimiter."""
    splits = {each: _first_rows(text, each, line or 1) for each in _DELIMITERS}
    if not all(splits.values()):
        raise ValueError(f"{path} is empty" + (f" from line {line} on" if line else ""))
    even = {each: _of_usual_width(rows, line) for each, rows in splits.items()}
    fitting = [each for each, rows in even.items() if len(rows[0].cells) > 1]
    delimiter = max(fitting, key=lambda each: len(even[each]), default=",")
    rows = even[delimiter]
    return rows[0] if line else below_titles(rows, splits[delimiter], path), delimiter


def below_titles(rows: list[Row], of_any_width: list[Row], path: str) -> Row:
    """The first of `rows` that is no title."""
    while _starts_with_title(rows):
        rows = rows[1:]
    _check_header(rows, [row for row in of_any_width if row.line < rows[0].line], path)
    return rows[0]


def _first_rows(text: str, delimiter: str, first_line: int) -> list[Row]:
    """Those that are not empty."""
    lines = itertools.islice(io.StringIO(text[:_HEAD_LENGTH]), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter)
    usual_limit = csv.field_size_limit(_HEAD_LENGTH + 1)  # a cell may hold a polygon
    try:
        head = itertools.islice(reader, HEAD_ROWS)
        rows = [Row(reader.line_num + first_line - 1, cells) for cells in head]
    finally:
        csv.field_size_limit(usual_limit)
    return [row for row in rows if row.filled]


def _of_usual_width(rows: list[Row], line: int | None) -> list[Row]:
    widths = [len(row.cells) for row in rows]
    width = widths[0] if line else max(statistics.multimode(widths))
    return [row for row in rows if len(row.cells) == width]


def _starts_with_title(rows: list[Row]) -> bool:
    """A title has fewer filled cells than the rows below it, or is prose above a row of names."""
    first, *below = rows
    if not below:
        return False
    usual = max(below[0].filled, statistics.median_low(row.filled for row in below))
    unnamed_index = not first.cells[0].strip()  # as pandas writes it
    is_prose = first.is_prose and not below[0].is_prose and not below[0].numbers
    return is_prose or first.filled + unnamed_index < usual


def _check_header(rows: list[Row], titles: list[Row], path: str) -> None:
    header = rows[0]
    if header.numbers == header.filled or (titles and header.numbers):
        raise ValueError(
            f"{path} has no header: line {header.line} has numbers in place of names. {_ADVICE}. "
            "If numbers have decimal commas, separate the cells by semicolons"
        )
    if not titles or titles[-1].cells[0].startswith("#") or any(row.numbers for row in rows):
        return
    # The rows are all text. If the title names nearly every column, the header may be a row.
    if titles[-1].filled >= max(header.filled - 1, 2):
        lines = f"line {titles[-1].line} or line {header.line}"
        raise ValueError(f"{lines} of {path} could be its header. {_ADVICE}")
