"""`gl.stitch` against blending in one large array."""

import numpy as np
import pytest
import torch
import zarr

import gpuload as gl
from gpuload.tools.stitch import stitcher
from tests import stores
from tests.batches import box


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(stitcher, "_CHUNK_VOXELS", 100)


def run(source, path, model=lambda batch: batch["image"], device="cpu", **options):
    with gl.stitch(source, path, **options) as result:
        for batch in gl.Loader(source, 5, shuffle=True, seed=0, device=device):
            result.add(batch, model(batch))
    return zarr.open(path)


@pytest.mark.parametrize("memory", ["1GB", 3000])
def test_overlaps_are_averaged_in_any_order_and_any_memory(tmp_path, memory, device):
    source = gl.patches(np.ones((23, 31), "f4"), (8, 12), gl.grid(3))
    total, count = np.zeros((2, 23, 31))
    for sample in source:
        total[box(sample["origin"], (8, 12))] += int(sample["index"])
        count[box(sample["origin"], (8, 12))] += 1

    def model(batch):
        return batch["image"][:, 0] * batch["index"][:, None, None]

    result = run(source, tmp_path / "out.zarr", model, device, blend="mean", memory=memory)
    np.testing.assert_allclose(result[0], total / count, rtol=1e-6)
    assert [path.name for path in tmp_path.iterdir()] == ["out.zarr"]


@pytest.mark.parametrize("dtype", ["float32", "uint32"])
def test_the_identity_gives_back_every_image(tmp_path, dtype):
    data = {
        "a": stores.values((2, 2, 5, 9, 14), dtype),
        "b": stores.values((1, 2, 2, 11, 7), dtype),
    }
    for name, array in data.items():
        np.save(tmp_path / f"{name}.npy", array)
    source = gl.patches(tmp_path / "*.npy", (3, 6, 8), gl.grid(0.4, border="pad"), pad=0)
    result = run(source, tmp_path / "out.zarr")
    for name, array in data.items():
        assert result[name].metadata.dimension_names == tuple("tczyx")
        np.testing.assert_allclose(result[name][...], array, rtol=1e-6 * (dtype == "float32"))


def test_skipped_background_is_zero(tmp_path):
    data = np.zeros((2, 20, 20), "f4")
    data[0, 3:9, 11:13] = 2.6
    source = gl.patches(list(data), (5, 5), gl.grid(1, mask="image"))
    result = run(source, tmp_path / "out", dtype=torch.uint8)
    stores.assert_same_bytes(np.concatenate([result["0"], result["1"]]), data.round().astype("u1"))


def test_nothing_is_overwritten_unasked_or_passed_off_as_whole(tmp_path):
    stores.write(tmp_path / "in.zarr", np.ones((9, 9)), (9, 9))
    source = gl.patches(tmp_path / "in.zarr", (5, 5), gl.grid())
    run(source, tmp_path / "out.zarr")
    for path, overwrite in [("out.zarr", False), ("in.zarr", True), (".", True)]:
        with pytest.raises(FileExistsError):
            gl.stitch(source, tmp_path / path, overwrite=overwrite)
    batch = gl.Loader(source, 3, device="cpu").peek()
    unfinished = gl.stitch(source, tmp_path / "out.zarr", overwrite=True)
    with pytest.raises(ValueError, match="1 of 4 tiles"), unfinished:
        unfinished.add(batch, batch["image"] * 2)
    with pytest.raises(ValueError, match="as large as the tiles"):
        unfinished.add(batch, batch["image"][..., 1:])
    assert zarr.open(tmp_path / "out.zarr")[...].max() == 1
    doubled = run(source, tmp_path / "out.zarr", lambda b: b["image"] * 2, overwrite=True)
    np.testing.assert_allclose(doubled[...], 2, rtol=1e-6)


def test_a_split_gives_only_its_own_images(tmp_path):
    source = gl.patches([np.full((7, 7), i) for i in range(3)], (4, 4), gl.grid())
    ((name, array),) = run(gl.split(source, [2, 1])[1], tmp_path / "out").arrays()
    assert array[...].tolist() == [[[int(name)] * 7] * 7]
