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
from gpuload import transforms as T

CROPS = {"plate": transforms.CROP, "volume": (96, 96, 96)}
CLASSES, WARM_UP = 8, 4


def convolutions(channels, depth):
    widths, layers = [channels, 32, 64, 128, 256], []
    for narrow, wide in itertools.pairwise(widths):
        layers += [nn.Conv3d(narrow, wide, 3, 2, 1), nn.GroupNorm(8, wide), nn.GELU()]
        layers += [nn.Conv3d(wide, wide, 3, 1, 1), nn.GroupNorm(8, wide), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(256, CLASSES))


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
    layers = [nn.Flatten(1, 2), nn.Conv2d(channels * depth, 96, 4, 4), ChannelNorm(96)]
    for width, count in [(96, 3), (192, 3), (384, 9), (768, 3)]:
        layers += [ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)] * (width > 96)
        layers += [Block(width) for _ in range(count)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(768), nn.Linear(768, CLASSES)]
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


def workload(name, device, steps, batch=streaming.BATCH):
    source, paths, window = streaming.patches_of(name, steps * batch)
    for path in paths:
        stores.warm(path)
    augment = T.compile(transforms.cells3d_recipe(CROPS[name]))
    options = {"seed": 0, "device": device, "head_start": False}
    loaders = {"gpuload": gl.Loader(source, batch, augment, **options)}
    if device != "cpu":
        nbytes = sum(math.prod(a.shape) * a.dtype.itemsize for a in map(gl.open_array, paths))
        cache = gl.Cache(nbytes, device)
        loaders["gpuload, cached"] = gl.Loader(source, batch, augment, cache=cache, **options)
    batches = [streaming.windows_of(each, window) for each in loaders["gpuload"]]
    example = loaders["gpuload"].peek()["image"]
    epochs = {n: lambda each=each: (b["image"] for b in each) for n, each in loaders.items()}
    peers = {
        "DataLoader + viscy-transforms": lambda: with_peers(paths, batches, CROPS[name], device)
    }
    epochs |= timing.available(peers)
    for epoch in list(epochs.values())[1:]:  # fills the cache, and starts the workers
        streaming.seconds_a_batch(epoch(), device, 1)

    results = {}
    for title, make in MODELS.items():
        step = stepper(make, example, device)

        def timed(images, step=step):
            return 1000 * streaming.seconds_a_batch(
                map(step, images), device, min(WARM_UP, steps - 1)
            )

        alone, before = timed(itertools.repeat(example, steps)), loaders["gpuload"].explain()
        added = {n: round(timed(epoch()) - alone, 1) for n, epoch in epochs.items()}
        decoding = loaders["gpuload"].explain().gpu_seconds - before.gpu_seconds
        results[title] = {
            "step_ms": round(alone, 1),
            "added_ms": added,
            "decoding_kernels_ms": round(1000 * decoding / steps, 1),
        }
    return results


def train(device, rounds):
    return {name: workload(name, device, WARM_UP + 4 * rounds) for name in CROPS}
