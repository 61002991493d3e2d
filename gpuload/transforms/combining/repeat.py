"""`T.repeat`: several augmented samples from each one that is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuload import random
from gpuload.common.options import check_int
from gpuload.transforms.running.transform import checked_keys, leading_tensor
from gpuload.transforms.steps import tuples


@dataclass(frozen=True)
class Repeated:
    transform: Callable[..., Any]
    count: int

    def __repr__(self) -> str:
        return f"repeat({self.transform}, {self.count})"

    def __reduce__(self) -> tuple[Any, ...]:
        return repeat, (self.transform, self.count)

    def __call__(self, batch: Any, keys: Tensor | None = None) -> Any:
        if isinstance(batch, (tuple, list)):
            return tuples.like(batch, self(tuples.as_dict(batch), keys))
        keys = checked_keys(keys, leading_tensor(batch, self.transform))
        results = [self.transform(batch, random.fold(keys, i)) for i in range(self.count)]

        def join(values: list[Any]) -> Any:
            first = values[0]
            if isinstance(first, Tensor) and first.shape[:1] == keys.shape:
                return torch.stack(values, 1).flatten(0, 1)
            if isinstance(first, list) and len(first) == len(keys):
                return [item for items in zip(*values, strict=True) for item in items]
            return first

        if not isinstance(results[0], Mapping):
            return join(results)
        return {name: join([result[name] for result in results]) for name in results[0]}


def repeat(transform: Callable[..., Any], count: int) -> Repeated:
    """Apply a transform `count` times with independent draws, as for several crops of one read.

    A batch of B becomes one of B × `count`, with each sample's results side by side. It goes
    around a whole pipeline, or around one view of `T.views`.
    """
    if not callable(transform):
        raise TypeError(f"transform={transform!r} is not callable: call T.repeat(transform, count)")
    return Repeated(transform, check_int("count", count))
