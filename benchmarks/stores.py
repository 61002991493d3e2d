"""The benchmarks' stores. They are made once, and compress like real images."""

import functools
import os
import shutil
import time
from pathlib import Path

import numcodecs
import numpy as np
import zarr
from scipy import ndimage
from zarr.codecs import BloscCodec, ZstdCodec

from gpuload.formats.storage import files

FOLDER = Path(os.environ.get("GPULOAD_BENCH_DATA", Path(__file__).parent / "data"))
FIELDS_OF_VIEW, TIMEPOINTS = 8, 4
CHANNELS = ["Phase3D", "GFP"]


def image(shape, rng, photons=1500):
    """A smooth field with Poisson noise. As float32 it compresses about 3:1."""
    coarse = rng.random([max(2, n // 32) for n in shape], np.float32)
    smooth = ndimage.zoom(coarse, np.divide(shape, coarse.shape), order=1)
    return rng.poisson(photons * (0.2 + 1.6 * smooth)).astype(np.float32)


def kept(make):
    @functools.wraps(make)
    def path():
        final = FOLDER / f"{make.__name__}.zarr"
        if not final.exists():
            print(f"writing {final}", flush=True)
            partial = final.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(final)
        return final

    return path


def write_plate(path, **layout):
    rng = np.random.default_rng(0)
    volumes = [image((16, 1024, 1024), rng) for _ in CHANNELS]
    root = zarr.create_group(path, attributes={"ome": {"plate": {"wells": [{"path": "A/1"}]}}})
    fields = [{"path": str(i)} for i in range(FIELDS_OF_VIEW)]
    well = root.create_group("A/1", attributes={"ome": {"well": {"images": fields}}})
    multiscale = {"axes": [{"name": axis} for axis in "tczyx"], "datasets": [{"path": "0"}]}
    ome = {"multiscales": [multiscale], "omero": {"channels": [{"label": c} for c in CHANNELS]}}
    for field in fields:
        array = well.create_group(field["path"], attributes={"ome": ome}).create_array(
            "0",
            shape=(TIMEPOINTS, len(CHANNELS), 16, 1024, 1024),
            dtype="float32",
            compressors=BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle"),
            **layout,
        )
        for t in range(TIMEPOINTS):
            array[t] = np.stack([np.roll(v, rng.integers(1024, size=2), (1, 2)) for v in volumes])


@kept
def plate(path):
    """iohub's default layout: 64 chunks of 64 MiB, so a batch's windows seldom share one."""
    write_plate(path, chunks=(1, 1, 16, 1024, 1024))


@kept
def sharded(path):
    """VisCy's layout."""
    write_plate(path, chunks=(1, 1, 16, 256, 256), shards=(1, 1, 16, 1024, 1024))


def plate_arrays(store=plate):
    return [store() / f"A/1/{i}/0" for i in range(FIELDS_OF_VIEW)]


def tiled(path, tile, counts, **layout):
    """An array of shifted copies of one tile."""
    rng = np.random.default_rng(0)
    shape = np.multiply(tile.shape, counts).tolist()
    array = zarr.create_array(path, shape=shape, dtype=tile.dtype, **layout)
    for index in np.ndindex(*counts):
        region = tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, tile.shape, strict=True))
        array[region] = np.roll(tile, rng.integers(tile.shape[1], size=2), (0, 1))


@kept
def volume(path):
    tile = image((256, 256, 512), np.random.default_rng(0)).astype(np.uint16)
    tiled(
        path,
        tile,
        (2, 4, 4),
        chunks=(32, 64, 64),
        shards=tile.shape,
        compressors=ZstdCodec(level=3),
    )


def tissue(shape, rng):
    """RGB of which half is blank glass, as on a slide. lz4 finds nothing to save in noise alone."""
    stain = np.stack([image(shape, rng, photons=60) for _ in range(3)], axis=-1)
    covered = ndimage.gaussian_filter(image(shape, rng), 4) > 1500
    return np.where(covered[..., None], 255 - stain, 243).clip(0).astype(np.uint8)


@kept
def slide(path):
    write_slide(
        path, image((2000, 2000, 3), np.random.default_rng(0), 100).clip(0, 255).astype(np.uint8)
    )


@kept
def half_blank_slide(path):
    write_slide(path, tissue((2000, 2000), np.random.default_rng(0)))


def write_slide(path, tile):
    """PathFlowAI's layout."""
    layout = {"chunks": (1000, 1000, 3), "zarr_format": 2, "compressors": numcodecs.Blosc("lz4")}
    tiled(path, tile, (10, 10, 1), **layout)


def write_small_slides(folder, count):
    """0.zarr, 1.zarr and so on, as (y, x, RGB). They are links to the same files."""
    options = {"chunks": (256, 256, 3), "zarr_format": 2, "compressors": numcodecs.Blosc("lz4")}
    zarr.create_array(
        f"{folder}/0.zarr", data=tissue((512, 512), np.random.default_rng(0)), **options
    )
    for i in range(1, count):
        shutil.copytree(f"{folder}/0.zarr", f"{folder}/{i}.zarr", copy_function=os.link)
    time.sleep(files.SETTLING_NS / 1e9)


def warm(path):
    """Bring a store into the page cache."""
    for file in path.rglob("*"):
        if file.is_file():
            file.read_bytes()
