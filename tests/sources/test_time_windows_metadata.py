"""Calendars, packing and coordinates in `gl.time_windows`, against xarray and netCDF4."""

import cftime
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import gpuload as gl
from gpuload.common.fingerprint import digest

pytestmark = [
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
    pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning"),
    pytest.mark.filterwarnings("ignore::xarray.SerializationWarning"),
]
FORMATS = ["zarr2", "zarr3", "netcdf"]
AXES = ("time", "band", "y", "x")
CALENDARS = ["standard", "proleptic_gregorian", "noleap", "360_day", "julian", "all_leap"]
PACKINGS = [
    {},
    {"dtype": "f4", "_FillValue": -9999.9},
    {"dtype": "f4", "_FillValue": None, "missing_value": 1e20},
    {"dtype": "i2", "scale_factor": 0.01, "add_offset": 100.0, "_FillValue": -32768},
    {"dtype": "i4", "scale_factor": 1e-4, "_FillValue": -1},
    {"dtype": "u1", "_FillValue": 255},
    {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1},
]
BANDS = [None, [850, 500, 200], [0.1, 0.2, 0.3], [1, 1, 2], ["r", "nir", "é"]]


def save(data, folder, format, **encoding):
    folder.mkdir(exist_ok=True)
    if format == "netcdf":
        data.to_netcdf(folder / "a.nc", encoding=encoding)
        return folder / "a.nc"
    data.to_zarr(folder / "a.zarr", zarr_format=int(format[-1]), encoding=encoding)
    return folder / "a.zarr"


def dataset(shape=(4, 3, 2, 2), **coords):
    values = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    return xr.Dataset({"v": (AXES, values)}, coords)


def windows(store, **options):
    return gl.time_windows(store, "v", {"x": [0]}, **options)


def stacked(source):
    """(time, channel, y, x)."""
    return gl.Loader(source, len(source), device="cpu").peek()["x"][:, :, 0].numpy()


@pytest.mark.parametrize("seed", range(7))
@pytest.mark.parametrize("format", FORMATS)
def test_random_stores_equal_xarrays_reading(tmp_path, format, seed):
    rng = np.random.default_rng([seed, FORMATS.index(format)])
    calendar, bands = CALENDARS[seed % 6], BANDS[(seed + 1) % 5]
    times = xr.date_range("2015-12-01", periods=12, freq="10D", calendar=calendar, use_cftime=True)
    values = rng.uniform(1, 200, (12, 3, 2, 5))
    values[rng.random(values.shape) < 0.1] = np.nan
    coords = {"time": times} | ({"band": bands} if bands else {})
    data = xr.Dataset({"v": (AXES, values)}, coords).transpose(*rng.permutation(AXES[:2]), ...)
    units = f"{rng.choice(['days', 'hours'])} since {rng.choice(['1900-01-01', '2016-01-05'])}"
    time = {"units": units, "dtype": rng.choice(["f4", "f8", "i4", "i8"])}
    path = save(data, tmp_path, format, v=dict(rng.permutation(PACKINGS)[0]), time=time)
    with xr.open_dataset(path) as opened:
        expected = opened.v.sel(time=slice("2016-01", "2016-02")).transpose(*AXES)
        for store in (path, opened):
            source = windows(store, between=("2016-01", "2016-02"))
            np.testing.assert_allclose(stacked(source), expected, atol=1e-4)
            assert source.channels["x"] == [f"v_{band}" for band in bands or range(3)]
            if opened.time.dtype.kind == "M":
                np.testing.assert_array_equal(source.times, opened.time)


@pytest.mark.parametrize(
    "units",
    [
        "days since 1900-1-1",
        "Hours since 2000-01-01T06:30:00Z",
        "hours since 2000-01-01 12",
        "seconds since 1992-10-08 15:15:42.5 -6:00",
        "minutes since 2000-01-01 00:00:00+05:30",
        "nanoseconds since 2000-01-01",
    ],
)
def test_units_of_time(tmp_path, units):
    numbers = np.arange(40_000, 40_004) * (10**9 if "nano" in units else 1)
    data = dataset(time=("time", numbers, {"units": units}))
    expected = xr.decode_cf(data).time
    np.testing.assert_array_equal(windows(save(data, tmp_path, "netcdf")).times, expected)


@pytest.mark.parametrize("format", ["zarr2", "netcdf"])
def test_a_julian_origin_gives_dates_and_stored_numbers_still_select(tmp_path, format):
    numbers, units = 17_522_904.0 + 24 * np.arange(4), "hours since 1-1-1 00:00:0.0"
    path = save(dataset(time=("time", numbers, {"units": units})), tmp_path, format)
    source = windows(path, between=(numbers[1], numbers[2]))
    expected = [np.datetime64(each.isoformat()) for each in cftime.num2date(numbers, units)]
    assert list(source.times) == expected
    assert source.identity()["times"] == digest(numbers[1:3])  # as older states have it


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u2", "i4", "u8"])
def test_what_netcdf_never_wrote_is_missing(tmp_path, dtype):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for axis, length in zip(AXES, (None, 3, 2, 4), strict=True):
            file.createDimension(axis, length)
        file.createVariable("v", dtype, AXES)[:2, :, :, :3] = np.arange(36).reshape(2, 3, 2, 3)
        expected = file["v"][:].astype("f8").filled(np.nan)
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(stacked(windows(tmp_path / "a.nc")), expected)


def test_a_netcdf_group_has_its_parents_packed_coordinates(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for axis, length in zip((*AXES, "letters"), (4, 2, 2, 2, 3), strict=True):
            file.createDimension(axis, length)
        time = file.createVariable("time", "i2", ["time"])
        time.setncatts({"units": "days since 2000-01-01", "scale_factor": 0.5})
        time[:] = [0, 1, 2, 9]
        band = file.createVariable("band", "S1", ["band", "letters"])
        band[:] = np.array(["r", "nir"], "S3").view("S1").reshape(2, 3)
        variable = file.createGroup("g").createVariable("v", "u1", AXES)
        variable[:] = 255
        variable.setncattr("_Unsigned", "false")
    source = gl.time_windows(tmp_path / "a.nc/g", "v", {"x": [0, 1]})
    assert (len(source), source.times[-1]) == (2, np.datetime64("2000-01-10"))
    assert source.channels["x"] == ["v_r", "v_nir"]
    assert (stacked(source) == -1).all()


@pytest.mark.parametrize("dtype", ["M8[ns]", "M8[D]", "U10"])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_times_stored_as_dates_or_text(tmp_path, zarr_format, dtype):
    path = save(dataset(), tmp_path, f"zarr{zarr_format}")
    times = np.array(["2020-01-01", "2020-01-02", "2020-01-03", "2020-06-01"], dtype)
    zarr.create_array(path / "time", data=times, chunks=(3,), zarr_format=zarr_format)
    source = gl.time_windows(path, "v", {"x": [0, 1]})
    assert (len(source), source.times[-1]) == (2, np.datetime64("2020-06-01"))


def test_select_takes_names_or_positions_and_refuses_a_repeated_value(tmp_path):
    data = dataset(band=["r", "nir", "r"])
    path = save(data, tmp_path, "zarr3")
    for wanted in ("nir", 1):
        source = windows(path, select={"band": [wanted]})
        np.testing.assert_array_equal(stacked(source), data.v[:, [1]])
        assert source.identity()["channels"] == digest({"x": ["v_1"]})  # as older states have it
    with pytest.raises(ValueError, match=r"positions \[0, 2\]"):
        windows(path, select={"band": "r"})


def test_zarrs_default_fill_value_is_not_silently_missing(tmp_path):
    data = dataset().v.values
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    array = group.create_array("v", data=data, attributes={"_ARRAY_DIMENSIONS": AXES})
    with pytest.warns(UserWarning, match="fill value 0.*missing_value"):
        np.testing.assert_array_equal(stacked(windows(tmp_path / "a.zarr")), data)
    for mark, expected in [("NaN", data), (0, np.where(data == 0, np.nan, data))]:
        array.attrs["missing_value"] = mark
        np.testing.assert_array_equal(stacked(windows(tmp_path / "a.zarr")), expected)


@pytest.mark.parametrize(
    ("stored", "message"), [({}, "fill value 0"), ({"missing_value": "0.f"}, "not a number")]
)
def test_a_doubtful_mark_of_missing_values_asks_for_attributes(tmp_path, stored, message):
    data = np.arange(24, dtype="i2").reshape(4, 1, 2, 3)
    group = zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=2)
    attrs = {"_ARRAY_DIMENSIONS": AXES, "scale_factor": 2, "add_offset": 1, **stored}
    group.create_array("v", data=data, attributes=attrs)
    with pytest.raises(ValueError, match=f"{message}.*attributes={{'v': {{'missing_value'"):
        windows(path)
    for mark, first in [(0, np.nan), (None, 1)]:
        source = windows(path, attributes={"v": {"missing_value": mark}})
        np.testing.assert_array_equal(stacked(source).ravel(), [first, *range(3, 48, 2)])
    with pytest.raises(ValueError, match="attributes= names 'w'"):
        windows(path, attributes={"w": {"missing_value": 0}})


def test_a_number_that_is_a_name_and_a_position_is_refused(tmp_path):
    data = xr.Dataset({"v": (AXES, np.arange(24.0).reshape(2, 2, 2, 3))}, {"band": ["1", "2"]})
    data.to_zarr(path := tmp_path / "a.zarr")
    with pytest.raises(ValueError, match="could be a name or a position"):
        windows(path, select={"band": [1]})
    np.testing.assert_array_equal(stacked(windows(path, select={"band": ["1"]})), data.v[:, :1])


def test_identity_covers_what_decides_the_samples():
    def identity(data, **options):
        options = {"size": {"x": 2}, "select": {"band": 1}, "between": slice(0, 4)} | options
        return repr(
            gl.Loader(gl.time_windows(data, "v", {"x": [0, 1]}, **options), 1, seed=0).state_dict()
        )

    def timed(times, **attrs):
        return dataset((len(times), 3, 2, 4), time=("time", times, attrs))

    base = timed([0, 10, 20, 30])
    others = [
        base,
        timed([0, 10, 20, 31]),
        timed([0, 10, 20, 30], units="days since 2000-01-01", calendar="noleap"),
        timed([0, 10, 20, 30], units="days since 2001-01-01", calendar="noleap"),
        base.isel(x=slice(3)),
        base.assign_coords(band=[1, 0, 2]),
        base.astype("i2"),
        base.assign(v=base.v.assign_attrs(scale_factor=2)),
        base.assign(v=base.v.assign_attrs(missing_value=2)),
    ]
    assert len({*map(identity, others), identity(base, wrap="x")}) == len(others) + 1
    assert identity(timed([0, 10, 20, 30, 40])) == identity(base)  # a store may grow
