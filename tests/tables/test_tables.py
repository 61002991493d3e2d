"""Every form of one table gives the same samples, or a message that names the cause."""

import gzip
import sqlite3
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpuload as gl

COLUMNS = {
    "ID": ["007", "012", "007"],
    "x": [12, 1030, 7],
    "area": [0.5, 1234.25, -3.0],
    "label": ["tumeur é", "NA", None],
}
PLAIN = "ID,x,area,label\n007,12,0.5,tumeur é\n012,1030,1234.25,NA\n007,7,-3.0,\n"
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
SPELLINGS = {
    "plain": PLAIN.encode(),
    "BOM and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "accents apart": PLAIN.replace("é", "e\u0301").encode(),
    "Windows": PLAIN.encode("cp1252"),
    "decimal commas": GERMAN.encode(),
    "thousands": GERMAN.replace("1234", "1.234").encode(),
    "sep line": f"sep=;\n{GERMAN}".encode(),
    "letter case and spaces": PLAIN.replace("x,area", "X , Area").replace(",", ", ").encode(),
    "empty rows": f"\n{PLAIN}".replace("é\n", "é\n\n,,,\n  \n").encode() + b",,,\n",
    "title": f"Patches, May\n\n{PLAIN}".encode(),
    "full title": f"Run 5, plate A, May, final\n{PLAIN}".encode(),
    "commented header": f"#{PLAIN}".encode(),
    "padded title": f"Patches;;;\n;;;\n{GERMAN}".encode(),
    "two padded titles": f"Patches;;;\nExported;May;;\n{GERMAN}".encode(),
    "comments": f"# made by a, b, c, d\n{PLAIN}# the end\n".encode(),
    "12.0": PLAIN.replace(",12,", ",12.0,").encode(),
    "full-width digits": PLAIN.replace("1030,1234.25", "１０３０,１２３４．２５").encode(),
    "unnamed index": pd.DataFrame(COLUMNS).to_csv().encode(),
    "trailing commas": PLAIN.replace("\n", ",\n").encode(),
    "quoted": pd.DataFrame(COLUMNS).to_csv(index=False, quoting=1).encode(),
}


def assert_columns(where, *name):
    table = gl.table(where, *name)
    assert {name: table[name].tolist() for name in COLUMNS} == COLUMNS
    assert table["x"].dtype == np.int64


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_csv_as_people_save_it(tmp_path, spelling):
    (tmp_path / "t.csv").write_bytes(SPELLINGS[spelling])
    assert_columns(tmp_path / "t.csv")


def test_frames_and_files(tmp_path):
    frame = pd.DataFrame(COLUMNS)
    frame.set_index(np.array([5, 3, 9])).to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(PLAIN.encode()))
    with sqlite3.connect(tmp_path / "t é.db") as base:
        frame.to_sql("224", base)
        frame[:1].to_sql("512", base)
    for where in (
        COLUMNS,
        frame,
        frame.set_index("ID"),
        frame.astype({"label": "category", "x": "Int64"}),
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS).with_columns(pl.col("ID").cast(pl.Categorical)),
        pa.table(COLUMNS),
        tmp_path / "t.parquet",
        tmp_path / "t.csv.gz",
    ):
        assert_columns(where)
    assert_columns(tmp_path / "t é.db", 224)
    with pytest.raises(ValueError, match=r"\['224', '512'\]"):
        gl.table(tmp_path / "t é.db")


def test_dicts_and_pandas_need_no_arrow(tmp_path, monkeypatch):
    frame = pd.DataFrame(COLUMNS, dtype=object).astype({"x": int, "area": float})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert_columns(COLUMNS)
    assert_columns(frame)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        gl.table(tmp_path / "t.csv")


def test_a_template_joins_files_and_names_them(tmp_path):
    for fov, text in {"A/1/0": "t,x\n0,1\n1,2\n", "B/2/10": "x;t\n\n3,5;7\n;8\n"}.items():
        (tmp_path / fov).mkdir(parents=True)
        (tmp_path / fov / "tracks.csv").write_text(text)
    table = gl.table(tmp_path / "{image}/*.csv")
    assert table["image"].tolist() == ["A/1/0", "A/1/0", "B/2/10", "B/2/10"]
    assert table.filter(t=[1, 7]).numbers("x").tolist() == [2, 3.5]
    with pytest.raises(ValueError, match=r"row 1 \(line 4\) of .*B/2/10/tracks.csv has no number"):
        table.numbers("x")


def test_filters_keep_the_rows_numbers():
    table = gl.table(COLUMNS)
    assert table.filter(table["x"] > 7).filter(ID="012").rows.tolist() == [1]
    assert table.filter(lambda t: t["label"] != "NA", x=[7, 1030]).rows.tolist() == [2]
    assert table.filter(x="12").rows.tolist() == [0]
    with pytest.raises(ValueError, match=r"no row has ID='7'.*007"):
        table.filter(ID="7")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y,z\n1,2\n", r"no column 'x'.*\['y', 'z'\]"),
        ("x,y\n1,2\n\nfive,3\n", r"row 1 \(line 4\).*x='five'"),
        ("x;y\n1.234;2\n", r"line 2.*decimal mark or a thousands mark"),
        ('x,y\n"1,234",2\n', "decimal="),
        ("x,y\n1,2\n3,4\n5,6,7\n", "line 4 .* 3 cells"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "semicolons"),
        ("1,2\n3,4\n", "no header"),
        ("x,y,x\n1,2,3\n", "more than one column named 'x'"),
        ("", "is empty"),
        ("PK\3\4", "cannot be read as a workbook"),
        ("\0\1", "not a CSV"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        gl.table(tmp_path / "t.csv").numbers("x")


def test_windows_encoding_is_recognized_far_into_a_file(tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y\n" + "1,plain\n" * 150_000 + "2,café", "cp1252")
    assert gl.table(path).filter(y="café").rows.tolist() == [150_000]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["×", "€5", "½", "±3°C", "Größe"])
def test_a_short_file_with_symbols_is_not_taken_for_another_encoding(tmp_path, word, encoding):
    (path := tmp_path / "t.csv").write_text(f"{word},n\n{word},1\n", encoding)
    assert gl.table(path)[word].tolist() == [word]


def test_between_semicolons_a_comma_is_the_decimal_mark(tmp_path):
    (path := tmp_path / "t.csv").write_text("x;y;z\n1,234;1.234;1.234\n5;0.5;5\n")
    with pytest.raises(ValueError, match=r"line 2.*z='1.234'.*decimal=.*text="):
        gl.table(path)["z"]
    table = gl.table(path, text="z")
    assert [table[name].tolist() for name in "xyz"] == [[1.234, 5], [1.234, 0.5], ["1.234", "5"]]


@pytest.mark.parametrize("text", ["x,y", "x,y\n"])
def test_a_header_alone_is_an_empty_table(tmp_path, text):
    (path := tmp_path / "t.csv").write_text(text)
    assert (gl.table(path).names, len(gl.table(path))) == (["x", "y"], 0)


def test_doubt_is_settled_by_options(tmp_path):
    (path := tmp_path / "t.csv").write_text("x;name;flag\n1.234;1.10;TRUE\n5;1.1;false\n")
    assert gl.table(path, decimal=".")["x"].tolist() == [1.234, 5]
    assert gl.table(path, decimal=",")["x"].tolist() == [1234, 5]
    assert gl.table(path, decimal=".", text="name")["name"].tolist() == ["1.10", "1.1"]
    assert gl.table(path, decimal=".")["flag"].tolist() == [True, False]


def test_rows_do_not_become_python_objects(tmp_path):
    count = 200_000
    names = pa.array(np.arange(count)).cast(pa.string())
    frame = pl.DataFrame({"y": np.arange(count) % 9, "x": 1.5, "name": names})
    frame.with_columns("cell " + pl.col("name")).write_csv(tmp_path / "t.csv")
    gl.table(COLUMNS), gl.patches(np.zeros((9, 9)), (1, 1), gl.corners({"y": [0], "x": [0]}))
    before = sys.getallocatedblocks()
    source = gl.patches(np.zeros((9, 9)), (1, 1), gl.corners(tmp_path / "t.csv"))
    assert source[count - 1]["literal"] == f"cell {count - 1}"
    assert sys.getallocatedblocks() - before < count / 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('x,note\n1,ok\n3,"big one\n5,ok\n7,ok\n', "quote in line 3"),
        ('x,note\n1,"a\nb"\n3,"big\n5,ok\n7,"small\n', "quote in line 4"),
        ('x,note,y\n1,"big,2\n3,ok,4\n5,"small,6\n', "line 2"),
        ("x,,y\n1,check,2\n3,,4\n", "line 2 has numbers .* header="),
        ('x,note\n1,"a\nb"\n2,c\n3,d,e\n', "line 5 .* 3 cells"),
        ('x,note\n1,ok\n3,"\n5,"\n', "line 3 .* look like rows.* text='note'"),
        ('x,note,y\n1,"big,2\n\nNA,ok,4\n5,3",6\n', "line 2 .* look like rows"),
        ('file;x\n"a.tif;1\nb.tif";2\n', "line 2 .* look like rows"),
        ('x,note\n1,ok\n3,"last', "quote in line 3"),
        ('"kind","file"\n"1","a","p.tif"\n"2","b","q.tif"\n"3","b","r.tif"\n', "header="),
        ("kind,file\na,p.tif,\nb,q.tif,\nc,r.tif,\n", "line 1 or line 2"),
    ],
)
def test_no_row_is_lost_silently(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        gl.table(tmp_path / "t.csv")


def test_the_header_is_the_first_row_or_the_one_that_is_named(tmp_path):
    (path := tmp_path / "t.csv").write_text("image,grade\na.tif,unknown\nb.tif,1\nc.tif,2\n")
    assert gl.table(path, text="grade")["grade"].tolist() == ["unknown", "1", "2"]
    path.write_text("name,x\nsample,pixels\na,1\nb,2\n")
    assert gl.table(path, skip_rows=[])["name"].tolist() == ["sample", "a", "b"]
    assert gl.table(path, header=2)["pixels"].tolist() == [1, 2]


def test_long_cells_and_cells_over_several_lines(tmp_path):
    polygon = "1 2, " * 500_000 + "3"
    (path := tmp_path / "t.csv").write_text(f'x,shape\n1,"{polygon}"\n2,"a\n\nb"\n,c\n')
    assert gl.table(path)["shape"].tolist() == [polygon, "a\n\nb", "c"]
    with pytest.raises(ValueError, match="line 6"):
        gl.table(path).numbers("x")


@pytest.mark.parametrize("first", ["x;y\n1,5;2\n", "x\ty\n1,5\t2\n"])
def test_each_file_of_a_glob_keeps_its_decimal_mark(tmp_path, first):
    for name, text in {"1": first, "2": "x,y\n1.250,2\n", "3": first}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    assert gl.table(tmp_path / "*.csv")["x"].tolist() == [1.5, 1.25, 1.5]


def test_filter_does_not_guess_between_spellings_of_an_id(tmp_path):
    (path := tmp_path / "t.csv").write_text("ID,n,dose\n1.10,7,1.10\n1.1,8,1.1\n007,9,2\n")
    table = gl.table(path)
    for values in (
        {"ID": [1.1]},
        {"ID": [7, 3]},
        {"n": ["007", "8"]},
        {"dose": [1.1]},
        {"dose": 1.1},
    ):
        with pytest.raises(ValueError, match=r"could mean .* text="):
            table.filter(**values)
    assert table.filter(table["dose"] == 1.1).rows.tolist() == [0, 1]
    assert table.filter(ID=["1.10"]).rows.tolist() == table.filter(dose="1.10").rows.tolist() == [0]


def test_cells_of_several_lines_may_hold_the_delimiter(tmp_path):
    (path := tmp_path / "t.csv").write_text('x,note\n1,"Main St\nSalem, MA"\n2,"a, b\nc"\n')
    assert gl.table(path)["note"].tolist() == ["Main St\nSalem, MA", "a, b\nc"]
    path.write_text('x,note\n1,"sizes\n2,3"\n')
    assert gl.table(path, text="Note")["note"].tolist() == ["sizes\n2,3"]


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#NAME?", "#N/A", "#¡NUM!", "Err:502"])
def test_a_failed_formula_is_a_missing_number(tmp_path, error):
    (path := tmp_path / "t.csv").write_text(f"ratio,note\n{error},{error}\n0.5,ok\n", "utf-8")
    np.testing.assert_array_equal(gl.table(path)["ratio"], [np.nan, 0.5])
    assert gl.table(path)["note"].tolist() == [error, "ok"]


def test_text_keeps_its_width_and_its_superscripts(tmp_path):
    (path := tmp_path / "t.csv").write_text("ID,dose\n００７,10²\n１２,10³\n", "utf-8")
    assert gl.table(path)["ID"].tolist() == ["００７", "１２"]
    assert gl.table(path)["dose"].tolist() == ["10²", "10³"]


def test_numbers_may_begin_far_into_a_column(tmp_path):
    (path := tmp_path / "t.csv").write_text("name,x\n" + "a,\n" * 2000 + "b,2.5\n")
    assert gl.table(path)["x"][-1] == 2.5
