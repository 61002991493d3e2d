"""With `gl.sampler(local=)`, a loader holds each decoded chunk until its last use."""

import gc
import re
import threading
import time

import numpy as np
import pytest

import gpuload as gl
from gpuload.reading import held
from tests import servers, stores
from tests.batches import prefetch_threads

SIZE = (3, 10, 14)


def loader(source, local=8, batch_size=4, **options):
    options = {"seed": 0, "device": "cpu", "head_start": False} | options
    return gl.Loader(source, batch_size, sampler=gl.sampler(local=local), **options)


def write(path, data=None, **layout):
    stores.write(path, data, **layout)
    return gl.images(path, axes="zyx")


def assert_patches(batches, fields, margin=0, mode="edge"):
    """Each field's patches are NumPy's. `margin` is read around them."""
    padded = {name: np.pad(data, margin, mode) for name, data in fields.items()}
    for batch in batches:
        for name, data in padded.items():
            expected = stores.windows(data, batch["origin"].tolist(), np.add(SIZE, 2 * margin))
            stores.assert_same_bytes(batch[name].cpu().numpy()[:, 0], expected)


def test_every_route_gives_the_same_patches_of_several_fields(tmp_path, way):
    fields = {"image": stores.values(), "mask": stores.values(dtype="uint8", seed=1)}
    fields["mask"][:4, :16] = 0  # those chunks are never written
    opened = {
        "image": write(tmp_path / "a", fields["image"], **stores.LAYOUTS["transposed"]),
        "mask": write(tmp_path / "b", fields["mask"], chunks=(2, 8, 53), shards=(4, 16, 53)),
    }
    source = gl.patches(opened, SIZE, gl.anywhere(48), read_size=(7, 14, 18), pad="reflect")
    made = loader(source, **way)
    assert_patches(made, fields, 2, "reflect")
    report = made.explain()
    assert 0 < report.held_bytes <= report.decoded_bytes * 1.01
    assert report.decoded_bytes < 2 * sum(each.nbytes for each in fields.values())
    assert report.missing_chunks > 0


@pytest.mark.parametrize("layout", ["big-endian", "fortran", "blosc-crc32c", "bz2"])
@pytest.mark.parametrize("pad", ["edge", "constant"])
def test_layouts_and_padding(tmp_path, layout, pad):
    image = write(tmp_path, **(stores.LAYOUTS | stores.GENERAL)[layout])
    source = gl.patches(image, SIZE, gl.anywhere(32), read_size=(7, 14, 18), pad=pad)
    made = loader(source)
    assert_patches(made, {"image": stores.values()}, 2, pad)
    assert made.explain().held_bytes > 0


@pytest.fixture
def tiles(tmp_path):
    """64 chunks of 2 KiB, with 16 tiles in each."""
    data = stores.values((1, 256, 256))
    image = write(tmp_path, data, chunks=(1, 32, 32), shards=data.shape)
    return data, gl.patches(image, (1, 8, 8), gl.grid())


def assert_tiles(batches, data):
    for batch in batches:
        expected = stores.windows(data, batch["origin"].tolist(), (1, 8, 8))
        stores.assert_same_bytes(batch["image"].cpu().numpy()[:, 0], expected)


def test_a_chunk_is_decoded_once_and_leaves_with_its_last_use(tiles):
    data, source = tiles
    made = loader(source, 16, 4)
    assert_tiles(made, data)
    report, lanes = made.explain(), 16
    assert report.decoded_bytes <= data.nbytes + lanes * 2048  # a lane's ends share one chunk
    assert report.held_bytes <= (lanes + 3) * 2048  # one for each run, and those that are loading
    assert not report.wanted_memory


def test_too_little_memory_changes_no_sample_and_explain_says_what_would_do(tiles, device):
    data, source = tiles
    options = {"device": device, "local": 4, "batch_size": 8}
    source = gl.subset(source, range(128))
    tight = loader(source, memory=6_000, **options)
    batches = list(tight)
    assert_tiles(batches, data)
    report = tight.explain()
    assert 0 < report.held_bytes <= 6_000
    advised = loader(source, memory=re.search("memory='(.*?)' to hold", str(report))[1], **options)
    assert [b["index"].tolist() for b in advised] == [b["index"].tolist() for b in batches]
    assert advised.explain().decoded_bytes < report.decoded_bytes / 2
    assert "to hold" not in str(advised.explain())


@pytest.mark.simulated_cuda
def test_a_full_gpu_only_loses_the_reuse(tmp_path, machine, monkeypatch):
    source = gl.patches(write(tmp_path), SIZE, gl.anywhere(32))
    take = machine.allocator.take
    monkeypatch.setattr(held, "_HEADROOM", 2**30)
    monkeypatch.setattr(machine.allocator, "take", lambda n, on: n < 2**31 and take(n, on))
    with pytest.warns(gl.FallbackWarning, match="no room for .* of decoded chunks"):
        assert_patches(loader(source, device="cuda"), {"image": stores.values()})


@pytest.mark.parametrize("head_start", [False, None])
def test_a_change_is_seen_in_the_next_epoch_and_within_this_one(tmp_path, head_start):
    array = stores.write(tmp_path)
    source = gl.patches(gl.images(tmp_path, axes="zyx"), SIZE, gl.anywhere(64))
    made = loader(source, head_start=head_start)
    assert_patches(made, {"image": stores.values()})
    array[...] = stores.values(seed=1)
    batches = iter(made)
    assert_patches([next(batches)], {"image": stores.values(seed=1)})
    time.sleep(0.2)  # the batches that are ahead have loaded
    array[...] = stores.values(seed=2)
    assert_patches(list(batches)[3:], {"image": stores.values(seed=2)})


def test_a_damaged_chunk_fails_its_own_batch(tmp_path):
    source = gl.patches(write(tmp_path, chunks=(3, 10, 14)), (3, 5, 7), gl.grid())
    order = [batch["origin"].numpy() for batch in loader(source)]
    touches = [((each < (3, 10, 14)).all(axis=1)).any() for each in order]
    (tmp_path / "c/0/0/0").write_bytes(b"damaged")
    batches = iter(loader(source))
    for _ in range(touches.index(True)):
        next(batches)
    with pytest.raises(gl.ReadError, match="c/0/0/0"):
        next(batches)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_remote_chunk_is_asked_for_once_in_each_epoch(tmp_path, on_disk):
    data = stores.values((3, 600, 600))
    array = stores.write(tmp_path / "a.zarr", data, (3, 300, 300))
    for path in tmp_path.rglob("*"):
        stores.backdate(path)
    cache = gl.Cache("100MB", folder=tmp_path / "kept") if on_disk else None
    with servers.serve(tmp_path) as server:
        source = gl.patches(gl.images(f"{server.url}/a.zarr", axes="zyx"), SIZE, gl.anywhere(128))
        made = loader(source, cache=cache)
        assert_patches(made, {"image": data})
        assert server.sent < 1.5 * array.nbytes_stored()
        assert len(server.requests) < 45  # its 32 batches read over 80 chunks
        assert made.explain().decoded_bytes == data.nbytes
        array[...] = data = stores.values(data.shape, seed=1)
        assert_patches(made, {"image": data})


@pytest.mark.parametrize("wrap", ["concat", "map", "views", "cache"])
def test_sources_around_patches_share_chunks_too(tmp_path, wrap):
    source = gl.patches(write(tmp_path), SIZE, gl.anywhere(32))
    wrapped = {
        "concat": lambda: gl.concat([source, source]),
        "map": lambda: gl.map(source, lambda sample: sample),
        "views": lambda: gl.views(source, again=gl.related()),
        "cache": lambda: source,
    }[wrap]()
    made = loader(wrapped, cache="1MB" if wrap == "cache" else None)
    batches = [{n.removeprefix("again_"): each for n, each in batch.items()} for batch in made]
    assert_patches(batches, {"image": stores.values()})
    assert made.explain().decoded_bytes < 2 * stores.values().nbytes


def test_looking_ahead_runs_a_users_test_for_one_batch_at_a_time(tmp_path):
    alone = threading.Lock()

    def test(values):
        assert alone.acquire(blocking=False)
        time.sleep(0.001)
        alone.release()
        return values > 15

    image = write(tmp_path)
    source = gl.patches(image, SIZE, gl.anywhere(64, mask=image, min_share=0.1, test=test))
    assert_patches(loader(source, 2), {"image": stores.values()})


def test_nothing_is_held_after_a_pass(tmp_path):
    made = loader(gl.patches(write(tmp_path), SIZE, gl.anywhere(64)))
    gc.collect()
    for _ in made:
        break
    for thread in prefetch_threads():
        thread.join(30)
    assert not [each for each in gc.get_objects() if type(each) is held.HeldChunks]


def test_explain_estimates_the_gain_when_decoding_holds_the_loop_up(tmp_path):
    source = gl.patches(
        write(tmp_path, stores.values((1, 512, 512)), chunks=(1, 64, 64)), (1, 8, 8), gl.grid()
    )
    plain = gl.Loader(source, 8, sampler=gl.sampler(steps=8), shuffle=True, device="cpu")
    list(plain)
    report = plain.explain()
    assert report.local_gain == pytest.approx(60, rel=0.2)  # a chunk has 64 tiles
