"""Globs and path templates, such as "slides/{ID}.zarr"."""

import glob
import os
import re
from typing import NamedTuple

_PLACEHOLDER = r"\{[A-Za-z_]\w*\}"
_TOKEN = re.compile(rf"({_PLACEHOLDER}|\*\*/|\*+|\?|\[[^\]/]+\])")  # a placeholder or a wildcard
_WILDCARDS = {"**/": "((?:.*/)?)", "**": "(.*)", "*": "([^/]*)"}  # any other is one character
_MAX_DEPTH = 4  # of the folders that one placeholder may stand for


class Match(NamedTuple):
    path: str
    key: str  # what the placeholders stood for or, with none, the wildcards
    named: dict[str, str]  # the value of each placeholder


def is_pattern(text: str) -> bool:
    return _TOKEN.search(text) is not None


def matcher(pattern: str) -> re.Pattern[str]:
    """A regular expression with a group for each wildcard and placeholder."""
    parts = _TOKEN.split(pattern)  # literal text and tokens alternate
    expression = re.escape(parts[0])
    for token, literal in zip(parts[1::2], parts[2::2], strict=True):
        if token.startswith("{"):
            name = token.strip("{}")
            expression += f"(?P={name})" if f"(?P<{name}>" in expression else f"(?P<{name}>.+?)"
        else:
            expression += _WILDCARDS.get(token, "([^/])")
        expression += re.escape(literal)
    return re.compile(expression, re.DOTALL)


def expand(pattern: str | os.PathLike[str]) -> list[Match]:
    """The local paths that match, sorted. The working directory is never taken for a pattern.

    A placeholder that is a whole folder name may stand for several, as "A/1/0" does in a plate.
    """
    text = os.path.normpath(os.path.expanduser(pattern)).replace(os.sep, "/")
    folder = re.search(rf"(?<![^/]){_PLACEHOLDER}(?=/)", text)
    at = folder.start() if folder else 0
    for depth in range(_MAX_DEPTH if folder else 1):
        deepened = text[:at] + "*/" * depth + text[at:]
        if found := glob.glob(re.sub(_PLACEHOLDER, "*", deepened), recursive=True):
            break
    paths = [path.replace(os.sep, "/") for path in sorted(found)]
    return [
        Match(os.path.abspath(m[0]), "/".join(m.groupdict().values() or m.groups()), m.groupdict())
        for m in filter(None, map(matcher(text).fullmatch, paths))
    ]
