"""`gds` reads through kvikio, with few calls, and never waits for the stream that trains."""

import re

import numpy as np
import pytest

import gpuload as gl
from gpuload.reading import reader, runner
from gpuload.reading.cuda import gds
from tests import stores
from tests.stores import LAYOUTS, SHAPE, assert_same_bytes, read, write

pytestmark = pytest.mark.simulated_cuda
WHOLE = [(0, 0, 0)], SHAPE
NO_GDS = {"driver_loaded": False}, {"compat_mode": True}, {"direct_io": False}


@pytest.mark.parametrize(
    ("state", "layout", "expected"),
    [
        ({}, "zstd", "gds"),
        ({}, "raw", "gds"),
        ({"driver_loaded": False, "forced": True}, "zstd", "gds"),
        (NO_GDS[0], "zstd", "staged.*nvidia-fs"),
        (NO_GDS[0], "raw", "host.*not compressed.*nvidia-fs"),
        (NO_GDS[1], "zstd", "staged.*compatibility mode"),
        (NO_GDS[2], "zstd", "staged.*cuFile cannot read"),
    ],
)
def test_auto_takes_it_for_data_beyond_the_hosts_memory_where_it_is_real(
    tmp_path, machine, monkeypatch, state, layout, expected
):
    monkeypatch.setattr(runner, "host_memory", lambda: 1000)
    array = write(tmp_path, **LAYOUTS[layout])
    vars(machine.kvikio).update(state)
    assert re.match(expected, str(gl.explain_route(tmp_path)))
    assert_same_bytes(read(tmp_path, *WHOLE)[0], array[...])
    assert bool(machine.cufile.reads) == (expected == "gds")


def test_a_loader_turns_to_it_once_its_images_outgrow_the_hosts_memory(
    tmp_path, machine, monkeypatch
):
    monkeypatch.setattr(runner, "host_memory", lambda: 2.5 * stores.values().nbytes)
    for number in range(8):
        write(tmp_path / f"{number}.zarr")
    source = gl.patches(gl.images(tmp_path / "*.zarr", axes="zyx"), SHAPE, gl.grid())
    loader = gl.Loader(source, 1, head_start=False)
    assert len(list(loader)) == 8
    assert loader.explain().route_reads == {"staged": 2, "gds": 6}


@pytest.mark.parametrize("state", [{}, {"can_register": False}, *NO_GDS], ids=str)
def test_by_name_kvikio_reads_every_byte_and_keeps_its_files_open(tmp_path, machine, state):
    array = write(tmp_path)
    vars(machine.kvikio).update(state)
    loader = gl.Loader(
        gl.patches(gl.images(tmp_path, axes="zyx"), SHAPE, gl.grid()), 1, route="gds"
    )
    assert_same_bytes(loader.peek()["image"].cpu().numpy()[0, 0], array[...])
    machine.kvikio.reads.clear(), machine.kvikio.opened.clear(), machine.host_waits.clear()
    result = gl.read(tmp_path, *WHOLE, route="gds")
    assert all(stream is not machine.default_stream(0) for _, stream in machine.host_waits)
    assert_same_bytes(result.cpu().numpy()[0], array[...])
    sizes = [file.stat().st_size for file in tmp_path.glob("c/*/*/*")]
    assert sorted(nbytes for *_, nbytes in machine.kvikio.reads) == sorted(sizes)
    assert not machine.kvikio.opened
    assert ("compatibility mode" in str(loader.explain())) == (state in NO_GDS)
    assert bool(machine.cufile.reads) == (state not in NO_GDS)


def test_with_its_fallback_forbidden_kvikio_raises(tmp_path, machine):
    write(tmp_path)
    machine.kvikio.direct_io, machine.kvikio.forced = False, True
    with pytest.raises(gl.RouteError, match="Unable to open"):
        read(tmp_path, *WHOLE, route="gds")


def test_reads_are_coalesced_and_aligned(tmp_path, machine):
    """Each plane has 64 KiB of blocks that are wanted, and the two groups are far apart."""
    data = np.random.default_rng(0).poisson(900, (64, 128, 256)).astype("f4")
    write(tmp_path, data, data.shape, compressors=stores.blosc(blocksize=4096))
    origins, shape = [(0, 8, 0), (56, 8, 0)], (8, 64, 256)
    read(tmp_path, origins, shape, route="gds")
    machine.cufile.reads.clear()
    actual = read(tmp_path, origins, shape, route="gds")
    assert_same_bytes(actual, stores.windows(data, origins, shape))
    reads, size = machine.cufile.reads, (tmp_path / "c/0/0/0").stat().st_size
    assert 2 <= len(reads) <= 4
    assert sum(nbytes for *_, nbytes in reads) < size * 0.3
    for address, offset, nbytes in reads:
        assert (address % 4096, offset % 4096) == (0, 0)
        assert nbytes % 4096 == 0 or offset + nbytes == size


@pytest.mark.parametrize("state", [{}, NO_GDS[1]], ids=str)
def test_more_files_than_may_stay_open_and_longer_ranges_than_one_read(
    tmp_path, machine, monkeypatch, state
):
    for name, value in {"_MAX_OPEN_FILES": 2, "_READS_AT_ONCE": 5, "_LONGEST_READ": 4096}.items():
        monkeypatch.setattr(gds, name, value)
    array = write(tmp_path, stores.values(dtype="i8"), **LAYOUTS["raw"])
    vars(machine.kvikio).update(state)
    assert_same_bytes(read(tmp_path, *WHOLE, route="gds")[0], array[...])


def test_an_open_file_is_not_trusted_once_it_has_changed(tmp_path, machine, monkeypatch):
    old, new = (stores.values(stores.CHUNKS, seed=seed) for seed in range(2))
    array = write(tmp_path, old, **LAYOUTS["raw"])
    whole, plan, changes = (tmp_path, [(0, 0, 0)], old.shape), reader.make_plan, [old]
    read(*whole, route="gds")
    array[...] = new
    assert_same_bytes(read(*whole, route="gds")[0], new)

    def plan_then_change(*arguments):
        made = plan(*arguments)
        if changes:
            (tmp_path / "c/0/0/0").write_bytes(changes.pop()[:1].tobytes())
            array[...] = old
        return made

    monkeypatch.setattr(reader, "make_plan", plan_then_change)
    assert_same_bytes(read(*whole, route="gds")[0], old)
