"""Load CT scans whose voxels differ in size, as patches with voxels of 1.5 mm.

DATA has nnU-Net's folders: imagesTr/CASE_0000.nii.gz and labelsTr/CASE.nii.gz.
"""

import numpy as np
import synthetic
from common import data_or, draw, shapes

import gpuload as gl
from gpuload import transforms as T

with data_or(synthetic.ct_scans, __doc__) as data:
    # A further modality would be a further channel: "MR": "imagesTr/{case}_0001.nii.gz".
    scans = gl.images({"CT": data / "imagesTr/{case}_0000.nii.gz"})
    labels = gl.images(data / "labelsTr/{case}.nii.gz", dtype="int64")
    print("slices in mm:", [scan.spacing["z"] / 1000 for scan in scans])
    train, validation = gl.split(scans, [0.75, 0.25])

    size, warp = (32, 48, 48), T.random_affine([15, 15, 15], (0.9, 1.1), p=0.8)
    spacing = {"spacing": 1.5, "unit": "mm", "pad": {"image": -1000, "mask": 0}}
    source = gl.patches(
        {"image": train, "mask": labels},  # each scan finds its labels by name
        size,
        gl.foreground("mask", 16, share=1),
        read_size=T.read_size(warp, size),
        **spacing,
    )
    # The warp comes first, so the stored voxels are interpolated only once.
    window = T.normalize_range(-160, 240, clip=True)  # soft tissue, in Hounsfield units
    augment = T.compose(warp, T.center_crop(size), window, masks=["mask"])
    with gl.Loader(source, 4, T.compile(augment), shuffle=True, seed=0, cache="4GB") as loader:
        draw(loader)
        for batch in loader:
            print(shapes(batch, "image", "mask"))
            assert (batch["mask"].flatten(1).amax(1) > 0).all()

    # A label has the same volume at the new spacing as in its file.
    tiles = gl.patches({"image": validation[:1], "mask": labels}, size, gl.grid(), **spacing)
    with gl.stitch(tiles, None) as stitcher:
        for batch in gl.Loader(tiles, 4):
            stitcher.add(batch, batch["mask"])  # your model here
    stored = labels[scans.names.index(validation.names[0])]
    expected = np.count_nonzero(stored) * np.prod(list(stored.spacing.values())) / 1e12
    volume = np.count_nonzero(stitcher.result) * 1.5**3 / 1000
    print(f"the label has {volume:.1f} ml at 1.5 mm, and {expected:.1f} ml in its file")
    assert abs(volume - expected) < 0.1 * expected
