"""Statistics of changed data are refused. Those of copied data, and of other data, are not."""

import shutil

import numpy as np
import pytest
import zarr
from PIL import Image

import gpuload as gl
from gpuload.sources.images import stored_stats
from gpuload.storage import files

RAMP = np.arange(3 * 2 * 300 * 200).reshape(3, 2, 300, 200).astype("u2")


def save(path, data, **options):
    names = ["t", "c", "y", "x"]
    return zarr.create_array(path, data=data, dimension_names=names, overwrite=True, **options)


def mean(where, **options):
    images = gl.images(where, **options)
    return gl.patches(images, (2, 2), gl.grid())[0]["image_mean"].tolist()


@pytest.mark.parametrize("scope", ["dataset", "image", "timepoint"])
def test_a_changed_channel_is_refused(tmp_path, scope):
    array = save(path := tmp_path / "a.zarr", RAMP)
    gl.stats(path)
    before = mean(path, channels=0, statistics=scope)
    array[2, 1] = 5
    with pytest.raises(ValueError, match=r"a.zarr has changed.*gpuload stats"):
        gl.images(path, statistics=scope)
    assert mean(path, channels=0, statistics=scope) == before
    gl.stats(path, overwrite=True)
    assert mean(path, statistics="image") == pytest.approx(array[:].mean(axis=(0, 2, 3)))


def test_copies_and_test_images_keep_working(tmp_path):
    save(tmp_path / "train/a.zarr", RAMP)
    save(tmp_path / "test/a.zarr", RAMP // 2)
    gl.stats(tmp_path / "train/a.zarr")
    expected = pytest.approx(RAMP.mean(axis=(0, 2, 3)))
    shutil.move(tmp_path / "train", moved := tmp_path / "moved")
    save(moved / "a.zarr", RAMP, chunks=(1, 1, 50, 50), compressors=None)
    assert mean(moved / "a.zarr", statistics="image") == expected
    file = moved / "a.zarr.stats.json"
    assert mean(tmp_path / "test/a.zarr", statistics_file=file) == expected
    with pytest.raises(ValueError, match="another image of that name"):
        gl.images(tmp_path / "test/a.zarr", statistics="image", statistics_file=file)


def test_an_untouched_png_is_not_decoded_for_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SETTLING_NS", -(10**9))
    Image.fromarray(RAMP[0, 0]).save(path := tmp_path / "a.png")
    gl.stats(path)
    with monkeypatch.context() as patched:
        patched.setattr(stored_stats, "read", None)
        assert mean(path, statistics="image") == [RAMP[0, 0].mean()]
    Image.fromarray(RAMP[0, 0] // 7).save(path)
    with pytest.raises(ValueError, match="has changed"):
        gl.images(path, statistics="image")


def test_saved_probes_stay_valid(tmp_path):
    """Other hashes would make every saved statistics file look out of date."""
    save(tmp_path / "a.zarr", RAMP)
    entry = gl.stats(tmp_path / "a.zarr")["images"]["a.zarr"]
    assert entry["place"] == "3168ca5b5fd5"
    assert entry["probes"] == {"0": "254c7baacd4b", "1": "e89285ffcb11"}
