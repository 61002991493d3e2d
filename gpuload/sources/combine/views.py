"""`gl.views`: each sample with related ones, for contrastive learning."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuload import random
from gpuload.common.lazy import lazy_property
from gpuload.reading.reader import Reader
from gpuload.sources.combine.related import Partners, Relation, related
from gpuload.sources.combine.wrapper import Wrapper
from gpuload.sources.core import batch, tree
from gpuload.sources.core.adapters import SourceLike, as_source
from gpuload.sources.core.batch import Entries
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.sources.core.details import Details
from gpuload.sources.core.streams import Stream, stream_keys


class Views(Wrapper):
    """See `gl.views`. Its `indices` are the anchors: the samples that have all their partners."""

    def __init__(self, source: BuiltinSource, relations: dict[str, Relation]) -> None:
        self._members = (source,)
        self._relations = relations
        self._partners = {
            name: Partners(source, each) for name, each in relations.items() if not each.is_identity
        }
        self._shares_data = bool(self._partners)
        if self._partners:
            self._indices = self._find_anchors()

    def _find_anchors(self) -> np.ndarray:
        complete = np.ones(len(self._inner), bool)
        for name, partners in self._partners.items():
            complete &= partners.counts > 0
            if not complete.any():
                others = " as well as for the views before it" if partners.counts.any() else ""
                raise ValueError(
                    f"none of {len(complete):,} samples has a partner for "
                    f"{name}={self._relations[name]}{others}. If it may come from another image, "
                    "pass across_images=True"
                )
        return np.flatnonzero(complete)

    def __repr__(self) -> str:
        rules = "".join(f"\n    {name}: {each}" for name, each in self._relations.items())
        left_out = len(self._inner) - len(self)
        note = f" ({left_out:,} with no partner are left out)" if left_out else ""
        return f"views of {len(self):,} anchors{note}{rules}\nof {self._inner}"

    def identity(self) -> dict[str, Any]:
        rules = {
            name: [list(r.same), list(r.different), list(r.offset or ()), r.across_images]
            for name, r in self._relations.items()
        }
        return {"kind": "views", "views": rules, "of": self._inner.identity()}

    def _details(self) -> Details:
        partners = sorted(self._partners.items())
        return {"partners": lambda: [(name, each.fingerprint()) for name, each in partners]}

    def _numeric_columns(self) -> Iterator[tuple[str, np.ndarray]]:
        for name, values in self._inner._numeric_columns():
            yield from ((f"{view}_{name}", values) for view in self._relations)

    def _draws_from(self, stream: Stream) -> bool:
        return stream is Stream.PARTNER and bool(self._partners)

    @lazy_property
    def _inner_depth(self) -> int:
        return tree.depth(self._inner, Stream.PARTNER)

    def _to_inner(self, indices: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All the samples of the first view, then those of the second, and so on."""
        anchors, _ = super()._to_inner(indices, keys)
        partner_keys = stream_keys(keys, Stream.PARTNER, self._inner_depth)
        chosen = [
            self._partners[name].draw(anchors, random.fold(partner_keys, number))
            if name in self._partners
            else anchors
            for number, name in enumerate(self._relations)
        ]
        # A sample's views share its key, so they get the same random coordinates.
        return np.concatenate(chosen), np.tile(keys, len(chosen))

    def _gather_entries(self, indices: np.ndarray, keys: np.ndarray, reader: Reader) -> Entries:
        indices, keys = self._to_inner(indices, keys)
        entries = self._inner._gather_entries(indices, keys, reader) | {"index": indices}
        rows_by_view = np.arange(len(indices)).reshape(len(self._relations), -1)
        return {
            f"{view}_{name}": batch.take(entry, rows, reader.gpu)
            for view, rows in zip(self._relations, rows_by_view, strict=True)
            for name, entry in entries.items()
        }

    def _wrap(self, inner: BuiltinSource) -> BuiltinSource:
        """Partners are found again within a part, so that none comes from across a split."""
        return Views(inner, self._relations)


def views(source: SourceLike, **relations: Relation) -> Views:
    """Each sample as an anchor, with one related sample for each further view.

    Every entry comes once for each view, as in "anchor_image" and "positive_image". `T.views`
    augments each view independently. All the views are read by one plan. Partners are drawn again
    in each epoch, and an anchor that lacks one is left out.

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
