"""`gl.concat`: several sources as one."""

import collections
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpuload import random
from gpuload.common.fingerprint import digest
from gpuload.common.options import apportion, check_weights
from gpuload.common.segments import starts
from gpuload.reading.reader import Reader
from gpuload.sources.combine.split import part_of
from gpuload.sources.core import batch as parts
from gpuload.sources.core.adapters import Records, as_source
from gpuload.sources.core.batch import Parts
from gpuload.sources.core.source import Source
from gpuload.sources.patches.source import Patches
from gpuload.tables.column import Column, joint_groups

_SHOWN = 4
_REDRAWING = -3  # folded into a key, apart from the other sources' draws


class Concat(Source):
    """See `gl.concat`."""

    def __init__(self, members: Sequence[Source], weights: np.ndarray | None) -> None:
        self.members, self._weights = members, weights
        self._checked: dict[int, dict[str, Any]] = {}
        self._promoted = _promotions(members)
        self._lengths = np.array([len(member) for member in members])
        total = int(self._lengths.sum())
        self._counts = self._lengths if weights is None else apportion(total, weights)
        if (empty := np.flatnonzero((self._lengths == 0) & (self._counts > 0))).size:
            raise ValueError(f"source {empty[0]} has a weight, but no samples")
        self._starts, self._length = starts(self._counts), total
        # A source with more places than samples goes through them in turn; the rest are drawn.
        self._in_turn = self._counts - self._counts % np.maximum(self._lengths, 1)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        shown = [
            f"{n:,} of {member}"
            for n, member in zip(self._counts, self.members[:_SHOWN], strict=False)
        ]
        more = ["..."] * (len(self.members) > _SHOWN)
        listing = textwrap.indent("\n".join(shown + more), "    ")
        return f"concat of {len(self.members)} sources, with {len(self):,} samples\n{listing}"

    def identity(self) -> dict[str, Any]:
        each = [member.identity() for member in self.members]
        return {"kind": "concat", "counts": digest(self._counts), "sources": digest(each)}

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        owner = self._starts.searchsorted(indices, "right") - 1
        inner = indices - self._starts[owner]
        if self._weights is not None:
            drawn = random.below(random.fold(keys, _REDRAWING), self._lengths[owner])
            inner = np.where(inner < self._in_turn[owner], inner % self._lengths[owner], drawn)
        order = owner.argsort(kind="stable")
        present, heads = np.unique(owner[order], return_index=True)
        pieces = [
            self.members[number].gather(inner[rows], keys[rows], reader)
            for number, rows in zip(present.tolist(), np.split(order, heads[1:]), strict=True)
        ]
        for number, piece in zip(present.tolist(), pieces, strict=True):
            piece.pop("source_index", None)
            for column, dtype in self._promoted.items():
                own = [name for name in piece if name == column or name.endswith(f"_{column}")]
                for name in (name for name in own if isinstance(piece[name], np.ndarray)):
                    piece[name] = piece[name].astype(np.result_type(piece[name], dtype))
            if number not in self._checked:
                self._check(number, piece)
        merged = parts.merge(pieces, order.argsort(), reader.gpu) if pieces[1:] else pieces[0]
        return merged | {"source_index": owner}

    def _check(self, number: int, piece: Parts) -> None:
        """Compare a source's entries, when it first gives any, with those of the first to do so."""
        own = parts.outline(piece)
        first, expected = next(iter(self._checked.items()), (number, own))
        clash = f"sources {first} and {number} of gl.concat cannot share a batch"
        if lone := sorted(own.keys() ^ expected.keys()):
            what = f"has the entries {lone}" if lone[0] else "is a gl.map"
            raise ValueError(f"{clash}: only one {what}")
        for name, ours in own.items():
            if ours != expected[name]:
                raise ValueError(
                    f"{clash}: {name!r} is {expected[name]} in one and {ours} in the other"
                )
        self._checked[number] = expected

    def column(self, name: str) -> Column:
        if name == "source_index":
            return Column(np.repeat(np.arange(len(self.members)), self._counts))
        if self._weights is not None:
            raise ValueError(
                f"gl.concat with weights draws its samples anew, so they have no fixed {name!r}: "
                "relate each source first, or weight them in gl.sampler"
            )
        return self._joined(name, [member.column(name) for member in self.members])

    def homes(self) -> np.ndarray | None:
        found = [member.homes() for member in self.members]
        if self._weights is not None or all(each is None for each in found):
            return None
        pairs = zip(found, self._lengths, strict=True)
        return _apart([np.arange(n) if each is None else each for each, n in pairs])

    def units(self, by: tuple[str, ...]) -> list[Column]:
        """Equal values stay together across the sources. Without `by`, only equal times do."""
        own = [name for name in by if name != "source_index"]
        found = [member.units(tuple(own)) for member in self.members]
        found = [
            each if own or not each[1:] else [Column(joint_groups(each, len(each[0])))]
            for each in found
        ]
        columns = [
            self._joined(n, list(each))
            for n, each in zip(own or [""], zip(*found, strict=True), strict=True)
        ]
        numbers = Column(np.repeat(np.arange(len(found)), [len(each[0]) for each in found]))
        if "source_index" in by:
            return [numbers, *columns[: len(own)]]
        return columns if own or any(s.in_periods for s in self.walk()) else [numbers, *columns]

    @property
    def unit_count(self) -> int:
        return sum(member.unit_count for member in self.members)

    def part(self, kept: np.ndarray) -> Source:
        own = np.split(kept, np.cumsum([member.unit_count for member in self.members])[:-1])
        members = [part_of(*pair) for pair in zip(self.members, own, strict=True)]
        weights = self._weights
        if weights is not None:
            weights = weights * [len(member) > 0 for member in members]
            weights = check_weights("a part's weights", weights, len(members), "sources")
        return Concat(members, weights)

    def _joined(self, name: str, columns: list[Column]) -> Column:
        """Each source numbers its images and files from 0. A table's own numbers mean the same."""
        if name in ("image_index", "file_index") and not any(
            isinstance(s, Records) for s in self.walk()
        ):
            return Column(_apart([column.values for column in columns]))
        return Column.join(columns)


def _promotions(members: Sequence[Source]) -> dict[str, np.dtype]:
    """The common type of each column whose type differs between tables."""
    types = collections.defaultdict(set)
    for source in (each for member in members for each in member.walk()):
        for name, column in source.table_entries().items():
            if column.labels is None:
                types[name].add(column.values.dtype)
    return {name: np.result_type(*found) for name, found in types.items() if len(found) > 1}


def _check_channels(members: Sequence[Source]) -> None:
    orders: dict[tuple[str, ...], tuple[str, ...]] = {}
    for source in (each for member in members for each in member.walk()):
        for name, field in source.fields.items() if isinstance(source, Patches) else ():
            own = field[0].channel_names
            if (
                field.ordered_by_store
                and (other := orders.setdefault((name, *sorted(own)), own)) != own
            ):
                raise ValueError(
                    f"{name!r} has the channels {list(other)} in one source and {list(own)} in "
                    "another: give their order with gl.images(channels=)"
                )


def _apart(numbers: Sequence[np.ndarray]) -> np.ndarray:
    """Join them so that no two have a number in common."""
    bases = starts(np.array([int(each.max(initial=0)) + 1 for each in numbers]))
    return np.concatenate([each + base for each, base in zip(numbers, bases, strict=True)])


def concat(sources: Iterable[Any], weights: Sequence[float] | None = None) -> Concat:
    """The samples of several sources, one after the other. A batch is still read by one plan.

    The sources must have the same entries. The batch gains `source_index`.

    Args:
        weights: Each source's share of an epoch, which keeps the total length. A source with too
            few samples repeats them, and one with too many draws afresh in each epoch.
    """
    if isinstance(sources, Source) or not (members := [as_source(each) for each in sources]):
        raise ValueError("concat needs a list of one or more sources")
    _check_channels(members)
    if weights is None:
        return Concat(members, None)
    return Concat(members, check_weights("weights", weights, len(members), "sources"))
