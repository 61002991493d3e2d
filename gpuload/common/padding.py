"""The names of padding modes. Reading and the transforms accept the same ones."""

# NumPy's name for each mode, and what torch, SciPy, OpenCV and MONAI call it.
_SPELLINGS = {
    "constant": ("zeros", "zero"),
    "edge": ("border", "replicate", "replication", "nearest"),
    "reflect": ("reflection", "mirror", "reflect_101", "reflect101"),
    "symmetric": (),
    "wrap": ("circular",),
}
PAD_MODES = tuple(_SPELLINGS)
_MODES = {name: mode for mode, others in _SPELLINGS.items() for name in (mode, *others)}


def pad_mode(spelling: str) -> str | None:
    """NumPy's name for a mode. None if it is no mode."""
    return _MODES.get(spelling)
