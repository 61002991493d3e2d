"""What loading adds to a real training step, over the same step on a batch that is in place.

One model keeps the GPU busy. The other is bound by Python's launches, so it feels the GIL.
"""

import itertools
import math
import os

import torch
from torch import nn

import gpuload as gl
from benchmarks import reading, stores, streaming, timing, transforms
from benchmarks.journal import measure
from benchmarks.sizes import sized
from gpuload import transforms as T

CROPS = {"plate": transforms.CROP, "volume": sized((96, 96, 96), (4, 32, 32))}
PEER = "DataLoader + viscy-transforms"
CLASSES, WARM_UP = 8, sized(4, 1)
CONVOLUTION_WIDTH, CONVNEXT_WIDTH = sized((32, 96), (8, 4))  # of the first stage


def convolutions(channels, depth):
    widths, layers = [channels, *[CONVOLUTION_WIDTH * n for n in (1, 2, 4, 8)]], []
    for narrow, wide in itertools.pairwise(widths):
        layers += [nn.Conv3d(narrow, wide, 3, 2, 1), nn.GroupNorm(8, wide), nn.GELU()]
        layers += [nn.Conv3d(wide, wide, 3, 1, 1), nn.GroupNorm(8, wide), nn.GELU()]
    head = [nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES)]
    return nn.Sequential(*layers, *head)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
        expand, contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.pointwise = nn.Sequential(nn.LayerNorm(width), expand, nn.GELU(), contract)
        self.scale = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x):
        return x + (self.scale * self.pointwise(self.mix(x).movedim(1, -1))).movedim(-1, 1)


def convnext_tiny(channels, depth):
    """ConvNeXt-T (Liu et al., 2022), with the slices as channels."""
    first = CONVNEXT_WIDTH
    layers = [nn.Flatten(1, 2), nn.Conv2d(channels * depth, first, 4, 4), ChannelNorm(first)]
    for width, count in [(first, 3), (2 * first, 3), (4 * first, 9), (8 * first, 3)]:
        layers += [ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)] * (width > first)
        layers += [Block(width) for _ in range(count)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(width), nn.Linear(width, CLASSES)]
    return nn.Sequential(*layers, *head)


MODELS = {"3D convolutions": convolutions, "ConvNeXt-tiny": convnext_tiny}


def stepper(make, example, device):
    model = make(*example.shape[1:3]).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    labels = torch.arange(len(example), device=device) % CLASSES

    def step(image):
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(image), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


class Windows(torch.utils.data.Dataset):
    """An item is a whole batch, which tensorstore reads in one call."""

    def __init__(self, paths, batches):
        self.paths, self.batches, self.read = paths, batches, None

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        self.read = self.read or reading.with_tensorstore(self.paths, "cpu")
        volumes = self.read(self.batches[index])
        return volumes[:, 0] if volumes.ndim == 6 else volumes[:, None]


def with_peers(paths, batches, crop, device):
    """`DataLoader` workers with tensorstore, and then viscy-transforms on the device."""
    import tensorstore  # noqa: F401

    augment = transforms.with_viscy(crop)
    loader = torch.utils.data.DataLoader(
        Windows(paths, batches),
        batch_size=None,
        num_workers=max(os.cpu_count() // 4, 1),
        multiprocessing_context="forkserver",  # tensorstore's threads do not survive a fork
        pin_memory=device != "cpu",
        persistent_workers=True,
    )
    return lambda: (augment(each.to(device, non_blocking=True).float()) for each in loader)


def time_steps(step, images, device):
    return 1000 * streaming.seconds_a_batch(map(step, images), device, WARM_UP)


def ours(source, batch, augment, device, cache=None):
    """A function that starts an epoch's images, and the loader."""
    loader = gl.Loader(source, batch, augment, seed=0, device=device, head_start=False, cache=cache)
    return lambda: (each["image"] for each in loader), loader


def contender(make, steppers, alone, device):
    """What one way of loading adds to each model's step."""
    epoch, loader = make()
    streaming.seconds_a_batch(epoch(), device, 1)  # compiles, fills a cache or starts workers

    def with_model(title):
        before = loader.explain() if loader is not None else None
        result = {"added_ms": round(time_steps(steppers[title], epoch(), device) - alone[title], 1)}
        if before is not None:
            decoding = loader.explain().gpu_seconds - before.gpu_seconds
            result["decoding_kernels_ms"] = round(1000 * decoding / len(loader), 1)
        return result

    return {title: measure(title, with_model, title) for title in alone}


def workload(name, device, steps, batch=streaming.BATCH):
    source, paths, window = streaming.patches_of(name, steps * batch)
    for path in paths:
        stores.warm(path)
    augment = T.compile(transforms.cells3d_recipe(CROPS[name]))
    with gl.Loader(source, batch, seed=0, device=device, head_start=False) as plain:
        batches = [streaming.windows_of(each, window) for each in plain]
    example = ours(source, batch, augment, device)[1].peek()["image"]
    steppers, alone = {}, {}

    def step_alone(title):
        steppers[title] = stepper(MODELS[title], example, device)
        alone[title] = time_steps(steppers[title], itertools.repeat(example, steps), device)
        return {"step_ms": round(alone[title], 1)}

    results = {"alone": measure("alone", lambda: {t: measure(t, step_alone, t) for t in MODELS})}
    nbytes = sum(math.prod(a.shape) * a.dtype.itemsize for a in map(gl.open_array, paths))
    makers = {
        "gpuload": lambda: ours(source, batch, augment, device),
        "gpuload, cached": lambda: ours(source, batch, augment, device, gl.Cache(nbytes, device)),
    }
    peers = {PEER: lambda: with_peers(paths, batches, CROPS[name], device)}
    for title, make in makers.items():
        results[title] = measure(title, contender, make, steppers, alone, device)
    for title, epoch in timing.available(peers).items():
        results[title] = measure(
            title, contender, lambda e=epoch: (e, None), steppers, alone, device
        )
    return results


def train(device, rounds):
    steps = WARM_UP + sized(4, 1) * rounds
    return {name: measure(name, workload, name, device, steps) for name in CROPS}
