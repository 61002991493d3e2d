"""One sheet of a spreadsheet, which calamine reads. Its cells then go the way of a CSV file's."""

import re
import unicodedata
from typing import Any

import numpy as np

from gpuload.common.optional import require
from gpuload.tables.arrow import pa
from gpuload.tables.delimited import Sheet, named_and_filled
from gpuload.tables.header import HEAD_ROWS, Row, below_titles

SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # of .xlsx and .ods, and of .xls


def read_workbook(path: str, name: str | int | None, header_line: int | None) -> Sheet:
    cells = _cells_of_sheet(path, name)
    texts = [[_as_text(cell) for cell in row] for row in cells]
    rows = [Row(line, row) for line, row in enumerate(texts, 1) if line >= (header_line or 1)]
    if not (head := [row for row in rows[:HEAD_ROWS] if row.filled]):
        raise ValueError(f"{path} is empty from line {header_line or 1} on")
    header = head[0] if header_line else below_titles(head, head, path)
    columns = [
        pa.array([row[i] for row in texts[header.line :]], pa.string())
        for i in range(len(header.cells))
    ]
    lines = np.arange(header.line, len(texts)) + 1
    body = cells[header.line :]
    text_columns = [
        title for title, *column in zip(header.names, *body, strict=True) if _is_text(column)
    ]
    table = pa.table(columns, header.names)
    return Sheet(*named_and_filled(table, lines), text_columns=tuple(filter(None, text_columns)))


def _cells_of_sheet(path: str, name: str | int | None) -> list[list[Any]]:
    """Without a name, only one sheet may have cells."""
    calamine = require("python_calamine", "read workbooks", "python-calamine")
    try:
        with open(path, "rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        known = book.sheet_names
        wanted = [each for each in known if name is None or each == str(name)]
        sheets = [book.get_sheet_by_name(each, load_merged_cells=False) for each in wanted]
    except calamine.CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
    sheets = [sheet for sheet in sheets if sheet.height]
    if not wanted or len(sheets) > 1:
        raise ValueError(f"{path} holds the sheets {known}: choose with gl.table(path, name)")
    return sheets[0].to_python(skip_empty_area=False) if sheets else []


def _as_text(cell: Any) -> str:
    """A workbook stores 12 as 12.0."""
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    return unicodedata.normalize("NFC", str(cell))


def _is_text(column: list[Any]) -> bool:
    """Numbers are often stored as text by accident. But "1.10" would not survive as a number."""
    if not all(isinstance(cell, str) for cell in column):
        return False
    return any(re.fullmatch(r"\d+\.\d*0", cell) for cell in column)
