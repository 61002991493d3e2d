"""Users' jobs, against what they run today. Each time is an epoch's, start-up included.

gpuload has no head start, which would do some of its work in a peer's time. A `DataLoader` runs
both with no workers and with a persistent one for each core, and the faster counts.
"""

import os
import tempfile

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import gpuload as gl
from benchmarks import loading, reading, stores, timing, transforms
from gpuload import transforms as T

VIEWS = ("anchor", "positive", "negative")


def per_batch(times, steps, **details):
    return timing.summary({name: round(ms / steps, 3) for name, ms in times.items()}, **details)


def tracks(rng, count=30):
    """Cells that drift a little from one timepoint to the next."""
    fov, track, t = np.indices((stores.FIELDS_OF_VIEW, count, stores.TIMEPOINTS)).reshape(3, -1)
    margin = reading.WINDOW[-1] // 2 + 32
    starts = rng.integers(margin, stores.SIDE - margin, (stores.FIELDS_OF_VIEW, count, 2))[
        fov, track
    ]
    y, x = (starts + rng.integers(-20, 20, starts.shape)).T
    return {"fov_name": [f"A/1/{i}" for i in fov], "track_id": track, "t": t, "y": y, "x": x}


def contrastive(device, rounds, steps=3):
    """Triplets from `plate`, each view augmented by `cells3d`. The peer reads the same windows."""
    stores.warm(stores.plate())
    images = gl.images(stores.plate(), channels=stores.CHANNELS)
    at = gl.centers(tracks(np.random.default_rng(0)))
    source = gl.views(
        gl.patches(images, loading.SIZE, at, within={"z": (0, 15)}),
        positive=gl.related(same="track_id", offset={"t": 1}),
        negative=gl.related(same="t", different="track_id"),
    )
    augment = T.compile(T.views(**dict.fromkeys(VIEWS, transforms.cells3d_recipe())))
    options = {"device": device, "sampler": gl.sampler(steps=steps), "head_start": False}
    loader, windows = gl.Loader(source, reading.BATCH, augment, True, **options), []

    def ours(_):
        windows.clear()
        for batch in loader:
            for view in VIEWS:
                columns = (
                    batch[f"{view}_{name}"].tolist() for name in ("image_index", "t", "origin")
                )
                windows.extend(
                    (i, [t, 0, *at], reading.WINDOW) for i, t, at in zip(*columns, strict=True)
                )
        return batch["negative_image"]

    peers = timing.available({"tensorstore + viscy-transforms": lambda: loading.with_viscy(device)})
    times = timing.race(
        {"gpuload": ours, **peers}, lambda: windows, transforms.alike, device, rounds
    )
    return per_batch(times, steps)


def data_loaders(dataset, batch_size, device, **options):
    def contender(workers):
        loader = DataLoader(
            dataset,
            batch_size,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=device != "cpu",
            **options,
        )
        return lambda _: checksum([t.to(device, non_blocking=True) for t in b] for b in loader)

    return {f"DataLoader, {n} workers": contender(n) for n in (0, os.cpu_count())}


def checksum(batches):
    """It looks at one number of each item, and does not depend on their order."""
    corners = [batch[0][(slice(None), *[0] * (batch[0].ndim - 1))].clone() for batch in batches]
    return torch.cat(corners)


def same_items(results):
    reading.all_equal({name: values.sort().values for name, values in results.items()})


class DaskPatches(torch.utils.data.Dataset):
    """As PathFlowAI reads a patch."""

    def __init__(self, path, corners):
        import dask.array

        self.slide, self.corners = dask.array.from_zarr(str(path)), corners

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, index):
        x, y = self.corners[index]
        patch = self.slide[x : x + 224, y : y + 224].compute(scheduler="synchronous")
        return (torch.from_numpy(patch).permute(2, 1, 0),)


def slides(device, rounds, steps=16, batch_size=32):
    stores.warm(path := stores.half_blank_slide())
    side = gl.open_array(path).shape[0]
    corners = np.random.default_rng().integers(side - 224, size=(steps * batch_size, 2))
    at = gl.corners({"x": corners[:, 0], "y": corners[:, 1]})
    source = gl.patches(gl.images(path, axes="xyc"), (224, 224), at)
    loader = gl.Loader(source, batch_size, shuffle=True, device=device, head_start=False)
    contenders = {"gpuload": lambda _: checksum([batch["image"]] for batch in loader)}
    contenders |= data_loaders(DaskPatches(path, corners), batch_size, device, shuffle=True)
    return per_batch(timing.race(contenders, tuple, same_items, device, rounds), steps)


def join_molecules(samples):
    energy, pos, z = zip(*samples, strict=True)
    lengths = torch.tensor([len(each) for each in z])
    return (
        torch.stack(energy),
        torch.cat(pos),
        torch.cat(z),
        torch.repeat_interleave(lengths),
        lengths.cumsum(0),
    )


def molecules(device, rounds, frames=4096, batch_size=1024):
    """Sixteen molecules of 9 to 24 atoms. The peer's samples are preloaded tensors in a list."""
    rng, preloaded = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        for atoms in range(9, 25):
            y, pos = rng.random((frames, 1), "f4"), rng.random((frames, atoms, 3), "f4")
            arrays = {"y": y, "pos": pos, "z": rng.integers(1, 9, atoms)}
            for name, array in arrays.items():
                np.save(f"{folder}/{atoms}_{name}.npy", array)
            y, pos, z = map(torch.from_numpy, arrays.values())
            preloaded += zip(y, pos, [z] * frames, strict=True)
        contenders = data_loaders(
            preloaded, batch_size, device, shuffle=True, collate_fn=join_molecules
        )
        for name, preload in {"gpuload": "1GB", "gpuload, from disk": 0}.items():
            source = gl.rows({n: f"{folder}/*_{n}.npy" for n in arrays}, preload, ["pos", "z"])
            loader = gl.Loader(source, batch_size, shuffle=True, device=device, head_start=False)
            contenders[name] = lambda _, loader=loader: checksum([b["y"]] for b in loader)
        return per_batch(timing.race(contenders, tuple, same_items, device, rounds), len(loader))


def rows(device, rounds, batch_size=1024):
    data = torch.rand(1_000_000, 10, 3)
    loader = gl.Loader(
        gl.rows({"x": data}), batch_size, shuffle=True, device=device, head_start=False
    )
    contenders = {"gpuload": lambda _: checksum([batch["x"]] for batch in loader)}
    contenders |= data_loaders(TensorDataset(data), batch_size, device, shuffle=True)
    return per_batch(timing.race(contenders, tuple, same_items, device, rounds), len(loader))
