"""`gl.Cache(budget, device="cuda")`: data that fits stays on the GPU."""

import pickle
import threading

import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload.reading import files as fetching
from gpuload.reading.cuda import caching, decode
from gpuload.runtime import device as devices
from gpuload.storage import files
from tests import servers, stores
from tests.stores import (
    GENERAL,
    LAYOUTS,
    SHAPE,
    assert_reads,
    assert_same_bytes,
    read,
    values,
    write,
)

simulated = pytest.mark.simulated_cuda
WHOLE = [(0, 0, 0)], SHAPE
NBYTES = values().nbytes


@pytest.fixture(autouse=True)
def settled(monkeypatch):
    """Nothing is cached from a file of under two seconds, so let these pass for older."""
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of the ranges that are asked of any file."""
    sizes, request = [], fetching.Files.request

    def watching(self, ranges, *others):
        sizes.extend(ranges.nbytes.tolist())
        return request(self, ranges, *others)

    monkeypatch.setattr(fetching.Files, "request", watching)
    return sizes


def compressible(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).poisson(3, shape).astype("u2")


@pytest.mark.parametrize("budget", [NBYTES, NBYTES - 1, NBYTES // 4], ids=["all", "less", "some"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "bz2"])
def test_it_gives_the_same_bytes_until_a_file_changes(tmp_path, cuda, layout, budget):
    writable = write(tmp_path, **(LAYOUTS | GENERAL)[layout])
    cache = gl.Cache(budget, device=cuda)
    for seed in range(2):
        writable[...] = data = values(seed=seed)
        assert_reads(tmp_path, data, cache=cache)
        gl.read(tmp_path, *WHOLE, cache=cache).zero_()
        assert_reads(tmp_path, data, cache=cache)
        assert 0 < cache.nbytes <= budget
    assert cache.hits > 0


@pytest.mark.parametrize("route", ["auto", "gds", "staged", "host"])
@pytest.mark.parametrize("budget", [NBYTES, NBYTES // 2])
@pytest.mark.parametrize("pad", [7, "reflect", "edge"])
def test_padding_unwritten_chunks_and_out(tmp_path, cuda, route, budget, pad):
    data = compressible()
    data[:4, :16] = 0
    write(tmp_path, data, compressors=stores.blosc())
    origins, shape = np.array([(-2, 3, 40), (1, 2, 3)]), (8, 30, 20)
    padded = np.pad(data, 9, **({"constant_values": 7} if pad == 7 else {"mode": pad}))
    options = {"device": cuda, "pad": pad, "route": route, "cache": gl.Cache(budget, cuda)}
    out = gl.read(tmp_path, origins[::-1], shape, **options)
    assert gl.read(tmp_path, origins, shape, out=out, **options) is out
    assert_same_bytes(out.cpu().numpy(), stores.windows(padded, origins + 9, shape))


@simulated
@pytest.mark.parametrize("chunks_held", [12, 8])
def test_later_epochs_read_and_decode_only_what_does_not_fit(
    tmp_path, machine, fetched, chunks_held
):
    """The budget counts only the channel that is read."""
    volumes = [compressible(seed, (1, 2, 16, 32, 32)) for seed in range(3)]
    for number, data in enumerate(volumes):
        stores.write_image(tmp_path / f"{number}.zarr", data, channels="ab")
    images = gl.images(tmp_path / "*.zarr", channels=["b"])
    cache = gl.Cache(chunks_held * volumes[0][0, 1].nbytes // 4, "cuda")
    list(gl.Loader(gl.patches(images, (16, 16, 16), gl.grid()), 1, cache=cache, head_start=False))
    fetched.clear(), machine.log.clear()
    loader = gl.Loader(
        gl.patches(images, (5, 9, 9), gl.anywhere(24)), 4, cache=cache, head_start=False
    )
    for batch in loader:
        places = zip(batch["image_index"].tolist(), batch["origin"].tolist(), strict=True)
        expected = [stores.windows(volumes[i][0, 1], [origin], (5, 9, 9)) for i, origin in places]
        assert_same_bytes(batch["image"].cpu().numpy(), expected)
    decodes = chunks_held < 12
    assert cache.nbytes == cache.budget and cache.hits > 0
    assert bool(fetched) == (cache.misses > 12) == decodes
    assert ("nvcomp Zstd" in machine.log) == decodes
    assert (loader.explain().route == "resident") != decodes
    assert (loader.explain().decoded_bytes > 0) == decodes


@simulated
def test_the_budget_is_exact(tmp_path, machine):
    write(tmp_path)
    cache = gl.Cache(NBYTES, "cuda")
    assert_reads(tmp_path, values(), cache=cache)
    machine.finish()
    assert machine.live_bytes == cache.nbytes == NBYTES
    cache.clear()
    assert machine.allocator.reserved == cache.nbytes == 0
    assert_reads(tmp_path, values(), cache=cache)


def test_replaced_files_do_not_use_up_the_budget(tmp_path, cuda):
    writable, cache = write(tmp_path), gl.Cache(NBYTES, cuda)
    for seed in range(4):
        writable[:4] = values(seed=seed)[:4]
        assert_same_bytes(read(tmp_path, *WHOLE, cache=cache)[0], writable[...])
        misses = cache.misses
        assert_same_bytes(read(tmp_path, *WHOLE, cache=cache)[0], writable[...])
        assert cache.misses == misses


def test_young_files_and_arrays_in_memory_are_read_past_it(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr(files, "SETTLING_NS", 10**12)
    cache = gl.Cache("1MB", cuda)
    assert_reads(write(tmp_path), values(), cache=cache)
    assert_reads(values(), values(), cache=cache)
    assert_reads(write(tmp_path, values() * 1j), values() * 1j, cache=cache)
    assert cache.nbytes == 0


@pytest.mark.parametrize("budget", [NBYTES, NBYTES - 1])
def test_damage_raises_every_time(tmp_path, cuda, budget):
    write(tmp_path, compressible(), **LAYOUTS["zstd-crc32c"])
    cache, file = gl.Cache(budget, cuda), tmp_path / "c/1/1/1"
    good = file.read_bytes()
    file.write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
    for _ in range(2):
        with pytest.raises(gl.ReadError, match="c/1/1/1 is damaged"):
            read(tmp_path, *WHOLE, cache=cache, route="staged")
    file.write_bytes(good)
    assert_same_bytes(read(tmp_path, *WHOLE, cache=cache)[0], compressible())


def test_a_cache_that_is_refilled_during_a_read_is_not_trusted(tmp_path, cuda, monkeypatch):
    arrays = [write(tmp_path / str(seed), compressible(seed)) for seed in range(2)]
    cache, hold, intruding = gl.Cache(2 * NBYTES, cuda), caching.hold, [False, True]
    read(arrays, [(0, 0, 0)] * 2, (1, 1, 1), cache=cache)

    def hold_then_refill(*arguments, **options):
        held = hold(*arguments, **options)
        if intruding and intruding.pop():
            cache.clear()
            read(arrays[1], *WHOLE, cache=cache)
        return held

    monkeypatch.setattr(caching, "hold", hold_then_refill)
    assert_same_bytes(read(arrays[0], *WHOLE, cache=cache)[0], compressible(0))


def test_remote_chunks_are_downloaded_once(tmp_path, cuda):
    data = compressible(shape=(8, 256, 256))
    write(tmp_path, data, (4, 256, 256))
    cache = gl.Cache(data.nbytes, cuda)
    for file in tmp_path.rglob("*"):
        stores.backdate(file)
    with servers.serve(tmp_path) as server:
        array = assert_reads(server.url, data, cache=cache)
        first, server.sent = server.sent, 0
        assert_same_bytes(read(array, [(0, 0, 0)], data.shape, cache=cache)[0], data)
    assert server.sent < first / 4  # only enough to see that the files have not changed


def test_the_cache_belongs_to_one_gpu_and_pickles_empty(tmp_path, cuda):
    write(tmp_path)
    cache = gl.Cache("1MB", cuda)
    assert_reads(tmp_path, values(), cache=cache)
    with pytest.raises(ValueError, match="cache is on a GPU, but the read is to the CPU"):
        read(tmp_path, *WHOLE, device="cpu", cache=cache)
    if devices.count() > 1:
        with pytest.raises(ValueError, match="cache is on cuda:0, but the read is to cuda:1"):
            read(tmp_path, *WHOLE, device=1, cache=cache)
    copy = pickle.loads(pickle.dumps(cache))
    assert (copy.nbytes, copy.budget, "GPU" in repr(copy)) == (0, 10**6, True)
    assert_reads(tmp_path, values(), cache=copy)
    with pytest.raises(RuntimeError, match="cuda:99"):
        gl.Cache("1MB", "cuda:99")


@simulated
def test_a_budget_that_the_gpu_lacks_is_named(tmp_path, machine):
    write(tmp_path)
    machine.allocator.capacity = 1 << 30
    with pytest.raises(torch.OutOfMemoryError, match=r"budget is 5 GB.*only 1.07 GB"):
        read(tmp_path, *WHOLE, cache=gl.Cache("5GB", "cuda"))


@simulated
def test_a_refill_by_the_host_waits_for_a_crop_that_is_being_launched(
    tmp_path, machine, monkeypatch
):
    writable = write(tmp_path, compressible(0))
    options = {"cache": gl.Cache(NBYTES, "cuda"), "route": "host"}
    read(tmp_path, *WHOLE, **options)
    other = threading.Thread(target=read, args=(tmp_path, *WHOLE), kwargs=options)
    gather = decode.run_copies

    def refill_then_gather(*arguments):
        if other.ident is None:
            writable[...] = compressible(1)
            other.start()
            other.join(0.5)
        gather(*arguments)

    monkeypatch.setattr(decode, "run_copies", refill_then_gather)
    assert_same_bytes(read(tmp_path, *WHOLE, **options)[0], compressible(0))
    other.join()


@pytest.mark.parametrize("route", ["staged", "host"])
def test_a_cache_begun_in_inference_mode_serves_training(tmp_path, cuda, route):
    write(tmp_path)
    options = {"cache": gl.Cache(NBYTES, cuda), "route": route}
    with torch.inference_mode():
        gl.read(tmp_path, [(0, 0, 0)], (1, 1, 1), **options)
    assert not options["cache"].on_gpu.memory.is_inference()
    assert_same_bytes(read(tmp_path, *WHOLE, **options)[0], values())
