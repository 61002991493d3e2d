"""`gl.views`: each sample with related ones, for contrastive learning."""

from typing import Any

import numpy as np

from gpuload import random
from gpuload.reading.reader import Reader
from gpuload.sources.combine.related import Partners, Relation, related
from gpuload.sources.combine.split import part_of
from gpuload.sources.core import batch as parts
from gpuload.sources.core.adapters import as_source
from gpuload.sources.core.batch import Parts
from gpuload.sources.core.source import Source
from gpuload.tables.column import Column

_PARTNERING = -4  # folded into a key, apart from the other sources' draws


class Views(Source):
    """See `gl.views`."""

    def __init__(self, source: Source, relations: dict[str, Relation]) -> None:
        self.members, self._relations = (source,), relations
        self._partners = {
            name: Partners(source, each) for name, each in relations.items() if not each.is_identity
        }
        self.entangled = bool(self._partners)
        complete = np.ones(len(source) if self._partners else 0, bool)
        for name, partners in self._partners.items():
            complete &= partners.counts > 0
            if not complete.any():
                raise ValueError(
                    f"none of {len(source):,} samples has a partner for {name}={relations[name]}"
                    f"{' as well as for the views before it' * bool(partners.counts.any())}"
                )
        self._anchors = np.flatnonzero(complete) if self._partners else None

    def __len__(self) -> int:
        return len(self.members[0] if self._anchors is None else self._anchors)

    def __repr__(self) -> str:
        rules = "".join(f"\n    {name}: {each}" for name, each in self._relations.items())
        lone = len(self.members[0]) - len(self)
        left = f" ({lone:,} with no partner are left out)" * (lone > 0)
        return f"views of {len(self):,} anchors{left}{rules}\nof {self.members[0]}"

    def identity(self) -> dict[str, Any]:
        rules = {
            name: [
                list(each.same),
                list(each.different),
                list(each.offset or ()),
                each.across_images,
            ]
            for name, each in self._relations.items()
        }
        return {"kind": "views", "views": rules, "of": self.members[0].identity()}

    def gather(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Parts:
        anchors = indices if self._anchors is None else self._anchors[indices]
        own_keys = random.fold(keys, _PARTNERING)
        chosen = [
            self._partners[name].draw(anchors, random.fold(own_keys, number))
            if name in self._partners
            else anchors
            for number, name in enumerate(self._relations)
        ]
        # With one key for all its views, a sample has the same place on any axis that is drawn.
        numbers = np.concatenate(chosen)
        found = self.members[0].gather(numbers, np.tile(keys, len(chosen)), reader)
        rows = np.arange(len(numbers)).reshape(len(chosen), -1)
        return {
            f"{view}_{name}": parts.take(part, own, reader.gpu)
            for view, own in zip(self._relations, rows, strict=True)
            for name, part in (found | {"index": numbers}).items()
        }

    def column(self, name: str) -> Column:
        column = self.members[0].column(name)
        return column if self._anchors is None else column[self._anchors]

    def homes(self) -> np.ndarray | None:
        homes = self.members[0].homes()
        return homes if homes is None or self._anchors is None else homes[self._anchors]

    def units(self, by: tuple[str, ...]) -> list[Column]:
        return self.members[0].units(by)

    @property
    def unit_count(self) -> int:
        return self.members[0].unit_count

    def part(self, kept: np.ndarray) -> Source:
        """Partners are sought within the part, so that none comes from across the split."""
        return Views(part_of(self.members[0], kept), self._relations)


def views(source: Any, **relations: Relation) -> Views:
    """Each sample as an anchor, with one related sample for each further view.

    Every entry comes once for each view, as "anchor_image" and "positive_image", and `T.views`
    augments each independently. All are read by one plan. An anchor that lacks a partner is left
    out, and partners are drawn afresh in each epoch.

    Args:
        relations: A rule for each view, such as `positive=gl.related("track_id", offset={"t": 1})`.
    """
    for name, relation in relations.items():
        if not isinstance(relation, Relation):
            raise TypeError(
                f"{name}={relation!r} must be a rule, such as gl.related(same='track_id')"
            )
    if not relations.keys() - {"anchor"}:
        raise TypeError("views needs a rule for a view, such as positive=gl.related()")
    return Views(as_source(source), {"anchor": related()} | relations)
