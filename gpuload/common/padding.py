"""The names of padding modes. Reading and the transforms accept the same ones."""

from typing import Literal, get_args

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
