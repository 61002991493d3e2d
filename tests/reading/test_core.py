"""The C core: it agrees with the decoding of whole chunks, is safe, and is not needed."""

import collections
import cProfile
import ctypes
import multiprocessing
import os
import pstats
import re
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuload as gl
from gpuload.common.segments import c_strides
from gpuload.formats.codecs.layout import Codec
from gpuload.reading import reader
from gpuload.reading.host import by_chunk
from gpuload.reading.host import executor as host
from gpuload.reading.native import jobs, library
from gpuload.reading.plan.chunks import ChunkKind
from gpuload.reading.plan.frames import Shuffle
from gpuload.reading.plan.planner import make_plan
from gpuload.reading.plan.schedule import even_waves, make_schedule
from gpuload.reading.plan.windows import Windows
from gpuload.runtime import buffers, threads
from gpuload.runtime.private import private_folder
from gpuload.storage import files
from tests import stores
from tests.stores import LAYOUTS, SHAPE, assert_same_bytes, read, write
from tests.strategies import layouts

WHOLE = [(0, 0, 0)], SHAPE


def plan_of(path, origins, shape):
    origins, extent = np.array(origins), np.tile(shape, (len(origins), 1))
    targets = np.arange(len(origins)) * np.prod(shape)
    windows = Windows(np.zeros_like(targets), origins, extent, targets, c_strides(extent))
    return make_plan([gl.open_array(path)], windows)


@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_a_schedule_puts_each_stored_block_where_it_says(tmp_path_factory, data):
    draw, path = data.draw, tmp_path_factory.mktemp("store")
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    chunks, full = (4, 30, int(rng.integers(8, 900))), (9, 50, 1000)
    write(path, stores.values(full, "u4"), chunks, **draw(layouts(chunks)))
    shape = tuple(rng.integers(1, full).tolist())
    plan = plan_of(path, stores.random_origins(full, shape, 4, rng), shape)
    alignment, gap = draw(st.sampled_from([(1, 0), (1, 8192), (4096, 1 << 17)]))
    bounds = even_waves(plan, draw(st.sampled_from([1, 1 << 16, 1 << 30])))
    schedule = make_schedule(plan, bounds, alignment, gap)
    ranges = schedule.ranges
    assert not (ranges.offset % alignment).any() and not (ranges.position % alignment).any()

    contents = [Path(name).read_bytes() for name in plan.files.names]
    buffers = [bytearray(nbytes) for nbytes in schedule.fetched_nbytes]
    for wave, (file, offset, position, nbytes) in zip(ranges.wave, ranges.rows(), strict=True):
        buffers[wave][position : position + nbytes] = contents[file][offset : offset + nbytes]
    for span, wave in enumerate(schedule.span_wave):
        chunk = plan.chunks[plan.spans.chunk[span]]
        for block in range(*schedule.block_bounds[span : span + 2]):
            at, nbytes = schedule.block_position[block], schedule.block_stored_nbytes[block]
            offset = 0
            if chunk.kind == ChunkKind.PLAIN:
                offset = plan.spans.start[span] + (16 if chunk.header_start else 0)
            elif chunk.kind == ChunkKind.BLOCKS:
                number = plan.spans.start[span] // chunk.block_nbytes
                number += block - schedule.block_bounds[span]
                offset = int(plan.block_table[chunk.first_block + number, 0])
            offset += chunk.offset
            assert buffers[wave][at : at + nbytes] == contents[chunk.file][offset : offset + nbytes]


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "sharded" not in name])
def test_the_core_refuses_whatever_damage_python_refuses(tmp_path, layout):
    write(tmp_path, stores.values(stores.CHUNKS), **LAYOUTS[layout])
    file = tmp_path / ("c/0/0/0" if (tmp_path / "c").exists() else "0.0.0")
    whole, rng = np.frombuffer(file.read_bytes(), np.uint8), np.random.default_rng(0)
    core, agreed = library.load(), 0
    for attempt in range(40):
        damaged = whole.copy()
        damaged[rng.integers(90 if attempt % 2 else len(whole))] ^= rng.integers(1, 256)
        file.write_bytes(damaged)
        try:
            plan = plan_of(tmp_path, [(0, 0, 0)], stores.CHUNKS)
        except gl.ReadError:
            continue
        ours, theirs = np.zeros((2, np.prod(stores.CHUNKS)), "u2")
        accepted = all(job.run() for job in host._jobs(core, plan, ours))
        try:
            by_chunk.execute(plan, theirs)
        except gl.ReadError:
            assert not accepted
        else:
            assert not accepted or ours.tobytes() == theirs.tobytes()
        agreed += 1
    assert agreed > 15


@pytest.mark.parametrize(
    ("table", "column", "change"),
    [
        ("copies", "target", 10**6),
        ("copies", "target", -(10**6)),
        ("copies", "source", 10**6),
        ("copies", "source", -8),
        ("copies", "extent", 10**4),
        ("copies", "stride", -(10**5)),
        ("copies", "source_stride", 10**5),
        ("chunks", "file", 10**4),
        ("chunks", "offset", 10**6),
        ("spans", "nbytes", 1),
    ],
)
@pytest.mark.parametrize("layout", ["zstd", "blosc-zstd-bitshuffle"])
def test_a_wrong_table_is_refused_and_nothing_outside_is_written(
    tmp_path, layout, table, column, change
):
    write(tmp_path, **LAYOUTS[layout])
    plan, count = plan_of(tmp_path, *WHOLE), np.prod(SHAPE)
    getattr(getattr(plan, table), column)[0] += change
    memory = np.full(3 * count, 7, "u2")
    assert not all(job.run() for job in host._jobs(library.load(), plan, memory[count:-count]))
    assert (memory[:count] == 7).all() and (memory[-count:] == 7).all()


def test_a_failure_of_the_core_alone_is_a_warning(tmp_path, monkeypatch):
    array = write(tmp_path)
    run = jobs.Job.run
    monkeypatch.setattr(jobs.Job, "run", lambda job, **o: job.task != "run_wave" and run(job, **o))
    with pytest.warns(gl.FallbackWarning, match="C core failed"):
        assert_same_bytes(read(tmp_path, *WHOLE, device="cpu")[0], array[...])


@pytest.fixture
def unloaded(tmp_path, monkeypatch):
    """As in a new process on a new machine. Gives the folder that the core is kept in."""
    monkeypatch.setattr(library, "_loaded", [])
    monkeypatch.setattr(library, "FLAGS", ("-O0", *library.FLAGS[1:]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / f"cache/gpuload-{os.getuid()}"


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_python_reads_after_one_warning(
    tmp_path, unloaded, monkeypatch, compiler
):
    monkeypatch.setenv("CC", compiler)
    array = write(tmp_path / "a", **LAYOUTS["sharded-blosc"])
    with pytest.warns(gl.FallbackWarning, match=f"{compiler}.*C compiler") as caught:
        for _ in range(2):
            assert_same_bytes(read(tmp_path / "a", *WHOLE, device="cpu")[0], array[...])
    assert len(caught) == 1


def test_without_the_core_uncompressed_data_is_still_read_by_range(tmp_path, monkeypatch):
    data = stores.values((40, 128, 128))
    np.save(tmp_path / "a.npy", data)
    array, sizes, read_range = gl.open_array(tmp_path / "a.npy"), [], files.File.read
    monkeypatch.setattr(library, "load", lambda: None)
    monkeypatch.setattr(files.File, "read", lambda *a: sizes.append(a[2]) or read_range(*a))
    actual = read(array, [(0, 5, 0), (30, 9, 0)], (10, 4, 128), device="cpu")
    assert_same_bytes(actual, [data[:10, 5:9], data[30:, 9:13]])
    assert sum(sizes[1:]) == actual.nbytes  # the first is of the header


def test_without_the_core_the_host_decodes_for_the_gpu(tmp_path, cuda, monkeypatch):
    array = write(tmp_path)
    monkeypatch.setattr(library, "load", lambda: None)
    assert re.match("host.*C core", str(gl.explain_route(tmp_path)))
    assert_same_bytes(read(tmp_path, *WHOLE)[0], array[...])
    with pytest.raises(gl.RouteError, match="C compiler"):
        read(tmp_path, *WHOLE, route="staged")


def test_the_core_can_be_turned_off_silently(unloaded, monkeypatch):
    monkeypatch.setenv("GPULOAD_CORE", "0")
    assert library.load() is None


def test_it_is_built_once_and_again_if_its_file_is_damaged(unloaded, monkeypatch):
    builds, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: builds.append(a) or run(*a, **k))
    library._library(), library._library()
    (built,) = unloaded.iterdir()
    assert len(builds) == 1
    content = built.read_bytes()
    built.unlink()  # since this process has it mapped
    built.write_bytes(content[: len(content) // 2])
    library._library()
    assert len(builds) == 2 and len(built.read_bytes()) == len(content)


def test_a_cache_folder_that_cannot_be_written_does_not_matter(unloaded):
    unloaded.parent.write_text("a file, where a folder should be")
    assert library.load() is not None


@pytest.mark.parametrize("exposure", ["mode", "owner", "link"])
def test_a_core_that_others_could_replace_is_not_loaded(unloaded, monkeypatch, tmp_path, exposure):
    loaded = []
    monkeypatch.setattr(library, "_load_from", lambda path, _: loaded.append(path.resolve()))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    library._library()
    if exposure == "mode":
        unloaded.chmod(0o770)
    elif exposure == "link":
        unloaded.symlink_to(unloaded.rename(tmp_path / "elsewhere"))
    elif os.getuid() == 0:
        os.chown(unloaded, 12345, 12345)
    else:
        pytest.skip("only root can give a folder away")
    library._library()
    assert [path.parent for path in loaded] == [unloaded, tmp_path / unloaded.name]


def test_a_private_folder_cannot_be_swapped_while_it_is_in_use(tmp_path):
    with private_folder(tmp_path) as folder:
        (folder / "code").write_text("ours")
        place = folder.resolve()
        place.rename(tmp_path / "moved")
        place.mkdir()
        (place / "code").write_text("theirs")
        assert (folder / "code").read_text() == "ours"


def test_with_no_home_the_core_is_kept_in_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with private_folder() as folder:
        assert folder.resolve().parent == tmp_path


def test_it_compiles_cleanly_and_agrees_with_python():
    same = [
        *[(name, ChunkKind[name].value) for name in library.SOURCE.enum("ChunkKind")],
        *[(name, Shuffle[name].value) for name in library.SOURCE.enum("Shuffle")],
        *[(name, Codec[name].value) for name in library.SOURCE.enum("Codec")],
    ]
    passed = "Job Chunks Spans Copies Ranges Files Fetch Schedule Codecs Output Read Fill"
    for struct in passed.split():
        fields = library.SOURCE.fields(struct)
        same.append((f"sizeof(struct {struct})", 8 * len(fields)))
        same += [(f"offsetof(struct {struct}, {name})", 8 * i) for i, name in enumerate(fields)]
    code = library.SOURCE.text + "\n#include <stddef.h>\n"
    code += "".join(f'_Static_assert({a} == {b}, "");\n' for a, b in same)
    command = ["cc", "-std=gnu11", "-Wall", "-Werror", "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input=code, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def hanging(tmp_path, monkeypatch):
    """A store whose first chunk hangs when the core opens it. Gives it, and what ends the hang."""
    write(tmp_path / "a", np.ones((64, 256, 256), "u2"), (1, 256, 256))
    file, plan = tmp_path / "a/c/0/0/0", reader.make_plan

    def plan_then_hang(arrays, *arguments):
        made = plan(arrays, *arguments)
        if arrays[0].name.endswith("/a") and file.is_file():
            file.unlink()
            os.mkfifo(file)
        return made

    def release():
        os.close(os.open(file, os.O_RDWR))

    monkeypatch.setattr(reader, "make_plan", plan_then_hang)
    yield tmp_path / "a", release
    release()


def test_a_stall_names_its_file_and_holds_up_no_other_read(tmp_path, hanging, monkeypatch):
    monkeypatch.setenv("GPULOAD_THREADS", "1")
    source = gl.patches(gl.images(hanging[0], axes="zyx"), (64, 256, 256), gl.grid())
    with pytest.raises(TimeoutError, match=re.escape(f"waits for {hanging[0]}/c/0/0/0")):
        list(gl.Loader(source, 1, device="cpu", timeout=1, head_start=False))
    array = write(tmp_path / "b")
    assert_same_bytes(read(tmp_path / "b", *WHOLE, device="cpu")[0], array[...])


def test_a_stopped_read_starts_no_more_tasks(monkeypatch):
    monkeypatch.setattr(jobs, "_SLICE_MS", 1)
    stop, begun = threading.Event(), []

    @ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    def task(arguments, number, scratch):
        begun.append(number)
        stop.set()
        return not threading.Event().wait(0.01)

    monkeypatch.setitem(library.load().tasks, "slow", ctypes.cast(task, ctypes.c_void_p).value)
    job = jobs.Job("slow", None, 10**5, urgent=False)
    threads.stop_with(stop)
    try:
        with pytest.raises(threads.Stopped):
            job.run()
    finally:
        threads.stop_with(None)
    assert 0 < len(begun) == job._job["taken"] < 10**4 and job._job["running"] == 0


def test_a_child_that_is_forked_during_reads_can_read(tmp_path):
    expected = write(tmp_path, stores.values((16, 256, 256)), (1, 64, 256))[...]
    array, done = gl.open_array(tmp_path), threading.Event()
    arguments = (array, [(0, 0, 0)], expected.shape)

    def keep_reading():
        while not done.is_set():
            read(*arguments, device="cpu")

    read(*arguments, device="cpu")
    busy = threading.Thread(target=keep_reading)
    busy.start()
    try:
        for _ in range(4):
            with warnings.catch_warnings(), multiprocessing.get_context("fork").Pool(1) as pool:
                result = pool.apply_async(read, arguments, {"device": "cpu"})
                assert_same_bytes(result.get(60)[0], expected)
    finally:
        done.set()
        busy.join()


def test_a_child_that_is_forked_in_the_midst_of_planning_can_read(tmp_path, monkeypatch):
    """Another thread is held inside one of a read's lazy properties."""
    expected, encode = write(tmp_path)[...], os.fsencode
    inside, forked = threading.Event(), threading.Event()
    arguments = (gl.open_array(tmp_path), [(0, 0, 0)] * 2, SHAPE)
    busy = threading.Thread(target=read, args=arguments, kwargs={"device": "cpu"})

    def held(path):
        if threading.current_thread() is busy:
            inside.set(), forked.wait(60)
        return encode(path)

    monkeypatch.setattr(os, "fsencode", held)
    busy.start()
    assert inside.wait(60)
    with warnings.catch_warnings(), multiprocessing.get_context("fork").Pool(1) as pool:
        forked.set()
        assert_same_bytes(pool.apply_async(read, arguments, {"device": "cpu"}).get(60)[0], expected)
    busy.join()


def write_hdf5(path, data, chunks):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=data, chunks=chunks, compression="gzip")


STORES = {
    "files": lambda path, data, chunks: write(path, data, chunks),
    "blosc": lambda path, data, chunks: write(path, data, chunks, compressors=stores.blosc()),
    "v2": lambda path, data, chunks: write(path, data, chunks, **stores.v2(numcodecs.Blosc())),
    "raw": lambda path, data, chunks: write(path, data, chunks, **LAYOUTS["raw-crc32c"]),
    "shards": lambda path, data, chunks: write(
        path,
        data,
        chunks,
        compressors=stores.blosc(),
        shards=tuple(np.multiply(chunks, 2).tolist()),
    ),
    "hdf5": write_hdf5,
}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    "route", ["host", pytest.param("staged", marks=pytest.mark.simulated_cuda)]
)
def test_python_calls_do_not_grow_with_ranges_chunks_or_files(
    tmp_path, request, monkeypatch, store, route
):
    """Both reads are of files that are new to the process, and some chunks were never written."""
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))
    monkeypatch.setattr(jobs, "_SLICE_MS", 10**6)  # or the count would depend on the time
    monkeypatch.setattr(jobs, "_PATIENCE_MS", 10**6)
    monkeypatch.setattr(threads, "_GRACE_SECONDS", 10**3)
    options = {"device": "cpu"}
    if route != "host":
        request.getfixturevalue("machine")
        options = {"device": "cuda", "route": route}
    data = np.random.default_rng(0).poisson(20, (12, 12 * 16, 6 * 32)).astype("u2")
    data[1, :16] = 0

    def calls(name, shape):
        STORES[store](tmp_path / name, data[tuple(map(slice, shape))], (1, 16, 32))
        array = gl.open_array(tmp_path / name)
        buffers.OUTPUTS.reset()  # or the count would depend on what earlier tests left there
        with cProfile.Profile() as profile:
            result = gl.read(array, [(0, 0, 0)], shape, **options)
        assert_same_bytes(result.cpu().numpy()[0], data[tuple(map(slice, shape))])
        # Our functions, and all that they call. The simulated device has loops of its own.
        ours = str(Path(gl.__file__).parent)
        return collections.Counter(
            {
                (caller, callee): count
                for callee, (*_, callers) in pstats.Stats(profile).stats.items()
                for caller, (count, *_) in callers.items()
                if caller[0].startswith(ours)
            }
        )

    calls("first", (4, 64, 64))
    few, many = calls("few", (4, 64, 64)), calls("many", data.shape)  # 32 chunks, and 864
    assert many.total() <= few.total() + 30, (many - few).most_common(5)
