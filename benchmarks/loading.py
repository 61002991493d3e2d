"""The whole job, against tensorstore and viscy-transforms behind MONAI's thread loader."""

import statistics
import time

import torch

import gpuload as gl
from benchmarks import reading, stores, timing, transforms
from benchmarks.sizes import sized
from gpuload import transforms as T

STEPS = sized(8, 2)  # per timed epoch, which includes starting the loader
SIZE = dict(zip("zyx", reading.WINDOW[2:], strict=True))


def plate_loader(device, steps=STEPS):
    """With no head start, which would do some of its work in a peer's time."""
    images = gl.images(stores.plate(), channels=stores.CHANNELS)
    source = gl.patches(images, SIZE, gl.anywhere(steps * reading.BATCH))
    augment = T.compile(transforms.cells3d_recipe())
    return gl.Loader(source, reading.BATCH, augment, True, device=device, head_start=False)


def with_viscy(device):
    from monai.data import ThreadDataLoader

    read = reading.with_tensorstore(stores.plate_arrays(), "cpu")
    augment = transforms.with_viscy()

    class Windows(torch.utils.data.Dataset):
        def __init__(self, windows):
            self.windows = windows

        def __len__(self):
            return len(self.windows)

        def __getitems__(self, indices):
            return read([self.windows[i] for i in indices])[:, 0]

    def epoch(windows):
        loader = ThreadDataLoader(
            Windows(windows),
            batch_size=reading.BATCH,
            buffer_size=2,
            collate_fn=lambda batch: batch,
            pin_memory=device != "cpu",
        )
        for batch in loader:
            result = augment(batch.to(device, non_blocking=True))
        return result

    return epoch


def end_to_end(device, rounds):
    loader = plate_loader(device)
    stores.warm(stores.plate())
    windows = []  # gpuload draws them, and the peer then reads the same

    def ours(_):
        places = []
        for batch in loader:
            places.append(torch.column_stack([batch["image_index"], batch["t"], batch["origin"]]))
        windows[:] = [
            (i, [t, 0, *origin], reading.WINDOW) for i, t, *origin in torch.cat(places).tolist()
        ]
        return batch["image"]

    peers = timing.available({"tensorstore + viscy-transforms": lambda: with_viscy(device)})
    times = timing.race(
        {"gpuload": ours, **peers}, lambda: windows, transforms.alike, device, rounds
    )
    per_batch = {name: round(ms / STEPS, 1) for name, ms in times.items()}
    return timing.summary(per_batch, route=loader.explain().route)


def overlap(device, rounds, steps=3 * STEPS):
    """A step as long as a read, against the step alone. It sleeps, or spins the GPU.

    The CPU has no side stream to hide a transform on, so there the loader only reads.
    """
    loader = plate_loader(device, steps + 1)
    reads = gl.Loader(loader.source, reading.BATCH, device=device, head_start=False)
    if device == "cpu":
        loader = reads
    stores.warm(stores.plate())
    loader.peek()

    def step(seconds):
        if device == "cpu":
            time.sleep(seconds)
        else:
            torch.cuda._sleep(
                int(seconds * torch.cuda.get_device_properties(device).clock_rate * 1000)
            )
            torch.cuda.current_stream(device).synchronize()

    def timed(batches, seconds):
        next(batches)  # nothing can overlap with the first
        began = time.perf_counter()
        for _ in batches:
            step(seconds)
        return time.perf_counter() - began

    lengths, added = [], []
    for _ in range(rounds):  # the machine's speed drifts, so each round measures a read anew
        lengths.append(seconds := timed(iter(reads), 0) / steps)
        added.append(timed(iter(loader), seconds) / timed(iter(range(steps + 1)), seconds) - 1)
    return {
        "step_ms": round(1000 * statistics.median(lengths), 1),
        "added_percent": round(100 * statistics.median(added), 1),
    }
