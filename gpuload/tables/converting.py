"""Make a `Column` of what NumPy, pandas or Arrow holds, or of text that may spell numbers."""

import numbers
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.tables.arrow import pa, pc
from gpuload.tables.column import Column

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"]
_MARKS = {".": r"\.", ",": ","}  # each decimal mark, and its regular expression
_TRUTH_VALUE = r"(?i)true|false"
_NEVER_A_NUMBER = r"[+-]?0\d.*|.*[^-+−\d.,eE \x{a0}\x{202f}'’iInNfF].*"  # "007", or a letter


class Cells(NamedTuple):
    """A column of a CSV file, still as text."""

    text: Any  # an Arrow array
    plain_point: bool = True  # nothing suggests that "1.234" might mean 1234
    decimal: str | None = None  # the decimal mark, if the user stated it
    files: np.ndarray | None = None  # each row's, if several; all with semicolons count as -1

    def take(self, rows: np.ndarray) -> "Cells":
        files = None if self.files is None else self.files[rows]
        return self._replace(text=self.text.take(rows), files=files)


class NotNumberError(ValueError):
    """Its arguments are a row, and what is wrong with the cell there."""


def convert(raw: Any) -> Column:
    if isinstance(raw, Cells):
        return _infer(raw)
    if type(raw).__module__.startswith("pyarrow"):
        return _from_arrow(raw)
    if isinstance(raw, torch.Tensor):
        raw = raw.detach().cpu().numpy()
    is_pandas = hasattr(raw, "isna")
    if is_pandas and not (isinstance(raw.dtype, np.dtype) and raw.dtype.kind in "biuf"):
        try:
            return _from_arrow(pa.array(raw, from_pandas=True))
        except (ImportError, TypeError, ValueError):  # pandas allows mixed types
            raw = raw.to_numpy(object, na_value=None)
    # Beside text, NumPy would make text of a list's None and NaN too.
    has_text = isinstance(raw, list | tuple) and any(isinstance(item, str) for item in raw)
    values = np.asarray(raw, object if has_text else None)
    if values.dtype.kind in "biuf":
        return Column(values.astype(values.dtype.newbyteorder("="), copy=False))
    if values.dtype.kind != "O":
        labels, codes = np.unique(values.astype(str), return_inverse=True)
        return Column(codes, labels)
    items = [None if item is None or item != item else item for item in values.tolist()]
    if all(item is None or isinstance(item, numbers.Real) for item in items):
        return Column(np.array([np.nan if item is None else item for item in items]))
    return Column.of_objects([item if item is None else str(item) for item in items])


def _from_arrow(array: Any) -> Column:
    types = pa.types
    if types.is_dictionary(array.type):
        chunks = getattr(array, "chunks", [array])
        decoded = [_large_text(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        array = pa.chunked_array(decoded, _large_text(pa.array([], array.type.value_type)).type)
    array = _large_text(array)
    # In NumPy only floats can be missing. Integers that float64 would round become text.
    nullable_bool = types.is_boolean(array.type) and array.null_count
    if types.is_integer(array.type) and array.null_count:
        largest = pc.max(pc.abs(array)).as_py() or 0
        array = array.cast(pa.float64() if largest < 2**53 else pa.large_string())
    elif nullable_bool or types.is_decimal(array.type) or types.is_null(array.type):
        array = array.cast(pa.float64())
    if any(test(array.type) for test in (types.is_integer, types.is_floating, types.is_boolean)):
        return Column(array.to_numpy(zero_copy_only=False))
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if types.is_nested(array.type):
        return Column(np.arange(len(array)), array)
    encoded = array.dictionary_encode(null_encoding="encode")
    blank = pc.index(encoded.dictionary.is_null(), True).as_py()
    return Column(encoded.indices.to_numpy(), encoded.dictionary, blank)


def _large_text(array: Any) -> Any:
    """Cast text to `large_string`, the one type that every Arrow function takes."""
    is_text = pa.types.is_string(array.type) or pa.types.is_string_view(array.type)
    return array.cast(pa.large_string()) if is_text else array


def _with_joined_accents(text: Any) -> Any:
    """An accent has two encodings. Before version 26, Arrow's own "NFC" gives the split one."""
    accented = pc.unique(text.filter(pc.invert(pc.string_is_ascii(text))))
    if not len(accented):
        return text
    joined = [unicodedata.normalize("NFC", each) for each in accented.to_pylist()]
    return pc.coalesce(pa.array(joined, text.type).take(pc.index_in(text, accented)), text)


def as_written(cells: Cells) -> Column:
    text = _with_joined_accents(pc.utf8_trim_whitespace(cells.text))
    return _from_arrow(pc.if_else(pc.equal(text, ""), pa.scalar(None, text.type), text))


def _infer(cells: Cells) -> Column:
    """Numbers or truth values if every cell is one; else text."""
    # A column of text mostly shows itself at once, which saves going through all of it.
    if _is_text(_with_nulls(cells.text[:1000])):
        return as_written(cells)
    text = _with_nulls(cells.text)
    if _is_truth_values(text):
        return _from_arrow(pc.equal(pc.utf8_lower(text), "true"))
    if _is_text(text):
        return as_written(cells)
    try:
        return _from_arrow(parse_numbers(cells))
    except (ValueError, pa.ArrowException):
        return as_written(cells)


def _is_truth_values(text: Any) -> bool:
    return _all(text, _TRUTH_VALUE) and text.null_count < len(text)


def _is_text(text: Any) -> bool:
    """A column all like "1E3" holds IDs. One with no values counts as text too."""
    return not _is_truth_values(text) and (_all(text, r"\d+E\d+") or _any(text, _NEVER_A_NUMBER))


def _with_nulls(text: Any) -> Any:
    """Trim the cells, and make null those that spell a missing value."""
    text = pc.utf8_trim_whitespace(text)
    missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING, text.type))
    return pc.if_else(missing, pa.scalar(None, text.type), text)


def _matches(text: Any, pattern: str) -> Any:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def _all(text: Any, pattern: str) -> bool:
    return pc.all(_matches(text, pattern), min_count=0).as_py()


def _any(text: Any, pattern: str) -> bool:
    return pc.any(_matches(text, pattern), min_count=0).as_py()


def parse_numbers(cells: Cells) -> Any:
    """An Arrow array of int64 if all are integers, as "12.0" is, and else of float64."""
    text = _with_nulls(cells.text)
    if not _all(text, r"-?\d+"):
        text = _normalize_by_file(pc.replace_substring(text, "−", "-"), cells)
        if not _all(text, r"[+-]?\d+(\.0*)?"):
            return text.cast(pa.float64())
        text = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
    try:
        return text.cast(pa.int64())
    except pa.ArrowInvalid:
        row = pc.index(_matches(text, r"-?\d{19,}"), True).as_py()
        raise NotNumberError(row, "is too large a number") from None


def _normalize_by_file(text: Any, cells: Cells) -> Any:
    """A comma in one file says nothing about a point in a file that was saved in another way."""
    if cells.files is None or cells.decimal:
        return _normalize_marks(text, cells)
    has_comma = np.asarray(pc.match_substring(text, ",").fill_null(False))
    kinds = np.where(cells.files < 0, -1, np.isin(cells.files, cells.files[has_comma]))
    parts: list[Any] = []
    for kind in np.unique(kinds).tolist():
        rows = np.flatnonzero(kinds == kind)
        try:
            part = _normalize_marks(text.take(rows), cells._replace(plain_point=kind >= 0))
        except NotNumberError as error:
            raise NotNumberError(rows[error.args[0]], error.args[1]) from None
        parts += getattr(part, "chunks", [part])
    return pa.chunked_array(parts, text.type).take(kinds.argsort(kind="stable").argsort())


def _normalize_marks(text: Any, cells: Cells) -> Any:
    """Rewrite numbers with a decimal point, and with no thousands marks."""
    fitting = {}  # each decimal mark that fits every cell, and the thousands marks that go with it
    first_misfits = []
    for mark in [cells.decimal] if cells.decimal else _MARKS:
        point, other = _MARKS[mark], _MARKS["," if mark == "." else "."]
        thousands = rf"[{other} \x{{a0}}\x{{202f}}'’]"
        integer = rf"\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+"
        number = rf"[+-]?((({integer})({point}\d*)?|{point}\d+)([eE][+-]?\d+)?|(?i:inf))"
        first_misfits.append(pc.index(_matches(text, number), False).as_py())
        if first_misfits[-1] < 0:
            fitting[mark] = thousands
            if mark == "." and cells.plain_point and not _any(text, ".*,.*"):
                break
    if not fitting:
        raise NotNumberError(max(first_misfits), "is not a number like the others")
    if len(fitting) == 2 and (row := pc.index(_matches(text, ".*[.,].*"), True).as_py()) >= 0:
        raise NotNumberError(
            row, "may hold a decimal mark or a thousands mark: pass gl.table(decimal='.' or ',')"
        )
    mark, thousands = next(iter(fitting.items()))
    return pc.replace_substring(pc.replace_substring_regex(text, thousands, ""), mark, ".")
