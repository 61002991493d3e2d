"""Load frames of molecules that have different numbers of atoms.

DATA is a folder with three files per molecule: *_coords.npy (frames, atoms, 3), *_embed.npy
(atoms,) and *_energy.npy (frames, 1).
"""

import numpy as np
import torch
from common import data_or, shapes

import gpuload as gl


def make(folder):
    rng = np.random.default_rng(0)
    for name, atoms in {"aspirin": 21, "ethanol": 9, "uracil": 12}.items():
        np.save(folder / f"{name}_coords.npy", rng.normal(size=(1000, atoms, 3)))
        np.save(folder / f"{name}_embed.npy", rng.choice([1, 6, 8], atoms))
        np.save(folder / f"{name}_energy.npy", rng.normal(size=(1000, 1)))
    return folder


with data_or(make, __doc__) as data:
    frames = gl.rows(
        {"pos": data / "*_coords.npy", "z": data / "*_embed.npy", "y": data / "*_energy.npy"},
        preload="1GB",
        ragged=["pos", "z"],  # concatenate these along the atoms
        per_file=["z"],  # all frames of a molecule have the same atomic numbers
        dtype={"pos": "float32", "y": "float32"},
    )
    train, _ = gl.split(frames, [0.9, 0.1])  # or gl.subset(frames, your_indices)
    print(frames)
    for batch in gl.Loader(train, 1024, shuffle=True):
        per_atom = batch["pos"].norm(dim=1, keepdim=True) * batch["z"][:, None]  # your model here
        energy = torch.zeros_like(batch["y"]).index_add(0, batch["batch"], per_atom)
        print(shapes(batch | {"energy": energy}, "pos", "z", "ptr", "energy"))
