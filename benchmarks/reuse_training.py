"""Whether `local=` harms training: `python -m benchmarks.reuse_training DATA SEED [LOCAL]`.

DATA is image 6001240 of the IDR's study idr0062. The recipe and the network are those of
`examples/segment.py`. It learns from the planes below 120, and is scored on those from 128 on.
"""

import sys
import time

import numpy as np
import torch
from torch import nn

import gpuload as gl
from gpuload import transforms as T

SIZE, TRAINING, VALIDATION = (8, 32, 32), (0, 120), slice(128, None)


def train(images, nuclei, normalize, seed, local):
    warp = T.random_affine(180, [(1, 1), (0.7, 1.4), (0.7, 1.4)], p=0.4)
    source = gl.patches(
        {"image": images, "mask": nuclei},
        SIZE,
        gl.foreground("mask", 1200, share=1 / 3),
        within={"z": TRAINING},
        read_size=T.read_size(warp, SIZE),
        pad="reflect",
    )
    augment = T.compose(
        warp,
        T.center_crop(SIZE),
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
    torch.manual_seed(seed)
    layers = [nn.Conv3d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 8, 3, padding=1)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Conv3d(8, 1, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    options = {"shuffle": True, "seed": seed, "device": "cpu", "head_start": False}
    loader = gl.Loader(source, 8, augment, sampler=gl.sampler(local=local), **options)
    for batch in loader:
        target = (batch["mask"] > 0).float()
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(batch["image"]), target).backward()
        optimizer.step()
    return model, loader.explain().amplification


def main(data, seed, local=None):
    images = gl.images(data)
    nuclei = gl.images(data, label=images.labels[0], dtype="int64")
    whole = torch.from_numpy(np.asarray(images[0], np.float32))
    seen = whole[:, slice(*TRAINING)].flatten(1)
    mean, deviation = seen.mean(1), seen.std(1)
    normalize = T.normalize(mean.tolist(), deviation.tolist())
    unseen = (whole[:, VALIDATION] - mean.view(-1, 1, 1, 1)) / deviation.view(-1, 1, 1, 1)
    truth = torch.from_numpy(np.asarray(nuclei[0]) > 0).squeeze()[VALIDATION]
    began = time.perf_counter(), time.process_time()
    model, amplification = train(images, nuclei, normalize, int(seed), local and int(local))
    seconds, processor = np.subtract((time.perf_counter(), time.process_time()), began)
    with torch.no_grad():
        found = model(unseen[None])[0, 0] > 0
    dice = 2 * (found & truth).sum() / (found.sum() + truth.sum())
    print(f"Dice {dice:.3f} after {seconds:.0f} s ({processor:.0f} s of processor time)")
    print(f"decoded {amplification:.1f} bytes for each byte read")


if __name__ == "__main__":
    main(*sys.argv[1:])
