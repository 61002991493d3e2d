"""Load training patches from whole slides, then predict one slide tile by tile.

DATA is a folder with the slides ID.zarr as (x, y, RGB), their masks ID_mask.npy, and the table
of patches patch_info.db.
"""

import contextlib
import sqlite3
import tempfile

import numpy as np
import zarr
from common import data_or, shapes

import gpuload as gl
from gpuload import transforms as T


def make(folder):
    rng = np.random.default_rng(0)
    with contextlib.closing(sqlite3.connect(folder / "patch_info.db")) as database, database:
        database.execute('CREATE TABLE "224" (ID, x, y, patch_size, annotation)')
        for name in ("007", "012", "113"):
            slide = np.full((1200, 900, 3), 243, "uint8")
            slide[200:900, 100:600] = rng.integers(90, 200, (700, 500, 3))
            mask = np.zeros((1200, 900), "uint8")
            mask[200:400, 100:300] = 1
            zarr.create_array(
                folder / f"{name}.zarr", data=slide, chunks=(1000, 1000, 3), zarr_format=2
            )
            np.save(folder / f"{name}_mask.npy", mask)
            for x, y in np.ndindex(4, 3):
                kind = "tumour" if mask[224 * x + 112, 224 * y + 112] else "stroma"
                database.execute(
                    'INSERT INTO "224" VALUES (?, ?, ?, 224, ?)', (name, 224 * x, 224 * y, kind)
                )
    return folder


with data_or(make, __doc__) as data:
    slides = gl.images(data / "{ID}.zarr", axes="xyc")
    masks = gl.images(data / "{ID}_mask.npy", axes="xy")
    table = gl.table(data / "patch_info.db", "224")
    patches = gl.patches({"image": slides, "mask": masks}, (224, 224), gl.corners(table))
    augment = T.compose(T.random_flip(), T.random_color_jitter(0.2, 0.2, white=255), masks=["mask"])
    balanced = gl.sampler(balance="annotation", steps=3)
    with gl.Loader(patches, 10, augment, sampler=balanced) as loader:
        for batch in loader:
            print(shapes(batch, "image", "mask"), sorted(batch["annotation"]))

    # Predict one slide. The tiles have another size than the patches, and skip blank glass.
    slide = gl.images(slides.names[0], axes="xyc")
    tissue = gl.grid(overlap=32, mask=slide, min_share=0.05, test=lambda rgb: rgb.min(axis=0) < 220)
    tiles = gl.patches(slide, (256, 256), tissue)
    with tempfile.TemporaryDirectory() as results:
        with gl.stitch(tiles, f"{results}/darkness.zarr") as stitcher:
            for batch in gl.Loader(tiles, 8):
                stitcher.add(batch, 255 - batch["image"].float().mean(dim=1))  # your model here
        darkness = zarr.open_array(stitcher.path)
        row = darkness[0, darkness.shape[1] // 2]
        print(f"{len(tiles)} tiles gave an array of {darkness.shape}")
        print(f"its middle row has a mean darkness of {row.mean():.1f}")
