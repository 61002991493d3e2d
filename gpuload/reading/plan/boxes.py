"""For chunks that are kept decoded: a plan that reads a box of each, and copies that crop them."""

from typing import NamedTuple

import numpy as np

from gpuload.common.segments import c_strides, starts
from gpuload.reading.cache import Cache
from gpuload.reading.plan.pieces import ChunkedWindows, Pieces
from gpuload.reading.plan.planner import Copies, Plan, plan_pieces


class Boxes(NamedTuple):
    """The part that is kept of each chunk of a read, in its array's indices. It lies in C order."""

    corner: np.ndarray
    extent: np.ndarray


def whole_chunks(chunked: ChunkedWindows) -> Boxes:
    """Each chunk, as far as it lies within its array."""
    shape = chunked.info.chunk_shape[chunked.chunk_array]
    corner = chunked.chunk_index * shape
    return Boxes(corner, np.minimum(shape, chunked.info.shape[chunked.chunk_array] - corner))


def plan_boxes(
    chunked: ChunkedWindows, boxes: Boxes, chunks: np.ndarray, cache: Cache | None = None
) -> Plan:
    """A plan that reads the boxes of these chunks, which ascend, and lays them end to end."""
    extent = boxes.extent[chunks]
    pieces = Pieces(
        array=chunked.chunk_array[chunks],
        origin=boxes.corner[chunks],
        extent=extent,
        target=starts(extent.prod(axis=1)),
        stride=c_strides(extent),
        repeat=np.ones_like(extent),
        chunk=chunks,
    )
    others = np.ones(len(chunked.chunk_array), bool)
    others[chunks] = False
    return plan_pieces(chunked._replace(pieces=pieces, padding=chunked.padding[:0]), cache, others)


def crops(chunked: ChunkedWindows, boxes: Boxes, offsets: np.ndarray) -> Copies:
    """Copies of the pieces whose boxes are kept. `offsets` are in bytes, and -1 for the others."""
    pieces = chunked.pieces[offsets[chunked.pieces.chunk] >= 0]
    stride = (c_strides(boxes.extent) * chunked.arrays[0].dtype.itemsize)[pieces.chunk]
    inside = pieces.origin - boxes.corner[pieces.chunk]
    return Copies(
        span=pieces.chunk,
        source=offsets[pieces.chunk] + np.vecdot(inside, stride),
        source_stride=stride * (pieces.repeat == 1),
        extent=pieces.extent * pieces.repeat,
        target=pieces.target,
        stride=pieces.stride,
    )
