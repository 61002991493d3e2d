"""The benchmarks' stores. They are made once, and compress like real images.

`python -m benchmarks.stores [NAME ...]` writes them ahead of a run, all at once.
"""

import functools
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numcodecs
import numpy as np
import zarr
from scipy import ndimage
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

from benchmarks.sizes import sized
from gpuload.storage import files

FOLDER = Path(os.environ.get("GPULOAD_BENCH_DATA", Path(__file__).parent / "data"))
FOLDER /= sized("", "small")
FIELDS_OF_VIEW, TIMEPOINTS = sized((8, 4), (2, 2))
SIDE = sized(1024, 128)  # of a plate's images
SLIDE_TILE = sized((2000, 2000), (200, 200))  # a slide has ten by ten
STACK, PLANES = (1, 1, 16, SIDE, SIDE), (1, 1, 1, SIDE, SIDE)
CHANNELS = ["Phase3D", "GFP"]
BITSHUFFLED = BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle")
ALL = {}


def image(shape, rng, photons=1500):
    """A smooth field with Poisson noise. As float32 it compresses about 3:1."""
    coarse = rng.random([max(2, n // 32) for n in shape], np.float32)
    smooth = ndimage.zoom(coarse, np.divide(shape, coarse.shape), order=1)
    return rng.poisson(photons * (0.2 + 1.6 * smooth)).astype(np.float32)


def on_all_cores(function, items):
    """NumPy, SciPy and the codecs release the GIL."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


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

    ALL[make.__name__.replace("_", "-")] = path
    return path


@functools.cache
def plate_volumes():
    rngs = map(np.random.default_rng, range(len(CHANNELS)))
    return on_all_cores(functools.partial(image, (16, SIDE, SIDE)), rngs)


def write_plate(path, dtype="float32", compressors=BITSHUFFLED, **layout):
    volumes = [volume.astype(dtype) for volume in plate_volumes()]
    root = zarr.create_group(path, attributes={"ome": {"plate": {"wells": [{"path": "A/1"}]}}})
    fields = [{"path": str(i)} for i in range(FIELDS_OF_VIEW)]
    well = root.create_group("A/1", attributes={"ome": {"well": {"images": fields}}})
    multiscale = {"axes": [{"name": axis} for axis in "tczyx"], "datasets": [{"path": "0"}]}
    ome = {"multiscales": [multiscale], "omero": {"channels": [{"label": c} for c in CHANNELS]}}
    shape = (TIMEPOINTS, len(CHANNELS), 16, SIDE, SIDE)
    groups = [well.create_group(field["path"], attributes={"ome": ome}) for field in fields]
    arrays = [
        group.create_array("0", shape=shape, dtype=dtype, compressors=compressors, **layout)
        for group in groups
    ]

    def write(place):
        field, t, channel = place
        shift = np.random.default_rng(place).integers(SIDE, size=2)
        arrays[field][t, channel] = np.roll(volumes[channel], shift, (1, 2))

    on_all_cores(write, np.ndindex(len(arrays), *shape[:2]))


@kept
def plate(path):
    """iohub's default layout: 64 chunks of 64 MiB, so a batch's windows seldom share one."""
    write_plate(path, chunks=STACK)


@kept
def sharded(path):
    """VisCy's layout."""
    write_plate(path, chunks=(1, 1, 16, SIDE // 4, SIDE // 4), shards=STACK)


# The same plate as uint16, in other layouts that people use.
OTHER_PLATES = {
    "plate-uint16": {"chunks": STACK},
    "lz4-planes": {"chunks": PLANES, "compressors": BloscCodec(cname="lz4", shuffle="shuffle")},
    "gzip-shards": {
        "chunks": (1, 1, 4, SIDE // 8, SIDE // 8),
        "shards": STACK,
        "compressors": GzipCodec(level=1),
    },
    "uncompressed": {"chunks": (1, 1, 16, SIDE // 4, SIDE // 4), "compressors": None},
    "zstd-planes": {"chunks": PLANES, "compressors": ZstdCodec()},
    "zstd-large": {"chunks": (1, 1, 16, SIDE // 2, SIDE // 2), "compressors": ZstdCodec()},
}
for name, layout in OTHER_PLATES.items():
    writer = functools.partial(write_plate, dtype="uint16", **layout)
    writer.__name__ = name
    kept(writer)


def plate_arrays(store=plate):
    return [store() / f"A/1/{i}/0" for i in range(FIELDS_OF_VIEW)]


def tiled(path, tile, counts, **layout):
    """An array of shifted copies of one tile."""
    shape = np.multiply(tile.shape, counts).tolist()
    array = zarr.create_array(path, shape=shape, dtype=tile.dtype, **layout)

    def write(index):
        region = tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, tile.shape, strict=True))
        shift = np.random.default_rng(index).integers(tile.shape[1], size=2)
        array[region] = np.roll(tile, shift, (0, 1))

    on_all_cores(write, np.ndindex(*counts))


@kept
def volume(path):
    shape = sized((256, 256, 512), (32, 64, 64))
    tile = image(shape, np.random.default_rng(0)).astype(np.uint16)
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
    tile = image((*SLIDE_TILE, 3), np.random.default_rng(0), 100)
    write_slide(path, tile.clip(0, 255).astype(np.uint8))


@kept
def half_blank_slide(path):
    write_slide(path, tissue(SLIDE_TILE, np.random.default_rng(0)))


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


if __name__ == "__main__":
    zarr.config.set({"async.concurrency": os.cpu_count()})
    on_all_cores(lambda name: ALL[name](), sys.argv[1:] or ALL)
