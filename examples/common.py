"""Helpers for the examples: the command line, pictures, and small plates in iohub's layout."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import zarr

import gpuload as gl


def _arguments(about=None):
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("data", nargs="?", type=Path, help="by default, small synthetic data")
    parser.add_argument("--picture", help="save a picture here, if the example draws one")
    parser.add_argument("--label", help="the label image to learn, if the example needs one")
    return parser.parse_args()


def option(name):
    return getattr(_arguments(), name)


def draw(*what, **options):
    """`gl.show`, into the file that --picture names."""
    if path := option("picture"):
        gl.show(*what, **options).savefig(path)


@contextlib.contextmanager
def data_or(make, about):
    """Yield the path from the command line, or else the temporary data that `make` writes."""
    given = _arguments(about).data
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
