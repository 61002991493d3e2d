"""Every step, for the suites that run over all of them, and batches to run them on."""

import math

import kornia
import numpy as np
import torch

from gpuload import transforms as T


@T.step
def solarize(image, threshold=(0.5, 1.0)):
    """Invert the values above a threshold."""
    return torch.where(image > threshold, 1 - image, image)


def swirl(coords, strength, radius=40):
    """The map of `skimage.transform.swirl`."""
    y, x = coords
    angle = strength * torch.exp(-torch.hypot(y, x) / (radius / 5 * math.log(2)))
    return x * angle.sin() + y * angle.cos(), x * angle.cos() - y * angle.sin()


def unswirl(coords, strength, radius):
    return swirl(coords, -strength, radius)


def _either(p=1.0, gain=2):
    return T.one_of(T.random_gain(gain), T.random_affine((20, 40)), weights=(1, gain), p=p)


def _group(p=1.0):
    return T.compose(T.standardize(), T.random_flip(p=1), p=p)


def _views(std=1):
    views = T.views(a=T.random_noise(std), b=T.random_flip())
    return T.compose(views, _name_the_views)


def _name_the_views(batch, keys):
    return {
        "image": batch["a_image"] + batch["b_image"],
        "mask": batch["b_mask"],
        "index": batch["index"],
    }


def _in_a_square(factory):
    return lambda **options: T.compose(T.center_crop((12, 12)), factory(**options))


# name: (factory, arguments, the same structure with other numbers). Random steps also take p=.
FIXED = {
    "percentile_normalize": (T.percentile_normalize, {"lower": 1, "upper": 99}, {"lower": 20}),
    "percentile_normalize masked": (
        T.percentile_normalize,
        {"where": "mask", "clip": True, "per_channel": False},
        {"upper": 70},
    ),
    "standardize": (T.standardize, {"where": "mask", "channels": [2, 0]}, {}),
    "normalize": (T.normalize, {"center": "index", "width": [1, 2, 3]}, {"width": [4, 5, 6]}),
    "normalize_range": (T.normalize_range, {"low": 5, "high": 99, "clip": True}, {"low": 0}),
    "center_crop": (T.center_crop, {"size": (7, 8)}, {}),
    "pad": (T.pad, {"by": 2, "multiple": (8, 8), "fill": 3, "mask_fill": 10}, {"fill": 4}),
    "resize": (T.resize, {"size": (5, 21)}, {}),
    "zoom": (T.zoom, {"factor": 0.6}, {}),
    "project_z": (T.project_z, {"mode": ["max", "center", "mean"], "center_where": "index"}, {}),
    "one_hot": (T.one_hot, {"classes": 11}, {}),
    "dilate": (T.dilate, {}, {}),
    "mask_pyramid": (T.mask_pyramid, {}, {}),
    "cast": (T.cast, {"channels_last": True}, {}),
    "apply": (T.apply, {"fn": kornia.filters.sobel, "per_slice": True}, {}),
    "views": (_views, {}, {"std": 2}),
}
RANDOM = {
    "random_affine": (T.random_affine, {"degrees": 90, "scale": (0.8, 1.2)}, {"degrees": (1, 5)}),
    "random_affine full": (
        T.random_affine,
        {
            "degrees": [9, 9, 9],
            "shear": 9,
            "translate": 2,
            "spacing": (2, 1, 1),
            "padding": "reflection",
        },
        {"spacing": (3, 1, 1)},
    ),
    "random_zoom": (T.random_zoom, {"scale": (0.5, 0.9)}, {"scale": (0.7, 2)}),
    "random_elastic": (T.random_elastic, {"magnitude": 1, "wavelength": 9}, {"wavelength": 30}),
    "random_flip": (T.random_flip, {}, {"p": 0.9}),
    "random_quarter_turn": (_in_a_square(T.random_quarter_turn), {}, {"p": 0.9}),
    "random_transpose": (_in_a_square(T.random_transpose), {}, {"p": 0.9}),
    "random_crop": (T.random_crop, {"size": (7, 8)}, {"p": 0.5}),
    "random_weighted_crop": (
        T.random_weighted_crop,
        {"size": (7, 8), "weights": "mask"},
        {"p": 0.5},
    ),
    "random_resized_crop": (T.random_resized_crop, {"size": (12, 15)}, {"area": (0.2, 0.5)}),
    "apply drawn": (
        T.apply,
        {"fn": kornia.enhance.adjust_brightness, "draw": {"factor": (0, 0.5)}, "p": 1},
        {"draw": {"factor": 0.1}},
    ),
    "apply moving": (
        T.apply,
        {"fn": kornia.geometry.rotate, "draw": {"angle": (20, 40)}, "p": 1}
        | {"moves": True, "per_slice": True},
        {"draw": {"angle": (-9, 9)}},
    ),
    "random_gamma": (T.random_gamma, {"gamma": (0.5, 0.9)}, {"gamma": 1.1}),
    "random_gamma in range": (T.random_gamma, {"keep_range": True}, {"gamma": 0.5}),
    "random_gain": (T.random_gain, {"gain": (2, 3), "per_channel": True}, {"gain": 0.5}),
    "random_offset": (T.random_offset, {"offset": (-1, 1), "channels": 1}, {"offset": 5}),
    "random_contrast": (T.random_contrast, {}, {"contrast": 2}),
    "random_invert": (T.random_invert, {}, {"maximum": 255}),
    "random_invert above": (T.random_invert, {"threshold": 99}, {"threshold": 9}),
    "random_histogram_shift": (T.random_histogram_shift, {}, {"strength": 0.5}),
    "random_cutout": (T.random_cutout, {"count": 2}, {"fraction": 0.5, "fill": 1}),
    "random_channel_dropout": (T.random_channel_dropout, {"rate": 0.9}, {"rate": 0.1}),
    "random_channel_shift": (T.random_channel_shift, {}, {"shift": 3}),
    "random_blur": (T.random_blur, {"sigma": (0.5, 0.6)}, {"sigma": 1}),
    "random_sharpen": (T.random_sharpen, {}, {"amount": 3}),
    "random_low_resolution": (T.random_low_resolution, {"scale": (0.3, 0.6)}, {"scale": 0.9}),
    "random_noise": (T.random_noise, {"std": (1, 2)}, {"std": 9}),
    "random_multiplicative_noise": (T.random_multiplicative_noise, {}, {"std": 1}),
    "random_poisson_noise": (T.random_poisson_noise, {"photons": 0.1}, {"photons": 9}),
    "random_color_jitter": (T.random_color_jitter, {"contrast": 0.5, "hue": 0.2}, {"white": 255}),
    "random_hsv": (T.random_hsv, {"hue": 0.1, "value": 0.2}, {"saturation": 0.5}),
    "random_stain_jitter": (T.random_stain_jitter, {"white": 255}, {"scale": 0.2}),
    "solarize": (solarize, {}, {"threshold": 99}),
    "warp": (T.warp, {"to_input": swirl, "axes": (-2, -1), "strength": (1, 2)}, {"radius": 9}),
    "one_of": (_either, {}, {"gain": 3, "p": 0.5}),
    "compose": (_group, {}, {"p": 0.5}),
}
STEPS = FIXED | RANDOM
VOLUMES_ONLY = ("project_z", "random_affine full")
# They hold a user's function, so only Dynamo compiles them.
WITH_FUNCTIONS = ("apply", "apply drawn", "apply moving", "views", "solarize", "warp")
# Every step, in a few pipelines. Tracing one of them takes far less time than its steps alone.
CHAINS = {
    "geometry": (
        *("random_affine", "random_affine full", "random_zoom", "random_elastic", "random_flip"),
        *("random_quarter_turn", "random_transpose", "one_of", "pad", "zoom", "random_crop"),
        *("center_crop", "resize", "random_resized_crop"),
    ),
    "colour": ("random_color_jitter", "random_hsv", "random_stain_jitter"),
    "intensity": (
        *("random_poisson_noise", "random_gamma", "random_gain", "random_offset", "random_invert"),
        *("random_contrast", "random_histogram_shift", "random_channel_shift", "random_blur"),
        *("random_sharpen", "random_low_resolution", "random_multiplicative_noise"),
        *("random_cutout", "random_channel_dropout", "random_noise", "compose"),
        *("random_invert above", "random_gamma in range"),
    ),
    "statistics": (
        *("normalize_range", "percentile_normalize masked", "percentile_normalize"),
        *("standardize", "normalize"),
    ),
    "masks": ("random_weighted_crop", "dilate", "project_z", "mask_pyramid", "one_hot", "cast"),
    "functions": WITH_FUNCTIONS,
}
SPATIAL = {2: (12, 15), 3: (5, 12, 15)}


def make(name, renumbered=False, **options):
    factory, arguments, others = STEPS[name]
    return T.compose(
        factory(**arguments | (others if renumbered else {}) | options), masks=["mask"]
    )


def make_chain(name, renumbered=False):
    return T.compose(*[make(step, renumbered) for step in CHAINS[name]])


def make_batch(ndim=3, size=4, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(2, 250, (size, 3, *SPATIAL[ndim]), generator=generator)
    mask = torch.randint(2, (size, *SPATIAL[ndim]), generator=generator) * 10
    batch = {"image": image.to(dtype), "mask": mask.to(torch.uint16), "index": torch.arange(size)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def positions(shape, count=4):
    """An image whose channels are each voxel's coordinates."""
    return torch.tensor(np.indices(shape), dtype=torch.float32).expand(count, -1, *shape)


def pick(batch, rows):
    return {name: tensor[rows] for name, tensor in batch.items()}


class CountingBackend:
    """Counts graphs, and runs them eagerly."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return graph.forward


def each_image(function, batch):
    return torch.tensor(
        np.array([[function(channel) for channel in sample] for sample in batch.numpy()])
    )
