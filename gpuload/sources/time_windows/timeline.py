"""A time axis: its dates, its gaps, and the positions of a period."""

import bisect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuload.formats import cf

_GAP_RATIO = 1.5  # a step this much longer or shorter than usual is a gap; months differ by less
_ISO_DATE = re.compile(r"\d{4}(-\d\d(-\d\d(T\d\d(:\d\d){0,2})?)?)?")
_PLAIN_UNITS = re.compile(
    r"\s*(?!ms)[a-z]+ since (?P<year>\d+)-\d+-\d+([ T][\d:.]+)?\s*(Z|UTC|\+?0[0:]*)?\s*"
)


class Timeline:
    """A time axis.

    Attributes:
        times: datetime64 if the store gives Gregorian dates, and otherwise numbers.
        gaps_before: For each time, how many gaps lie before it.
        numbers: What the first release had in place of these dates, if it had numbers. Programs
            give `between` in them, and saved states hold their hash.
        was_rounded: Whether the first release computed these dates in float32.
    """

    numbers: np.ndarray | None = None
    was_rounded = False
    _calendar: tuple[np.ndarray, dict[str, Any]] | None = None  # the stored times, if not dates

    def __init__(self, values: np.ndarray, attrs: Mapping[str, Any], numbered: bool) -> None:
        """`numbered` says that the first release knew these times only by their positions."""
        if values.dtype.kind == "U":
            values = _parse_dates(values)
        self.times = values
        if values.dtype.kind == "O":  # cftime's dates
            self.times = np.array([(each - values[0]).total_seconds() for each in values])
        _check_rising(self.times)
        dates = cf.as_dates(values, attrs)
        if dates is not None and np.diff(dates).all():  # steps may be under a millisecond
            self.times = dates
            if values.dtype.kind != "M" and not _has_plain_units(attrs):
                self.numbers = values
            self.was_rounded = self.numbers is None and values.dtype == np.float32
        elif values.dtype.kind in "Oiuf":
            self._calendar = values, {n: attrs[n] for n in ("units", "calendar") if n in attrs}
        if numbered:
            self.numbers = np.arange(len(values))
        steps = np.diff(self.times.astype(np.float64))
        usual = np.sort(steps)[(len(steps) - 1) // 2] if len(steps) else 1
        uneven = (steps > _GAP_RATIO * usual) | (steps < usual / _GAP_RATIO)
        self.gaps_before = np.append(0, np.cumsum(uneven))

    def calendar_date(self, position: int) -> str | None:
        """The date in ISO form, where `times` are numbers in a calendar such as "360_day"."""
        if self._calendar is None:
            return None
        values, attrs = self._calendar
        value = values[position]
        date = value if values.dtype.kind == "O" else cf.calendar_date(value.item(), attrs)
        return None if date is None else date.isoformat()

    def period(self, between: Any) -> tuple[int, int]:
        """The start and stop positions for a slice, or for (first, last). Either may be None."""
        if between is None or isinstance(between, slice | range):
            part = slice(None) if between is None else slice(between.start, between.stop)
            if not isinstance(part.start, str) and not isinstance(part.stop, str):
                return part.indices(len(self.times))[:2]
            between = part.start, part.stop
        first, last = between
        low = 0 if first is None else self._position(first, after=False)
        high = len(self.times) if last is None else self._position(last, after=True)
        return low, high

    def _position(self, time: Any, after: bool) -> int:
        """Where `time` begins, or ends: "2017" goes on to the end of that year."""
        dated = self.times.dtype.kind == "M"
        if isinstance(time, int | float | np.integer | np.floating):
            if self.numbers is not None or not dated:
                numbers = self.times if self.numbers is None else self.numbers
                return int(numbers.searchsorted(time, "right" if after else "left"))
        elif dated:
            date = np.datetime64(time)
            unit = np.ones((), date.dtype.str.replace("M8", "m8"))
            return int(self.times.searchsorted(date + unit if after else date))
        elif self.calendar_date(0):
            text = str(time).replace(" ", "T")
            if not _ISO_DATE.fullmatch(text):
                raise ValueError(f"between has {time!r}: write it as in '2017-12-30T06'")
            search = bisect.bisect_right if after else bisect.bisect_left
            positions = range(len(self.times))
            return search(positions, text, key=lambda i: str(self.calendar_date(i))[: len(text)])
        kind = "dates, such as '2017-12'" if dated else "numbers with no calendar that is known"
        raise TypeError(
            f"between has {time!r}, but the times are {kind}. For positions, give a slice"
        )


def _parse_dates(texts: np.ndarray) -> np.ndarray:
    """ISO dates. Any other text is a label, and gives positions."""
    if all(re.match(r"\d{4}-\d\d(-\d\d|$)", each) for each in texts):
        try:
            return np.strings.rstrip(texts, "Z").astype("datetime64[ms]")
        except ValueError:
            pass
    return np.arange(len(texts))


def _check_rising(times: np.ndarray) -> None:
    if (bad := np.flatnonzero(~(times[1:] > times[:-1]))).size:
        before, after = times[bad[0] : bad[0] + 2]
        raise ValueError(f"time must rise, but at position {bad[0] + 1}, {after} follows {before}")


def _has_plain_units(attrs: Mapping[str, Any]) -> bool:
    """Whether the first release took these units for dates."""
    plain = _PLAIN_UNITS.fullmatch(str(attrs["units"]))
    if plain is None or isinstance(attrs["units"], cf.NetcdfText):
        return False
    return int(plain["year"]) > 1582 or cf.calendar_of(attrs) == "proleptic_gregorian"
