"""Draw the gallery of steps: `python docs/gallery.py docs/gallery.png`."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import torch

import gpuload as gl
from gpuload import transforms as T

SIZE = 96
STEPS = {
    "input": T.compose(),
    "random_affine": T.random_affine((25, 25), shear=(15, 15)),
    '... padding="reflection"': T.random_affine((25, 25), 0.7, padding="reflection"),
    "random_elastic": T.random_elastic(2.5, 48, padding="border"),
    "random_zoom": T.random_zoom(1.6),
    "random_flip": T.random_flip(-1, p=1),
    "random_quarter_turn": T.random_quarter_turn(),
    "random_weighted_crop": T.random_weighted_crop(48, "mask"),
    "pad": T.pad(by=16, fill=1),
    "resize": T.resize(32),
    "dilate": T.dilate(4),
    "percentile_normalize": T.percentile_normalize(1, 99, clip=True),
    "random_gamma": T.random_gamma((2.2, 2.2)),
    "random_contrast": T.random_contrast((0.4, 0.4)),
    "random_invert": T.random_invert(1),
    "random_histogram_shift": T.random_histogram_shift(points=4),
    "random_blur": T.random_blur(2),
    "random_sharpen": T.random_sharpen(3),
    "random_low_resolution": T.random_low_resolution(0.2),
    "random_noise": T.random_noise(0.1),
    "random_poisson_noise": T.random_poisson_noise(20),
    "random_multiplicative_noise": T.random_multiplicative_noise(0.2),
    "random_cutout": T.random_cutout(count=3),
    "random_channel_dropout": T.random_channel_dropout(),
    "random_channel_shift": T.random_channel_shift(4),
    "random_color_jitter": T.random_color_jitter(0.4, 0.4, 0.4, 0.2, white=1),
    "random_hsv": T.random_hsv((0.3, 0.3), white=1),
    "random_stain_jitter": T.random_stain_jitter(0.5, 0.1, white=1),
}


def tissue():
    """A synthetic H&E tile: nuclei on fibres."""
    rng = np.random.default_rng(3)
    y, x = np.mgrid[:SIZE, :SIZE]
    mask = np.zeros((SIZE, SIZE), bool)
    for cy, cx in [(18, 20), (22, 62), (50, 40), (76, 18), (70, 76), (44, 82)]:
        mask |= (y - cy) ** 2 / rng.uniform(30, 70) + (x - cx) ** 2 / rng.uniform(50, 130) < 1
    eosin = 0.5 + 0.3 * np.sin(y / 3) + rng.normal(0, 0.03, mask.shape)
    density = np.multiply.outer([0.65, 0.7, 0.29], 1.5 * mask) + np.multiply.outer(
        [0.07, 0.99, 0.11], eosin
    )
    return {"image": torch.tensor(np.exp(-density))[None], "mask": torch.tensor(mask)[None]}


def main(path):
    batch = tissue()
    figure, axes = plt.subplots(4, 7, figsize=(12.6, 8), layout="constrained")
    for axis, (title, step) in zip(axes.flat, STEPS.items(), strict=True):
        result = T.compose(step, masks="mask")(batch, gl.random.keys(1, 1))
        axis.imshow(result["image"][0].permute(1, 2, 0).clamp(0, 1), interpolation="nearest")
        axis.contour(result["mask"][0], [0.5], colors="lime", linewidths=0.8)
        axis.set_title(title, fontsize=8.5)
        axis.axis("off")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    main(sys.argv[1])
