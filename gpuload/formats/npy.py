"""`.npy` files, read by byte range as one uncompressed chunk."""

import tokenize

import numpy as np

from gpuload.errors import ReadError
from gpuload.formats.array import Array
from gpuload.formats.layout import Codec, Layout


class NpyArray(Array):
    def __init__(self, path: str) -> None:
        try:
            with open(path, "rb") as file:
                old = np.lib.format.read_magic(file) == (1, 0)
                read = (
                    np.lib.format.read_array_header_1_0
                    if old
                    else np.lib.format.read_array_header_2_0
                )
                shape, fortran, dtype = read(file)
                self._offset = file.tell()
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise ReadError(f"{path} is not a valid .npy file: {error}") from error
        order = tuple(range(len(shape)))[:: -1 if fortran else 1]
        chunks = tuple(max(n, 1) for n in shape)
        super().__init__(path, shape, dtype, chunks, layout=Layout(dtype, order, Codec.RAW))

    @property
    def anchor(self) -> str:
        return self.name

    def file_of(self, index: tuple[int, ...]) -> str:
        return self.name

    def data_offset(self) -> int:
        return self._offset
