"""Pair the files of two fields, such as images and masks, by what their names have in common."""

import os
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_TOKEN = re.compile(r"\d+|\D")  # a number is never cut


class Listing(NamedTuple):
    """The files of one field."""

    field: str
    keys: Sequence[str | None]  # what a pattern's wildcards stood for; None for a listed file
    paths: Sequence[str | None]  # None for an array in memory

    @property
    def is_keyed(self) -> bool:
        return None not in self.keys and len(set(self.keys)) == len(self.keys)


def pair(lead: Listing, other: Listing, what: str) -> Sequence[int]:
    """For each file of `lead`, the position of its partner in `other`.

    The matches of patterns pair by name, since "1" and "10" sort differently before "." and "_".
    Lists pair in order, unless their names suggest another.
    """
    if not (lead.is_keyed and other.is_keyed):
        _check_counts(lead, other, what)
        _check_listed_order(lead, other, what)
        return range(len(other.keys))
    ours: Sequence[Hashable] = lead.keys
    theirs: Sequence[Hashable] = other.keys
    if set(ours) != set(theirs):
        ours, theirs = _comparable(lead.keys, other.keys)
    if set(ours) == set(theirs):
        positions = {name: i for i, name in enumerate(theirs)}
        return [positions[name] for name in ours]
    if set(lead.keys) & set(other.keys):
        raise _unpaired(lead, other, what, _first_unpaired(lead, lead.keys, other, other.keys))
    if set(ours) & set(theirs):
        raise _unpaired(lead, other, what, _first_unpaired(lead, ours, other, theirs))
    _check_counts(lead, other, what)
    raise ValueError(
        f"the names of the {what} of {lead.field!r} and {other.field!r}, such as "
        f"{lead.keys[0]!r} and {other.keys[0]!r}, do not say which belong together: give lists, "
        "which pair in order"
    )


def _check_counts(lead: Listing, other: Listing, what: str) -> None:
    if len(lead.keys) != len(other.keys):
        raise _unpaired(lead, other, what, "")


def _check_listed_order(lead: Listing, other: Listing, what: str) -> None:
    """Two `sorted(glob(...))` can differ in order. Lists that share files differ on purpose."""
    if None in lead.paths or None in other.paths or set(lead.paths) & set(other.paths):
        return
    ours, theirs = _comparable(lead.paths, other.paths)
    common = set(ours) & set(theirs)
    for row, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if a != b and (a in common or b in common):
            raise ValueError(
                f"{lead.field!r} and {other.field!r} would pair {lead.paths[row]} with "
                f"{other.paths[row]}, but the names of their {what} suggest another order: give "
                "globs, which pair by name, or put the lists in the same order"
            )


def _first_unpaired(
    lead: Listing, ours: Sequence[Hashable], other: Listing, theirs: Sequence[Hashable]
) -> str:
    unpaired = set(ours) ^ set(theirs)
    key, field = min(
        (str(key), listing.field)
        for listing, names in ((lead, ours), (other, theirs))
        for key, name in zip(listing.keys, names, strict=True)
        if name in unpaired
    )
    return f", and only {field!r} has {key!r}"


def _unpaired(lead: Listing, other: Listing, what: str, example: str) -> ValueError:
    return ValueError(
        f"{lead.field!r} has {len(lead.keys)} {what} and {other.field!r} has {len(other.keys)}"
        f"{example}: each field needs one for each of the others. To pair other names in order, "
        "give lists"
    )


def _comparable(ours: Sequence, theirs: Sequence) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
    """Both sides' identities. Letter case and leading zeros are ignored only if all then pair."""
    exact = _identities(ours), _identities(theirs)
    if set(exact[0]) == set(exact[1]):
        return exact
    loose = [_identities([_loosen(name) for name in names]) for names in (ours, theirs)]
    all_pair = set(loose[0]) == set(loose[1]) and len(set(loose[0])) == len(ours) == len(theirs)
    return (loose[0], loose[1]) if all_pair else exact


def _loosen(name: str) -> str:
    return re.sub(r"(?<![\d.])0+(?=\d)", "", name.casefold())


def _identities(names: Sequence[str]) -> list[tuple[str, ...]]:
    """What is left of each name without all that the names share."""
    parts = [name.replace(os.sep, "/").split("/") for name in names]
    aligned = len(set(map(len, parts))) == 1
    columns: dict[tuple[str, ...], None] = {}  # one that repeats another says nothing new
    for texts in zip(*parts, strict=True) if aligned else [tuple(names)]:
        if len(set(texts)) > 1:
            columns |= dict.fromkeys(_varying(texts))
    return list(zip(*columns, strict=True)) or [()] * len(names)


def _varying(texts: Sequence[str]) -> list[tuple[str, ...]]:
    """The columns of tokens in which the texts differ."""
    rows = [_TOKEN.findall(text) for text in texts]
    if len(set(map(len, rows))) == 1:
        return [column for column in zip(*rows, strict=True) if len(set(column)) > 1]
    start = _shared_start(rows)
    end = _shared_start([row[start:][::-1] for row in rows])
    return [tuple("".join(row[start : len(row) - end]) for row in rows)]


def _shared_start(rows: Sequence[Sequence[str]]) -> int:
    """How many items all the rows start with."""
    differing = (i for i, items in enumerate(zip(*rows, strict=False)) if len(set(items)) > 1)
    return next(differing, min(map(len, rows)))


def without_shared_ending(names: Sequence[str]) -> list[str]:
    """The names without the ending that all have, such as "_0000.nii.gz". No word is cut."""
    ending = names[0][len(names[0]) - _shared_start([name[::-1] for name in names]) :]
    length = len(re.sub(r"^[^\W_]*", "", ending))
    return [name[: len(name) - length] for name in names]
