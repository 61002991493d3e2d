"""`Layout`: how an array's chunks are encoded, in the same terms for every format."""

import enum
import math
from dataclasses import dataclass, field

import numpy as np


class Codec(enum.IntEnum):
    """Compression formats. `reading/cuda/kernels/parse.cu` uses the same numbers."""

    RAW = 0
    ZSTD = 1
    LZ4 = 2
    ZLIB = 3
    GZIP = 4
    OTHER = 5  # blosclz and snappy, which occur only inside blosc
    LZW = 6
    JPEG = 7


TIFF_CODECS = (Codec.LZW, Codec.JPEG)  # libtiff decodes these, on the host
MAX_FILTERED_BYTES = 2**31  # of a chunk with `row_nbytes`, since unshuffling counts in 32 bits


@dataclass(frozen=True)
class Sharding:
    """Several chunks in one file, found through an index of (offset, size) pairs."""

    grid: tuple[int, ...]  # chunks per shard along each axis
    index_first: bool
    index_checksum: bool
    index_dtype: str
    index_order: tuple[int, ...]  # the grid's axes and the pair's, from slowest to fastest

    @property
    def index_nbytes(self) -> int:
        return 16 * math.prod(self.grid) + (4 if self.index_checksum else 0)


@dataclass(frozen=True)
class Layout:
    """The encoding of one chunk. Arrays with equal layouts take the same code on every route."""

    stored_dtype: np.dtype  # with the byte order that it has in the file
    order: tuple[int, ...]  # the axes, from slowest to fastest in the file
    codec: Codec
    blosc: bool = False  # `codec` compresses the blocks of a blosc frame
    shuffle: str = ""  # blosc's, as the metadata gives it; each frame's own header decides
    checksum: bool = False  # a crc32c follows the encoded bytes
    sharding: Sharding | None = None
    clipped: bool = False  # a chunk ends at the array's border, as a TIFF file's last strip does
    # Before it was compressed, each run of `row_nbytes` may have gone through two filters.
    row_nbytes: int = 0
    byte_planes: bool = False  # first all its values' first bytes, then their second, and so on
    delta_nbytes: int = 0  # then numbers of this width were replaced by their difference
    delta_step: int = 0  # from the number that lies this many before
    tiff_header: bytes = field(default=b"", repr=False)  # for `TIFF_CODECS`: see `tiff_header.py`

    @property
    def codecs(self) -> str:
        codec = self.codec.name.lower()
        compression = f"blosc-{codec} {self.shuffle}".strip() if self.blosc else codec
        checksum = ", crc32c" if self.checksum else ""
        sharded = ", sharded" if self.sharding else ""
        filtered = ", predictor" if self.delta_nbytes else ", shuffle" if self.byte_planes else ""
        return compression + filtered + checksum + sharded

    def __str__(self) -> str:
        return f"{self.stored_dtype.name}, {self.codecs}"


def axis_order(ndim: int, fortran: bool = False) -> tuple[int, ...]:
    """`Layout.order` for C order or Fortran order."""
    return tuple(reversed(range(ndim)) if fortran else range(ndim))
