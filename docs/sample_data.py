"""Write the small synthetic files for the manual's examples into the current folder."""

import sys
from pathlib import Path

import nibabel
import numpy as np
import xarray as xr
import zarr

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from common import ome, write_image, write_wells

rng = np.random.default_rng(0)
CHANNELS = ["Phase3D", "GFP"]

# A plate of three fields of view, with labels, stored statistics and tracks.
for well, group in write_wells("plate.zarr", ["A/1", "A/2", "B/1"]):
    nuclei = (rng.random((3, 1, 8, 12, 12)) < 0.2).repeat(8, -1).repeat(8, -2).astype("int16")
    data = rng.poisson(100 + 50 * nuclei, (3, 2, 8, 96, 96)).astype("float32")
    by_time = {str(t): {"mean": 110.0, "std": 22.0} for t in range(3)}
    stored = {name: {"timepoint_statistics": by_time} for name in CHANNELS}
    image = write_image(group, "0", data, CHANNELS, normalization=stored)
    write_image(image.create_group("labels", attributes=ome(labels=["nuclei"])), "nuclei", nuclei)
    cells = [f"{i},{t},4,{30 + 9 * i},{60 - 7 * i + t},{i % 2}" for i in range(4) for t in range(3)]
    folder = Path(f"tracks/{well}/0")
    folder.mkdir(parents=True)
    (folder / "tracks.csv").write_text("\n".join(["track_id,t,z,y,x,infected", *cells]))

# Two slides, stored as (x, y, RGB), and a table of patches.
Path("slides").mkdir()
for name in ("007", "012"):
    slide = np.full((600, 500, 3), 243, "uint8")
    slide[50:400, 100:350] = rng.integers(90, 200, (350, 250, 3))
    zarr.create_array(f"slides/{name}.zarr", data=slide, chunks=(256, 256, 3), zarr_format=2)
Path("patches.csv").write_text("ID;x;y;area;kind\n007;0;224;0,5;tumour\n012;224;0;0,1;stroma\n")

# Two cases with different voxels, each with two modalities and a label.
Path("scans").mkdir()
for case, (shape, sizes) in enumerate([((64, 64, 20), (1, 1, 3)), ((32, 32, 40), (2, 2, 1.5))]):
    label = np.zeros(shape, "uint8")
    label[10:20, 10:20, 5:15] = 1
    for name, data in {"ct": 200.0 * label - 50, "pet": 9.0 * label, "label": label}.items():
        volume = nibabel.Nifti1Image(data, np.diag([*sizes, 1]))
        volume.to_filename(f"scans/case{case}_{name}.nii.gz")

# Trajectories of two molecules.
Path("molecules").mkdir()
for name, atoms in {"ethanol": 9, "uracil": 12}.items():
    np.save(f"molecules/{name}_coords.npy", rng.normal(size=(50, atoms, 3)))
    np.save(f"molecules/{name}_embed.npy", rng.choice([1, 6, 8], atoms))

# Ten days of weather.
times = np.datetime64("2017-12-25", "ns") + np.timedelta64(6, "h") * np.arange(40)
temperature = ("time", "level", "latitude", "longitude"), rng.normal(260, 9, (40, 2, 8, 16))
weather = xr.Dataset({"temperature": temperature}, {"time": times, "level": [500, 850]})
weather.to_zarr("era.zarr", zarr_format=2)
