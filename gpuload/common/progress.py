"""A progress bar for work that turns out to be long."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(
    items: Iterable[T], doing: str, unit: str, total: int | None = None, shown: bool = True
) -> Iterable[T]:
    """Yield the items. After a second, a bar appears on standard error until they end."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # or it would leave a thread behind
    return tqdm(items, doing, total, leave=False, unit=unit, delay=1, disable=not shown)
