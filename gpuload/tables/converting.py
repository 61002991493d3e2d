"""Make a `Column` of what NumPy, pandas or Arrow holds, or of text that may spell numbers."""

import numbers
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.common.optional import require
from gpuload.tables.column import Column

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"]
_MARKS = {".": r"\.", ",": ","}


class Cells(NamedTuple):
    """A column of a CSV file."""

    text: Any  # an Arrow array
    plain_point: bool  # nothing suggests that "1.234" might mean 1234
    decimal: str | None  # as the user stated it


def arrow() -> tuple[Any, Any]:
    return require("pyarrow", "read tables"), require("pyarrow.compute", "read tables")


def convert(raw: Any) -> Column:
    if isinstance(raw, Cells):
        return _inferred(raw)
    if type(raw).__module__.startswith("pyarrow"):
        return _from_arrow(raw)
    if isinstance(raw, torch.Tensor):
        raw = raw.detach().cpu().numpy()
    if hasattr(raw, "isna") and not (isinstance(raw.dtype, np.dtype) and raw.dtype.kind in "biuf"):
        try:
            return _from_arrow(arrow()[0].array(raw, from_pandas=True))
        except (ImportError, TypeError, ValueError):  # pandas allows mixed types
            raw = raw.to_numpy(object, na_value=None)
    # NumPy would make text of a list's None and NaN.
    listed = isinstance(raw, list | tuple) and any(isinstance(item, str) for item in raw)
    values = np.asarray(raw, object if listed else None)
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
    pa, pc = arrow()
    kinds = pa.types
    if kinds.is_dictionary(array.type):
        array = pa.chunked_array(
            [
                _plain(chunk.dictionary).take(chunk.indices)
                for chunk in getattr(array, "chunks", [array])
            ],
            _plain(pa.array([], array.type.value_type)).type,
        )
    array = _plain(array)
    if kinds.is_integer(array.type) and array.null_count:
        largest = pc.max(pc.abs(array)).as_py() or 0
        array = array.cast(pa.float64() if largest < 2**53 else pa.large_string())
    elif (
        kinds.is_decimal(array.type)
        or kinds.is_null(array.type)
        or (kinds.is_boolean(array.type) and array.null_count)
    ):
        array = array.cast(pa.float64())
    if any(test(array.type) for test in (kinds.is_integer, kinds.is_floating, kinds.is_boolean)):
        return Column(array.to_numpy(zero_copy_only=False))
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if kinds.is_nested(array.type):
        return Column(np.arange(len(array)), array)
    coded = array.dictionary_encode(null_encoding="encode")
    blank = pc.index(coded.dictionary.is_null(), True).as_py()
    return Column(coded.indices.to_numpy(), coded.dictionary, blank)


def _plain(array: Any) -> Any:
    """Text in the one type that every function takes."""
    pa, _ = arrow()
    textual = pa.types.is_string(array.type) or pa.types.is_string_view(array.type)
    return array.cast(pa.large_string()) if textual else array


def as_written(cells: Cells) -> Column:
    pa, pc = arrow()
    text = pc.utf8_trim_whitespace(cells.text)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():  # an accent has two encodings
        text = pc.utf8_normalize(text, "NFC")
    return _from_arrow(pc.if_else(pc.equal(text, ""), pa.scalar(None, text.type), text))


def _inferred(cells: Cells) -> Column:
    """Numbers or truth values if every cell is one; else text. "007" and "1E3" are IDs."""
    pa, pc = arrow()
    head = Cells(cells.text[:1000], True, None)
    # A column of text mostly shows itself at once, which saves going through all of it.
    for part in (head, cells):
        text = _present(part.text)
        if _all(text, r"(?i)true|false") and text.null_count < len(text):
            if part is cells:
                return _from_arrow(pc.equal(pc.utf8_lower(text), "true"))
        elif _all(text, r"\d+E\d+") or _any(
            text, r"[+-]?0\d.*|.*[^-+−\d.,eE \x{a0}\x{202f}'’iInNfF].*"
        ):
            return as_written(cells)
    try:
        return (
            _from_arrow(parse_numbers(cells)) if text.null_count < len(text) else as_written(cells)
        )
    except (ValueError, pa.ArrowException):
        return as_written(cells)


def _present(text: Any) -> Any:
    pa, pc = arrow()
    text = pc.utf8_trim_whitespace(text)
    missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING, text.type))
    return pc.if_else(missing, pa.scalar(None, text.type), text)


def _matches(text: Any, pattern: str) -> Any:
    return arrow()[1].match_substring_regex(text, f"^(?:{pattern})$")


def _all(text: Any, pattern: str) -> bool:
    return arrow()[1].all(_matches(text, pattern), min_count=0).as_py()


def _any(text: Any, pattern: str) -> bool:
    return arrow()[1].any(_matches(text, pattern), min_count=0).as_py()


class NotNumberError(ValueError):
    """Its arguments are a row, and what is wrong with the cell there."""


def parse_numbers(cells: Cells) -> Any:
    """An Arrow array of int64 if all are whole, such as "12.0", and else of float64."""
    pa, pc = arrow()
    text = _present(cells.text)
    if not _all(text, r"-?\d+"):
        text = _with_points(pc.replace_substring(text, "−", "-"), cells)
        if not _all(text, r"[+-]?\d+(\.0*)?"):
            return text.cast(pa.float64())
        text = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
    try:
        return text.cast(pa.int64())
    except pa.ArrowInvalid:
        row = pc.index(_matches(text, r"-?\d{19,}"), True).as_py()
        raise NotNumberError(row, "is too large a number") from None


def _with_points(text: Any, cells: Cells) -> Any:
    """Numbers with a decimal point, and with no marks between their thousands."""
    _, pc = arrow()
    forms, strays = {}, {}
    for mark in [cells.decimal] if cells.decimal else _MARKS:
        point, other = _MARKS[mark], _MARKS["," if mark == "." else "."]
        between = rf"[{other} \x{{a0}}\x{{202f}}'’]"
        whole = rf"\d+|[1-9]\d{{0,2}}({between}\d{{3}})+"
        form = rf"[+-]?((({whole})({point}\d*)?|{point}\d+)([eE][+-]?\d+)?|(?i:inf))"
        strays[mark] = pc.index(_matches(text, form), False).as_py()
        if strays[mark] < 0:
            forms[mark] = between
            if mark == "." and cells.plain_point and not _any(text, ".*,.*"):
                break
    if not forms:
        raise NotNumberError(max(strays.values()), "is not a number like the others")
    if len(forms) == 2 and (row := pc.index(_matches(text, ".*[.,].*"), True).as_py()) >= 0:
        raise NotNumberError(
            row, "may hold a decimal mark or a thousands mark: pass gl.table(decimal='.' or ',')"
        )
    mark, between = next(iter(forms.items()))
    return pc.replace_substring(pc.replace_substring_regex(text, between, ""), mark, ".")
