"""`gl.concat`: several sources as one."""

import collections
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpuload import random
from gpuload.common.fingerprint import digest
from gpuload.common.lazy import lazy_property
from gpuload.common.options import apportion, check_weights
from gpuload.common.segments import starts
from gpuload.reading.reader import Reader
from gpuload.sources.combine.promotion import common_dtype
from gpuload.sources.combine.wrapper import part
from gpuload.sources.core import batch, tree
from gpuload.sources.core.adapters import SourceLike, as_source
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.builtin import BuiltinSource, Partition
from gpuload.sources.core.source import Source
from gpuload.sources.core.streams import Stream, stream_keys
from gpuload.sources.core.unread import UnreadPatches
from gpuload.tables.column import Column

_MEMBERS_SHOWN = 4


class Concat(BuiltinSource):
    """See `gl.concat`."""

    def __init__(self, members: Sequence[BuiltinSource], weights: np.ndarray | None) -> None:
        self._members = members
        self._weights = weights
        self._checked: dict[int, dict[str, str]] = {}  # each member's entries, once it gave some
        self._dtypes = _promoted_dtypes(self)
        self._lengths = np.array([len(member) for member in members])
        self._length = total = int(self._lengths.sum())
        # How many of an epoch's samples each member gives.
        self._counts = self._lengths if weights is None else apportion(total, weights)
        if (empty := np.flatnonzero((self._lengths == 0) & (self._counts > 0))).size:
            raise ValueError(f"source {empty[0]} has a weight, but no samples")
        self._starts = starts(self._counts)
        # A member gives all its samples as often as they fit in its count. The rest are random.
        self._in_order = self._counts - self._counts % np.maximum(self._lengths, 1)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        shown = zip(self._counts, self._members[:_MEMBERS_SHOWN], strict=False)
        lines = [f"{count:,} of {member}" for count, member in shown]
        if len(self._members) > _MEMBERS_SHOWN:
            lines.append("...")
        listing = textwrap.indent("\n".join(lines), "    ")
        return f"concat of {len(self._members)} sources, with {len(self):,} samples\n{listing}"

    def identity(self) -> dict[str, Any]:
        members = [member.identity() for member in self._members]
        return {"kind": "concat", "counts": digest(self._counts), "sources": digest(members)}

    def _draws_from(self, stream: Stream) -> bool:
        return stream is Stream.REDRAW and bool((self._in_order < self._counts).any())

    @lazy_property
    def _inner_depths(self) -> np.ndarray:
        return np.array([tree.depth(member, Stream.REDRAW) for member in self._members])

    @lazy_property
    def _mixes_spacings(self) -> bool:
        """Whether only some of its patches have the entry `stored_origin`."""
        return len({each._at_spacing for each in tree.walk(self) if each._collections}) > 1

    def _locate(self, indices: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's member, and its number in that member."""
        owner = self._starts.searchsorted(indices, "right") - 1
        inner = indices - self._starts[owner]
        if self._weights is not None:
            own_keys = stream_keys(keys, Stream.REDRAW, self._inner_depths[owner])
            redrawn = random.below(own_keys, self._lengths[owner])
            inner = np.where(inner < self._in_order[owner], inner % self._lengths[owner], redrawn)
        return owner, inner

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        owner, inner = self._locate(indices, keys)
        batches = []
        for number, rows in batch.rows_by_value(owner):
            entries = self._members[number]._gather_entries(inner[rows], keys[rows], reader)
            entries.pop("source_index", None)
            if self._mixes_spacings:  # `gl.related` puts a prefix before the name
                entries = {n: e for n, e in entries.items() if not n.endswith("stored_origin")}
            self._promote(entries)
            if number not in self._checked:
                self._check_entries(number, entries)
            batches.append(entries)
        if len(batches) > 1:
            entries = batch.merge(batches, owner.argsort(kind="stable").argsort(), reader.gpu)
        return entries | {"source_index": owner}

    def _patches_to_read(self, indices: np.ndarray, keys: np.ndarray) -> list[UnreadPatches]:
        owner, inner = self._locate(indices, keys)
        return [
            patches
            for number, rows in batch.rows_by_value(owner)
            for patches in self._members[number]._patches_to_read(inner[rows], keys[rows])
        ]

    def _promote(self, entries: Entries) -> None:
        """Give the tables' columns their common dtype."""
        for name, dtype in self._dtypes.items():
            if isinstance(values := entries.get(name), np.ndarray):
                entries[name] = values.astype(dtype)

    def _check_entries(self, number: int, entries: Entries) -> None:
        """Compare a member's entries with those of the first member that gave any."""
        actual = {name: batch.describe(entry) for name, entry in entries.items()}
        first, expected = next(iter(self._checked.items()), (number, actual))
        clash = f"sources {first} and {number} of gl.concat cannot share a batch"
        if unmatched := sorted(actual.keys() ^ expected.keys()):
            what = f"has the entries {unmatched}" if unmatched[0] else "is a gl.map or a dataset"
            raise ValueError(f"{clash}: only one {what}")
        for name in actual:
            if actual[name] != expected[name]:
                raise ValueError(
                    f"{clash}: {name!r} is {expected[name]} in one and {actual[name]} in the other"
                )
        self._checked[number] = expected

    def column(self, name: str) -> Column:
        if name == "source_index":
            return Column(np.repeat(np.arange(len(self._members)), self._counts))
        if self._weights is not None:
            raise ValueError(
                f"gl.concat with weights draws samples at random, so they have no fixed {name!r}: "
                "relate each source first, or weight them in gl.sampler"
            )
        return self._join_columns(name, [member.column(name) for member in self._members])

    def _join_columns(self, name: str, columns: list[Column]) -> Column:
        """Each source numbers its images and files from 0, but a table's numbers are global."""
        has_table = any(each._table is not None for each in tree.walk(self))
        if name in ("image_index", "file_index") and not has_table:
            return Column(_join_disjoint([column.values for column in columns]))
        if all(column.labels is None for column in columns):
            dtype = common_dtype(name, [column.values for column in columns])
            columns = [Column(column.values.astype(dtype, copy=False)) for column in columns]
        return Column.join(columns)

    def _stratified(self, names: tuple[str, ...]) -> BuiltinSource:
        members = [member._stratified(names) for member in self._members]
        return self if members == list(self._members) else Concat(members, self._weights)

    def _chunk_ids(self) -> np.ndarray | None:
        by_member = [member._chunk_ids() for member in self._members]
        if self._weights is not None or all(ids is None for ids in by_member):
            return None
        pairs = zip(by_member, self._lengths, strict=True)
        return _join_disjoint([np.arange(length) if ids is None else ids for ids, length in pairs])

    def _partition(self, by: tuple[str, ...]) -> Partition:
        """Equal values stay together across the members. Without `by`, only equal times do."""
        names = tuple(name for name in by if name != "source_index")
        partitions = [member._partition(names) for member in self._members]
        unit_counts = [len(each.columns[0]) for each in partitions]
        consecutive = any(each.consecutive for each in partitions)
        owner = Column(np.repeat(np.arange(len(partitions)), unit_counts))
        columns = [owner] if "source_index" in by else []
        for i, name in enumerate(names):
            columns.append(self._join_columns(name, [each.columns[i] for each in partitions]))
        if not by:
            units = [each.columns[0].values for each in partitions]
            columns = [Column(np.concatenate(units) if consecutive else _join_disjoint(units))]

        def build(kept: np.ndarray) -> Concat:
            masks = np.split(kept, np.cumsum(unit_counts)[:-1])
            members = list(map(part, self._members, partitions, masks))
            if (weights := self._weights) is not None:
                weights = weights * [len(member) > 0 for member in members]
                weights = check_weights("a part's weights", weights, len(members), "sources")
            return Concat(members, weights)

        return Partition(columns, build, consecutive)


def _join_disjoint(numbers: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate them, shifted so that no two have a number in common."""
    shifts = starts(np.array([int(each.max(initial=0)) + 1 for each in numbers]))
    return np.concatenate([each + shift for each, shift in zip(numbers, shifts, strict=True)])


def _promoted_dtypes(joined: Concat) -> dict[str, np.dtype]:
    """The common dtype of each column whose dtype differs between tables."""
    columns = collections.defaultdict(list)
    for name, values in joined._numeric_columns():
        columns[name].append(values)
    return {
        name: common_dtype(name, found)
        for name, found in columns.items()
        if len({values.dtype for values in found}) > 1
    }


def _check_channels(joined: Concat) -> None:
    """Sources may differ in their channels' names, but only if the user chose the channels."""
    # For each entry and number of channels: each list of names, and whether a store gave it.
    found: dict[tuple[str, int], dict[tuple[str, ...], bool]] = collections.defaultdict(dict)
    for source in tree.walk(joined):
        for name, field in source._collections.items():
            if any(channels := field[0].channel_names):
                lists = found[name, len(channels)]
                lists[channels] = lists.get(channels, False) or field.ordered_by_store
    for (name, _), lists in found.items():
        if len(lists) > 1 and any(lists.values()):
            first, second, *_ = map(list, lists)
            raise ValueError(
                f"{name!r} has the channels {first} in one source and {second} in another: choose "
                "each source's with gl.images(channels=), by name, or by number if they are meant "
                "to share batches"
            )


def concat(sources: Iterable[SourceLike], weights: Sequence[float] | None = None) -> Concat:
    """The samples of several sources, one after the other. A batch is still read by one plan.

    The sources must have the same entries. The batch gains `source_index`.

    Args:
        weights: The fraction of an epoch that each source gives. The total length stays the same.
            A source with too few samples repeats them. One with too many gives a random selection,
            which changes with the epoch.
    """
    if isinstance(sources, Source) or not (members := [as_source(each) for each in sources]):
        raise ValueError("concat needs a list of one or more sources")
    scaled = None if weights is None else check_weights("weights", weights, len(members), "sources")
    joined = Concat(members, scaled)
    _check_channels(joined)
    return joined
