"""`T.repeat`: several augmented samples from each one that is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpuload import random
from gpuload.common.options import check_int
from gpuload.transforms.running.transform import (
    AnyStep,
    Keys,
    all_roles,
    batch_function,
    checked_keys,
    leading_tensor,
)
from gpuload.transforms.steps import ragged, tuples


@dataclass(frozen=True)
class Repeated:
    transform: AnyStep
    count: int

    def __repr__(self) -> str:
        return f"repeat({self.transform}, {self.count})"

    def __reduce__(self) -> tuple[Any, ...]:
        return repeat, (self.transform, self.count)

    @batch_function
    def __call__(self, batch: Any, keys: Keys | None = None) -> Any:
        if isinstance(batch, (tuple, list)):
            return tuples.like(batch, self(tuples.as_dict(batch), keys))
        keys = checked_keys(keys, leading_tensor(batch, self.transform), self.transform)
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
        joined = {}
        if ragged.layouts(results[0]):
            joined = ragged.side_by_side(results, all_roles(self.transform), keys.shape[0])
        return {
            name: joined[name] if name in joined else join([result[name] for result in results])
            for name in results[0]
        }


def repeat(transform: AnyStep, count: int) -> Repeated:
    """Apply a transform `count` times with independent draws, as for several crops of one read.

    A batch of B becomes one of B × `count`, with each sample's results side by side. It goes
    around a whole pipeline, or around one view of `T.views`. Ragged entries are repeated too, and
    get a new "batch" and "ptr".
    """
    if not callable(transform):
        raise TypeError(f"transform={transform!r} is not callable: call T.repeat(transform, count)")
    return Repeated(transform, check_int("count", count))
