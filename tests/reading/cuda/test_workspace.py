"""`device_memory` bounds what reading reserves, by a model of torch's allocator."""

import gc
import re

import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload.runtime import device as devices
from tests import stores
from tests.stores import LAYOUTS, assert_same_bytes, read, windows, write

pytestmark = pytest.mark.simulated_cuda
WINDOW = (8, 40, 40)
WINDOW_BYTES = 8 * 40 * 40 * 2


@pytest.fixture
def data(tmp_path):
    data = np.random.default_rng(0).poisson(100, (16, 192, 192)).astype("u2")
    write(tmp_path, data, (8, 32, 32))
    return data


def origins_in(data, count, seed=0):
    return np.random.default_rng(seed).integers(
        np.subtract(data.shape, WINDOW) + 1, size=(count, 3)
    )


def assert_reads(path, data, count=6, **options):
    origins = origins_in(data, count, count)
    assert_same_bytes(read(path, origins, WINDOW, **options), windows(data, origins, WINDOW))


def loader_of(path, steps, **options):
    source = gl.patches(gl.images(path, axes="zyx"), WINDOW, gl.anywhere(4 * steps))
    return gl.Loader(source, 4, seed=0, head_start=False, **options)


def test_the_model_keeps_freed_memory_for_its_own_stream(machine):
    gpu, allocator = devices.cuda(0), machine.allocator
    for nbytes in (1000, 400, 1001):
        gpu.empty((nbytes,), torch.uint8)
    with gpu.use(gpu.new_stream()):
        kept = gpu.empty((10,), torch.uint8)
    assert allocator.reserved == 1000 + 1001 + 10
    gpu.empty_cache()
    assert allocator.reserved == kept.nbytes


@pytest.mark.parametrize("route", ["gds", "staged"])
@pytest.mark.parametrize("layout", ["zstd-crc32c", "gzip", "blosc-zstd-shuffle", "lz4", "raw"])
def test_reads_of_any_size_reserve_no_more_than_the_budget(tmp_path, machine, data, route, layout):
    path, budget = tmp_path / "other", 1_500_000
    write(path, data, (8, 32, 32), **LAYOUTS[layout])
    gl.read(path, [(0, 0, 0)], (1, 1, 1), route=route)  # the probe takes a page
    out = devices.cuda(0).empty((14, *WINDOW), torch.uint16)
    devices.cuda(0).empty_cache()
    for count in (1, 2, 14, 3, 9, 13):
        origins = origins_in(data, count, count)
        gl.read(path, origins, WINDOW, "cuda", route=route, out=out[:count], device_memory=budget)
        assert_same_bytes(out[:count].cpu().numpy(), windows(data, origins, WINDOW))
    assert budget / 2 < machine.allocator.peak_reserved - out.nbytes <= budget


def test_small_reads_take_little_of_the_default_budget(tmp_path, machine, data):
    assert_reads(tmp_path, data, count=1)
    assert machine.allocator.peak_reserved < 2 << 20


def test_many_loaders_share_one_workspace_and_one_set_of_streams(tmp_path, machine, data):
    budget, reserved, streams = 1_000_000, [], []
    loaders = [loader_of(tmp_path, 3, device_memory=budget) for _ in range(6)]
    for loader in loaders:
        for _ in gl.prefetch(loader):
            pass
        reserved.append(machine.allocator.peak_reserved)
        streams.append(len(machine.streams))
    assert streams == [4] * 6  # the default one, the side stream, and one each to copy and decode
    assert budget < reserved[-1] < budget + 9 * 4 * WINDOW_BYTES


def test_the_workspace_goes_back_to_torch_with_its_last_reader(tmp_path, machine, data):
    def held():
        gc.collect()
        devices.cuda(0).empty_cache()
        return machine.allocator.reserved

    assert_reads(tmp_path, data, route="gds")
    assert held() == 0 and not machine.cufile.registered
    with loader_of(tmp_path, 2, route="gds") as loader:
        assert sum(1 for _ in loader) == 2
        assert held() >= sum(machine.cufile.registered.values()) > 0
    assert held() == 0 and not machine.cufile.registered


@pytest.mark.parametrize("windows_that_fit", [7, 20])
def test_auto_takes_the_host_while_the_workspace_does_not_fit(
    tmp_path, machine, data, windows_that_fit
):
    machine.allocator.capacity = windows_that_fit * WINDOW_BYTES
    with pytest.warns(gl.FallbackWarning, match="no room.*device_memory"):
        assert_reads(tmp_path, data)
    for _ in range(3):
        assert_reads(tmp_path, data)
    assert machine.allocator.failures == 1  # each would make torch empty its pools
    assert re.match("host.*device_memory", str(gl.explain_route(tmp_path)))
    machine.allocator.capacity = 1 << 30
    assert gl.explain_route(tmp_path).name == "staged"


def test_the_workspace_makes_way_for_a_batch(tmp_path, machine, data):
    loader = loader_of(tmp_path, 1, device_memory=1_000_000)
    loader.peek()  # and it holds on to the workspace
    machine.allocator.capacity = 1_000_000 + 10 * WINDOW_BYTES
    with pytest.warns(gl.FallbackWarning, match="no room"):
        assert_reads(tmp_path, data, count=30)


def test_a_named_route_without_room_names_device_memory(tmp_path, machine, data):
    machine.allocator.capacity = 7 * WINDOW_BYTES
    with pytest.raises(gl.RouteError, match=r"device_memory='1\.07 GB'.*route='host'") as caught:
        assert_reads(tmp_path, data, route="staged")
    assert isinstance(caught.value, torch.OutOfMemoryError)


def test_a_batch_that_cannot_fit_raises(tmp_path, machine, data):
    machine.allocator.capacity = WINDOW_BYTES
    with pytest.raises(torch.OutOfMemoryError):
        assert_reads(tmp_path, data)


def test_a_span_that_outgrows_the_budget_names_one_that_works(tmp_path, machine, data):
    path = tmp_path / "blosc"
    write(path, data, data.shape, compressors=stores.blosc())
    whole = path, [(0, 0, 0)], data.shape
    with pytest.raises(gl.RouteError, match="device_memory=") as caught:
        read(*whole, route="staged", device_memory=100_000)
    with pytest.warns(gl.FallbackWarning, match="device_memory="):
        assert_same_bytes(read(*whole, device_memory=100_000)[0], data)
    enough = int(re.search(r"device_memory=([\d_]+)", str(caught.value))[1])
    assert_same_bytes(read(*whole, route="staged", device_memory=enough)[0], data)
