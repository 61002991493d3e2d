"""Public arrays from many writers, against their reference hashes."""

import hashlib
import json

import numpy as np
import pytest
import zarr

import gpuload as gl
from tests import stores

pytestmark = [pytest.mark.corpus, pytest.mark.filterwarnings("ignore::UserWarning:zarr")]

# The manifest's names for what the GPU routes do not decode.
HOST_ONLY = (
    "blosclz",
    "bz2",
    "filter-",
    "delta",
    "adler32",
    "fletcher32",
    "lzf",
    "hdf5 chunked gzip shuffle",
    "tiff-jpeg",
    "tiff-lzw",
)


def test_every_array(corpus, way):
    checked = 0
    for entry in json.loads((corpus / "manifest.json").read_text()):
        array = gl.open_array(corpus / entry.get("file", entry["path"]), entry.get("key"))
        if way["route"] != "host" and any(n in " ".join(entry["features"]) for n in HOST_ONLY):
            continue
        if way["route"] != "host" and entry["format"] != "zarr" and array.layout is None:
            continue  # a short last strip, or a border chunk that may have skipped its filter
        if way["route"] == "gds" and array.anchor is None:  # in a compressed archive
            continue
        assert (list(array.shape), array.dtype) == (entry["shape"], entry["dtype"])
        whole = stores.read(array, [[0] * array.ndim], array.shape, **way)[0]
        assert hashlib.sha256(whole.tobytes()).hexdigest() == entry["sha256"], entry["path"]
        stores.assert_reads(corpus / entry["path"], whole, **way)
        checked += 1
    assert checked >= {"host": 333, "staged": 290, "gds": 220}[way["route"]]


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
