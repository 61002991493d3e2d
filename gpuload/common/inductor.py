"""A hint to Inductor about what to keep in memory."""

from torch import Tensor


def materialize(values: Tensor) -> Tensor:
    """Make Inductor compute `values` once, instead of inlining their formula at every use.

    Inlining repeats per-sample work for every voxel. It also costs compile time that doubles with
    each reuse along a chain, which for a few nested hashes means hours. A strided view needs memory
    to look at, so it ends the chain. In eager mode this does nothing.
    """
    values = values.contiguous()
    return values.as_strided(values.shape, values.stride())
