"""Globs and path templates, such as "slides/{ID}.zarr", and how their matches pair up."""

import glob
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_TOKEN = re.compile(r"(\{[A-Za-z_]\w*\}|\*\*/|\*+|\?|\[[^\]/]+\])")
_DEEPEST = 4  # folders that one placeholder may stand for


class Match(NamedTuple):
    path: str
    key: str  # what the placeholders stood for or, with none, the wildcards
    named: dict[str, str]


def is_pattern(text: str) -> bool:
    return _TOKEN.search(text) is not None


def matcher(pattern: str) -> re.Pattern[str]:
    """A regular expression with a group for each wildcard and placeholder."""
    pieces, seen = _TOKEN.split(pattern), set()
    for i, piece in enumerate(pieces):
        if i % 2 == 0:
            pieces[i] = re.escape(piece)
        elif piece.startswith("{"):
            pieces[i] = f"(?P={piece[1:-1]})" if piece in seen else f"(?P<{piece[1:-1]}>.+?)"
            seen.add(piece)
        else:
            pieces[i] = {"**/": "((?:.*/)?)", "**": "(.*)", "*": "([^/]*)"}.get(piece, "([^/])")
    return re.compile("".join(pieces), re.DOTALL)


def expand(pattern: str | os.PathLike[str]) -> list[Match]:
    """The local paths that match, sorted. Only what was typed is a pattern, not the folder here.

    A placeholder that is a whole folder name may stand for several, as "A/1/0" does in a plate.
    """
    text = os.path.normpath(os.path.expanduser(pattern)).replace(os.sep, "/")
    nesting = re.search(r"(?<![^/])\{[A-Za-z_]\w*\}(?=/)", text)
    found: list[str] = []
    for depth in range(_DEEPEST if nesting else 1):
        at = nesting.start() if nesting else 0
        wild = re.sub(r"\{[A-Za-z_]\w*\}", "*", text[:at] + "*/" * depth + text[at:])
        if found := glob.glob(wild, recursive=True):
            break
    expression = matcher(text)
    matches = filter(None, (expression.fullmatch(p.replace(os.sep, "/")) for p in sorted(found)))
    return [
        Match(os.path.abspath(m[0]), "/".join(m.groupdict().values() or m.groups()), m.groupdict())
        for m in matches
    ]


def pair(
    lead: str, lead_keys: Sequence[str | None], name: str, keys: Sequence[str | None], what: str
) -> Sequence[int]:
    """Which item of the field `name` goes with each of the field `lead`.

    Items with the same keys pair by them, since "1" and "10" sort differently before "." and "_".
    Items whose keys have nothing in common pair in order.
    """
    ours, theirs = set(lead_keys), set(keys)
    keyed = None not in ours | theirs and len(ours) == len(lead_keys) and len(theirs) == len(keys)
    if keyed and ours == theirs:
        positions = {key: i for i, key in enumerate(keys)}
        return [positions[key] for key in lead_keys]
    lone = min(ours ^ theirs, key=str) if keyed and ours & theirs else None
    if len(keys) != len(lead_keys) or lone is not None:
        example = f", and only {lead if lone in ours else name!r} has {lone!r}" * (lone is not None)
        raise ValueError(
            f"{lead!r} has {len(lead_keys)} {what} and {name!r} has {len(keys)}{example}: each "
            "field needs one for each of the others. To pair other names in order, give lists"
        )
    return range(len(keys))
