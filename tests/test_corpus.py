"""Public arrays from many writers, against their reference hashes."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import zarr

import gpuload as gl
from tests import stores

pytestmark = [pytest.mark.corpus, pytest.mark.filterwarnings("ignore::UserWarning:zarr")]

# The manifest's names for what the GPU routes do not decode.
HOST_ONLY = ("blosclz", "bz2", "filter-", "delta", "adler32", "fletcher32")


def test_every_local_zarr_and_npy_array(corpus, way, tmp_path):
    checked = 0
    for entry in json.loads((corpus / "manifest.json").read_text()):
        features = " ".join(entry["features"])
        if entry["format"] not in ("zarr", "npy"):
            continue
        if way["route"] != "host" and any(name in features for name in HOST_ONLY):
            continue
        path = corpus / entry["path"]
        if "zip" in entry["features"]:  # zip stores are not read, but the arrays in them are
            if not (tmp_path / entry["file"]).exists():
                shutil.unpack_archive(corpus / entry["file"], tmp_path / entry["file"], "zip")
            path = tmp_path / entry["path"]
        array = gl.open_array(path)
        whole = stores.read(array, [[0] * array.ndim], array.shape, **way)[0]
        assert hashlib.sha256(whole.tobytes()).hexdigest() == entry["sha256"], entry["path"]
        shape = [max(1, n // 3) for n in array.shape]
        origins = stores.random_origins(array.shape, shape, 3)
        actual = stores.read(array, origins, shape, **way)
        stores.assert_same_bytes(actual, stores.windows(whole, origins, shape))
        checked += 1
    assert checked >= 250


def test_patches_of_a_real_confocal_stack_equal_zarr_pythons(corpus, device):
    path = corpus / "idr0062/6001240_labels_v0.5.zarr"
    fields = {"image": gl.images(path, ["Dapi", "LaminB1"]), "mask": gl.images(path, label="0")}
    source = gl.patches(fields, {"z": 12, "y": 40, "x": 33}, gl.anywhere(10))
    image, mask = zarr.open_array(path / "2")[...][::-1], zarr.open_array(path / "labels/0/2")[...]
    for batch in gl.Loader(source, 5, seed=0, device=device):
        origins = np.pad(batch["origin"].cpu().numpy(), [(0, 0), (1, 0)])
        for name, stored in (("image", image), ("mask", mask)):
            expected = stores.windows(stored, origins, (len(stored), 12, 40, 33))
            assert expected.any()
            stores.assert_same_bytes(batch[name].cpu().numpy(), expected)


def test_every_ome_image_and_plate_opens(corpus):
    entries = [e for e in json.loads((corpus / "images.json").read_text()) if e["kind"] != "label"]
    assert len(entries) > 30
    for entry in entries:
        path = corpus / entry["path"]
        fields = {"image": gl.images(path)} | {
            f"label {n}": gl.images(path, label=n) for n in entry["labels"]
        }
        if entry["levels"]:
            assert list(fields["image"][0].array.shape) == entry["levels"][0]["shape"]
        sample = gl.patches(fields, {"y": 7, "x": 5}, gl.anywhere(1))[0]
        assert all(sample[name].shape[1:] == (7, 5) for name in fields)
