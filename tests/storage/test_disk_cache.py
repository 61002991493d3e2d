"""`gl.Cache(budget, folder=)`: a remote store is downloaded once, and is never served wrong."""

import errno
import functools
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import stat
import time

import h5py
import numpy as np
import pytest
import tifffile

import gpuload as gl
from gpuload.storage import disk
from tests import stores
from tests.servers import age, serve
from tests.stores import LAYOUTS, assert_reads, values, write

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
SHAPE, CHUNKS = (4, 128, 128), (2, 64, 64)  # eight chunks of 16 KiB
ENTRY_BYTES = 21_000  # what one of them counts as, at most


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    with serve(tmp_path / "served") as started:
        yield started


@pytest.fixture
def new_cache(tmp_path):
    """Each call stands for another run."""

    def make(budget="10MB"):
        time.sleep(0.02)  # file times tick coarsely
        cache = gl.Cache(budget, folder=tmp_path / "kept")
        time.sleep(0.02)
        return cache

    return make


def publish(server, name="a", seed=0, **layout):
    shutil.rmtree(server.root / name, ignore_errors=True)
    write(server.root / name, data := values(SHAPE, seed=seed), CHUNKS, **layout)
    age(server.root / name)
    return data


def read_all(url, cache, **options):
    array = gl.open_array(url, storage_options=options)
    return gl.read(array, [(0,) * array.ndim], array.shape, "cpu", cache=cache)[0].numpy()


def downloads(server):
    """The bytes that were sent since the last call."""
    sent, server.sent = server.sent, 0
    return sent


def entries(tmp_path):
    return sorted((tmp_path / "kept").rglob("*.chunk"))


def nbytes_in(tmp_path):
    return sum(path.stat().st_size for path in (tmp_path / "kept").rglob("*") if path.is_file())


def start_forked(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


def exit_code(child):
    child.join(60)
    return child.exitcode


@pytest.mark.parametrize("layout", ["raw", "zstd", "blosc-crc32c", "sharded-zstd"])
def test_a_later_run_downloads_no_chunk(server, new_cache, device, layout):
    write(server.root / "a", **LAYOUTS[layout])
    age(server.root)
    array = gl.open_array(f"{server.url}/a")
    assert_reads(array, values(), device=device, cache=new_cache())
    server.methods.clear()
    server.requests.clear()
    assert_reads(array, values(), device=device, cache=(cache := new_cache()))
    assert cache.hits and not cache.misses
    asked = zip(server.methods, server.requests, strict=True)
    ranges = {head["Range"] for how, (path, head) in asked if how == "GET" and "/c/" in path}
    assert all(each.startswith("bytes=-") for each in ranges)  # only a shard's index


def test_other_formats_and_buckets(server, new_cache):
    data = values((4, 512, 512))
    np.save(server.root / "a.npy", data)
    tifffile.imwrite(
        server.root / "a.tif", data, tile=(256, 256), compression="lzw", photometric="minisblack"
    )
    with h5py.File(server.root / "a.h5", "w") as file:
        file.create_dataset("x", data=data, chunks=(1, 256, 256), compression="gzip")
    write(server.root / "bucket/a", data, (1, 256, 256))
    age(server.root)
    bucket = {"endpoint": server.url, "anon": True, "region": "us-east-1"}
    urls = [(f"{server.url}/{name}", {}) for name in ("a.npy", "a.tif", "a.h5/x")]
    for url, options in [*urls, ("s3://bucket/a", bucket)]:
        for _ in range(2):
            downloads(server)
            assert (read_all(url, new_cache("50MB"), **options) == data).all()
        assert downloads(server) < data.nbytes / 10


def test_a_large_chunk_is_downloaded_in_steps(server, new_cache, monkeypatch):
    monkeypatch.setattr(disk, "_STEP_BYTES", 5000)
    data = publish(server, compressors=None)
    for _ in range(2):
        cache = new_cache()
        assert (read_all(f"{server.url}/a", cache) == data).all()
    assert (cache.hits, cache.misses) == (8, 0)


def test_kept_chunks_take_a_local_store_s_route(server, new_cache, device):
    publish(server)
    routes = []
    for path, cache in (server.root / "a", None), (f"{server.url}/a", new_cache()):
        source = gl.patches(gl.images(path, axes="zyx"), CHUNKS, gl.grid())
        loader = gl.Loader(source, 4, device=device, cache=cache)
        assert len(list(loader)) == 2
        routes.append(loader.explain().route)
    assert routes[0] == routes[1]


@pytest.mark.parametrize("layout", [{}, {"shards": (2, 128, 128)}])
def test_each_epoch_asks_once_for_each_file_and_sees_a_rewrite(server, new_cache, layout):
    data = publish(server, **layout)
    source = gl.patches(gl.images(f"{server.url}/a", axes="zyx"), (2, 9, 9), gl.anywhere(400))
    loader = gl.Loader(source, 20, seed=0, device="cpu", cache=new_cache(), depth=1)

    def check_epoch():
        server.requests.clear()
        for batch in loader:
            for patch, (z, y, x) in zip(batch["image"], batch["origin"].tolist(), strict=True):
                assert (patch[0].numpy() == data[z : z + 2, y : y + 9, x : x + 9]).all()

    check_epoch()
    downloads(server)
    check_epoch()
    assert downloads(server) < 2000
    assert len(server.requests) <= 6 * 9  # two batches start at once, and a head start asks too
    other = values(SHAPE, seed=1)
    write(server.root / "b", other, CHUNKS, **layout)
    age(server.root / "b")
    shutil.copytree(server.root / "b/c", server.root / "a/c", dirs_exist_ok=True)  # no metadata
    data = other
    check_epoch()


def test_a_head_start_does_not_serve_what_the_last_epoch_found(server, new_cache):
    publish(server)
    source = gl.patches(gl.images(f"{server.url}/a", axes="zyx"), SHAPE, gl.anywhere(8))
    loader = gl.Loader(source, 1, device="cpu", cache=new_cache(), depth=1)
    write(server.root / "b", other := values(SHAPE, seed=1), CHUNKS)
    age(server.root / "b")
    for number, _ in enumerate(loader):
        if number == 1:
            shutil.copytree(server.root / "b/c", server.root / "a/c", dirs_exist_ok=True)
    assert all((batch["image"][0, 0].numpy() == other).all() for batch in loader)


def test_a_file_that_may_still_change_unnoticed_is_not_kept(server, new_cache, tmp_path):
    data = publish(server)
    for path in (server.root / "a").rglob("*"):
        os.utime(path, (time.time() + 60,) * 2)
    assert (read_all(f"{server.url}/a", new_cache()) == data).all()
    assert not entries(tmp_path)


def test_a_full_cache_keeps_what_this_run_uses_and_drops_the_rest(server, new_cache, tmp_path):
    for name, seed in ("a", 0), ("b", 1):
        data = publish(server, name, seed, compressors=None)
        cache = new_cache(3 * ENTRY_BYTES)
        for _ in range(3):
            assert (read_all(f"{server.url}/{name}", cache) == data).all()
            assert 0 < nbytes_in(tmp_path) <= cache.nbytes <= cache.budget
        assert cache.hits == 2 * 3
    new_cache(ENTRY_BYTES)
    assert len(entries(tmp_path)) == 1


def test_only_its_own_files_are_deleted(server, new_cache, tmp_path):
    publish(server)
    read_all(f"{server.url}/a", cache := new_cache())
    [own] = (tmp_path / "kept").iterdir()
    others = [own / "notes.chunk", own.parent / entries(tmp_path)[0].name]
    for path in others:
        path.write_text("mine")
    new_cache(2 * ENTRY_BYTES)
    cache.clear()
    assert entries(tmp_path) == sorted(others)
    assert cache.nbytes == 0


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped": flip_a_bit,
    "cut": lambda path: os.truncate(path, 10),
    "without its checksum": lambda path: os.truncate(path, path.stat().st_size - 4),
    "another entry": lambda path: shutil.copy(max(path.parent.glob("*.chunk")), path),
    "deleted": os.remove,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_downloaded_again(server, new_cache, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(disk, "_PATIENCE_SECONDS", 0.1)
    data = publish(server, compressors=None)
    source = gl.patches(gl.images(f"{server.url}/a", axes="zyx"), SHAPE, gl.anywhere(8))
    cache = new_cache()
    read_all(f"{server.url}/a", cache)
    for number, batch in enumerate(gl.Loader(source, 1, device="cpu", cache=cache, depth=1)):
        assert (batch["image"][0, 0].numpy() == data).all()
        if number == 1:
            time.sleep(0.02)
            DAMAGE[damage](entries(tmp_path)[0])
    DAMAGE[damage](entries(tmp_path)[0])
    DAMAGE[damage](entries(tmp_path)[0].with_name("ledger"))
    for _ in range(2):
        cache = new_cache()
        assert (read_all(f"{server.url}/a", cache) == data).all()
    assert cache.misses == 0


def test_the_folder_may_be_deleted_while_it_is_in_use(server, new_cache, tmp_path):
    data = publish(server)
    cache = new_cache()
    for _ in range(2):
        assert (read_all(f"{server.url}/a", cache) == data).all()
        assert len(entries(tmp_path)) == 8
        shutil.rmtree(tmp_path / "kept")


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(disk.DiskCache, "_make_room", 3), (disk, "_write", 3), (disk.google_crc32c, "extend", 3)],
)
def test_a_kill_leaves_nothing_wrong_or_uncounted(server, new_cache, tmp_path, owner, name, call):
    data = publish(server, compressors=None)
    cache = new_cache(6 * ENTRY_BYTES)

    def read_and_die():
        real, calls = getattr(owner, name), []

        def dying(*arguments):
            calls.append(arguments)
            if len(calls) >= call:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments)

        setattr(owner, name, dying)
        read_all(f"{server.url}/a", cache)

    assert exit_code(start_forked(read_and_die)) == -signal.SIGKILL
    assert 0 < nbytes_in(tmp_path) <= cache.nbytes
    for _ in range(2):
        cache = new_cache(cache.budget)
        assert (read_all(f"{server.url}/a", cache) == data).all()
        assert nbytes_in(tmp_path) <= cache.budget
    assert cache.hits == 6


@pytest.mark.parametrize("room", [0, 1000, 2 * 64 * 64 * 2 + 1])
def test_a_full_disk_costs_only_speed(server, new_cache, tmp_path, room):
    data = publish(server, compressors=None)
    cache = new_cache()

    def read_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.warns(gl.FallbackWarning, match=os.strerror(errno.EFBIG)):
            assert (read_all(f"{server.url}/a", cache) == data).all()

    assert exit_code(start_forked(read_with_little_room)) == 0
    assert not entries(tmp_path)
    assert (read_all(f"{server.url}/a", cache) == data).all()
    assert len(entries(tmp_path)) == 8


def test_ranks_that_start_together_download_each_chunk_once(server, new_cache):
    data = publish(server)
    cache = new_cache()
    server.delay = 0.05

    def work():
        assert (read_all(f"{server.url}/a", cache) == data).all()

    children = [start_forked(work) for _ in range(3)]
    assert [exit_code(child) for child in children] == [0] * 3
    asked = zip(server.methods, server.requests, strict=True)
    assert sum(how == "GET" and "/c/" in path for how, (path, _) in asked) == 8


def test_eight_processes_share_a_small_budget(server, new_cache, tmp_path):
    datas = [publish(server, str(seed), seed, compressors=None) for seed in range(2)]
    budget = 5 * ENTRY_BYTES

    def work(first):
        for number in range(first, first + 4):
            cache = gl.Cache(budget, folder=tmp_path / "kept")
            assert (read_all(f"{server.url}/{number % 2}", cache) == datas[number % 2]).all()

    children = [start_forked(functools.partial(work, number)) for number in range(8)]
    assert [exit_code(child) for child in children] == [0] * 8
    assert 0 < nbytes_in(tmp_path) <= budget


def test_no_credential_is_stored_and_a_new_signature_still_hits(server, new_cache, tmp_path):
    data = publish(server)
    for number in range(2):
        url = server.url.replace("://", f"://me:SECRET{number}@") + f"/a?Signature=SECRET{number}"
        cache = new_cache()
        assert (read_all(url, cache) == data).all()
    assert cache.misses == 0
    for path in (tmp_path / "kept").rglob("*"):
        assert "SECRET" not in path.name
        assert path.is_dir() or b"SECRET" not in path.read_bytes()
    assert stat.S_IMODE(entries(tmp_path)[0].parent.stat().st_mode) == 0o700


def test_a_query_that_chooses_the_file_tells_entries_apart(server, new_cache):
    cache = new_cache()
    for seed in range(2):  # they have the same size, time and ETag
        np.save(server.root / "a.npy", values(seed=seed))
        os.utime(server.root / "a.npy", (1e9, 1e9))
        assert (read_all(f"{server.url}/a.npy?id={seed}", cache) == values(seed=seed)).all()


@pytest.mark.parametrize("status", [403, 404, 405])
def test_a_server_that_refuses_head_is_asked_for_one_byte(server, new_cache, status):
    data = publish(server)
    server.head_status = status
    for _ in range(2):
        cache = new_cache()
        assert (read_all(f"{server.url}/a", cache) == data).all()
    assert cache.misses == 0


def test_a_pickled_cache_uses_the_same_folder(server, new_cache):
    publish(server)
    read_all(f"{server.url}/a", cache := new_cache())
    read_all(f"{server.url}/a", copy := pickle.loads(pickle.dumps(cache)))
    assert copy.hits == 8


def test_a_local_store_is_not_copied(server, new_cache, tmp_path):
    data = publish(server)
    arrays = [server.root / "a", f"{server.url}/a"]
    both = gl.read(arrays, [(0, 0, 0)] * 2, SHAPE, "cpu", cache=new_cache())
    stores.assert_same_bytes(both.numpy(), np.stack([data, data]))
    assert len(entries(tmp_path)) == 8


def test_a_folder_that_cannot_serve_is_refused(tmp_path):
    with pytest.raises(ValueError, match="local path"):
        gl.Cache("1MB", folder="s3://bucket/cache")
    with pytest.raises(ValueError, match="GPU or in a folder"):
        gl.Cache("1MB", "cuda", folder=tmp_path)
    gl.Cache("1MB", folder=tmp_path)
    next(tmp_path.iterdir()).chmod(0o777)
    with pytest.raises(PermissionError, match="other users"):
        gl.Cache("1MB", folder=tmp_path)
