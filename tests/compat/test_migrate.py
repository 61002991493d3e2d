"""`gpuload migrate` converts what the releases pickled, and the recipes give the same results."""

import functools
import io
import json
import pickle
import zipfile

import pytest
import torch

import gpuload as gl
from gpuload import transforms as T
from gpuload.cli import main
from tests.compat import cases, recording, user_code
from tests.compat.recording import FIXTURES, RELEASES

RECIPES = [(release, name) for release in RELEASES for name in recording.recipes_of(release)]


def stored(release, name):
    with zipfile.ZipFile(FIXTURES / release / "recipes.zip") as archive:
        return archive.read(name)


def migrated(pickled, folder):
    (folder / "old").write_bytes(pickled)
    assert gl.migrate(folder / "old", folder / "new")["dropped"] == []
    return (folder / "new").read_bytes()


@pytest.mark.parametrize(("release", "name"), RECIPES)
def test_a_recipe_gives_its_recorded_result(release, name, tmp_path):
    recipe = pickle.loads(migrated(stored(release, name), tmp_path))
    recording.assert_as_recorded(cases.CASES[name].use(recipe), name, release)


@pytest.mark.parametrize("release", RELEASES)
def test_every_unconverted_recipe_names_the_command(release):
    # This one holds only a function of the user's.
    names = set(recording.recipes_of(release)) - {"transforms-compile_function"}
    for name in names:
        with pytest.raises(ImportError, match="gpuload migrate OLD NEW"):
            pickle.loads(stored(release, name))
    with pytest.raises(ImportError, match="gpuload migrate OLD NEW"):
        torch.load(FIXTURES / release / "lightning.ckpt", weights_only=False)


@pytest.mark.parametrize("release", RELEASES)
def test_arrays_keep_all_their_digits(release, tmp_path):
    recipe = pickle.loads(migrated(stored(release, "transforms-arrays"), tmp_path))
    expected = cases.CASES["transforms-arrays"].make().numbers
    torch.testing.assert_close(recipe.numbers, expected, rtol=1e-15, atol=0)


@pytest.mark.parametrize("release", RELEASES)
def test_a_checkpoint_keeps_its_recipe_weights_and_loader_state(release, tmp_path, recorded_data):
    old = FIXTURES / release / "lightning.ckpt"
    before = old.read_bytes()
    with pytest.warns(UserWarning, match="None in place of gpuload's Loader, Views"):
        gl.migrate(old, tmp_path / "new.ckpt")
    assert old.read_bytes() == before
    assert [path.name for path in tmp_path.iterdir()] == ["new.ckpt"]

    checkpoint = torch.load(tmp_path / "new.ckpt", weights_only=False)
    saved = checkpoint["hyper_parameters"]
    assert (saved["source"], saved["loader"], saved["rate"]) == (None, None, 0.1)
    torch.testing.assert_close(cases.call(saved["transform"]), cases.call(cases.short()))

    with cases.augmented() as fresh, cases.augmented() as resumed:
        batches = list(fresh)
        resumed.load_state_dict(checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0])
        torch.testing.assert_close([b["image"] for b in resumed], [b["image"] for b in batches[2:]])
    # Two steps of gradient descent, on the mean of a batch times the weight.
    weight = 1 - 0.1 * sum(batch["image"].mean() for batch in batches[:2])
    torch.testing.assert_close(checkpoint["state_dict"]["weight"], weight)


def test_a_file_of_this_release_stays_as_it_is(tmp_path):
    recipes = [T.compile(T.repeat(cases.branches(), 2)), T.invert(cases.geometry(), (12, 14))]
    assert repr(pickle.loads(migrated(pickle.dumps(recipes), tmp_path))) == repr(recipes)


def test_torchs_older_format_is_read(tmp_path):
    old = io.BytesIO()
    torch.save({"weight": torch.arange(3)}, old, _use_new_zipfile_serialization=False)
    new = io.BytesIO(migrated(old.getvalue(), tmp_path))
    assert torch.load(new)["weight"].tolist() == [0, 1, 2]


def test_a_checkpoint_from_a_gpu_needs_none(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save({"weight": torch.arange(3)}, tmp_path / "old")
    with pytest.warns(UserWarning, match="from cuda:3 now load on the CPU"):
        gl.migrate(tmp_path / "old", tmp_path / "new")
    assert torch.load(tmp_path / "new")["weight"].tolist() == [0, 1, 2]


def test_the_command_prints_what_it_dropped(tmp_path, capsys):
    old, new = FIXTURES / "60f4ece" / "lightning.ckpt", tmp_path / "new.ckpt"
    with pytest.warns(UserWarning, match="None in place"):
        assert main(["migrate", str(old), str(new), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"file": str(new), "dropped": ["Loader", "Views"]}


def changed(name, before, after):
    pickled = stored("60f4ece", name)
    assert before in pickled
    return pickled.replace(before, after)


REFUSED = {
    "not one whole pickle": lambda: stored("60f4ece", "transforms-geometry")[:-40],
    "nor a file from torch.save": lambda: b"name,area\n",
    "more follows its first pickle": lambda: pickle.dumps(1) + pickle.dumps(2),
    "needs halve from tests.compat.lost_code": functools.partial(
        changed, "transforms-step-apply", b"user_code", b"lost_code"
    ),
    "random_noise(std=(1, 4)) cannot be made again": functools.partial(
        changed, "transforms-step-random_noise", b"std=(1, 3)", b"std=(1, 4)"
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_failure_names_its_cause_and_leaves_no_file(message, tmp_path, capsys):
    (tmp_path / "old").write_bytes(REFUSED[message]())
    assert main(["migrate", str(tmp_path / "old"), str(tmp_path / "new")]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_an_interrupted_write_leaves_no_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "old").write_bytes(pickle.dumps([bytes(1 << 20), user_code.AddNumber(1)]))
    monkeypatch.setattr(user_code.AddNumber, "__reduce_ex__", interrupt)
    assert main(["migrate", str(tmp_path / "old"), str(tmp_path / "new")]) == 130
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_no_file_is_replaced(tmp_path):
    old = tmp_path / "old"
    old.write_bytes(pickled := stored("60f4ece", "transforms-geometry"))
    with pytest.raises(FileExistsError, match="another name"):
        gl.migrate(old, old)
    assert old.read_bytes() == pickled
