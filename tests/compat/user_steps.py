"""A user's own steps. The pickles name them, so their names must never change."""

import torch

from gpuload import transforms as T


@T.step(static=["kind"])
def add_wave(image, height=2.0, kind=torch.sin, negate=False):
    return image + (-height if negate else height) * kind(image)
