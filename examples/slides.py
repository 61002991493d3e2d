"""Compute features of tissue at 1 µm a pixel, split by patient, and write a heatmap.

DATA is a folder of SVS or TIFF slides. Its cohort.csv has the columns slide and patient.
The heatmaps go to heatmaps.zarr there.
"""

import numpy as np
import synthetic
import torch
from common import data_or, draw

import gpuload as gl
from gpuload import transforms as T


def features(rgb):
    """The optical density of each colour. Put your encoder here."""
    return -(rgb + 1e-3).log().mean(dim=(2, 3))


def tissue_tiles(slides):
    """Each slide is read at its best level. Tiles with less than half tissue are left out."""
    coarse = gl.images(slides.paths, level=-1)
    tissue = gl.grid(border="drop", mask=coarse, min_share=0.5, test=lambda rgb: rgb.min(0) < 220)
    return gl.patches(slides, (32, 32), tissue, spacing=1.0)


with data_or(synthetic.slides, __doc__) as data:
    files = [path for path in sorted(data.iterdir()) if path.suffix in (".svs", ".tif", ".tiff")]
    slides = gl.images(files, table=data / "cohort.csv")
    print("pixel sizes in µm:", [slide.spacing["x"] for slide in slides])
    train, test = gl.split(slides, [0.5, 0.5], by="patient")
    assert set(train.table["patient"]).isdisjoint(test.table["patient"])

    to_unit = T.normalize_range(0, 255)
    known = torch.cat([features(b["image"]) for b in gl.Loader(tissue_tiles(train), 64, to_unit)])
    print(f"{len(known)} tiles of the patients {sorted(set(train.table['patient']))}")

    # A tile's score is the share of the training tiles that are paler.
    tiles = tissue_tiles(test)
    options = {"ome": True, "channels": ["density"], "overwrite": True}
    with gl.stitch(tiles, data / "heatmaps.zarr", **options) as result:
        for batch in gl.Loader(tiles, 64, to_unit):
            paler = known.sum(1) < features(batch["image"]).sum(1, keepdim=True)
            result.add(batch, paler.float().mean(1))

    heatmaps = gl.images([result.path / n for n in result.names] if len(test) > 1 else result.path)
    draw({"slide": test, "heatmap": heatmaps})
    scores = np.asarray(heatmaps[0])[0]
    print(f"a heatmap of {scores.shape}, with pixels of {heatmaps[0].spacing} µm")
    assert heatmaps[0].spacing == {"y": 32, "x": 32}
    assert scores.min() == 0  # glass
    assert scores.max() > 0.8
