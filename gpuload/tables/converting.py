"""Make a `Column` of what NumPy, pandas or Arrow holds, or of text that may spell numbers."""

import numbers
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.tables.arrow import pa, pc
from gpuload.tables.column import Column

MISSING_WORDS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"]
# What a spreadsheet shows where a formula has failed, such as "#DIV/0!", "#WERT!" or "Err:502".
_FORMULA_ERROR = r"#[\p{Lu}¡¿][\p{Lu}\d/_]+[!?]|#N/?[VDB]|Err:\d{3}"
_ASCII_OR_FULL_WIDTH = r"[ -~−\x{ff01}-\x{ff5e}]*"
_SPACES = r" \x{a0}\x{202f}'’"  # and apostrophes, which may stand between thousands
_TRUTH_VALUE = r"(?i)true|false"
_NEVER_A_NUMBER = rf"[+-]?0\d.*|.*[^-+−\d.,eE{_SPACES}iInNfF].*"  # "007", or a letter


class Cells(NamedTuple):
    """A column of a CSV file, still as text."""

    text: Any  # an Arrow array
    files: np.ndarray  # each row's file. All that have semicolons count as one, numbered -1
    decimal: str | None = None  # the decimal mark, if the user stated it

    def take(self, rows: np.ndarray) -> "Cells":
        return Cells(self.text.take(rows), self.files[rows], self.decimal)


class NotNumberError(ValueError):
    """Its arguments are a row, and what is wrong with the cell there."""


class DoubtfulMarkError(NotNumberError):
    """The cell is a number, but it could be either of two."""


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


def as_written(cells: Cells) -> Column:
    text = pc.utf8_trim_whitespace(cells.text)
    return _from_arrow(pc.if_else(pc.equal(text, ""), pa.scalar(None, text.type), text))


def _infer(cells: Cells) -> Column:
    """Numbers or truth values if every cell is one; else text."""
    # A column of text mostly shows itself at once, which saves going through all of it.
    head = _with_nulls(cells.text[:1000])
    if _any(head, _NEVER_A_NUMBER) and not _is_truth_values(head):
        return as_written(cells)
    text = _with_nulls(cells.text)
    if _is_truth_values(text):
        return _from_arrow(pc.equal(pc.utf8_lower(text), "true"))
    if _is_text(text):
        return as_written(cells)
    try:
        return _from_arrow(parse_numbers(cells))
    except DoubtfulMarkError:
        raise
    except (ValueError, pa.ArrowException):
        return as_written(cells)


def _is_truth_values(text: Any) -> bool:
    return _all(text, _TRUTH_VALUE) and text.null_count < len(text)


def _is_text(text: Any) -> bool:
    """A column all like "1E3" holds IDs. One with no values counts as text too."""
    return not _is_truth_values(text) and (_all(text, r"\d+E\d+") or _any(text, _NEVER_A_NUMBER))


def _with_nulls(text: Any) -> Any:
    """Trim the cells, narrow full-width digits, and make null what spells a missing value."""
    text = pc.utf8_trim_whitespace(text)
    if not pc.all(pc.string_is_ascii(text)).as_py():
        # NFKC of any other cell would make 102 of "10²".
        narrowed = pc.utf8_normalize(text, "NFKC")
        text = pc.if_else(_matches(text, _ASCII_OR_FULL_WIDTH), narrowed, text)
    missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING_WORDS, text.type))
    missing = pc.or_(missing, _matches(text, _FORMULA_ERROR))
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
        text = _with_decimal_points(pc.replace_substring(text, "−", "-"), cells)
        if not _all(text, r"[+-]?\d+(\.0*)?"):
            return text.cast(pa.float64())
        text = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
    try:
        return text.cast(pa.int64())
    except pa.ArrowInvalid:
        row = pc.index(_matches(text, r"-?\d{19,}"), True).as_py()
        raise NotNumberError(row, "is too large a number") from None


def _fits(text: Any, mark: str) -> np.ndarray:
    """Whether each cell is missing, or is a number with this decimal mark."""
    thousands = rf"[{'.' if mark == ',' else ','}{_SPACES}]"
    integer = rf"\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+"
    number = rf"[+-]?((({integer})([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?|(?i:inf))"
    return np.asarray(_matches(text, number).fill_null(True))


def words_and_numbers(text: Any) -> tuple[np.ndarray, np.ndarray]:
    """Whether each cell is a word, and whether it is a number. A missing value is neither."""
    text = pc.replace_substring(_with_nulls(text), "−", "-")
    fits = _fits(text, ".") | _fits(text, ",")
    return ~fits, fits & np.asarray(text.is_valid())


def _with_decimal_points(text: Any, cells: Cells) -> Any:
    """Rewrite numbers with a decimal point, and with no thousands marks.

    A file's mark is the stated one, or the only one that fits a cell of this column. Failing that,
    it is a comma between semicolons and a point elsewhere, and a cell with the other is doubtful.
    """
    files, fits_point, fits_comma = cells.files, _fits(text, "."), _fits(text, ",")
    has_comma, doubtful = np.full(len(files), cells.decimal == ","), np.zeros(len(files), bool)
    if cells.decimal is None:
        settled = np.isin(files, files[fits_point != fits_comma])
        has_comma = np.where(settled, ~np.isin(files, files[fits_point & ~fits_comma]), files < 0)
        other_mark = pc.if_else(has_comma, _matches(text, r".*\..*"), _matches(text, ".*,.*"))
        doubtful = ~settled & np.asarray(other_mark.fill_null(False))
    if (misfits := np.flatnonzero(~np.where(has_comma, fits_comma, fits_point))).size:
        raise NotNumberError(misfits[0], "is not a number like the others")
    if doubtful.any():
        fault = (
            "may hold a decimal mark or a thousands mark: pass gl.table(decimal='.' or ','), or "
            "name the column in text="
        )
        raise DoubtfulMarkError(doubtful.argmax(), fault)
    from_commas = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    return pc.replace_substring_regex(pc.if_else(has_comma, from_commas, text), f"[,{_SPACES}]", "")
