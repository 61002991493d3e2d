"""Small synthetic data for the examples. Each function writes into a folder, and returns DATA."""

import numpy as np
from common import ome, write_image, write_wells


def nuclei(folder):
    """A plate with two wells of round nuclei, and their label image."""
    rng = np.random.default_rng(0)
    z, y, x = np.ogrid[:16, :128, :128]
    for _, group in write_wells(folder / "plate.zarr", ["A/1", "B/2"]):
        labels = np.zeros((16, 128, 128), np.uint16)
        for number, (cz, cy, cx) in enumerate(rng.random((25, 3)) * labels.shape, 1):
            labels[4 * (z - cz) ** 2 + (y - cy) ** 2 + (x - cx) ** 2 < rng.uniform(60, 160)] = (
                number
            )
        image = rng.poisson([200 - 20 * (labels > 0), 20 + 15 * (labels > 0)]).astype(np.uint16)
        field = write_image(group, "0", image, ["Phase3D", "GFP"])
        group = field.create_group("labels", attributes=ome(labels=["nuclei"]))
        write_image(group, "nuclei", labels[None])
    return folder / "plate.zarr"


def slides(folder):
    """Four slides at 20x and 40x. Each has a disc of tissue 300 µm across, with a dark core."""
    import tifffile

    rng = np.random.default_rng(0)
    rows = ["slide,patient"]
    for number, size in enumerate([0.5, 0.25, 0.25, 0.5]):
        y, x = (np.indices([round(384 / size)] * 2) + 0.5) * size - 192
        pixels = np.full((*y.shape, 3), 243, np.uint8)
        for radius, colour in ((150, (215, 140, 180)), (70, (110, 60, 150))):
            inside = np.hypot(y, x) < radius
            pixels[inside] = colour + rng.integers(-30, 30, (inside.sum(), 1))
        with tifffile.TiffWriter(folder / f"slide{number}.tif", ome=True) as writer:
            notes = {"PhysicalSizeY": size, "PhysicalSizeX": size}
            writer.write(pixels, tile=(256, 256), subifds=1, metadata=notes)
            writer.write(pixels[1::2, 1::2], tile=(256, 256), subfiletype=1)
        rows.append(f"slide{number},P{number // 2}")
    (folder / "cohort.csv").write_text("\n".join(rows))
    return folder


def ct_scans(folder):
    """nnU-Net's folders. Each scan has other voxels, and a bright ball 30 mm across."""
    import nibabel

    rng = np.random.default_rng(0)
    for name in ("imagesTr", "labelsTr"):
        (folder / name).mkdir()
    for number, sizes in enumerate([(0.8, 0.8, 2.5), (1.5, 1.5, 1), (1, 1, 4), (2, 2, 2)]):
        x, y, z = np.meshgrid(*[np.arange(-48, 48, size) for size in sizes], indexing="ij")
        ball = (x - 9) ** 2 + (y + 5) ** 2 + z**2 < 15**2
        units = np.where(np.hypot(x, 1.3 * y) < 44, 20, -1000) + 130 * ball
        affine = np.diag([-sizes[0], -sizes[1], sizes[2], 1])  # LPS, as from DICOM
        scan = nibabel.Nifti1Image(rng.normal(units + 1124, 15).astype(np.uint16), affine)
        scan.header.set_slope_inter(1, -1124)
        scan.to_filename(folder / f"imagesTr/case_{number}_0000.nii.gz")
        label = nibabel.Nifti1Image(ball.astype(np.uint8), affine)
        label.to_filename(folder / f"labelsTr/case_{number}.nii.gz")
    return folder
