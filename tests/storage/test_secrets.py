"""No argument that takes a path shows a URL's password or token."""

import functools
import logging
import pathlib
import traceback
import warnings

import numpy as np
import pytest
import zarr

import gpuload as gl
from gpuload import cli
from tests import stores
from tests.servers import serve

SECRET = "5ecre7"


def patches(where="a.zarr", at=None, **options):
    return gl.patches(where, (4, 4), at or gl.grid(), **options)


def loaded(source):
    with gl.Loader(source, 2, device="cpu", seed=0) as loader:
        return source, loader, loader.peek(), loader.state_dict(), str(loader.explain())


def command(*arguments):
    try:
        return cli.main(list(map(str, arguments)))
    except SystemExit:
        return None


# By argument: the file that it gets, and its use.
USES = {
    "open_array": ("a.zarr", gl.open_array),
    "open_array key": ("a.npy", lambda url: gl.open_array(url, "x")),
    "open_array options": ("a.npy", lambda url: gl.open_array(url, storage_options={"x": 1})),
    "read": ("a.npy", lambda url: gl.read([url], [(0, 0)], (99, 99), "cpu")),
    "explain_route": ("a.npy", lambda url: gl.explain_route(url, "cpu")),
    "images": ("a.zarr", lambda url: (images := gl.images(url), images.names, images[0])),
    "images plate": ("plate", lambda url: loaded(patches(gl.images([url, url])))),
    "images list": ("a.zarr", lambda url: loaded(patches(gl.images(["a.zarr", url])))),
    "images dict": ("a.zarr", lambda url: loaded(patches(gl.images({"a": url, "b": url})))),
    "images label": ("a.zarr", lambda url: gl.images(url, label="x")[0]),
    "images table": ("a.csv", lambda url: gl.images("a.zarr", table=url)),
    "images with a table": ("a.zarr", lambda url: gl.images([url], table={"image": ["b"]})),
    "images statistics": (
        "a.zarr",
        lambda url: loaded(patches(gl.images(url, statistics="image"))),
    ),
    "images statistics_file": (
        "a.json",
        lambda url: loaded(patches(gl.images("a.zarr", statistics="image", statistics_file=url))),
    ),
    "patches": ("a.zarr", lambda url: loaded(patches(url))),
    "patches fields": ("a.npy", lambda url: loaded(patches({"a": "a.zarr", "b": url}))),
    "anywhere": ("a.npy", lambda url: loaded(patches(at=gl.anywhere(4, mask=url)))),
    "grid": ("a.npy", lambda url: loaded(patches(at=gl.grid(mask=url)))),
    "centers": ("a.csv", lambda url: loaded(patches(at=gl.centers(url)))),
    "centers with a URL in a cell": (
        "a.npy",
        lambda url: patches(at=gl.centers({"id": [str(url)], "y": [4], "x": [4]}, image="id")),
    ),
    "corners": ("a.csv", lambda url: loaded(patches(at=gl.corners(url)))),
    "table": ("a.csv", gl.table),
    "rows": ("a.npy", lambda url: loaded(gl.rows({"x": url}))),
    "rows unequal": ("a.npy", lambda url: gl.rows({"x": [url], "y": [np.ones(3)]})),
    "rows unpaired": ("a.npy", lambda url: gl.rows({"x": [url, url], "y": ["a.npy"]})),
    "rows lists": ("a.npy", lambda url: gl.rows({"x": [url, "a.npy"], "y": ["a.npy", url]})),
    "time_windows": ("plate", lambda url: gl.time_windows(url, ["x"], {"x": [0]})),
    "split": ("a.zarr", lambda url: gl.split(patches([url, "a.zarr"]), [0.5, 0.5])),
    "concat": ("a.zarr", lambda url: loaded(gl.concat([url, url]))),
    "info": ("a.zarr", gl.info),
    "bench": ("a.zarr", lambda url: gl.bench(url, (4, 4), seconds=0.01)),
    "check": ("absent", lambda url: list(gl.check(url))),
    "stats": ("a.zarr", gl.stats),
    "stats output": ("a.json", lambda url: gl.stats("a.zarr", output=url)),
    "stats of a URL": ("a.zarr", lambda url: gl.stats(url, output="b.json", overwrite=True)),
    "stitch": ("b.zarr", lambda url: gl.stitch(patches(), url)),
    "stitch label": ("plate", lambda url: gl.stitch(patches(url), url, label="x")),
    "migrate old": ("a.pt", lambda url: gl.migrate(url, "b.pt")),
    "migrate new": ("a.pt", lambda url: gl.migrate("a.npy", url)),
    "gpuload info": ("a.zarr", lambda url: command("info", url, "--json")),
    "gpuload bench": ("a.zarr", lambda url: command("bench", url, "--patch=4,4", "--seconds=.01")),
    "gpuload check": ("absent", lambda url: command("check", url)),
    "gpuload stats": ("a.zarr", lambda url: command("stats", url)),
    "gpuload stats -o": ("a.json", lambda url: command("stats", "a.zarr", "-o", url)),
    "gpuload migrate": ("a.pt", lambda url: command("migrate", url, url)),
    "gpuload with too many": ("a.zarr", lambda url: command("info", url, url)),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    zarr.create_array(folder / "a.zarr", data=np.ones((8, 8), "uint8"))
    np.save(folder / "a.npy", np.ones((8, 8), "uint8"))
    (folder / "a.csv").write_text("y,x\n4,4\n")
    image = {"data": stores.values((1, 1, 1, 8, 8)), "channels": ["a"]}
    stores.write_plate(folder / "plate", {"A/1": image})
    with serve(folder) as started:
        yield started


def all_that_it_shows(use):
    """Its result or its error, with every error behind that, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            shown = [repr(use())]
        except Exception as raised:
            shown, error = [], raised
            while error is not None:
                shown += traceback.format_exception_only(error)
                error = error.__cause__ or error.__context__
    return "\n".join(shown + [str(each.message) for each in caught])


@pytest.mark.parametrize("name", USES)
def test_no_secret_is_shown(server, monkeypatch, capsys, caplog, name):
    monkeypatch.chdir(server.root)
    caplog.set_level(logging.DEBUG)
    file, use = USES[name]
    url = f"{server.url.replace('://', f'://me:{SECRET}@')}/{file}?signature=a/{SECRET}&x=(1)"
    shown = []
    for status, where in [
        (None, url),
        (403, url),
        (404, url),
        (None, pathlib.Path(url)),
        (None, url.replace("http", "unknown")),
    ]:
        server.fault = lambda path, status=status: status
        shown.append(all_that_it_shows(functools.partial(use, where)))
    shown += [*capsys.readouterr(), caplog.text]
    shown += [path.read_text() for path in server.root.glob("*.json")]
    assert [text for text in shown if SECRET in text] == []
