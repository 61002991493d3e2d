"""Decode one JPEG or LZW tile just as the C core's threads do."""

import numpy as np

from gpuload.formats.codecs.layout import Layout
from gpuload.reading.native import library
from gpuload.reading.native.jobs import Struct


def decode(layout: Layout, source: np.ndarray, nbytes: int) -> np.ndarray | None:
    """None if libtiff is absent, or refuses a tile of an unusual form. Damage is a `ValueError`."""
    core = library.load()
    if core is None or (libtiff := library.from_imagecodecs("Libtiff")) is None:
        return None
    target = np.empty(nbytes, np.uint8)
    message = np.zeros(library.SOURCE.enum("Message")["MESSAGE_BYTES"], np.uint8)
    tile = Struct(
        "Tile",
        libtiff=libtiff,
        codec=layout.codec,
        header=np.frombuffer(layout.tiff_header, np.uint8),
        source=source,
        nbytes=len(source),
        row_nbytes=layout.row_nbytes,
        target=target,
        decoded=nbytes,
        message=message,
    )
    outcome, outcomes = core.library.decode_tile(tile.address), library.SOURCE.enum("Outcome")
    if outcome == outcomes["DAMAGED"]:
        text = message.tobytes().rstrip(b"\0").decode()
        raise ValueError(f"a tile or strip cannot be decoded: {text}")
    return target if outcome == outcomes["DECODED"] else None
