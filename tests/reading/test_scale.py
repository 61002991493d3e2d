"""Caches, open files, threads, and readers in other processes."""

import os
import resource
import shutil

import h5py
import numpy as np
import pytest
import tifffile
import torch

import gpuload as gl
from gpuload.runtime import cores
from gpuload.storage import files
from tests import stores
from tests.batches import Corners
from tests.stores import GENERAL, LAYOUTS, assert_reads, values, write


@pytest.fixture
def settled(monkeypatch):
    """Nothing is cached from a file of under two seconds, so let these pass for older."""
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize("layout", [*LAYOUTS, "bz2"])
def test_the_cache_serves_decoded_chunks_until_their_file_changes(tmp_path, layout):
    writable = write(tmp_path, **(LAYOUTS | GENERAL)[layout])
    cache = gl.Cache("1MB")
    for seed in range(2):
        writable[...] = values(seed=seed)
        assert_reads(tmp_path, values(seed=seed), device="cpu", cache=cache)
        gl.read(tmp_path, [(0, 0, 0)], stores.SHAPE, "cpu", cache=cache).zero_()
        assert_reads(tmp_path, values(seed=seed), device="cpu", cache=cache)
    assert cache.misses == (0 if "raw" in layout else 2 * 27)
    assert cache.hits >= 2 * cache.misses


@pytest.mark.usefixtures("settled")
def test_the_cache_keeps_to_its_budget(tmp_path, device):
    write(tmp_path)
    for cache in (gl.Cache("20kB"), gl.Cache(100)):
        assert_reads(tmp_path, values(), device=device, cache=cache)
        assert cache.budget - 4000 < cache.nbytes <= cache.budget
    assert_reads(tmp_path, values(), device=device, cache="1 GiB")
    with pytest.raises(ValueError, match="cache='lots'"):
        gl.read(tmp_path, [(0, 0, 0)], (1, 1, 1), cache="lots")
    with pytest.raises(gl.RouteError, match="cache="):
        gl.read(tmp_path, [(0, 0, 0)], (1, 1, 1), device, route="staged", cache="1GB")


@pytest.mark.usefixtures("settled")
def test_the_cache_of_tables_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(files.INDEX_CACHE, "budget", 5000)
    write(tmp_path, **LAYOUTS["sharded-blosc"])
    assert_reads(tmp_path, values())
    assert 0 < files.INDEX_CACHE.nbytes <= 5000


def several_formats(folder):
    write(folder / "a.zarr", **LAYOUTS["sharded-blosc"])
    write(folder / "b.zarr", **GENERAL["v3-filter"])
    stores.zip_folder(folder / "a.zarr", folder / "a.zip")
    np.save(folder / "a.npy", values())
    tifffile.imwrite(folder / "a.tif", values(), tile=(16, 16), compression="lzw")
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=values(), compression="lzf")
    return sorted(folder.iterdir())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_5000_arrays_under_a_low_limit_on_open_files(tmp_path):
    paths = several_formats(tmp_path)
    paths = paths * 20 + [tmp_path / "a.zarr", tmp_path / "a.npy"] * 2440
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 16, limit[1]))
    try:
        batch = stores.read(list(map(gl.open_array, paths)), [(1, 2, 3)] * 5000, (1, 1, 1))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
    assert (batch == values()[1, 2, 3]).all()


class Each(torch.utils.data.ConcatDataset):
    def __init__(self, arrays):
        super().__init__(map(Corners, arrays))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_used_arrays_work_in_a_data_loaders_workers(tmp_path, start):
    arrays = [assert_reads(path, values()) for path in several_formats(tmp_path)]
    loader = torch.utils.data.DataLoader(
        Each(arrays), 4, num_workers=1, multiprocessing_context=start, timeout=100
    )
    assert [batch.tolist() for batch in loader] == [values()[:4, :2, :2].tolist()] * len(arrays)


def test_of_many_stores_only_those_that_are_read_are_opened(tmp_path):
    stores.write_image(tmp_path / "0000.zarr", values((1, 1, 1, 8, 8)))
    for i in range(1, 2000):
        (tmp_path / f"{i:04}.zarr").mkdir()
        (tmp_path / f"{i:04}.zarr/zarr.json").write_text("not JSON")
    shutil.copytree(tmp_path / "0000.zarr", tmp_path / "1234.zarr", dirs_exist_ok=True)
    images = gl.images(tmp_path / "*.zarr")
    assert len(images) == 2000
    assert images[1234].array.shape == (1, 1, 1, 8, 8)
    with pytest.raises(gl.ReadError, match="0007"):
        images[7]


@pytest.mark.parametrize(
    ("own", "launcher", "variables", "quota", "expected"),
    [
        (64, 64, {}, "", 64),
        (64, 64, {"LOCAL_WORLD_SIZE": "8"}, "", 8),
        (8, 64, {"LOCAL_WORLD_SIZE": "8"}, "", 8),  # pinned
        (16, 16, {"LOCAL_WORLD_SIZE": "8"}, "", 2),  # a cpuset that the ranks share
        (64, 64, {"LOCAL_WORLD_SIZE": "2"}, "1150000 100000", 6),
        (64, 64, {}, "max 100000", 64),
        (64, 64, {"SLURM_CPUS_PER_TASK": "12", "LOCAL_WORLD_SIZE": "4"}, "", 3),
        (64, 64, {"SLURM_CPUS_PER_TASK": "12", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, "", 12),
        (64, 64, {"SLURM_CPUS_ON_NODE": "20", "SLURM_NTASKS_PER_NODE": "4"}, "", 5),
        (2, 2, {"LOCAL_WORLD_SIZE": "8"}, "", 1),
        (2, 2, {"GPULOAD_THREADS": "7"}, "", 7),
    ],
)
def test_thread_count(tmp_path, monkeypatch, own, launcher, variables, quota, expected):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/cpu.max").write_text(quota)
    (tmp_path / "membership").write_text("0::/job/step\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_cores_of_rank", cores._cores_of_rank.__wrapped__)
    monkeypatch.setattr(cores, "_affinity", lambda pid: own if pid == os.getpid() else launcher)
    monkeypatch.setattr(os, "environ", variables)
    assert cores.thread_count() == expected


def test_cgroups_of_version_1(tmp_path, monkeypatch):
    (tmp_path / "cpu,cpuacct").mkdir()
    (tmp_path / "cpu,cpuacct/cpu.cfs_quota_us").write_text("250000\n")
    (tmp_path / "cpu,cpuacct/cpu.cfs_period_us").write_text("100000\n")
    (tmp_path / "membership").write_text("5:memory:/a\n4:cpu,cpuacct:/docker/abc\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    assert cores._cgroup_quota() == 3


def test_systems_without_preadv(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_read_at", files.seek_and_read)
    write(tmp_path, **LAYOUTS["sharded-blosc"])
    with pytest.warns(gl.FallbackWarning, match="no os.preadv"):
        assert_reads(tmp_path, values())


def test_systems_without_affinity(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    with pytest.warns(UserWarning, match="GPULOAD_THREADS"):
        assert 1 <= cores._cores_of_rank.__wrapped__(os.getpid()) <= os.cpu_count()
