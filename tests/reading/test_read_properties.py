"""Random layouts and windows give zarr-python's bytes."""

import functools
import re

import numcodecs
import numpy as np
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuload as gl
from tests import stores
from tests.strategies import layouts


@given(data=st.data())
def test_any_layout_and_window(tmp_path_factory, way, data):
    draw, path = data.draw, tmp_path_factory.mktemp("store")
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    ndim = draw(st.integers(1, 4))
    chunks = tuple(rng.integers(1, [3000, 70, 20, 10][ndim - 1], ndim).tolist())
    full = tuple(rng.integers(1, np.multiply(chunks, 2.5) + 1).tolist())
    dtype = draw(st.sampled_from(["u1", "i2", "u2", "f4", "u4", "f8"]))
    values = stores.values(full, dtype)
    values[tuple(slice(n) for n in rng.integers(np.add(full, 1)))] = 3  # leaves chunks unwritten
    stores.write(path, values, chunks, fill_value=3, **draw(layouts(chunks)))
    stored = zarr.open_array(path, mode="r")[...]

    pad = draw(st.sampled_from([None, None, 1, "edge", "reflect", "symmetric", "wrap"]))
    margin = 0 if pad is None else 3
    padded = np.pad(
        stored, margin, **({"mode": pad} if isinstance(pad, str) else {"constant_values": 1})
    )
    shape = tuple(rng.integers(1, np.add(padded.shape, 1)).tolist())
    origins = stores.random_origins(padded.shape, shape, draw(st.integers(1, 5)), rng)
    budget = draw(st.sampled_from(["1GB", 6 * int(np.prod(chunks)) * values.itemsize + 6]))
    read = functools.partial(stores.read, path, origins - margin, shape, pad=pad, **way)
    try:
        actual = read(device_memory=budget)
    except gl.RouteError as error:  # tables and scratch outweigh a tiny chunk
        actual = read(device_memory=int(re.search(r"up to device_memory=([\d_]+)", str(error))[1]))
    stores.assert_same_bytes(actual, stores.windows(padded, origins, shape))


@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_columns_cut_before_unshuffling(tmp_path_factory, data):
    """Rows that divide blosc's blocks. On request, some blocks do not compress."""
    draw, path = data.draw, tmp_path_factory.mktemp("store")
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dtype, row = (
        draw(st.sampled_from(["u1", ">u2", "f4", "f8"])),
        draw(st.sampled_from([8, 64, 256])),
    )
    block = draw(st.sampled_from([1024, 4096, 1 << 17]))
    chunks = (3, int(rng.integers(1, 4 * block // row + 2)), row)
    full = (4, chunks[1] + 3, 2 * row + 5)
    values = (
        stores.values(full, dtype)
        if draw(st.booleans())
        else rng.integers(9, size=full).astype(dtype)
    )
    stores.write(path, values, chunks, **stores.v2(numcodecs.Blosc("zstd", 1, 2, block)))
    mode = draw(st.sampled_from(["edge", "reflect"]))
    padded = np.pad(values, 2, mode)
    shape = tuple(rng.integers(1, np.add(padded.shape, 1)).tolist())
    origins = stores.random_origins(padded.shape, shape, draw(st.integers(1, 3)), rng)
    actual = stores.read(path, origins - 2, shape, pad=mode, device="cpu")
    stores.assert_same_bytes(actual, stores.windows(padded, origins, shape))
