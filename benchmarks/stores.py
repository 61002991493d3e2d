"""The benchmarks' stores. They are made once, and compress like real images."""

import functools
import os
import shutil
from pathlib import Path

import numpy as np
import zarr
from scipy import ndimage
from zarr.codecs import BloscCodec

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


@kept
def plate(path):
    """iohub's default layout: 64 chunks of 64 MiB, so a batch's windows seldom share one."""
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
            chunks=(1, 1, 16, 1024, 1024),
            dtype="float32",
            compressors=BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle"),
        )
        for t in range(TIMEPOINTS):
            array[t] = np.stack([np.roll(v, rng.integers(1024, size=2), (1, 2)) for v in volumes])


def plate_arrays():
    return [plate() / f"A/1/{i}/0" for i in range(FIELDS_OF_VIEW)]
