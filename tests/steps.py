"""Every step, for the suites that run over all of them, and batches to run them on."""

import torch

from gpuload import transforms as T

# name: (factory, arguments, the same structure with other numbers). Random steps also get p=.
FIXED = {
    "percentile_normalize": (T.percentile_normalize, {"lower": 1, "upper": 99}, {"lower": 20}),
    "percentile_masked": (T.percentile_normalize, {"where": "mask", "clip": True}, {"upper": 70}),
    "standardize": (T.standardize, {"where": "mask"}, {}),
    "center_crop": (T.center_crop, {"size": (7, 8)}, {}),
}
RANDOM = {
    "random_affine": (T.random_affine, {"degrees": 90, "scale": (0.8, 1.2)}, {"degrees": (1, 5)}),
    "random_flip": (T.random_flip, {}, {"p": 0.9}),
    "random_crop": (T.random_crop, {"size": (7, 8)}, {"p": 0.5}),
    "random_gamma": (T.random_gamma, {"gamma": (0.5, 0.9)}, {"gamma": 1.1}),
    "random_gain": (T.random_gain, {"gain": (2, 3)}, {"gain": 0.5}),
    "random_noise": (T.random_noise, {"std": (1, 2)}, {"std": 9}),
}
STEPS = FIXED | RANDOM
SPATIAL = {2: (12, 15), 3: (5, 12, 15)}


def make(name, renumbered=False, **options):
    factory, arguments, others = STEPS[name]
    return T.compose(
        factory(**arguments | (others if renumbered else {}) | options), masks=["mask"]
    )


def make_batch(ndim=3, size=4, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(2, 250, (size, 3, *SPATIAL[ndim]), generator=generator)
    mask = torch.randint(2, (size, *SPATIAL[ndim]), generator=generator) * 10
    batch = {"image": image.to(dtype), "mask": mask.to(torch.uint16), "index": torch.arange(size)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def pick(batch, rows):
    return {name: tensor[rows] for name, tensor in batch.items()}


class CountingBackend:
    """Counts graphs, and runs them eagerly."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return graph.forward
