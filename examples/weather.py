"""Load time windows for weather forecasting.

DATA is a zarr store that xarray wrote, laid out like WeatherBench 2.
"""

import numpy as np
import torch
import xarray as xr
from common import data_or, shapes

import gpuload as gl


def make(folder):
    rng = np.random.default_rng(0)
    plane = ("latitude", "longitude")
    sea = rng.normal(290, 5, (60, 16, 32))
    sea[:, :4, :9] = np.nan
    variables = {
        "temperature": (("time", "level", *plane), rng.normal(260, 20, (60, 3, 16, 32))),
        "sea_surface_temperature": (("time", *plane), sea),
        "land_sea_mask": (plane, np.isnan(sea[0]).astype("float32")),
    }
    times = np.datetime64("2017-12-22", "ns") + np.timedelta64(6, "h") * np.arange(60)
    packed = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 270, "_FillValue": -32767}
    xr.Dataset(variables, {"time": times, "level": [250, 500, 850]}).to_zarr(
        folder / "era.zarr", zarr_format=2, encoding={"temperature": packed}
    )
    return folder / "era.zarr"


with data_or(make, __doc__) as store:
    changing = ["temperature", "sea_surface_temperature"]
    windows = gl.time_windows(
        store,
        variables={"input": [*changing, "land_sea_mask"], "target": changing},
        offsets={"input": [-1, 0], "target": [1, 2, 3]},
        select={"level": [500, 850]},
        size={"latitude": 16, "longitude": 16},
        wrap="longitude",
    )
    train, validation = gl.split(windows, [0.8, 0.2])  # consecutive periods; or use between=
    statistics = train.statistics()

    def normalize(batch):
        for name, stored in statistics.items():
            mean = batch[name].new_tensor(stored["mean"]).view(-1, 1, 1, 1)
            std = batch[name].new_tensor(stored["std"]).view(-1, 1, 1, 1)
            batch[name] = torch.nan_to_num((batch[name] - mean) / std)  # missing values become 0
        return batch

    print(train, validation, sep="\n")
    for batch in gl.Loader(train, 16, normalize, shuffle=True):
        print(shapes(batch, "input", "target"), f"std {batch['target'].std():.2f}")
