"""Several batches load at once, and the loader's promises still hold."""

import threading

import numpy as np
import pytest

import gpuload as gl
from gpuload.reading import reader
from gpuload.reading.cuda import executor
from gpuload.reading.host import executor as host
from gpuload.storage import files
from tests import servers, stores
from tests.batches import prefetch_threads
from tests.stores import LAYOUTS, assert_same_bytes, write

ROW = (1, 64, 256)


def rows_of(where, chunks=1):
    """Sample i is the i-th run of so many chunks."""
    return gl.patches(gl.images(where, axes="zyx"), (chunks, *ROW[1:]), gl.grid())


@pytest.fixture
def data():
    return np.random.default_rng(0).poisson(20, (12, *ROW[1:])).astype("u2")


def test_batches_keep_their_order_when_later_ones_finish_first(tmp_path, way, data, monkeypatch):
    write(tmp_path, data, ROW)
    plan, second_is_planned = reader.make_plan, threading.Event()

    def planning(arrays, windows, *others):
        if windows.origin[0, 0] == 1:
            assert second_is_planned.wait(30)
        made = plan(arrays, windows, *others)
        if windows.origin[0, 0] == 2:
            second_is_planned.set()
        return made

    monkeypatch.setattr(reader, "make_plan", planning)
    batches = [b["image"].cpu().numpy()[0, 0, 0] for b in gl.Loader(rows_of(tmp_path), 1, **way)]
    assert_same_bytes(np.stack(batches), data)


def test_the_requests_of_five_batches_are_in_flight_at_depth_four(tmp_path, device, data):
    """The server holds each chunk back until five are asked for."""
    write(tmp_path, data[:10], ROW)
    together = threading.Barrier(5, timeout=30)
    with servers.serve(tmp_path) as server:
        source = rows_of(server.url)
        server.fault = lambda path: (together.wait(), None)[1] if "/c/" in path else None
        loader = gl.Loader(source, 1, device=device, depth=4, head_start=False)
        batches = [batch["image"].cpu().numpy()[0, 0, 0] for batch in loader]
    assert_same_bytes(np.stack(batches), data[:10])


@pytest.mark.parametrize(
    ("options", "most"), [({"depth": 3}, 3), ({"depth": 8, "memory": 70_000}, 2)]
)
def test_only_the_batches_that_have_room_take_memory(tmp_path, data, monkeypatch, options, most):
    write(tmp_path, data, ROW)
    decoded, execute = threading.Semaphore(0), host.execute
    monkeypatch.setattr(host, "execute", lambda *a: (execute(*a), decoded.release())[0])
    with gl.Loader(rows_of(tmp_path), 1, device="cpu", **options) as loader:
        batches = iter(loader)
        next(batches)
        assert all(decoded.acquire(timeout=30) for _ in range(1 + most))
        assert not decoded.acquire(timeout=0.2)
    for thread in prefetch_threads():
        thread.join(30)
    assert not prefetch_threads() and not decoded.acquire(timeout=0)


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("route", ["gds", "staged"])
def test_all_batches_in_flight_share_one_device_memory(tmp_path, machine, route, monkeypatch):
    data = np.random.default_rng(0).poisson(900, (24, 128, 256)).astype("f4")
    write(tmp_path, data, (24, 128, 256), compressors=stores.blosc(blocksize=4096))
    source = gl.patches(gl.images(tmp_path, axes="zyx"), (24, 100, 1), gl.anywhere(6))
    budget, result = 1_000_000, 24 * 100 * 4
    for batch in gl.Loader(source, 1, route=route, device_memory=budget, depth=4):
        expected = stores.windows(data, batch["origin"].tolist(), (24, 100, 1))
        assert_same_bytes(batch["image"].cpu().numpy()[:, 0], expected)
    assert budget / 2 < machine.peak_bytes <= budget + 7 * result


def test_the_users_code_runs_for_one_batch_at_a_time_and_in_order(tmp_path, data):
    write(tmp_path, data, ROW)
    seen = []

    def note(sample):
        seen.append(sample["index"].item())
        threading.Event().wait(0.01 * (len(seen) % 3))
        seen.append(sample["index"].item())
        return sample

    list(gl.Loader(gl.map(rows_of(tmp_path), note), 1, device="cpu", depth=4, head_start=False))
    assert seen == np.arange(12).repeat(2).tolist()


@pytest.mark.parametrize("bad", range(12))
def test_damage_in_any_wave_of_any_batch_in_flight_raises_at_its_batch(
    tmp_path, way, data, bad, monkeypatch
):
    """Four batches of three chunks. On a GPU, each chunk is a wave."""
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))
    write(tmp_path, data, ROW, **LAYOUTS["zstd-crc32c"])
    options = way | {"device_memory": 8 * data[0].nbytes}
    gl.read(tmp_path, [(0, 0, 0)], ROW, **options)  # so that the first-use check cannot find it
    file = tmp_path / f"c/{bad}/0/0"
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
    reports, inspect = [], executor._inspect
    monkeypatch.setattr(executor, "_inspect", lambda report: reports.append(inspect(report)))
    received = []
    with pytest.raises(gl.ReadError, match=f"c/{bad}/0/0 is damaged"):
        for batch in gl.Loader(rows_of(tmp_path, 3), 1, depth=4, **options):
            received.extend(batch["image"].cpu().numpy()[0, 0])
    np.testing.assert_array_equal(np.reshape(received, (-1, *ROW[1:])), data[: bad // 3 * 3])
    assert way["route"] == "host" or len(reports) >= bad


def test_the_users_own_array_is_read_for_one_batch_at_a_time(data):
    class Unsafe:
        shape, dtype, lock = data.shape, data.dtype, threading.Lock()

        def __getitem__(self, region):
            assert self.lock.acquire(blocking=False)
            threading.Event().wait(0.01)
            self.lock.release()
            return data[region]

    batches = [batch["image"][0, 0, 0] for batch in gl.Loader(rows_of(Unsafe()), 1, device="cpu")]
    assert_same_bytes(np.stack(batches), data)


@pytest.mark.simulated_cuda
def test_a_probe_in_one_thread_does_not_change_anothers_route(tmp_path, machine, data):
    write(tmp_path, data, ROW)
    machine.kvikio.direct_io, opening = False, machine.kvikio.CuFile
    machine.kvikio.CuFile = lambda *given: (threading.Event().wait(0.2), opening(*given))[1]
    batches = [b["image"].cpu()[0, 0, 0] for b in gl.Loader(rows_of(tmp_path), 1, route="gds")]
    assert_same_bytes(np.stack(batches), data)
