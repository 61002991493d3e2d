"""Which route runs, what happens when one fails, and how the GPU routes use memory and streams."""

import itertools
import re

import numcodecs
import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload.reading.cuda import engine, libraries
from gpuload.runtime import device as devices
from tests import stores
from tests.stores import LAYOUTS, SHAPE, assert_same_bytes, read, windows, write

simulated = pytest.mark.simulated_cuda
gpu_routes = pytest.mark.parametrize("route", ["gds", "staged"])
WHOLE = [(0, 0, 0)], SHAPE


def route_of(path, **options):
    return str(gl.explain_route(path, "cuda", **options))


@simulated
@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({"driver_loaded": True}, "gds"),
        ({"driver_loaded": False}, r"staged.*nvidia-fs"),
        ({"driver_loaded": True, "compat_mode": True}, r"staged.*compatibility mode"),
        ({"driver_loaded": True, "direct_io": False}, r"staged.*cuFile cannot read"),
    ],
)
def test_auto_takes_gds_only_where_it_is_real(tmp_path, machine, state, expected):
    array = write(tmp_path)
    vars(machine.kvikio).update(state)
    assert re.match(expected, route_of(tmp_path))
    assert_same_bytes(read(tmp_path, *WHOLE)[0], array[...])
    assert bool(machine.cufile.reads) == (expected == "gds")
    assert "nvcomp Zstd" in machine.log


@simulated
@pytest.mark.parametrize(
    ("missing", "expected", "refused"),
    [
        ("kvikio", "staged", ["gds"]),
        ("cupy", "host", ["gds", "staged"]),
        ("nvcomp", "host", ["staged"]),
    ],
)
def test_a_missing_library_is_named(tmp_path, machine, monkeypatch, missing, expected, refused):
    array = write(tmp_path)
    monkeypatch.setattr(libraries, missing, lambda: libraries._import("no_such_module", missing))
    assert re.match(f"{expected}.*{missing}.*pip install", route_of(tmp_path))
    assert_same_bytes(read(tmp_path, *WHOLE)[0], array[...])
    for route in refused:
        with pytest.raises(gl.RouteError, match=f"{route}.*{missing}.*pip install"):
            read(tmp_path, *WHOLE, route=route)


@simulated
def test_a_library_that_does_not_start_is_a_warning_for_auto_and_an_error_by_name(
    tmp_path, machine
):
    array = write(tmp_path)
    machine.cupy.RawModule = lambda **_: 1 / 0
    with pytest.warns(gl.FallbackWarning, match="ZeroDivisionError"):
        assert_same_bytes(read(tmp_path, *WHOLE)[0], array[...])
    with pytest.raises(gl.RouteError, match="ZeroDivisionError"):
        read(tmp_path, *WHOLE, route="staged")


@simulated
@pytest.mark.parametrize(
    ("tamper", "reason"),
    [(lambda data: data[::-1], "differs from the host's"), (lambda data: data[:-1], "BAD_SIZE")],
)
def test_a_wrong_decoder_is_caught_at_first_use(tmp_path, machine, tamper, reason):
    array = write(
        tmp_path,
        np.random.default_rng(0).poisson(9, SHAPE).astype("u2"),
        **LAYOUTS["blosc-zstd-shuffle"],
    )
    machine.nvcomp.tamper, machine.kvikio.driver_loaded = tamper, True
    with pytest.raises(gl.RouteError, match=reason):
        read(tmp_path, *WHOLE, route="staged")
    with pytest.warns(gl.FallbackWarning, match=reason) as caught:
        assert_same_bytes(read(tmp_path, *WHOLE)[0], array[...])
    assert [re.search("'(.*?)'", str(w.message))[1] for w in caught] == ["gds", "staged"]
    assert re.match(f"host.*{reason}", route_of(tmp_path))


@simulated
def test_each_layout_is_compared_with_the_host_once_and_not_on_fill_values(tmp_path, machine):
    data = stores.values()
    data[:4] = 0
    (
        write(tmp_path / "a", data),
        write(tmp_path / "b", data),
        write(tmp_path / "c", **LAYOUTS["gzip"]),
    )
    compared = []
    for name, shape in [("a", (2, 9, 9)), ("a", SHAPE), ("b", SHAPE), ("c", SHAPE)]:
        machine.log.clear()
        gl.read(tmp_path / name, [(0, 0, 0)], shape)
        compared.append("cpu" in machine.log)
    assert compared == [False, True, False, True]


def test_auto_leaves_to_the_host_what_only_it_does_safely(tmp_path, cuda):
    write(tmp_path / "zlib", **LAYOUTS["zlib"])
    write(tmp_path / "blosclz", **stores.v2(numcodecs.Blosc("blosclz")))
    write(tmp_path / "zstd")
    assert re.match("host.*truncation", route_of(tmp_path / "zlib"))
    assert re.match("host.*blosclz", route_of([tmp_path / "zstd", tmp_path / "blosclz"]))
    assert re.match("host.*device_memory=18_432", route_of(tmp_path / "zstd", device_memory="10kB"))
    with pytest.raises(gl.RouteError, match="blosclz"):
        read(tmp_path / "blosclz", *WHOLE, route="staged")


def test_valid_data_that_the_kernels_refuse_is_read_by_the_host(tmp_path, cuda, request):
    """A chunk of two zstd frames."""
    data = stores.values(stores.CHUNKS, "int64")
    write(tmp_path, data)
    (tmp_path / "c/0/0/0").write_bytes(b"".join(map(numcodecs.Zstd().encode, np.split(data, 2))))
    with pytest.warns(gl.FallbackWarning, match="BAD_FRAMING"):
        assert_same_bytes(read(tmp_path, [(0, 0, 0)], data.shape)[0], data)


@pytest.fixture
def volume(tmp_path):
    data = np.random.default_rng(0).poisson(900, (24, 128, 256)).astype("f4")
    write(tmp_path, data, (24, 128, 128), compressors=stores.blosc(blocksize=4096))
    return data


@gpu_routes
def test_many_waves_give_the_same_bytes(tmp_path, cuda, volume, route, executor):
    origins, shape = stores.random_origins(volume.shape, (20, 40, 200), 4), (20, 40, 200)
    actual = read(tmp_path, origins, shape, route=route, device_memory="1MB")
    assert_same_bytes(actual, windows(volume, origins, shape))


@simulated
@gpu_routes
@pytest.mark.parametrize("budget", [1_000_000, 3_000_000])
def test_waves_keep_to_the_budget_and_overlap(tmp_path, machine, volume, route, budget):
    read(tmp_path, [(0, 0, 0)], (1, 1, 1), route=route)
    queued_at_fetch, decode_stream = [], engine.engine_of(devices.cuda(0)).decode_stream
    enqueue = machine.enqueue

    def watch(stream, label, *args, **kwargs):
        if label in ("copy", "cuFile read") and stream is not decode_stream:
            queued_at_fetch.append(
                "assemble" in [moment.label for _, moment, _ in decode_stream.queue]
            )
        return enqueue(stream, label, *args, **kwargs)

    machine.enqueue = watch
    result = gl.read(tmp_path, [(0, 40, 0)], (24, 60, 256), route=route, device_memory=budget)
    assert budget / 3 < machine.peak_bytes - result.nbytes <= budget
    assert np.mean(queued_at_fetch) > 0.5  # most fetches start while the wave before is decoding
    assert_same_bytes(result.cpu().numpy()[0], volume[:, 40:100])


@simulated
def test_gds_reads_are_coalesced_and_aligned(tmp_path, machine, volume, executor):
    gl.explain_route(tmp_path)  # probes the file system
    machine.kvikio.reads.clear()
    read(tmp_path, [(0, 8, 0)], (8, 24, 128), route="gds")
    reads, size = machine.cufile.reads, (tmp_path / "c/0/0/0").stat().st_size
    if executor == "python":
        assert not reads and len({stream for _, stream in machine.host_waits}) > 3
        reads = machine.kvikio.reads
    assert 1 < len(reads) <= 8  # for 24 blocks
    assert sum(nbytes for *_, nbytes in reads) < size * 0.3
    assert not machine.cufile.handles
    for address, offset, nbytes in reads:
        assert (address % 4096, offset % 4096) == (0, 0)
        assert nbytes % 4096 == 0 or offset + nbytes == size


@simulated
def test_gds_by_name_goes_through_pinned_memory_only_where_kvikio_would(tmp_path, machine):
    array = write(tmp_path)
    machine.kvikio.direct_io = False
    loader = gl.Loader(
        gl.patches(gl.images(tmp_path, axes="zyx"), SHAPE, gl.grid()), 1, route="gds"
    )
    assert_same_bytes(loader.peek()["image"].cpu().numpy()[0, 0], array[...])
    assert re.search("route: gds.*compatibility mode", str(loader.explain()))
    machine.kvikio.forced = True  # as KVIKIO_COMPAT_MODE=OFF does
    with pytest.raises(gl.RouteError, match="cuFile could not read"):
        read(tmp_path, *WHOLE, route="gds")


@gpu_routes
def test_out_is_written_only_after_the_work_queued_on_it(tmp_path, cuda, route):
    array = write(tmp_path, stores.values(dtype="f4"))
    out = gl.read(tmp_path, [(0, 0, 0)], (2, 9, 9), route=route)
    before = out + 0
    gl.read(tmp_path, [(5, 5, 5)], (2, 9, 9), cuda, route=route, out=out)
    assert_same_bytes(
        torch.cat([before, out]).cpu().numpy(), windows(array, [(0, 0, 0), (5, 5, 5)], (2, 9, 9))
    )


@gpu_routes
def test_results_dropped_with_work_still_queued_are_safe(tmp_path, cuda, route):
    array = write(tmp_path, stores.values(dtype="f4"))
    sums = [gl.read(tmp_path, [(z, 0, 0)], (1, 37, 53), route=route).sum() for z in range(9)]
    assert [total.item() for total in sums] == array[...].sum((1, 2)).tolist()


@pytest.mark.parametrize("route", ["gds", "staged", "host"])
def test_every_gpu_is_used_with_its_own_context(tmp_path, cuda, route):
    data = write(tmp_path, compressors=stores.blosc())[...]
    source = gl.patches(gl.images(tmp_path, axes="zyx"), SHAPE, gl.anywhere(3))
    loaders = [gl.Loader(source, 1, device=i, route=route) for i in range(devices.count())]
    for batches in zip(*loaders, strict=True):
        for index, batch in enumerate(batches):
            assert all(map(devices.cuda(index).holds, batch.values()))
            assert_same_bytes(batch["image"].cpu().numpy()[0, 0], data)


@simulated
def test_the_default_gpu_is_the_local_ranks(machine, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [devices.resolve(d).device.index for d in (None, "cuda", "cuda:0")] == [1, 1, 0]


def test_a_dataset_runs_with_the_loaders_gpu_current(cuda):
    last = devices.count() - 1
    assert list(gl.prefetch((devices.current_index() for _ in range(2)), last)) == [last] * 2


@simulated
def test_a_dead_gpu_is_an_error_and_not_a_fallback(tmp_path, machine, monkeypatch):
    def fault(event):
        raise RuntimeError("an illegal memory access was encountered")

    write(tmp_path)
    monkeypatch.setattr(devices.cuda(0), "block", fault)
    with pytest.raises(gl.RouteError, match=r"illegal memory.*restarts.*host"):
        read(tmp_path, *WHOLE)


@gpu_routes
def test_two_loaders_share_a_gpu(tmp_path, cuda, route):
    data = write(tmp_path, compressors=stores.blosc())[...]
    source = gl.patches(gl.images(tmp_path, axes="zyx"), (3, 9, 9), gl.anywhere(12))
    loaders = [gl.Loader(source, 2, seed=seed, route=route) for seed in range(2)]
    for batch in itertools.chain(*zip(*loaders, strict=True)):
        expected = windows(data, batch["origin"].tolist(), (3, 9, 9))
        assert_same_bytes(batch["image"].cpu().numpy()[:, 0], expected)


class Foreign:
    """Offers what a CuPy array does."""

    def __init__(self, tensor):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


@pytest.mark.parametrize("pad", [7, "reflect", "edge"])
def test_arrays_on_the_gpu_are_cut_there(cuda, pad, monkeypatch):
    data = stores.values()
    tensor = devices.resolve(cuda).upload(torch.from_numpy(data))
    monkeypatch.setattr(torch, "from_dlpack", lambda foreign: foreign.tensor)
    origins, shape = np.array([(-2, 3, 40), (1, 2, 3)]), (5, 6, 20)
    padded = np.pad(data, 9, **({"constant_values": 7} if pad == 7 else {"mode": pad}))
    for source in (tensor, Foreign(tensor)):
        assert gl.explain_route(source).name == "resident"
        assert_same_bytes(
            read(source, origins, shape, pad=pad), windows(padded, origins + 9, shape)
        )
    assert_same_bytes(
        read(tensor, origins[1:], shape, device="cpu"), windows(data, origins[1:], shape)
    )


@pytest.mark.gpu
def test_cupy_arrays_go_in_and_batches_come_out_without_a_copy():
    import cupy

    data = cupy.asarray(stores.values())
    assert gl.open_array(data).tensor.data_ptr() == data.data.ptr
    batch = gl.Loader(gl.patches(gl.images(data, axes="zyx"), SHAPE, gl.anywhere(1)), 1).peek()
    shared = cupy.from_dlpack(batch["image"])
    assert shared.data.ptr == batch["image"].data_ptr()
    assert (shared[0, 0] == data).all()
