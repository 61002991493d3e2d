"""Make stored text safe to print."""

import re

# Control codes, line separators, marks that reorder text, and bytes of a path that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """One line, in which whatever a terminal would obey is spelled out as in Python."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))
