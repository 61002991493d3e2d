"""`gl.indexed`: an iterator that can be indexed."""

import operator
import threading
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from gpuload.common.options import check_int

Item = TypeVar("Item")


class Indexed(Generic[Item]):
    """See `gl.indexed`."""

    def __init__(self, iterator: Iterator[Item], length: int | None) -> None:
        self._iterator = iterator
        self._length = length
        self._items: list[Item] = []
        self._error: Exception | None = None
        self._ended = False
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        length = "an unknown number" if self._length is None else f"{self._length:,}"
        return f"<Indexed: {len(self._items):,} items taken of {length}>"

    def _fill(self, count: float) -> None:
        with self._lock:
            while len(self._items) < count and not self._ended:
                if self._error is not None:  # a generator that has raised would seem to have ended
                    raise self._error
                try:
                    self._items.append(next(self._iterator))
                except StopIteration:
                    self._ended = True
                except Exception as error:
                    self._error = error
                except BaseException:
                    self._error = RuntimeError(
                        f"the iterator was interrupted after {len(self._items):,} items, and may "
                        "have lost the rest: call gl.indexed again, with a new one"
                    )
                    raise

    def __len__(self) -> int:
        if self._length is None:
            self._fill(float("inf"))
            self._length = len(self._items)
        return self._length

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> Item:
        number = operator.index(index)
        number += len(self) if number < 0 else 0
        if number >= 0 and (self._length is None or number < self._length):
            self._fill(number + 1)
            if number < len(self._items):
                return self._items[number]
            if self._length is not None:
                raise ValueError(
                    f"the iterator ended after {len(self._items):,} items, but "
                    f"length={self._length}"
                )
        known = len(self._items) if self._length is None else self._length
        raise IndexError(f"item {index} is out of range: there are {known:,}")


def indexed(iterable: Iterable[Item], length: int | None = None) -> Indexed[Item]:
    """A sequence of an iterable's items. It is consumed once, and only as far as needed.

    The items are kept in memory. Use small ones, such as paths, and do costly work in `gl.map`.

    Args:
        length: How many items to use. Without it, `len()` consumes them all, and so does a loader.
    """
    return Indexed(iter(iterable), None if length is None else check_int("length", length))
