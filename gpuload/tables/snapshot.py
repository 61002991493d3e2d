"""A table is read whole when it is opened. This tells whether its files still hold the same."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from gpuload.storage.location import LocalPath
from gpuload.tables.arrow import pa
from gpuload.tables.converting import Cells


class Snapshot:
    """What `read` gave for these files: the columns by name, and their origin."""

    def __init__(
        self, files: Iterable[str], read: Callable[[], tuple[dict[str, Any], Any]]
    ) -> None:
        self._files = list(files)
        self._read = read
        self._versions = _versions(self._files)
        self.raw, self.origin = read()

    def check(self) -> None:
        """Raise if a cell has changed. A file may be saved again, gain a column, or be removed."""
        versions = _versions(self._files)
        is_untouched = versions == self._versions and None not in versions
        if is_untouched or not all(map(os.path.exists, self._files)):
            return
        if (name := _changed_column(self.raw, self._read()[0])) is not None:
            raise ValueError(
                f"{self.origin.name} has changed since it was opened, in its column {name!r}: make "
                "the table, the source and the loader again. To go on with the old rows, pass "
                "head_start=True to the loader"
            )
        self._versions = versions


def _versions(paths: list[str]) -> list[Hashable | None]:
    """Parquet may be a folder, and SQLite keeps recent changes in a file beside its own."""
    files = []
    for path in paths:
        if os.path.isdir(path):
            files += [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
        else:
            files += [path, f"{path}-wal"]
    return [extent.file.version for file in files if (extent := LocalPath(file).find())]


def _changed_column(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    return next((name for name in old if name not in new or not _same(old[name], new[name])), None)


def _same(old: Any, new: Any) -> bool:
    old, new = (each.text if isinstance(each, Cells) else each for each in (old, new))
    if old.type == new.type and pa.types.is_floating(old.type):
        return np.array_equal(old, new, equal_nan=True)
    return old.equals(new)
