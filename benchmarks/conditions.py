"""Reading under other conditions, and what bounds it."""

import contextlib
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numcodecs
import numpy as np
import zarr
from zarr.codecs import GzipCodec

import gpuload as gl
from benchmarks import reading, stores, tiled_files, timing
from gpuload.reading.host import executor as host
from gpuload.storage import files

ROOT = Path(__file__).parents[1]


def reads_of(name):
    """A function that reads one fresh batch of a workload on the CPU, with warm caches."""
    make, window, batch = reading.WORKLOADS[name]
    read, arrays = reading.with_gpuload(make(), "cpu"), [gl.open_array(path) for path in make()]
    for file in reading.files_of(make()):
        file.read_bytes()
    rng = np.random.default_rng()
    batches = iter([reading.random_windows(rng, arrays, window, batch) for _ in range(1000)])
    for _ in range(10):
        read(next(batches))
    return lambda: read(next(batches))


SAMPLER = """
#include <time.h>
void *_PyThreadState_UncheckedGet(void); /* until Python 3.11: whichever thread holds the GIL */
double held_share(int seconds) {
    long held = 0, all = 0;
    for (time_t end = time(0) + seconds; time(0) < end; all++) {
        held += _PyThreadState_UncheckedGet() != 0;
        for (volatile int pause = 0; pause < 20000; pause++) {}
    }
    return (double)held / all;
}
"""


def gil(device, rounds):
    """The share of time that holds the GIL: one thread reads, and a loop in C on another looks."""
    if sys.version_info >= (3, 12):
        return {"skipped": "only up to Python 3.11 can one thread see who holds the GIL"}
    with tempfile.TemporaryDirectory() as folder:
        build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/sampler.so"]
        subprocess.run(build, input=SAMPLER, text=True, check=True)
        held_share = ctypes.CDLL(f"{folder}/sampler.so").held_share
    held_share.restype = ctypes.c_double
    results = {}
    with (
        mock.patch.dict(os.environ, GPULOAD_THREADS="1"),
        mock.patch.object(host, "thread_count", lambda: 16),  # the work is cut as for 16 cores
        ThreadPoolExecutor(1) as pool,
    ):
        for name in [*reading.WORKLOADS, *tiled_files.LAYOUTS]:
            read = reads_of(name) if name in reading.WORKLOADS else tiled_files.reads_of(name)
            share = pool.submit(held_share, rounds)
            while not share.done():
                read()
            results[name] = f"{share.result():.1%}"
    return results


def cold(device, rounds):
    """Before every read the store leaves the page cache, and gpuload forgets its tables."""
    results = {}
    os.sync()
    for name, (make, window, batch) in reading.WORKLOADS.items():
        stored = reading.files_of(make())

        def forget(stored=stored):
            files.INDEX_CACHE.clear()
            for path in stored:
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        times = reading.contest(make(), window, batch, device, rounds, prepare=forget)
        results[name] = timing.summary(times)
    return results


@contextlib.contextmanager
def web_server(folder, delay):
    """In a process of its own, so that it does not share the readers' GIL."""
    program = (
        "import sys; from tests.servers import Server\n"
        f"server = Server(sys.argv[1], {delay}); print(server.url, flush=True)\n"
        "server.serve_forever()"
    )
    command = [sys.executable, "-c", program, folder]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child.stdout.readline().strip()
        finally:
            child.kill()


def http(device, rounds):
    """A server on loopback that waits 20 ms before each reply."""
    peers = {name: reading.PEERS[name] for name in ("tensorstore", "zarr-python")}
    results = {}
    with web_server(stores.FOLDER, 0.02) as url:
        for name, (make, window, batch) in reading.WORKLOADS.items():
            urls = [f"{url}/{path.relative_to(stores.FOLDER)}" for path in make()]
            times = reading.contest(urls, window, batch, device, rounds, peers)
            results[name] = timing.summary(times)
    return results


V2, DELTA = {"zarr_format": 2}, {"name": "numcodecs.delta", "configuration": {"dtype": "u2"}}
LAYOUTS = {
    "tiny chunks": {"chunks": (4, 16, 16)},
    "tiny blosc chunks": V2 | {"chunks": (4, 16, 16), "compressors": numcodecs.Blosc()},
    "tiny chunks in shards": {"chunks": (4, 16, 16), "shards": (16, 128, 128)},
    "uncompressed": {"compressors": None},
    "zstd": {},
    "gzip": {"compressors": GzipCodec()},
    "blosc": V2 | {"compressors": numcodecs.Blosc()},
    "F order": V2 | {"order": "F"},
    "one zstd chunk": {"chunks": (32, 512, 512)},
    "one blosc chunk": V2 | {"chunks": (32, 512, 512), "compressors": numcodecs.Blosc("zstd")},
    "v2 filter": V2 | {"filters": [numcodecs.Delta("u2")]},
    "v3 filter": {"filters": [DELTA]},
}


def layouts(device, rounds):
    """zarr-python's time over gpuload's: the whole array, a batch of windows, and a single one."""
    data = stores.image((32, 512, 512), np.random.default_rng(0), 100).astype(np.uint16)
    reads = {"whole": (data.shape, 1), "batch": ((8, 64, 64), 16), "one": ((1, 8, 8), 1)}
    peer, results = {"zarr-python": reading.with_zarr}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, options in LAYOUTS.items():
            zarr.create_array(
                f"{folder}/{name}", data=data, **({"chunks": (8, 128, 128)} | options)
            )
        time.sleep(files.SETTLING_NS / 1e9)
        for name in LAYOUTS:
            results[name] = {
                kind: timing.summary(
                    reading.contest([f"{folder}/{name}"], *read, device, rounds, peer)
                )["ratio"]
                for kind, read in reads.items()
            }
    return results


def many_stores(device, rounds, count=10_000, batches=3000):
    """Time per batch along a run over 10,000 slides, each opened when it is first drawn."""
    with tempfile.TemporaryDirectory() as folder:
        stores.write_small_slides(folder, count)
        began = time.perf_counter()
        images = gl.images(f"{folder}/*.zarr", axes="yxc")
        source = gl.patches(images, (224, 224), gl.anywhere(32 * batches))
        stamps = [
            time.perf_counter(),
            *[time.perf_counter() for _ in gl.Loader(source, 32, device=device)],
        ]
    fifths = np.array_split(np.diff(stamps), 5)
    return {
        "setup_ms": round(1000 * (stamps[0] - began)),
        "ms_per_batch_by_fifth": [round(1000 * statistics.fmean(each), 2) for each in fifths],
    }
