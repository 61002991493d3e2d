"""Which route runs, what happens when one fails, and how the GPU routes use memory and streams."""

import dataclasses
import itertools
import re

import numcodecs
import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload.reading import runner
from gpuload.reading.cuda import decode, engine, libraries
from gpuload.runtime import device as devices
from gpuload.storage.files import FileChangedError
from tests import servers, stores
from tests.stores import LAYOUTS, SHAPE, assert_same_bytes, read, windows, write

simulated = pytest.mark.simulated_cuda
gpu_routes = pytest.mark.parametrize("route", ["gds", "staged"])
WHOLE = [(0, 0, 0)], SHAPE


def route_of(path, **options):
    return str(gl.explain_route(path, "cuda", **options))


@simulated
@pytest.mark.parametrize(
    ("chunks", "layout", "cores", "expected"),
    [
        ((32, 64, 64), "zstd", 16, "staged"),
        ((8, 256, 255), "gzip", 16, "staged"),
        ((8, 256, 256), "gzip", 16, "host.*large chunks"),
        ((16, 512, 512), "zstd", 9, "host.*large chunks"),
        ((16, 512, 512), "zstd", 8, "staged"),
        ((16, 1024, 1024), "blosc-zstd-shuffle", 64, "staged"),
        ((32, 64, 64), "raw", 2, "host.*not compressed"),
    ],
)
def test_auto_follows_its_rule(tmp_path, machine, monkeypatch, chunks, layout, cores, expected):
    monkeypatch.setenv("GPULOAD_THREADS", str(cores))
    write(tmp_path, np.zeros((1, 1, 1), "u2"), chunks, **LAYOUTS[layout])
    assert re.match(expected, route_of(tmp_path))
    assert not machine.kvikio.driver_open


def test_auto_leaves_remote_data_to_the_host(tmp_path, cuda):
    write(tmp_path)
    with servers.serve(tmp_path) as server:
        assert re.match("host.*remote", route_of(server.url))


@pytest.mark.parametrize(("route", "suggested"), [("auto", True), ("host", False)])
def test_explain_suggests_the_host_if_the_loop_never_waits(tmp_path, cuda, route, suggested):
    write(tmp_path)
    source = gl.patches(gl.images(tmp_path, axes="zyx"), (3, 9, 9), gl.anywhere(2))
    loader = gl.Loader(source, 1, route=route, head_start=False)
    list(loader)
    report = dataclasses.replace(loader.explain(), loop_seconds=1000.0)
    assert ("route='host'" in report.advice) == ("GPU decoding" in str(report)) == suggested


@simulated
@pytest.mark.parametrize("route", ["auto", "gds", "staged"])
@pytest.mark.parametrize("call", ["empty", "pinned", "record", "copy", "block"])
def test_a_passing_error_at_any_call_bans_no_route(tmp_path, machine, route, call):
    array, gpu = write(tmp_path), devices.cuda(0)
    read(tmp_path, *WHOLE, route=route)
    usual, expected = getattr(gpu, call), gl.FallbackWarning if route == "auto" else gl.RouteError
    for failing in itertools.count():
        calls = itertools.count()

        def fail_once(*arguments, calls=calls, failing=failing, **options):
            if next(calls) == failing:
                raise RuntimeError("operation not permitted when stream is capturing")
            return usual(*arguments, **options)

        setattr(gpu, call, fail_once)
        try:
            result = read(tmp_path, *WHOLE, route=route)
            break
        except expected as error:
            assert "capturing" in str(error)
    assert failing > 0 and gl.explain_route(tmp_path).name == "staged"
    assert_same_bytes(result[0], array[...])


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
    monkeypatch.setattr(runner, "host_memory", lambda: 0)  # so that auto looks for kvikio too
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
    machine.nvcomp.tamper = tamper
    with pytest.raises(gl.RouteError, match=reason):
        read(tmp_path, *WHOLE, route="staged")
    with pytest.warns(gl.FallbackWarning, match=reason):
        assert_same_bytes(read(tmp_path, *WHOLE)[0], array[...])
    assert_same_bytes(read(tmp_path, *WHOLE)[0], array[...])  # with no further try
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
def test_many_waves_give_the_same_bytes(tmp_path, cuda, volume, route):
    origins, shape = stores.random_origins(volume.shape, (20, 40, 200), 4), (20, 40, 200)
    actual = read(tmp_path, origins, shape, route=route, device_memory="1MB")
    assert_same_bytes(actual, windows(volume, origins, shape))


@gpu_routes
def test_a_read_that_is_planned_again_waits_for_its_queued_waves(
    tmp_path, cuda, volume, route, monkeypatch
):
    launch, waves = decode.decode_wave, itertools.count()

    def launch_then_fail(*arguments):
        report = launch(*arguments)
        if next(waves) == 2:
            raise FileChangedError("a file changed")
        return report

    monkeypatch.setattr(decode, "decode_wave", launch_then_fail)
    actual = read(tmp_path, [(0, 0, 0)], (20, 40, 200), route=route, device_memory="1MB")
    assert_same_bytes(actual[0], volume[:20, :40, :200])


@simulated
@gpu_routes
@pytest.mark.parametrize("budget", [1_000_000, 3_000_000])
def test_waves_keep_to_the_budget_and_overlap(tmp_path, machine, volume, route, budget):
    read(tmp_path, [(0, 0, 0)], (1, 1, 1), route=route)
    queued_at_fetch, decode_stream = [], engine.engine_of(devices.cuda(0)).decode_stream
    enqueue = machine.enqueue

    def watch(stream, label, *args, **kwargs):
        if label in ("copy", "kvikio read") and stream is not decode_stream:
            queued_at_fetch.append(
                "assemble" in [moment.label for _, moment, _ in decode_stream.queue]
            )
        return enqueue(stream, label, *args, **kwargs)

    machine.enqueue = watch
    result = gl.read(tmp_path, [(0, 40, 0)], (24, 60, 256), route=route, device_memory=budget)
    assert budget / 3 < machine.peak_bytes - result.nbytes <= budget
    assert np.mean(queued_at_fetch) > 0.5  # most fetches start while the wave before is decoding
    assert_same_bytes(result.cpu().numpy()[0], volume[:, 40:100])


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
    machine.finish = lambda: None  # a dead GPU runs none of the work that is still queued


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
