"""Short hashes. Saved states hold them, so a change here would invalidate those states."""

import hashlib
from typing import Any

import numpy as np


def digest(*values: Any) -> str:
    """Hash arrays by their values and anything else by its `repr`, alike on every machine."""
    result = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            wide = "<f8" if value.dtype.kind == "f" else "<i8"
            for low in range(0, len(value), 1 << 20):
                result.update(value[low : low + (1 << 20)].astype(wide).tobytes())
        else:
            result.update(repr(value).encode())
    return result.hexdigest()[:12]
