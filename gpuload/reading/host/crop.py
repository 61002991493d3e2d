"""Run copies out of chunks that lie decoded in host memory."""

import numpy as np

from gpuload.reading.plan.planner import Copies


def crop(copies: Copies, memory: np.ndarray, out: np.ndarray) -> None:
    """Each copy's `source` is a byte of `memory`. `out` is flat."""
    for row in range(len(copies)):
        copy = copies[row]
        part = np.ndarray(copy.extent, out.dtype, memory, copy.source, copy.source_stride)
        target, stride = copy.target * out.itemsize, copy.stride * out.itemsize
        np.ndarray(copy.extent, out.dtype, out, target, stride)[...] = part
