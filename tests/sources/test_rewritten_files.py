"""Rows, tables and time windows whose files change between epochs: read again, or refused."""

import pickle
import sqlite3
import time

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import gpuload as gl
from gpuload.sources.rows.fields import Field
from gpuload.storage import files

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(params=["young files", "settled files"])
def any_age(request, monkeypatch):
    if request.param == "settled files":
        monkeypatch.setattr(files, "SETTLING_NS", -(10**9))


def epoch(loader, name):
    return np.concatenate([batch[name].ravel() for batch in loader]).tolist()


def save_array(path, values):
    time.sleep(0.02)  # a tick of the file system's clock
    if path.suffix == ".zarr":
        zarr.open_array(path, mode="a", shape=(4,), chunks=(2,), dtype="i8")[:] = values
    elif path.suffix == ".npz":
        np.savez_compressed(path, y=values)
    else:
        np.save(path, values)


@pytest.mark.parametrize("preload", [True, False])
@pytest.mark.parametrize("name", ["y.npy", "y.zarr", "y.npz/y"])
def test_rows_are_read_again(tmp_path, name, preload, any_age):
    save_array(path := tmp_path / name.split("/")[0], np.array([1, 2, 3, 4]))
    with gl.Loader(gl.rows({"y": tmp_path / name}, preload), 2, device="cpu") as loader:
        assert epoch(loader, "y") == [1, 2, 3, 4]
        save_array(path, np.array([1, 2, 3, 9]))
        assert epoch(loader, "y") == [1, 2, 3, 9]


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_only_fields_that_may_have_changed_are_preloaded_again(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))
    save_array(tmp_path / name, np.arange(4))
    labels = np.zeros(4, "u1")
    source = gl.rows({"x": tmp_path / name, "y": labels}, dtype={"y": "int32"})
    preloaded, preload = [], Field.preload
    monkeypatch.setattr(Field, "preload", lambda f, r: preloaded.append(f.dtype) or preload(f, r))
    with gl.Loader(source, 2, device="cpu") as loader:
        epoch(loader, "y")
        labels[3] = 7
        assert epoch(loader, "y") == [0, 0, 0, 7]
    assert preloaded == ["int64", "int32", "int32"]


def save_table(path, **columns):
    frame = pd.DataFrame({"image": "a.npy", "y": 1, "x": 1, "gap": np.nan, **columns})
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    elif path.suffix == ".db":
        with sqlite3.connect(path) as base:
            frame.to_sql("cells", base, if_exists="replace", index=False)
    else:
        path.mkdir(exist_ok=True)
        frame.to_parquet(path / "part.parquet")


@pytest.mark.parametrize("name", ["t.csv", "t.db", "t.parquet"])
def test_a_table_with_other_values_is_refused(tmp_path, name, any_age):
    save_table(path := tmp_path / name, label=[1, 2])
    source = pickle.loads(pickle.dumps(gl.table(path)))
    with gl.Loader(source, 2, device="cpu") as loader:
        save_table(path, label=[1, 2], predicted=[2, 2])
        assert epoch(loader, "label") == [1, 2]
        save_table(path, label=[1, 30])
        with pytest.raises(ValueError, match=r"has changed.*'label'"):
            epoch(loader, "label")
        path.rename(tmp_path / "elsewhere")
        assert epoch(loader, "label") == [1, 2]


def test_tables_of_places_and_of_images_are_checked_too(tmp_path):
    np.save(image := tmp_path / "a.npy", np.zeros((4, 4)))
    save_table(path := tmp_path / "t.csv", label=[1])
    placed = gl.patches(image, (2, 2), gl.corners(path))
    described = gl.patches(gl.images(image, table=path), (2, 2), gl.grid())
    save_table(path, label=[2])
    for source in (placed, gl.subset(described, [0])):
        with pytest.raises(ValueError, match="has changed"):
            next(iter(gl.Loader(source, 1, device="cpu")))


def save_grid(path, value=4.0, first_day=0, levels=(500, 850), scale=1.0):
    values = np.full((3, 2, 1, 1), value)
    times = np.datetime64("2020-01-01") + np.arange(first_day, first_day + 3)
    data = xr.Dataset({"v": (("time", "z", "y", "x"), values)}, {"time": times, "z": list(levels)})
    encoding = {"v": {"dtype": "i2", "scale_factor": scale, "_FillValue": -1}}
    if path.suffix == ".nc":
        data.to_netcdf(path, encoding=encoding)
    else:
        data.to_zarr(path, mode="w", encoding=encoding)


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
@pytest.mark.parametrize("change", [{"first_day": 9}, {"levels": (850, 500)}, {"scale": 2.0}])
def test_time_windows_follow_new_values_but_refuse_new_meanings(tmp_path, name, change):
    save_grid(path := tmp_path / name)
    source = gl.time_windows(path, "v", {"now": 0}, select={"z": [500]})
    with gl.Loader(source, 2, device="cpu") as loader:
        assert epoch(loader, "now") == [4, 4, 4]
        save_grid(path, value=6.0)
        assert epoch(loader, "now") == [6, 6, 6]
        save_grid(path, **change)
        with pytest.raises(ValueError, match="have changed"):
            epoch(loader, "now")
