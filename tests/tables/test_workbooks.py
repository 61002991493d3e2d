"""Workbooks, written as the Office Open XML standard describes them."""

import zipfile

import numpy as np
import pytest

import gpuload as gl

SCHEMAS = "http://schemas.openxmlformats.org"
SPREADSHEET = f"{SCHEMAS}/spreadsheetml/2006/main"
RELATIONS = f"{SCHEMAS}/officeDocument/2006/relationships"


def cell_xml(place, value):
    if isinstance(value, bool):
        return f'<c r="{place}" t="b"><v>{value:d}</v></c>'
    if value == "#DIV/0!":
        return f'<c r="{place}" t="e"><f>1/0</f><v>{value}</v></c>'
    if isinstance(value, str):
        return f'<c r="{place}" t="inlineStr"><is><t>{value}</t></is></c>'
    return "" if value is None else f'<c r="{place}"><v>{value}</v></c>'


def sheet_xml(rows):
    xml = ""
    for line, row in enumerate(rows, 1):
        cells = [cell_xml(f"{'ABCDEFG'[i]}{line}", value) for i, value in enumerate(row)]
        xml += f'<row r="{line}">{"".join(cells)}</row>'
    return f'<worksheet xmlns="{SPREADSHEET}"><sheetData>{xml}</sheetData></worksheet>'


def relations_xml(kind, targets):
    links = [f'<Relationship Id="{t}" Type="{RELATIONS}/{kind}" Target="{t}"/>' for t in targets]
    namespace = f"{SCHEMAS}/package/2006/relationships"
    return f'<Relationships xmlns="{namespace}">{"".join(links)}</Relationships>'


def save(path, **sheets):
    parts = {name: f"worksheets/{name}.xml" for name in sheets}
    listed = [
        f'<sheet name="{n}" sheetId="{i}" r:id="{parts[n]}"/>' for i, n in enumerate(parts, 1)
    ]
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("_rels/.rels", relations_xml("officeDocument", ["xl/workbook.xml"]))
        book.writestr("xl/_rels/workbook.xml.rels", relations_xml("worksheet", parts.values()))
        book.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns="{SPREADSHEET}" xmlns:r="{RELATIONS}">'
            f"<sheets>{''.join(listed)}</sheets></workbook>",
        )
        for name, rows in sheets.items():
            book.writestr(f"xl/{parts[name]}", sheet_xml(rows))
    return path


def test_cells_keep_their_values(tmp_path):
    rows = [
        [],
        [None, "Cohort of May"],
        [None, "slide", "block", "grade", "ratio", "used", "age"],
        [None, "007", "1.10", 1, 1.234, True, "61"],
        [],
        [None, "012", "1.1", 3, "#DIV/0!", False, "58"],
    ]
    table = gl.table(save(tmp_path / "t.xlsx", Cohort=rows))
    assert {name: table[name].tolist() for name in table.names if name != "ratio"} == {
        "slide": ["007", "012"],
        "block": ["1.10", "1.1"],
        "grade": [1, 3],
        "used": [True, False],
        "age": [61, 58],
    }
    assert table["grade"].dtype == np.int64
    np.testing.assert_array_equal(table["ratio"], [1.234, np.nan])
    with pytest.raises(ValueError, match="line 6"):
        table.numbers("ratio")


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = save(tmp_path / "t.xlsx", Empty=[], Train=[["x"], [1]], Test=[["x"], [2]])
    for name in (None, 1, "Valid"):
        with pytest.raises(ValueError, match=r"\['Empty', 'Train', 'Test'\].*name"):
            gl.table(path, name)
    assert gl.table(path, "Test")["x"].tolist() == [2]
    assert gl.table(save(path, Empty=[], Train=[["x"], [1]]))["x"].tolist() == [1]
    with pytest.raises(ValueError, match="is empty"):
        gl.table(save(path, Empty=[]))


def test_units_and_totals_are_refused_as_in_csv(tmp_path):
    rows = [["cell", "area"], [None, "um2"], ["a", 1], ["b", 2], ["c", 4], ["Total", 7]]
    path = save(tmp_path / "t.xlsx", Cells=rows)
    with pytest.raises(ValueError, match=r"line 2.*skip_rows="):
        gl.table(path)
    assert gl.table(path, skip_rows=[0, -1])["area"].tolist() == [1, 2, 4]
    assert gl.table(path, header=2, skip_rows=-1)["um2"].tolist() == [1, 2, 4]
