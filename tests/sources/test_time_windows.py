"""`gl.time_windows` against xarray's reading of what xarray wrote."""

import numpy as np
import pytest
import xarray as xr

import gpuload as gl
from tests.batches import column, samples

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
HOURS = np.array([*range(0, 60, 6), *range(72, 132, 6)])  # with a gap after ten
VARIABLES = ["temperature", "rain", "height"]
OFFSETS = {"input": [-1, 0], "target": [2]}


@pytest.fixture(params=[2, 3])
def store(tmp_path, request):
    rng = np.random.default_rng(0)
    temperature, rain = rng.normal(280, 9, (20, 3, 5, 8)), rng.random((20, 8, 5), "f4")
    temperature[3, 2, 1] = rain[4, 2] = np.nan
    data = xr.Dataset(
        {
            "temperature": (("time", "level", "lat", "lon"), temperature),
            "rain": (("time", "lon", "lat"), rain),
            "height": (("lat", "lon"), rng.integers(1, 99, (5, 8))),
        },
        {
            "time": np.datetime64("2017-12-29T12", "ns") + HOURS.astype("m8[h]"),
            "level": [200, 500, 850],
        },
    )
    packed = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}
    encoding = {"temperature": packed | {"chunks": (1, 3, 5, 8)}, "rain": {"_FillValue": -9999.9}}
    data.to_zarr(tmp_path / "era.zarr", zarr_format=request.param, encoding=encoding)
    return tmp_path / "era.zarr"


def channels(store):
    """(C, time, lat, lon)."""
    data = xr.open_zarr(store, chunks=None)
    levels = data.temperature.sel(level=[850, 200]).transpose("level", ...).values
    height = np.broadcast_to(data.height.values, (20, 5, 8))
    return np.stack([*levels, data.rain.transpose("time", "lat", "lon").values, height])


def windows(store, **options):
    return gl.time_windows(store, VARIABLES, OFFSETS, select={"level": [850, 200]}, **options)


def test_windows_are_unpacked_and_avoid_the_gap(store, device):
    source, expected = windows(store), channels(store)
    assert source.channels["input"] == ["temperature_850", "temperature_200", "rain", "height"]
    found = samples(source, device)
    assert column(found, "t") == [*range(1, 8), *range(11, 18)]
    for sample in found:
        for entry, offsets in OFFSETS.items():
            assert sample[entry].dtype == np.float32
            np.testing.assert_allclose(sample[entry], expected[:, sample["t"] + offsets], rtol=1e-6)
    assert np.isnan(found[2]["input"]).any()


def test_an_open_dataset_and_patches_that_wrap(store):
    expected = np.tile(channels(store), 2)
    for decoded in (True, False):
        data = xr.open_zarr(store, chunks=None, mask_and_scale=decoded)
        found = samples(windows(data, size={"lat": 2, "lon": 6}, wrap="lon"))
        assert max(sample["origin"][1] for sample in found) > 2
        for sample in found:
            y, x = sample["origin"]
            patch = expected[:, sample["t"] + 2, y : y + 2, x : x + 6]
            np.testing.assert_allclose(sample["target"][:, 0], patch, rtol=1e-6)


def test_no_window_and_no_statistic_crosses_a_split(store):
    first, second = gl.split(windows(store), [0.25, 0.75])
    assert (column(samples(first), "t"), samples(second)[0]["t"]) == ([1, 2], 6)
    for name, reference in {"mean": np.nanmean, "std": np.nanstd, "max": np.nanmax}.items():
        expected = reference(channels(store)[:, :5], axis=(1, 2, 3))
        np.testing.assert_allclose(first.statistics()["target"][name], expected, rtol=1e-5)
    assert column(samples(windows(store, between=(None, "2017"))), "t") == list(range(1, 8))
    assert column(samples(windows(store, between=("2018-01-02", None))), "t") == list(range(13, 18))
    assert column(samples(windows(store, between=slice(4, 9))), "t") == [5, 6]


def test_mistakes_are_named(store):
    for options, message in [
        ({"variables": ["snow"]}, "snow.*rain"),
        ({"select": {"level": 300}}, r"level=300.*\[200, 500, 850\]"),
        ({"between": ("2030", "2031")}, "no window"),
        ({"between": (0, 5)}, "slice"),
        ({"time": "valid_time"}, "no variable has the axis 'valid_time'"),
    ]:
        with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
            gl.time_windows(store, **{"variables": VARIABLES, "offsets": OFFSETS} | options)
