"""`gl.Source`: the public base class of sources, and the checks on what a user's source returns."""

import abc
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuload import random
from gpuload.sources.core.collate import to_tensor


class Source(abc.ABC):
    """A numbered collection of samples that loads a whole batch at a time.

    To write your own, subclass this and define `__len__` and `gather`. `gl.Loader` then shuffles
    it, divides it among ranks and resumes it. `gl.concat`, `gl.subset`, `gl.split`, `gl.views` and
    `gl.map` take it too. `column` and `identity` are optional, and there is no `__init__` to call.

    `source[i]` gives one sample, for a look at the data. It is the same at every call.
    """

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of samples. If it changes, make a new loader."""

    @abc.abstractmethod
    def gather(self, indices: np.ndarray, keys: Tensor) -> Mapping[str, Any]:
        """Load these samples as one batch.

        A loader calls this on a background thread, ahead of the loop. It does so for one batch at
        a time, in order. For a run to be repeatable, use no randomness but `keys`.

        Args:
            indices: The samples' numbers: a NumPy array, int64, (B,). They may come in any order,
                and may repeat.
            keys: A random key for each sample: a CPU tensor, int64, (B,). Draw from them with
                `gl.random.uniform` and `gl.random.normal`. They change with the epoch. For a
                second draw, `gl.random.fold` in 0 or more: outer sources use the negative numbers.

        Returns:
            A dict of entries, each with one item for each index, in that order. The loader adds
            `index`. A NumPy array of numbers is copied into a tensor, and any other array becomes
            a list. A list stays a list. A tensor is not copied, so do not write to it again.
        """

    def column(self, name: str) -> Any:
        """A number or a string for every sample, such as its class or its patient.

        `gl.sampler`, `gl.split(by=)` and `gl.related` ask for columns by name. By default there
        are none.
        """
        raise ValueError(
            f"{type(self).__name__} has no column {name!r}: define column(self, name), and return "
            "a value for each sample"
        )

    def identity(self) -> dict[str, Any]:
        """A few JSON values that tell this data from other data, such as its version.

        A loader saves them in its state, and refuses a state in which they differ. By default it
        compares only the length.
        """
        return {}

    def __getitem__(self, index: int) -> Any:
        indices, keys = single_sample(index, len(self))
        batch = checked_gather(self, indices, keys) | {"index": torch.from_numpy(indices)}
        return {name: values[0] for name, values in batch.items()}

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} samples>"


def single_sample(index: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices and the keys, each of shape (1,), that `source[index]` loads."""
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"sample {number} is out of range: there are {length}")
    indices = np.array([number % length])
    return indices, random.fold(random.key_of(0), indices)


def checked_gather(source: Source, indices: np.ndarray, keys: np.ndarray) -> dict[str, Any]:
    """Call a user's `gather`. Each entry is a tensor or a list."""
    method = f"{type(source).__name__}.gather"
    try:
        batch = source.gather(indices.astype(np.int64), torch.from_numpy(keys.copy()))
    except Exception as error:
        shown = np.array2string(indices, threshold=8)
        error.add_note(f"This is {method}(indices, keys), for the indices {shown}.")
        raise
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"{method} returned a {type(batch).__name__}, but must return one dict for the whole "
            "batch, such as {'image': images[indices]}"
        )
    for name in batch:
        if not isinstance(name, str) or name in ("", "index"):
            raise ValueError(
                f"{method} returned an entry named {name!r}: a name must be a non-empty string, "
                "and not 'index', which the loader adds"
            )
    return {
        name: _checked_entry(f"the entry {name!r} from {method}", values, len(indices))
        for name, values in batch.items()
    }


def _checked_entry(subject: str, values: Any, count: int) -> Tensor | list[Any]:
    is_array = isinstance(values, np.ndarray | Tensor) and values.ndim > 0
    if not is_array and not isinstance(values, list | tuple):
        raise TypeError(
            f"{subject} is a single {type(values).__name__}, but must be a NumPy array, a tensor "
            "or a list, with one item for each index"
        )
    if len(values) != count:
        raise ValueError(
            f"{subject} has {len(values):,} items for {count:,} indices: return one item for each "
            "index, along the first axis"
        )
    if isinstance(values, list | tuple):
        return list(values)
    is_numeric = isinstance(values, Tensor) or values.dtype.kind in "biufc"
    return to_tensor(values) if is_numeric else values.tolist()
