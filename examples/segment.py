"""Segment nuclei in 3D with nnU-Net's recipe, and add the result to DATA as the label "predicted".

DATA is an OME-Zarr image or plate with a label image, such as 6001240 of the IDR's study idr0062.
The network is tiny, and is scored on the images that it has learnt from.
"""

import numpy as np
import synthetic
import torch
from common import data_or, draw, option
from torch import nn

import gpuload as gl
from gpuload import transforms as T

with data_or(synthetic.nuclei, __doc__) as data:
    images = gl.images(data)
    nuclei = gl.images(data, label=option("label") or next(iter(images.labels), ""), dtype="int64")
    size, warp = (8, 32, 32), T.random_affine(180, [(1, 1), (0.7, 1.4), (0.7, 1.4)], p=0.4)
    source = gl.patches(
        {"image": images, "mask": nuclei},
        size,
        gl.foreground("mask", 1200, share=1 / 3),
        read_size=T.read_size(warp, size),  # the warp's margin is read around the patch
        pad="reflect",
    )
    whole = np.asarray(images[0], np.float32).swapaxes(0, images[0].axes.index("c"))
    whole = whole.reshape(len(whole), -1)
    normalize = T.normalize(whole.mean(axis=1).tolist(), whole.std(axis=1).tolist())
    augment = T.compose(
        warp,
        T.center_crop(size),
        normalize,
        T.random_noise((0, 0.1), p=0.1),
        T.random_blur((0.5, 1), p=0.2),
        T.random_gain((0.75, 1.25), p=0.15),
        T.random_contrast((0.75, 1.25), p=0.15),
        T.random_low_resolution((0.5, 1), p=0.25),
        T.random_gamma((0.7, 1.5), p=0.3),
        T.random_flip(),
        masks=["mask"],
    )
    loader = gl.Loader(source, 8, T.compile(augment), shuffle=True, seed=0)
    draw(loader)

    torch.manual_seed(0)
    layers = [nn.Conv3d(len(whole), 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 8, 3, padding=1)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Conv3d(8, 1, 1)).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for batch in loader:
        target = (batch["mask"] > 0).float()
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(batch["image"]), target).backward()
        optimizer.step()
    print(loader.explain())

    # Overlapping probabilities are blended, and then rounded to the label's integers.
    tiles = gl.patches(images, (16, 64, 64), gl.grid(overlap=0.25), pad="reflect")
    options = {"blend": "gaussian", "dtype": "uint8", "overwrite": True}
    with gl.stitch(tiles, data, label="predicted", **options) as result:
        for batch in gl.Loader(tiles, 4, normalize):
            result.add(batch, model(batch["image"]).sigmoid())

    predicted = np.asarray(gl.images(data, label="predicted")[0]) > 0
    truth = np.asarray(nuclei[0]) > 0
    dice = 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum())
    print(f"Dice on {images.names[0]}: {dice:.3f}")
    assert dice > 0.7
