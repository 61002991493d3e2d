"""One dtype for a column whose dtype differs between the sources of a `gl.concat`."""

from collections.abc import Sequence

import numpy as np

from gpuload.common.dtypes import check_exact


def common_dtype(name: str, columns: Sequence[np.ndarray]) -> np.dtype:
    """NumPy's promotion, except that no integer is rounded."""
    dtype = np.result_type(*{values.dtype for values in columns})
    if dtype.kind == "f" and all(values.dtype.kind in "biu" for values in columns):
        # NumPy makes float64 of uint64 and a signed type.
        if all(int(values.max(initial=0)) < 2**63 for values in columns):
            return np.dtype(np.int64)
        if all(int(values.min(initial=0)) >= 0 for values in columns):
            return np.dtype(np.uint64)
    for values in columns:
        check_exact(name, values, dtype)
    return dtype
