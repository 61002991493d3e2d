"""Padding modes. Reading and the transforms accept the same names."""

from typing import Literal, get_args

import numpy as np

# NumPy's name for each mode, and then what torch, SciPy, OpenCV and MONAI call it.
_Constant = Literal["constant", "zeros", "zero"]
_Edge = Literal["edge", "border", "replicate", "replication", "nearest"]
_Reflect = Literal["reflect", "reflection", "mirror", "reflect_101", "reflect101"]
_Symmetric = Literal["symmetric"]
_Wrap = Literal["wrap", "circular"]
WarpPadMode = Literal[_Constant, _Edge, _Reflect]  # the transforms have only these
PadMode = Literal[WarpPadMode, _Symmetric, _Wrap]

_SPELLINGS = [get_args(mode) for mode in (_Constant, _Edge, _Reflect, _Symmetric, _Wrap)]
PAD_MODES = tuple(names[0] for names in _SPELLINGS)
_MODES = {name: names[0] for names in _SPELLINGS for name in names}


def pad_mode(spelling: str) -> str | None:
    """NumPy's name for a mode. None if it is no mode."""
    return _MODES.get(spelling)


def folded(index: np.ndarray, size: np.ndarray | int, mode: str) -> np.ndarray:
    """The voxel, from 0 to `size - 1`, that any mode but "constant" puts at each index."""
    if mode == "edge":
        return index.clip(0, size - 1)
    if mode == "wrap":
        return index % size
    doubled = mode == "symmetric"  # the outermost layer is its own mirror image
    period = np.maximum(2 * size - 2 * (not doubled), 1)
    return np.minimum(index % period, period - doubled - index % period)
