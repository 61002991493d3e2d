"""A state resumes only on the data that it was saved with, wherever that data has moved."""

import shutil

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import gpuload as gl

IMAGE = np.arange(64 * 64, dtype="u2").reshape(64, 64)
POINTS = {"y": np.full(200, 32), "x": np.arange(200) % 40 + 10}


def one_changed(k):
    return np.where(np.arange(200) == 198, k, 0)


def cells(**columns):
    return gl.patches(IMAGE, (8, 8), gl.centers(POINTS | columns, columns=columns.keys() - {"id"}))


def in_hdf5(k):
    with h5py.File(f"{k}.h5", "w") as file:
        file["x"] = np.zeros((20, 20))
    return f"{k}.h5/x"


SOURCES = {
    "table": lambda k: gl.table({"a": one_changed(k)}),
    "text": lambda k: gl.table({"a": one_changed(k).astype(str)}),
    "labels": lambda k: cells(label=one_changed(k)),
    "tracks": lambda k: gl.views(cells(id=np.arange(200) % (k + 2)), p=gl.related("id")),
    "shape": lambda k: gl.patches([IMAGE, IMAGE[k:], IMAGE], (8, 8), gl.anywhere(9)),
    "pixels": lambda k: gl.patches(IMAGE + k, (8, 8), gl.grid()),
    "padding": lambda k: gl.patches(IMAGE, (99, 99), gl.grid(), pad=k),
    "file of patches": lambda k: gl.patches(in_hdf5(k), (8, 8), gl.anywhere(9)),
    "file of rows": lambda k: gl.rows({"x": in_hdf5(k)}),
    "rows": lambda k: gl.rows({"x": IMAGE + k}),
    "list": lambda k: one_changed(k).tolist(),
    "tensor": lambda k: torch.tensor(one_changed(k)),
    "torch subset": lambda k: Subset(range(99), [0, k]),
}


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: gl.concat([source] * 2)])
@pytest.mark.parametrize("name", SOURCES)
def test_other_data_is_refused(tmp_path, monkeypatch, name, wrap):
    monkeypatch.chdir(tmp_path)
    state = gl.Loader(wrap(SOURCES[name](1)), 4).state_dict()
    gl.Loader(wrap(SOURCES[name](1)), 4).load_state_dict(state)
    other = gl.Loader(wrap(SOURCES[name](2)), 4)
    with pytest.raises(ValueError, match="other data"):
        other.load_state_dict(state)
    other.load_state_dict(state, strict=False)


def test_data_may_move_and_an_unreadable_image_does_not_stop_a_checkpoint(tmp_path):
    def loader(folder):
        paths = [str(tmp_path / folder / f"{n}.npy") for n in range(2)]
        at = gl.corners({"path": paths, "y": [0, 0], "x": [0, 0]})
        return gl.Loader(gl.patches(paths, (8, 8), at), 1)

    (tmp_path / "a").mkdir()
    for n in range(2):
        np.save(tmp_path / "a" / f"{n}.npy", IMAGE)
    state = loader("a").state_dict()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    loader("b").load_state_dict(state)
    (tmp_path / "b" / "1.npy").write_text("damaged")
    assert loader("b").state_dict()["details"].keys() == state["details"].keys() - {
        "images",
        "voxels",
    }
