"""`gl.rows` against plain indexing."""

import os

import h5py
import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload.formats.single_file import SingleFileArray
from gpuload.runtime import device as devices
from tests import stores
from tests.batches import column, samples

# Frames and atoms. In the second they are equal, and the names sort differently as "1_" and "1.".
MOLECULES = {"1": (5, 3), "10": (4, 4), "2": (0, 2), "3": (6, 7)}


@pytest.fixture
def molecules(tmp_path):
    rng, found = np.random.default_rng(0), []
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["_metadata/charge"] = 2
        for name, (frames, atoms) in MOLECULES.items():
            pos, z, y = (
                rng.random((frames, atoms, 3)),
                rng.integers(9, size=atoms),
                rng.random((frames, 1)),
            )
            np.save(tmp_path / f"{name}_coords.npy", np.asfortranarray(pos))
            np.save(tmp_path / f"embed{name}.npy", z.astype(">i8"))
            np.save(tmp_path / f"{name}_energy.npy", y)
            file.create_dataset(f"{name}/pos", data=pos, compression="gzip" if frames else None)
            file.create_dataset(f"{name}/types", data=z, compression="gzip")
            file[f"{name}/energy"] = y
            found += [(pos[i], z, y[i]) for i in range(frames)]
    return found


@pytest.mark.parametrize("preload", ["1GB", 0])
@pytest.mark.parametrize(
    "names",
    [
        ("*_coords.npy", "embed*.npy", "*_energy.npy"),
        ("*.h5/*/pos", "*.h5/*/types", "*.h5/*/energy"),
    ],
)
def test_molecules_are_joined_by_atom(tmp_path, molecules, names, preload, device):
    fields = {field: tmp_path / name for field, name in zip(["pos", "z", "y"], names, strict=True)}
    source = gl.rows(fields, preload, ragged=("pos", "z"))
    expected = {float(y[0]): (pos, z) for pos, z, y in molecules}
    for batch in gl.Loader(gl.concat([source, source]), 8, shuffle=True, seed=0, device=device):
        batch = {name: value.cpu() for name, value in batch.items()}
        pos, z = zip(*[expected[y] for y in batch["y"][:, 0].tolist()], strict=True)
        stores.assert_same_bytes(batch["pos"].numpy(), np.concatenate(pos))
        stores.assert_same_bytes(batch["z"].numpy(), np.concatenate(z))
        assert batch["ptr"].tolist() == np.cumsum([0, *map(len, z)]).tolist()
        assert batch["batch"].tolist() == [i for i, each in enumerate(z) for _ in each]
    assert sorted(float(sample["y"]) for sample in source) == sorted(expected)


@pytest.mark.parametrize("preload", ["1GB", 0])
def test_editing_a_batch_never_alters_the_data(tmp_path, preload, device):
    data = stores.values((6, 2))
    np.save(tmp_path / "a.npy", data)
    source = gl.rows({"file": tmp_path / "a.npy", "memory": data.copy()}, preload)
    loader = gl.Loader(source, 6, device=device)
    for batch in (batch for _ in range(3) for batch in loader):
        for name in ("file", "memory"):
            stores.assert_same_bytes(batch[name].cpu().numpy(), data)
            batch[name].view(torch.int16).zero_()
        assert batch["index"].tolist() == list(range(6))
        batch["index"].zero_()


def test_data_lives_on_the_gpu_only_if_it_fits(cuda, monkeypatch):
    for route in ("resident", "host"):
        loader = gl.Loader(gl.rows({"x": np.arange(9.0)}), 4, device=cuda)
        assert loader.peek()["x"].tolist() == [0, 1, 2, 3]
        assert loader.explain().route == route
        monkeypatch.setattr(devices.resolve(cuda), "free_bytes", lambda: 100)


def test_constants_types_and_subsets(tmp_path, molecules):
    fields = {"y": tmp_path / "all.h5/*/energy", "charge": tmp_path / "all.h5/_metadata/charge"}
    source = gl.rows(fields, per_file="charge", dtype={"y": torch.float32})
    found = samples(gl.subset(source, [14, 0, 5]))
    assert (column(found, "index"), column(found, "file_index")) == ([0, 1, 2], [3, 0, 1])
    assert column(found, "charge") == [2, 2, 2]
    assert column(found, "y") == [molecules[i][2].astype("f4").tolist() for i in (14, 0, 5)]
    stacked = gl.rows({"pos": tmp_path / "1_coords.npy", "z": tmp_path / "embed1.npy"})
    assert column(samples(stacked), "z") == [molecules[0][1].tolist()] * 5


def test_a_file_that_was_cut_short_raises(tmp_path):
    np.save(path := tmp_path / "a.npy", np.ones((9000, 3)))
    source = gl.rows({"x": path}, preload=0)
    assert source[8999]["x"].tolist() == [1, 1, 1]
    with path.open("r+b") as file:
        file.truncate(1000)
    with pytest.raises(gl.ReadError, match=r"a\.npy"):
        source[8999]


def test_files_that_do_not_belong_together_are_named(tmp_path, molecules):
    pos = tmp_path / "*_coords.npy"
    np.save(tmp_path / "3_energy.npy", np.ones((5, 1)))
    (tmp_path / "embed2.npy").rename(tmp_path / "embed4.npy")
    for fields, ragged, message in [
        ({"pos": pos}, (), r"\(4, 3\) in .*10_coords.*ragged="),
        ({"pos": pos, "y": tmp_path / "*_energy.npy"}, "pos", r"6 rows in .*3_coords.* 5 in"),
        ({"pos": pos, "z": tmp_path / "embed*.npy"}, "pos", "only 'pos' has '2'"),
        ({"pos": tmp_path / "*.h5/*/position"}, (), "no array matches"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            gl.rows(fields, ragged=ragged)


def test_a_file_that_is_cut_short_during_a_read_raises(tmp_path, monkeypatch):
    np.save(path := tmp_path / "a.npy", np.ones((9000, 3)))
    source = gl.rows({"x": path}, preload=0)
    finder = SingleFileArray.finder

    def find_and_cut(array, **options):
        found = finder(array, **options)
        os.truncate(path, 1000)
        return found

    monkeypatch.setattr(SingleFileArray, "finder", find_and_cut)
    with pytest.raises(gl.ReadError, match=r"a\.npy"):
        source[8999]


@pytest.mark.parametrize("shuffle", [False, True])
def test_files_that_are_stored_differently_share_a_batch(tmp_path, shuffle):
    data = np.arange(6 * 5 * 4, dtype="i4").reshape(6, 5, 2, 2)
    stored = [data[0], data[1].astype(">i4"), np.asfortranarray(data[2]), data[3].astype("u1")]
    paths = [tmp_path / f"{number}.npy" for number in range(5)]
    for path, array in zip(paths, [*stored, data[4]], strict=True):
        np.save(path, array)
    fields = {"x": [*paths, data[5]], "whole": [*paths, data[5]]}
    source = gl.rows(fields, preload=0, per_file="whole")
    batch = gl.Loader(source, 30, shuffle=shuffle, seed=0, device="cpu").peek()
    assert batch["x"].tolist() == data.reshape(30, 2, 2)[batch["index"]].tolist()
    assert batch["whole"].tolist() == data[batch["index"] // 5].tolist()


@pytest.mark.parametrize("preload", [False, True])
def test_large_integers_are_not_rounded_to_another_files_floats(preload):
    source = gl.rows({"id": [np.array([2**60 + 1]), np.array([0.5])]}, preload)
    with pytest.raises(ValueError, match="would be rounded"):
        source[0]


def test_as_many_frames_as_atoms_asks_for_per_file():
    fields = {"pos": np.zeros((3, 3, 3)), "z": np.array([8, 1, 1])}
    with pytest.raises(ValueError, match=r"per_file=\['z'\].*per_file=\[\]"):
        gl.rows(fields)
    assert gl.rows(fields, per_file="z")[0]["z"].tolist() == [8, 1, 1]
    assert gl.rows(fields, per_file=[])[0]["z"] == 8
