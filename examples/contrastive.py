"""Load triplets of tracked cells for contrastive learning.

DATA is a folder of plates NAME.zarr, with their tracks in NAME_tracks/ROW/COLUMN/FOV/*.csv.
"""

import numpy as np
from common import data_or, shapes, write_image, write_wells

import gpuload as gl
from gpuload import transforms as T


def make(folder):
    rng = np.random.default_rng(0)
    for name, channels in {"monday": ["Phase3D", "GFP"], "friday": ["GFP", "Phase3D"]}.items():
        for well, group in write_wells(folder / f"{name}.zarr", ["A/1", "A/2", "B/1"]):
            data = rng.poisson(100, (3, 2, 8, 128, 128)).astype("float32")
            by_time = {str(t): {"mean": 100.0, "std": 10.0} for t in range(3)}
            stored = {channel: {"timepoint_statistics": by_time} for channel in channels}
            write_image(group, "0", data, channels, normalization=stored)
            starts = rng.integers(16, 112, (8, 2))
            rows = [f"{i},{t},{y + t},{x - t}" for i, (y, x) in enumerate(starts) for t in range(3)]
            tracks = folder / f"{name}_tracks/{well}/0"
            tracks.mkdir(parents=True)
            (tracks / "tracks.csv").write_text("\n".join(["track_id,t,y,x", *rows]))
    return folder


def cells(plate):
    return gl.patches(
        gl.images(plate, channels=["Phase3D", "GFP"], statistics="timepoint"),
        size={"z": 4, "y": 48, "x": 48},
        at=gl.centers(f"{plate.with_suffix('')}_tracks/{{image}}/*.csv", border="drop"),
        within={"z": (2, 6)},
    )


with data_or(make, __doc__) as data:
    # The positive is the same cell in the next frame. The negative is another cell in this frame.
    triplets = gl.views(
        gl.concat([cells(plate) for plate in sorted(data.glob("*.zarr"))]),
        positive=gl.related(same="track_id", offset={"t": 1}),
        negative=gl.related(same="t", different="track_id"),
    )
    train, validation = gl.split(triplets, [0.8, 0.2])  # each field of view stays in one part
    view = T.compose(
        T.normalize("image_mean", "image_std"),
        T.random_affine(degrees=180, scale=(0.8, 1.3), p=0.8),
        T.random_flip(axes=(-2, -1)),
        T.center_crop((32, 32)),
        T.random_noise((0, 0.1), p=0.5),
    )
    augment = T.views(anchor=view, positive=view, negative=view)  # T.compile makes it faster
    one_plate_per_batch = gl.sampler(group="source_index")
    with gl.Loader(train, 16, augment, shuffle=True, sampler=one_plate_per_batch) as loader:
        for batch in loader:
            print(shapes(batch, "anchor_image", "positive_image", "negative_image"))
        print(f"{len(train)} anchors for training, {len(validation)} for validation")
        print(loader.explain())
