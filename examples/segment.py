"""Train a small network to find nuclei in an OME-Zarr image or plate that has a label image.

Without a path, it first writes a small synthetic plate.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import ome, write_image, write_wells
from torch import nn

import gpuload as gl
from gpuload import transforms as T

BATCH_SIZE = 8
STEPS = 25  # per epoch
MAX_EPOCHS = 12


def make_plate(path):
    """Write four wells of round nuclei, with the layout and codec that iohub uses."""
    rng = np.random.default_rng(0)
    z, y, x = np.ogrid[:16, :256, :256]
    for _, group in write_wells(path, ["A/1", "A/2", "B/1", "B/2"]):
        nuclei = np.zeros((16, 256, 256), np.uint16)
        for number, (cz, cy, cx) in enumerate(rng.random((70, 3)) * nuclei.shape, 1):
            distance = 4 * (z - cz) ** 2 + (y - cy) ** 2 + (x - cx) ** 2
            nuclei[distance < rng.uniform(60, 160)] = number
        image = rng.poisson([200 - 12 * (nuclei > 0), 20 + 9 * (nuclei > 0)]).astype(np.uint16)
        field = write_image(group, "0", image, ["Phase3D", "GFP"])
        labels = field.create_group("labels", attributes=ome(labels=["nuclei"]))
        write_image(labels, "nuclei", nuclei[None])
    return path


def make_loader(path, label):
    images = gl.images(path)
    if label is None and not images.labels:
        raise ValueError(f"{path} has no label image to learn from")
    # Shrink the patch to fit small images, and leave out Z for 2D ones.
    lengths = images[0].lengths
    wanted = {"z": 8, "y": 64, "x": 64}
    size = {axis: min(n, lengths[axis]) for axis, n in wanted.items() if lengths.get(axis, 1) > 1}
    source = gl.patches(
        {"image": images, "mask": gl.images(path, label=label or images.labels[0])},
        size=size,
        at=gl.anywhere(BATCH_SIZE * STEPS),
    )
    augment = T.compose(
        T.percentile_normalize(1, 99),
        T.random_affine(degrees=180, scale=(0.9, 1.1)),
        T.random_flip(axes=(-2, -1)),
        T.center_crop((size["y"] * 3 // 4, size["x"] * 3 // 4)),
        T.random_noise(std=(0.0, 0.1), p=0.5),
        masks=["mask"],
    )
    return gl.Loader(source, BATCH_SIZE, T.compile(augment), shuffle=True, seed=0)


def train(loader, example):
    """Train until the loss has fallen by a third. Return whether it did."""
    torch.manual_seed(0)
    conv = nn.Conv3d if example.ndim == 5 else nn.Conv2d
    layers = [
        conv(example.shape[1], 8, 3, padding=1),
        nn.ReLU(),
        conv(8, 8, 3, padding=1),
        nn.ReLU(),
    ]
    model = nn.Sequential(*layers, conv(8, 1, 1)).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    history = []
    for epoch in range(MAX_EPOCHS):
        began = time.perf_counter()
        total = 0
        for batch in loader:
            target = batch["mask"].bool().any(1, keepdim=True).float()
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch["image"]), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        history.append(float(total) / len(loader))
        speed = len(loader.source) / (time.perf_counter() - began)
        print(f"epoch {epoch}: loss {history[-1]:.3f}, {speed:,.0f} samples/s", flush=True)
        if epoch >= 2 and history[-1] < history[0] * 2 / 3:
            return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="an OME-Zarr image or plate")
    parser.add_argument("--label", help="which label image to learn; by default the first")
    parser.add_argument("--picture", help="save a picture of one augmented batch here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            loader = make_loader(args.data or make_plate(Path(folder) / "plate.zarr"), args.label)
        except (OSError, ValueError) as error:
            sys.exit(f"error: {error}")
        with loader:
            print(loader.source, flush=True)
            first = loader.peek()
            if args.picture:
                gl.show(first).savefig(args.picture)
            fell = train(loader, first["image"])
            print(loader.explain())
    if not fell:
        sys.exit("the loss did not fall")


if __name__ == "__main__":
    main()
