"""Whenever a stitcher is killed, readers get the old result, the new one or an error."""

import errno
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr

import gpuload as gl

pytestmark = [
    pytest.mark.skipif(os.name == "nt", reason="Windows has no fork"),
    pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning"),
]
FIELDS = ["A/1/0", "A/2/0"]
OLD, NEW, RERUN = 1, 2, 3
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")


def write_plate(version=3, consolidated=False):
    def ome(**entries):
        return {"ome": {"version": "0.5", **entries}} if version == 3 else entries

    plate = ome(plate={"wells": [{"path": "A/1"}, {"path": "A/2"}]})
    root = zarr.create_group("plate.zarr", zarr_format=version, attributes=plate)
    pyramid = {"axes": [{"name": "y"}, {"name": "x"}], "datasets": [{"path": "0"}]}
    for field in FIELDS:
        root.create_group(field[:3], attributes=ome(well={"images": [{"path": "0"}]}))
        image = root.create_group(field, attributes=ome(multiscales=[pyramid]))
        image.create_array("0", data=np.ones((4, 6), "u1"))
    if consolidated:
        zarr.consolidate_metadata("plate.zarr")


def filled(path, value, images=slice(None), **options):
    """A stitcher that has had `value` for every tile, and is yet to be closed."""
    tiles = gl.patches(gl.images("plate.zarr")[images], (4, 6), gl.grid())
    stitcher = gl.stitch(tiles, path, **options)
    batch = {"index": np.arange(len(tiles)), "origin": np.zeros((len(tiles), 2), int)}
    stitcher.add(batch, np.full((len(tiles), 4, 6), value, "u1"))
    return stitcher


def values(arrays):
    """The one value that each array holds."""
    return [np.unique(np.asarray(each)).item() for each in arrays]


def label_values(label):
    return values(gl.images("plate.zarr", label=label))


def hidden():
    found = Path().rglob(".*")
    return [p for p in found if p.name not in (".zarray", ".zattrs", ".zgroup", ".zmetadata")]


def in_child(work):
    """Audit hooks cannot be removed, so they go in a fork. Returns its exit code."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return child.exitcode


def at_rename_into(ending, act):
    sys.addaudithook(
        lambda event, args: event == "os.rename" and str(args[1]).endswith(ending) and act()
    )


def on_disk():
    """Every file's bytes, and None for a folder."""
    while True:
        try:
            return {p: p.read_bytes() if p.is_file() else None for p in sorted(Path().rglob("*"))}
        except FileNotFoundError:  # another of zarr's threads was renaming
            continue


def states_during(work):
    """What a SIGKILL would leave just before each file operation of `work`, and at its end."""
    states, turn, looking = [], threading.Lock(), threading.local()

    def look(event, arguments):
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if event in FILE_EVENTS and not getattr(looking, "now", False):
            with turn:
                looking.now = True
                if (state := on_disk()) not in states[-1:]:
                    states.append(state)
                looking.now = False

    def record():
        sys.addaudithook(look)
        work()
        look("os.rename", ())
        Path("../states").write_bytes(pickle.dumps(states))

    assert in_child(record) == 0
    return pickle.loads(Path("../states").read_bytes())


def restore(state):
    for each in Path().iterdir():
        shutil.rmtree(each) if each.is_dir() else each.unlink()
    for path, content in state.items():
        path.mkdir() if content is None else path.write_bytes(content)


def outside_workspaces(state):
    return {path: content for path, content in state.items() if ".partial/" not in str(path)}


def kills(work):
    """Put the disk in each state that a kill can leave, and yield where readers see a change."""
    before = {}
    for state in states_during(work):
        # In a workspace, an array never opens without its one chunk.
        chunks = [p for p in state if state[p] and p.name.isdigit()]
        for file in (p for p in state if p.name in ("zarr.json", ".zarray")):
            if ".partial/" in str(file) and b'"shape"' in state[file]:
                assert any(str(chunk).startswith(f"{file.parent}/") for chunk in chunks), file
        if outside_workspaces(state) != before:
            before = outside_workspaces(state)
            restore(state)
            yield


def outcome(read):
    try:
        first, second = values(read())
    except FileNotFoundError as error:
        return "unfinished" if "unfinished" in str(error) else "absent"
    except ValueError as error:
        assert "has no label" in str(error)
        return "absent"
    assert first == second
    return first


@pytest.mark.parametrize(("ome", "existing"), [(False, True), (True, False)])
def test_a_store_is_old_new_or_unfinished_after_any_kill(ome, existing):
    write_plate()
    options = {"ome": ome, "overwrite": True}
    if existing:
        filled("out.zarr", OLD, **options).close()
    arrays = [f"out.zarr/{field}" + "/0" * ome for field in FIELDS]
    readers = [
        lambda: [gl.images(gl.open_array(each))[0] for each in arrays],
        lambda: gl.images("out.zarr" if ome else "o*.zarr/A/*/0"),
    ]
    seen = set()
    for _ in kills(lambda: filled("out.zarr", NEW, **options).close()):
        (result,) = set(map(outcome, readers))
        seen.add(result)
        filled("out.zarr", RERUN, **options).close()
        assert (outcome(readers[0]), hidden()) == (RERUN, [])
    assert seen == {OLD if existing else "absent", "unfinished", NEW}


@pytest.mark.parametrize(("version", "existing"), [(3, True), (2, False)])
def test_a_label_is_old_new_or_unfinished_after_any_kill(version, existing):
    write_plate(version, consolidated=True)
    if existing:
        filled("plate.zarr", OLD, label="cells").close()
    seen = set()
    for _ in kills(lambda: filled("plate.zarr", NEW, label="cells", overwrite=existing).close()):
        result = outcome(lambda: gl.images("plate.zarr", label="cells"))
        seen.add(result)
        by_pattern = outcome(lambda: gl.images("plate.zarr/A/*/0/labels/cells"))
        assert by_pattern == result or {by_pattern, result} == {"absent", "unfinished"}
        for consolidated in (True, False):
            plate = zarr.open_group("plate.zarr", mode="r", use_consolidated=consolidated)
            found = [plate.get(f"{field}/labels/cells/0") for field in FIELDS]
            assert set(values(a for a in found if a is not None)) in (set(), {OLD}, {NEW})
        filled("plate.zarr", RERUN, label="cells", overwrite=existing or result == NEW).close()
        plate = zarr.open_consolidated("plate.zarr", mode="r")
        assert values(plate[f"{field}/labels/cells/0"] for field in FIELDS) == [RERUN] * 2
        assert hidden() == []
    assert seen == {OLD if existing else "absent", "unfinished", NEW}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_only_sigkill_stops_the_renames_halfway(stop):
    def work():
        at_rename_into("A/2/0/labels/cells", lambda: os.kill(os.getpid(), stop))
        filled("plate.zarr", NEW, label="cells", overwrite=True).close()

    write_plate()
    filled("plate.zarr", OLD, label="cells").close()
    assert in_child(work) == (1 if stop == signal.SIGINT else -stop)
    result = outcome(lambda: gl.images("plate.zarr", label="cells"))
    assert result == ("unfinished" if stop == signal.SIGKILL else NEW)
    filled("plate.zarr", RERUN, label="cells", overwrite=True).close()
    assert (label_values("cells"), hidden()) == ([RERUN] * 2, [])


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    ("label", "failing"), [(None, 0), (None, 1), *[("cells", n) for n in range(4)]]
)
def test_close_can_be_called_again_after_any_failed_rename(monkeypatch, label, failing, after):
    write_plate()
    path = "plate.zarr" if label else "out.zarr"
    filled(path, OLD, label=label, ome=True).close()
    stitcher = filled(path, NEW, label=label, ome=True, overwrite=True)
    rename, calls = os.rename, iter(range(99))

    def flaky(old, new):
        fails = next(calls) == failing
        if after or not fails:
            rename(old, new)
        if fails:
            raise OSError("Input/output error")

    monkeypatch.setattr(os, "rename", flaky)
    with pytest.raises(OSError, match="The result is in"):
        stitcher.close()
    stitcher.close()
    assert (values(gl.images(path, label=label)), hidden()) == ([NEW] * 2, [])


def test_a_job_that_fails_spares_the_label_that_another_finished_meanwhile(monkeypatch):
    write_plate(consolidated=True)
    failing, other = filled("plate.zarr", 1, label="cells"), filled("plate.zarr", 2, label="nuclei")
    rename = os.rename

    def interfere(old, new):
        if str(new).endswith("A/2/0/labels/cells"):
            other.close()
            raise OSError("No space left on device")
        rename(old, new)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "rename", interfere)
        failing.close()
    assert label_values("nuclei") == [2, 2]
    failing.close()
    labels = zarr.open_consolidated("plate.zarr", mode="r")["A/2/0/labels"]
    assert labels.attrs["ome"]["labels"] == ["cells", "nuclei"]
    assert values([labels["cells/0"], labels["nuclei/0"]]) == [1, 2]


def test_labels_that_close_at_once_are_all_listed():
    write_plate(consolidated=True)
    names = list("abcd")
    jobs = [threading.Thread(target=filled("plate.zarr", 1, label=name).close) for name in names]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    for consolidated in (True, False):
        plate = zarr.open_group("plate.zarr", mode="r", use_consolidated=consolidated)
        for labels in (plate[f"{field}/labels"] for field in FIELDS):
            assert sorted(labels.attrs["ome"]["labels"]) == sorted(labels) == names


def test_ranks_add_one_label_to_their_own_images():
    write_plate()
    ranks = [filled("plate.zarr", n + 1, slice(n, n + 1), label="cells") for n in range(2)]
    late = filled("plate.zarr", 9, label="cells")
    for stitcher in ranks:
        stitcher.close()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        late.close()
    assert label_values("cells") == [1, 2]


def test_a_run_whose_folder_was_deleted_publishes_nothing():
    write_plate()
    stitcher = filled("out.zarr", NEW)
    stitcher._writer.stop()
    shutil.rmtree(*hidden())
    with pytest.raises(FileNotFoundError, match="start again"):
        stitcher.close()
    assert not os.path.exists("out.zarr")


def test_a_plate_may_be_a_mount_and_other_mounts_are_refused_at_once(monkeypatch):
    write_plate()
    filled("out.zarr", OLD, ome=True).close()
    mounts, rename = [Path(name).resolve() for name in ("plate.zarr", "out.zarr")], os.rename

    def within_mounts(old, new):
        if any((mount in old.parents) != (mount in new.parents) for mount in mounts):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(old, new)

    monkeypatch.setattr(os, "rename", within_mounts)
    filled("plate.zarr", NEW, label="cells").close()
    assert label_values("cells") == [NEW] * 2
    for path, label in [("out.zarr", None), (".", "nuclei")]:
        with pytest.raises(OSError, match="another mount"):
            filled(path, NEW, label=label, overwrite=True)
    assert hidden() == []
