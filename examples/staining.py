"""Load pairs of label-free and fluorescence patches for virtual staining.

DATA is a plate with the channels Phase3D, Nuclei and Membrane, and the label "nuclei".
"""

import numpy as np
from common import data_or, ome, shapes, write_image, write_wells

import gpuload as gl
from gpuload import transforms as T


def make(folder):
    rng = np.random.default_rng(0)
    wells = write_wells(folder / "plate.zarr", ["A/1", "A/2"])
    for (_, group), shape in zip(wells, [(8, 160, 128), (4, 96, 200)], strict=True):
        nuclei = np.zeros((1, 1, *shape), "int16")
        nuclei[..., 2:4, 40:52, 60:72] = 1
        data = rng.poisson(50 + 100 * nuclei, (1, 3, *shape)).astype("float32")
        image = write_image(group, "0", data, ["Phase3D", "Nuclei", "Membrane"])
        labels = image.create_group("labels", attributes=ome(labels=["nuclei"]))
        write_image(labels, "nuclei", nuclei)
    return folder / "plate.zarr"


with data_or(make, __doc__) as plate:
    source = gl.patches(
        {
            "source": gl.images(plate, channels="Phase3D"),
            "target": gl.images(plate, channels=["Nuclei", "Membrane"]),
            "mask": gl.images(plate, label="nuclei"),
        },
        size={"z": 5, "y": 64, "x": 64},
        at=gl.foreground("mask", 24, share=1 / 3),
        pad={"source": "reflect", "target": "reflect", "mask": 0},  # for stacks under 5 slices
    )
    crop = T.compose(
        T.standardize(),
        T.random_affine(degrees=180, scale=(0.9, 1.1)),
        T.random_crop((40, 40)),
        T.random_noise((0, 0.2), on="source"),
        images=["source", "target"],
        masks=["mask"],
    )
    with gl.Loader(source, 8, T.repeat(crop, 2), shuffle=True) as loader:  # two crops per patch
        for batch in loader:
            print(shapes(batch, "source", "target", "mask"))
        print(loader.explain())
