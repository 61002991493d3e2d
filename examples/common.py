"""Helpers for the examples: parse the command line, and write small plates in iohub's layout."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import zarr


@contextlib.contextmanager
def data_or(make, about):
    """Yield the path from the command line, or else the temporary data that `make` writes."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("data", nargs="?", type=Path, help="by default, small synthetic data")
    given = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield given or make(Path(folder))
        except (OSError, ValueError) as error:
            sys.exit(f"error: {error}")


def ome(**entries):
    return {"ome": {"version": "0.5", **entries}}


def write_image(parent, name, data, channels=(), **attributes):
    """Write an OME-Zarr image whose axes are the last of t, c, z, y and x."""
    kinds = {"t": "time", "c": "channel"}
    axes = [{"name": a, "type": kinds.get(a, "space")} for a in "tczyx"[-data.ndim :]]
    scale = {"type": "scale", "scale": [1] * data.ndim}
    multiscale = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": [scale]}]}
    omero = {"channels": [{"label": channel} for channel in channels]}
    group = parent.create_group(
        name, attributes=ome(multiscales=[multiscale], omero=omero) | attributes
    )
    codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle")
    chunks = (*[1] * (data.ndim - 3), *data.shape[-3:])
    group.create_array("0", data=data, chunks=chunks, compressors=codec)
    return group


def write_wells(path, wells):
    """Write a plate. Yield each well's path and group, in which the caller writes the image "0"."""
    plate = zarr.create_group(path, attributes=ome(plate={"wells": [{"path": w} for w in wells]}))
    for well in wells:
        yield well, plate.create_group(well, attributes=ome(well={"images": [{"path": "0"}]}))


def shapes(batch, *names):
    return ", ".join(f"{name} {tuple(batch[name].shape)}" for name in names)
