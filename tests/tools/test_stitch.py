"""`gl.stitch` against blending in one large array."""

import numpy as np
import pytest
import torch
import zarr

import gpuload as gl
from gpuload.tools.stitch import blender
from tests import stores
from tests.batches import box


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(blender, "_CHUNK_VOXELS", 100)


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
    result = run(source, tmp_path / "out", dtype=torch.uint8, blend="gaussian")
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


def ramp():
    data = np.arange(1, 1 + 16 * 20, dtype="f4").reshape(16, 20)
    source = gl.patches(data, (8, 8), gl.grid(2))
    return data, source, gl.Loader(source, len(source), device="cpu").peek()


def interrupt(monkeypatch, owner, name, call):
    """Ctrl-C just before one call of a function."""
    real, calls = getattr(owner, name), []

    def interrupted(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("where", [(zarr.Array, "__setitem__"), (np, "savez")])
def test_a_tile_that_was_cut_short_is_never_published(tmp_path, monkeypatch, where):
    _, source, batch = ramp()
    result = gl.stitch(source, tmp_path / "out", memory=1000)
    interrupt(monkeypatch, *where, call=2)
    result.add(batch, batch["image"])
    with pytest.raises(KeyboardInterrupt):
        result.close()
    result.add(batch, batch["image"])
    for _ in range(2):  # for that batch, and then for the result
        with pytest.raises(ValueError, match="start again"):
            result.close()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("images", [[np.ones((4, 4))] * 2, np.ones((2, 1, 1, 4, 4))])
def test_tiles_of_another_image_or_time_are_refused(tmp_path, images):
    ours, theirs = gl.split(gl.patches(images, (4, 4), gl.grid()), [1, 1], by="index")
    batch = gl.Loader(theirs, 1, device="cpu").peek()
    result = gl.stitch(ours, tmp_path / "out")
    with pytest.raises(ValueError, match="not from the source"), result:
        result.add(batch, batch["image"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_only_a_different_second_prediction_is_refused(dtype):
    _, source, batch = ramp()
    first = batch["image"].to(dtype)
    if dtype.is_floating_point:
        first[0, 0, 0, 0] = torch.nan

    def stitch(*predictions, **options):
        with gl.stitch(source, None, **options) as result:
            for each in predictions:
                result.add(batch, each)

    stitch(first, first * (1 + 1e-6) if dtype.is_floating_point else first)
    with pytest.raises(ValueError, match="more predictions than passes=1"):
        stitch(first, first.flip(-1))
    if dtype.is_floating_point:
        with pytest.raises(ValueError, match="more predictions than passes=2"):
            stitch(first, first + 1, first, passes=2)


def test_a_batch_with_two_predictions_for_a_tile_is_refused_whole():
    source = gl.patches(np.zeros((2, 4)), (2, 2), gl.grid())
    batch = {"index": np.array([0, 1, 0]), "origin": np.array([[0, 0], [0, 2], [0, 0]])}
    with gl.stitch(source, None) as stitcher:
        stitcher.add(batch, np.array([1, 2, 3]))
        with pytest.raises(ValueError, match="passes="):
            stitcher.close()
        stitcher.add(batch, np.array([4, 5, 4]))
    assert stitcher.result.tolist() == [[[4, 5]]]


@pytest.mark.parametrize(("width", "overlap", "passes"), [(12, 4, 1), (12, 0, 1), (16, 0, 2)])
@pytest.mark.parametrize("dtype", ["u1", bool])
def test_floats_are_averaged_into_integers_only_when_told(width, overlap, passes, dtype):
    source = gl.patches(np.zeros((8, width)), (8, 8), gl.grid(overlap))
    batch = gl.Loader(source, 2, device="cpu").peek()
    floats = torch.tensor([0.25, 3.75]).view(2, 1, 1).expand(2, 8, 8)
    with pytest.raises(ValueError, match=r"Add classes as integers.*blend="):
        gl.stitch(source, None, dtype=dtype, passes=passes).add(batch, floats)
    with gl.stitch(source, None, dtype=dtype, passes=passes, blend="mean") as stitcher:
        for _ in range(passes):
            stitcher.add(batch, floats)
    row = [0] * (width - 8) + [2] * (16 - width) + [4] * (width - 8)
    stores.assert_same_bytes(stitcher.result[0, 0], np.array(row).astype(dtype))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "u4", "i8", "u8"])
def test_floats_are_clipped_to_any_integer_and_nan_is_refused(tmp_path, dtype):
    limits = np.iinfo(dtype)
    source = gl.patches(np.zeros((1, 5)), (1, 5), gl.grid())
    batch = gl.Loader(source, 1, device="cpu").peek()
    with gl.stitch(source, tmp_path / "out", dtype=dtype, blend="mean") as result:
        result.add(batch, batch["image"].float() / 0)
        with pytest.raises(ValueError, match="sample 0 holds NaN"):
            result.close()
        result.add(batch, torch.tensor([[[-np.inf, -1e30, 2.6, float(limits.max), np.inf]]]))
    assert zarr.open(tmp_path / "out")[0, 0].tolist() == [*[limits.min] * 2, 3, *[limits.max] * 2]
