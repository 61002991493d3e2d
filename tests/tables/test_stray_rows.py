"""A row of units or of totals never becomes a sample unasked."""

import pytest

import gpuload as gl

HEADER = "name,area,mass\n"
SAMPLES = "a,10,0.1\nb,20,0.2\nc,35,0.4\n"


@pytest.mark.parametrize(
    ("above", "below", "message", "skipped"),
    [
        (",um2,pg\n", "", r"line 2.*'um2'.*skip_rows=\[0\].*text='area'", [0]),
        ("", "Total,65,0.7\n", r"line 5.*sums.*skip_rows=\[-1\]", -1),
        ("", "\n,65,0.233\n", r"line 6.*sums", [-1]),
        ("", ",Summe,0.7\n", r"line 5.*'Summe'.*skip_rows=\[-1\]", [-1]),
        ("-,[px],-\n", "all,65,0.7\n", r"line 2", [0, -1]),
    ],
)
def test_it_is_refused_until_it_is_skipped(tmp_path, above, below, message, skipped):
    for name in "12":
        (tmp_path / f"{name}.csv").write_text(HEADER + above + SAMPLES + below)
    for where, files in [("1.csv", 1), ("*.csv", 2)]:
        with pytest.raises(ValueError, match=message):
            gl.table(tmp_path / where)
        table = gl.table(tmp_path / where, skip_rows=skipped)
        assert table["area"].tolist() == [10, 20, 35] * files
        assert table["mass"].tolist() == [0.1, 0.2, 0.4] * files
    assert len(gl.table(tmp_path / "1.csv", skip_rows=[])) == 3 + bool(above) + bool(below)


def test_totals_are_found_in_one_file_of_a_glob(tmp_path):
    for name, below in {"1": "", "2": "Total,65,0.7\n", "3": ""}.items():
        (tmp_path / f"{name}.csv").write_text(HEADER + SAMPLES + below)
    with pytest.raises(ValueError, match=r"line 5\) of .*2.csv"):
        gl.table(tmp_path / "*.csv")


@pytest.mark.parametrize(
    "cells", ["1 X 2 Y", "10 20 30", "0 0 0 0", "1 0 0 1", "1 -1 1 1", "NA 1 2", "X 1 Y", "Total"]
)
def test_ordinary_columns_need_no_argument(tmp_path, cells):
    rows = [f"a,{cell}\n" for cell in cells.split()]
    (path := tmp_path / "t.csv").write_text("name,value\n" + "".join(rows))
    assert len(gl.table(path)) == len(rows)


def test_skip_rows_is_never_ignored(tmp_path):
    (path := tmp_path / "t.csv").write_text(HEADER + SAMPLES)
    with pytest.raises(ValueError, match="has 3 rows"):
        gl.table(path, skip_rows=[3])
    for where, skipped in [({"x": [1, 2]}, 0), (gl.table(path), 0), (path, "last")]:
        with pytest.raises(TypeError, match="skip_rows="):
            gl.table(where, skip_rows=skipped)
