"""Byte counts as people spell them."""

import numbers
import re


def parse_bytes(size: int | float | str, option: str, *, zero: bool = False) -> int:
    """A size such as 4096, "500MB" or "1.5 GiB", in bytes."""
    text = f"{size:f}" if isinstance(size, numbers.Real) else str(size).lower()
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", text)
    if match is None or isinstance(size, bool) or (float(match[1]) == 0 and not zero):
        raise ValueError(f"{option}={size!r} is not a size: give bytes, or text such as '2GB'")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def spell_bytes(nbytes: float) -> str:
    """Such as "1.5 GB"."""
    power = min(max(len(str(int(nbytes))) - 1, 0) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {' kMGT'[power].strip()}B"
