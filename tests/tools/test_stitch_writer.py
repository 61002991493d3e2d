"""The stitcher works beside the loop, loses no error, and leaves no thread."""

import threading

import numpy as np
import pytest
import torch
import zarr

import gpuload as gl
from gpuload.tools.stitch import writer
from gpuload.tools.stitch.canvas import Canvas

DATA = np.arange(16 * 24, dtype="f4").reshape(16, 24)
PATIENCE = 30  # seconds, after which a wait counts as a hang


@pytest.fixture
def tiles():
    return gl.patches(DATA, (8, 8), gl.grid())


def batches_of(tiles, device="cpu", size=1):
    with gl.Loader(tiles, size, device=device, head_start=False) as loader:
        return list(loader)


@pytest.fixture
def writers():
    """A function that lists the writers' threads that this test has started."""
    before = set(threading.enumerate())
    return lambda: [t for t in set(threading.enumerate()) - before if "stitch" in t.name]


@pytest.fixture
def gate(monkeypatch):
    """No tile is blended until it is set."""
    opened, blend = threading.Event(), Canvas.add

    def held(*arguments):
        assert opened.wait(PATIENCE)
        blend(*arguments)

    monkeypatch.setattr(Canvas, "add", held)
    yield opened
    opened.set()


def test_add_returns_before_blending_and_its_input_may_be_overwritten(tiles, device, gate):
    with gl.stitch(tiles, None, blend="mean") as stitcher:
        for batch in batches_of(tiles, device, size=2):
            stitcher.add(batch, batch["image"])
            for name in ("image", "index", "origin"):
                batch[name].fill_(-1)
        gate.set()
    np.testing.assert_array_equal(stitcher.result[0], DATA)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.bool])
def test_strided_predictions_of_any_dtype_come_from_the_gpu(tiles, cuda, dtype):
    with gl.stitch(tiles, None, blend="mean") as stitcher, torch.inference_mode():
        for batch in batches_of(tiles, cuda, size=4):
            stitcher.add(batch, (batch["image"] % 7).to(dtype)[..., ::2, ::2])
    expected = torch.from_numpy(DATA % 7).to(dtype).float()[::2, ::2]
    np.testing.assert_array_equal(stitcher.result[0], expected)


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("gpu", ["cuda:0", "cuda:1"])
def test_only_the_writer_waits_for_the_gpu(tiles, machine, gpu):
    batches = batches_of(tiles, gpu)
    machine.host_waits.clear()
    with gl.stitch(tiles, None, blend="mean") as stitcher:
        for batch in batches:
            stitcher.add(batch, batch["image"] * 2)
    (waiter,) = {thread for thread, _ in machine.host_waits}
    assert waiter is not threading.current_thread()
    np.testing.assert_array_equal(stitcher.result[0], 2 * DATA)


def test_add_waits_when_the_queue_is_full(tiles, gate):
    batches = batches_of(tiles)
    with gl.stitch(tiles, None) as stitcher:
        for batch in batches[: writer.DEPTH]:
            stitcher.add(batch, batch["image"])
        threading.Timer(0.2, gate.set).start()
        for batch in batches[writer.DEPTH :]:
            stitcher.add(batch, batch["image"])
            assert gate.is_set()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda image: image[..., 1:], "as large as the tiles"),
        (lambda image: image.long(), "int64"),
        (lambda image: image.repeat(1, 2, 1, 1), "2 × float32"),
    ],
)
def test_a_wrong_shape_or_dtype_is_raised_at_once(tiles, device, gate, spoil, message):
    first, second = batches_of(tiles, device, size=3)
    with gl.stitch(tiles, None) as stitcher:
        stitcher.add(first, first["image"])
        with pytest.raises(ValueError, match=message):
            stitcher.add(second, spoil(second["image"]))
        stitcher.add(second, second["image"])
        gate.set()


def test_a_later_add_raises_for_wrong_values_and_the_batch_can_come_again(tiles, device):
    batches = batches_of(tiles, device)
    with gl.stitch(tiles, None, dtype="uint16") as stitcher:
        stitcher.add(batches[0], batches[0]["image"].long() - 1)
        with pytest.raises(ValueError, match="sample 0 has the value -1, which uint16 cannot"):
            for batch in batches[1:]:
                stitcher.add(batch, batch["image"].long())
        for batch in batches:
            stitcher.add(batch, batch["image"].long())
    np.testing.assert_array_equal(stitcher.result[0], DATA)


@pytest.fixture
def full_disk(monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(zarr.Array, "__setitem__", refuse)


def test_close_raises_the_last_write_s_error(tiles, tmp_path, full_disk, writers):
    (batch,) = batches_of(tiles, size=6)
    with pytest.raises(OSError, match="No space"), gl.stitch(tiles, tmp_path / "out") as stitcher:
        stitcher.add(batch, batch["image"])
    assert not (tmp_path / "out").exists()
    assert not writers()


def test_the_loop_s_error_mentions_the_writer_s(tiles, tmp_path, full_disk):
    (batch,) = batches_of(tiles, size=6)
    with pytest.raises(KeyError) as caught, gl.stitch(tiles, tmp_path / "out") as stitcher:
        stitcher.add(batch, batch["image"])
        batch["no such entry"]
    assert "No space" in caught.value.__notes__[0]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_leaving_by_an_error_ends_the_thread_and_publishes_nothing(
    tiles, tmp_path, device, gate, writers, error
):
    with pytest.raises(error), gl.stitch(tiles, tmp_path / "out") as stitcher:
        for batch in batches_of(tiles, device, size=3):
            stitcher.add(batch, batch["image"])
        assert len(writers()) == 1
        gate.set()
        raise error
    assert not writers()
    assert not (tmp_path / "out").exists()
    stitcher.close()  # every batch that was added has counted
    np.testing.assert_allclose(zarr.open(tmp_path / "out")[0], DATA, rtol=1e-6)


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_dropping_a_stitcher_ends_its_thread(tiles, tmp_path, writers, value):
    (batch,) = batches_of(tiles, size=6)
    stitcher = gl.stitch(tiles, tmp_path / "out", dtype="uint8")
    stitcher.add(batch, batch["image"] * value)
    (thread,) = writers()
    del stitcher
    thread.join(PATIENCE)
    assert not thread.is_alive()
    assert not (tmp_path / "out").exists()
