"""Batches that are tuples or lists, such as `(x, y)`. Steps see them as dicts."""

from typing import Any


def item_name(position: int) -> str:
    """The first item is the image, unless `images=` says otherwise."""
    return f"item {position}" if position else "image"


def as_dict(batch: Any) -> Any:
    """Any other batch stays as it is."""
    if not isinstance(batch, (tuple, list)):
        return batch
    return {item_name(position): item for position, item in enumerate(batch)}


def like(batch: Any, result: Any) -> Any:
    """The result in the form of `batch`. It stays a dict if steps have added or removed entries."""
    if not isinstance(batch, (tuple, list)) or set(result) != set(as_dict(batch)):
        return result
    items = [result[item_name(position)] for position in range(len(batch))]
    return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
