"""Find the delimiter and the header of a CSV file. Doubt about the header is an error."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator

from gpuload.tables.converting import MISSING

_HEAD_ROWS = 200
_DELIMITERS = ",;\t|"

_Row = tuple[int, list[str]]  # its line number, and its cells


@contextlib.contextmanager
def long_cells() -> Iterator[None]:
    """Python's parser refuses a cell of over 128 KiB, such as a polygon."""
    usual = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def find_header(text: str, path: str, line: int | None, cut: bool) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line, and the columns' names. `cut` if the file goes on."""
    stated = re.match(r'"?sep=(.)"?\s*[\r\n]', text)
    first_line = line or (2 if stated else 1)
    candidates = []
    for delimiter in stated[1] if stated else _DELIMITERS:
        if not (rows := _rows(text, delimiter, first_line, cut)):
            raise ValueError(f"{path} is empty" + (f" from line {line} on" if line else ""))
        widths = collections.Counter(len(row) for _, row in rows)
        width = len(rows[0][1]) if line else max(widths, key=lambda n: (widths[n], n))
        even = [each for each in rows if len(each[1]) == width]
        header = rows[0] if line else _first_full_row(even)
        # Decimal commas split rows evenly too, but leave the header out.
        score = (width > 1 and header is not None, widths[width], width)
        candidates.append((score, delimiter, header, rows))
    _, delimiter, header, rows = max(candidates, key=lambda each: each[0])
    if header is None or (len(header[1]) == 1 and set(header[1][0]) & set(_DELIMITERS)):
        raise ValueError(
            f"{path} has no header with a name for each cell of its rows: add one. If numbers "
            "have decimal commas, separate the cells by semicolons"
        )
    if line is None:
        _check_no_rival(header, rows, path)
    return delimiter, header[0], [name.strip().removeprefix("#").strip() for name in header[1]]


def _rows(text: str, delimiter: str, first_line: int, cut: bool) -> list[_Row]:
    lines = itertools.islice(io.StringIO(text, newline=""), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with long_cells():
        rows = [(reader.line_num + first_line - 1, r) for r in itertools.islice(reader, _HEAD_ROWS)]
    rows = rows[:-1] if cut and len(rows) > 1 else rows
    return [(line, row) for line, row in rows if "".join(row).strip()]


def _used_columns(rows: list[_Row]) -> list[int]:
    return [i for i in range(len(rows[0][1])) if any(row[i].strip() for _, row in rows)]


def _first_full_row(rows: list[_Row]) -> _Row | None:
    """The first row that is about as full as the data. A title is shorter, or above a header."""
    used = _used_columns(rows)
    for position, (line, row) in enumerate(rows):
        filled = sum(bool(row[i].strip()) for i in used)
        has_index = used[0] == 0 and not row[0].strip()  # pandas leaves its index unnamed
        full = filled >= len(used) - has_index or (filled > 2 and 2 * filled > len(used))
        if full and not (_reads_as_title(row) and _starts_with_header(rows[position + 1 :], used)):
            return None if _is_data(row) else (line, row)
    return None


def _reads_as_title(row: list[str]) -> bool:
    """Whether it is a comment, repeats a name, has a number or a date, or is spaced as prose."""
    cells = [cell.strip() for cell in row if cell.strip()]
    has_number = any(re.search(r"(^|\s)\d[-\d./:]*(\s|$)|:(\s|$)", cell) for cell in cells)
    is_phrase = len(cells) == 1 and " " in cells[0]
    return cells[0].startswith("#") or len(set(cells)) < len(cells) or has_number or is_phrase


def _starts_with_header(numbered: list[_Row], used: list[int]) -> bool:
    """Whether the first row has only words, unlike those below, and tops a column of numbers."""
    rows = [[row[i].strip() for i in used] for _, row in numbered]
    if len(rows) < 2 or not all(re.search(r"[^\W\d]", cell) for cell in rows[0]):
        return False
    if any(cell.lower() in MISSING or _is_data([cell]) for cell in rows[0]):
        return False
    columns = list(zip(*rows, strict=True))
    if any(_form(top) in map(_form, below) for top, *below in columns):
        return False
    return any(all(cell and _is_data([cell]) for cell in below) for _, *below in columns)


def _form(cell: str) -> str:
    """Equal for values of one kind: files with one suffix, or names with other numbers."""
    suffix = re.search(r"\.[A-Za-z]\w{1,4}$", cell)
    return suffix[0] if suffix else re.sub(r"\d+", "0", cell)


def _check_no_rival(header: _Row, rows: list[_Row], path: str) -> None:
    """Raise if the row below the header, or a row that is skipped above it, could be the header."""
    line, names = header
    even = [each for each in rows if len(each[1]) == len(names) and each[0] >= line]
    used = _used_columns(even)
    rival = even[1][0] if _starts_with_header(even[1:], used) else None
    columns = [[row[i].strip() for _, row in even] for i in used]
    if any(top and _form(top) in map(_form, below) for top, *below in columns):
        # It resembles its rows. R leaves one name out, and some programs add a delimiter to rows.
        above = [(at, sum(bool(cell.strip()) for cell in row)) for at, row in rows if at < line]
        if above and above[-1][1] >= max(len(used) - 1, 2):
            rival = above[-1][0]
    if rival is not None:
        raise ValueError(
            f"line {min(line, rival)} or line {max(line, rival)} of {path} could be its header: "
            "say which with gl.table(path, header=). It needs a name for each cell of a row"
        )


def _is_data(row: list[str]) -> bool:
    """Columns may be called "0" and "1", but not every one, and none by a fraction."""
    cells = [cell.strip() for cell in row if cell.strip()]
    numeric = [re.fullmatch(r"[-+\d.,;\t|]+", cell) is not None for cell in cells]
    return all(numeric) or any(re.fullmatch(r"-?\d+[.,]\d+", cell) for cell in cells)
