"""`Table`: named columns, each converted when it is first used."""

import collections
import copy
import decimal
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuload.common.options import suggestion
from gpuload.tables import converting
from gpuload.tables.arrow import pa
from gpuload.tables.column import Column
from gpuload.tables.converting import Cells


class Origin(NamedTuple):
    """Where the rows came from."""

    name: str
    files: tuple[str, ...] = ()
    ends: Any = ()  # the row after each file's last
    lines: np.ndarray | None = None  # for CSV and workbooks, each row's line in its file
    text_columns: tuple[str, ...] = ()  # of a workbook, which must stay text
    check: Callable[[], None] | None = None  # raises if the files have changed


def plain_name(name: str) -> str:
    """Columns match regardless of letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _number(value: Any) -> decimal.Decimal | None:
    """Exact, because IDs may have more digits than a float."""
    try:
        number = decimal.Decimal(str(value))
    except decimal.InvalidOperation:
        return None
    return number if number.is_finite() else None


class Table:
    """See `gl.table`.

    Attributes:
        names: The names of the columns.
    """

    def __init__(self, raw: Mapping[str, Any], origin: Origin, text: Iterable[str] = ()) -> None:
        self._raw = dict(raw)
        self._origin = origin
        self._converted: dict[str, Column] = {}
        self._kept: np.ndarray | None = None  # the rows that passed a filter
        self.names = list(raw)
        lengths = {n: len(v.text if isinstance(v, Cells) else v) for n, v in raw.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"{origin.name} needs columns of one length, but has {lengths}")
        self._length = lengths[self.names[0]]
        for name in (*origin.text_columns, *text):
            self._converted[self._name(name)] = self.text(name)

    def __len__(self) -> int:
        return self._length if self._kept is None else len(self._kept)

    def __repr__(self) -> str:
        return f"<Table: {len(self):,} rows of {self._origin.name}, with the columns {self.names}>"

    def __getitem__(self, name: str) -> np.ndarray:
        """A column as a NumPy array, for comparisons in `filter`."""
        if not isinstance(name, str):
            raise TypeError(f"a table is indexed by a column's name, not by {name!r}: use filter")
        column = self.column(name)
        if column.labels is None:
            return column.values.copy()
        codes, first = column.groups()
        return np.fromiter(column.take(first), object, len(first))[codes]

    @property
    def rows(self) -> np.ndarray:
        """Each row's number before any filter, from 0."""
        return np.arange(self._length) if self._kept is None else self._kept

    def filter(self, keep: Any | Callable[["Table"], Any] = None, /, **values: Any) -> "Table":
        """The rows that meet every condition.

        Args:
            keep: A truth value for each row, such as `table["area"] > 50`; or a function that
                gives those for the whole table.
            values: For a column, the value that it must have, or a list of those that it may.
        """
        mask = np.ones(len(self), bool)
        if keep is not None:
            mask = np.array(keep(self) if callable(keep) else keep)
            if mask.dtype != bool or mask.shape != (len(self),):
                raise TypeError(
                    f"filter needs a truth value for each of {len(self):,} rows, such as "
                    f"table['area'] > 50, but got {mask.dtype} of shape {mask.shape}"
                )
        for name, wanted in values.items():
            mask &= self._has_value(name, wanted)
        return self.take(np.flatnonzero(mask))

    def _has_value(self, name: str, wanted: Any) -> np.ndarray:
        several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
        allowed = list(wanted) if several else [wanted]
        column = self.column(name)
        self._check_spellings(name, allowed)
        if column.labels is not None or any(isinstance(each, str) for each in allowed):
            column = self.text(name)
            allowed = [None if each is None else str(each) for each in allowed]
        groups, first = column.groups()
        distinct = list(column.take(first))
        accepted = set(allowed)
        matching = np.array([each in accepted for each in distinct], bool)
        if not matching.any():
            shown = np.asarray(distinct[:8], object).tolist()
            raise ValueError(f"no row has {name}={wanted!r}: the column holds {shown}")
        return matching[groups]

    def _check_spellings(self, name: str, allowed: list[Any]) -> None:
        """IDs such as "007" and "1.10" may be text in one table and numbers in another."""
        is_numeric = self.column(name).labels is None
        if is_numeric and not isinstance(self._raw[self._name(name)], Cells):
            return
        # Text that is compared with text needs no check.
        doubtful = [value for value in allowed if is_numeric or not isinstance(value, str)]
        if not doubtful:
            return
        text = self.text(name)
        spellings = collections.defaultdict(set)
        for cell in text.take(text.groups()[1]):
            spellings[_number(cell)].add(str(cell).removesuffix(".0"))
        for value in doubtful:
            cells = set() if _number(value) is None else spellings[_number(value)]
            exact = str(value).removesuffix(".0")
            if isinstance(value, str):
                is_clear = not cells or exact in cells
            else:
                is_clear = len(cells) <= 1 if is_numeric else cells <= {exact}
            if not is_clear:
                raise ValueError(
                    f"{name}={exact} could mean {sorted(cells)} in {self._origin.name}: open both "
                    f"tables with text={name!r}, or give the values as they are written. To keep "
                    f"all that equal a number, filter by table[{name!r}] == {exact}"
                )

    def _check_files(self) -> None:
        """Raise if the files that it was read from now hold other values."""
        if self._origin.check is not None:
            self._origin.check()

    def take(self, positions: np.ndarray) -> "Table":
        """The rows at these positions. They keep their numbers."""
        result = copy.copy(self)
        result._kept = self.rows[positions]
        return result

    def find(self, name: str) -> str | None:
        """The exact name of a column, or None. Letter case, spaces and hyphens are ignored."""
        if name in self._raw:
            return name
        found = [each for each in self.names if plain_name(each) == plain_name(name)]
        if len(found) > 1:
            raise ValueError(f"{self._origin.name} has the columns {found}: which is {name!r}?")
        return found[0] if found else None

    def _name(self, name: str) -> str:
        if (found := self.find(str(name))) is None:
            raise ValueError(
                f"{self._origin.name} has no column {name!r}"
                f"{suggestion(str(name), self.names)}: its columns are {self.names}"
            )
        return found

    def _filtered(self, column: Column) -> Column:
        return column if self._kept is None else column[self._kept]

    def column(self, name: str) -> Column:
        name = self._name(name)
        if name not in self._converted:
            try:
                self._converted[name] = converting.convert(self._raw[name])
            except converting.DoubtfulMarkError as error:
                whole = Table(self._raw, self._origin)  # the cell may have been filtered out
                raise whole._not_a_number(name, self._raw[name], error) from None
        return self._filtered(self._converted[name])

    def text(self, name: str) -> Column:
        """A column as it was written, for names such as "1.10"."""
        raw = self._raw[self._name(name)]
        if isinstance(raw, Cells):
            return self._filtered(converting.as_written(raw))
        return self._filtered(converting.convert(raw).as_text())

    def numbers(self, name: str) -> np.ndarray:
        """A column that must hold a finite number in every row."""
        column = self.column(name)
        values = column.values if column.labels is None else self._parse_numbers(name, column)
        if values.ndim != 1:
            raise ValueError(f"the column {name!r} has shape {values.shape}: give one number")
        if (empty := np.flatnonzero(~np.isfinite(values))).size:
            raise ValueError(
                f"{self.describe(empty[0])} has no number for {name!r}{self.others(empty)}: fill "
                "it in, or leave such rows out with filter"
            )
        return values

    def _parse_numbers(self, name: str, text: Column) -> np.ndarray:
        cells = self._raw[self._name(name)]
        if not isinstance(cells, Cells):
            written = pa.array(text.labels).cast(pa.string()).take(text.values)
            cells = Cells(written, np.zeros(len(written), np.int32))
        elif self._kept is not None:
            cells = cells.take(self._kept)
        try:
            return converting.convert(converting.parse_numbers(cells)).values
        except converting.NotNumberError as error:
            raise self._not_a_number(name, cells, error) from None

    def _not_a_number(self, name: str, cells: Cells, error: ValueError) -> ValueError:
        row, fault = error.args
        cell = cells.text[row].as_py()
        return ValueError(f"{self.describe(row)} has {name}={cell!r}, which {fault}")

    def describe(self, position: Any) -> str:
        """A row, as a message names it."""
        row = int(position if self._kept is None else self._kept[position])
        origin = self._origin
        if not origin.files:
            return f"row {row} of {origin.name}"
        file = int(np.searchsorted(origin.ends, row, side="right"))
        row_in_file = row - (origin.ends[file - 1] if file else 0)
        line = "" if origin.lines is None else f" (line {origin.lines[row]})"
        return f"row {row_in_file}{line} of {origin.files[file]}"

    @staticmethod
    def others(positions: np.ndarray) -> str:
        """What a message adds after describing the first of these rows."""
        return f", like {len(positions) - 1:,} more" if len(positions) > 1 else ""
