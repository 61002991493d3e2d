"""Run loaders, and look at their samples one by one."""

import threading

import numpy as np
import torch

import gpuload as gl


def samples(source, device="cpu", batch_size=7, **options):
    """Every sample of an epoch, as NumPy arrays and plain values."""
    found = []
    with gl.Loader(source, batch_size, **{"seed": 0, "device": device} | options) as loader:
        for batch in loader:
            host = {n: v.cpu().numpy() if torch.is_tensor(v) else v for n, v in batch.items()}
            found += [{n: v[i] for n, v in host.items()} for i in range(len(host["index"]))]
    return found


def column(found, name):
    return [np.asarray(sample[name]).tolist() for sample in found]


def box(origin, size):
    lengths = size.values() if isinstance(size, dict) else size
    return tuple(slice(o, o + n) for o, n in zip(origin, lengths, strict=True))


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gpuload-prefetch"]


class Corners(torch.utils.data.Dataset):
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return gl.read(self.array, [(i, 0, 0)], (1, 2, 2), "cpu")[0, 0].int()
