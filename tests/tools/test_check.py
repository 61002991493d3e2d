"""`gpuload check`."""

import functools
import json

import h5py
import numpy as np
import pytest
import tifffile

from gpuload import cli
from gpuload import transforms as T
from gpuload.reading.cuda import libraries
from gpuload.reading.host import executor
from gpuload.tools.check import check
from tests import stores

TRIALS = ("bytes", "speed", "transforms", "prefetching", "overlap")


@pytest.fixture
def run(monkeypatch, capsys):
    quick = functools.partial(check.check, seconds=0.01, backend="eager")
    monkeypatch.setattr(cli, "check", quick)

    def run(*arguments):
        status = cli.main(["check", *map(str, arguments)])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


def by_name(output):
    return {finding["name"]: finding for finding in json.loads(output)["findings"]}


def compile_on_the_host(monkeypatch, error=0.0):
    """Dynamo cannot trace simulated tensors, so the compiled pipeline gets copies on the host."""
    real_compile = T.compile

    def compile(pipeline, backend):
        def run(batch, keys):
            copies = {name: tensor.cpu() for name, tensor in batch.items()}
            result = real_compile(pipeline, backend=backend)(copies, keys)
            return result | {"image": result["image"] + error}

        return run

    monkeypatch.setattr(T, "compile", compile)


def test_with_no_gpu_and_no_store(run, monkeypatch):
    monkeypatch.setattr(libraries, "kvikio", lambda: libraries._import("no_such_module", "kvikio"))
    status, output = run("--json", "--device", "cpu")
    found = by_name(output)
    assert status == 0
    assert [found[f"host {trial}"]["status"] for trial in TRIALS] == ["ok"] * 5
    assert found["C core"]["status"] == "ok"
    assert found["host speed"]["figures"]["gb_per_second"] > 0
    assert (found["gds"]["status"], found["kvikio"]["status"]) == ("skipped", "missing")
    assert "pip install" in found["kvikio"]["remedy"]
    assert all(finding["remedy"] for finding in found.values() if finding["status"] == "missing")


def test_every_route_on_a_store(run, tmp_path, cuda, monkeypatch, request):
    if request.node.get_closest_marker("simulated_cuda"):
        compile_on_the_host(monkeypatch)
    status, output = run(stores.write_image(tmp_path, stores.values(), "zyx"), "--json")
    found = by_name(output)
    assert status == 0, output
    assert {
        found[f"{route} {trial}"]["status"]
        for route in ("gds", "staged", "host")
        for trial in TRIALS
    } == {"ok"}


@pytest.mark.simulated_cuda
def test_a_wrong_route_or_compiled_result_fails_the_check(run, tmp_path, machine, monkeypatch):
    monkeypatch.setattr("gpuload.reading.cuda.self_check.verify", lambda *_: None)
    compile_on_the_host(monkeypatch, error=0.01)
    machine.nvcomp.tamper = lambda data: data[::-1]
    stores.write(tmp_path)
    status, output = run(tmp_path)
    assert status == 1
    assert "failed   staged bytes" in output
    assert "ok       host bytes" in output
    assert "failed   host transforms      RuntimeError: images differ by up to 0.01" in output


@pytest.mark.parametrize("name", ["a.h5", "a.tif"])
def test_a_wrong_host_executor_fails_the_check(run, tmp_path, monkeypatch, name):
    data = np.arange(4096, dtype="u2").reshape(64, 64)
    tifffile.imwrite(tmp_path / "a.tif", data, tile=(16, 16), compression="zlib")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=data, chunks=(16, 16), compression="gzip")
    assert run(tmp_path / name, "--device", "cpu")[0] == 0
    execute = executor.execute

    def sabotaged(plan, out):
        cost = execute(plan, out)
        out.view("u1")[:] ^= 1
        return cost

    monkeypatch.setattr(executor, "execute", sabotaged)
    status, output = run(tmp_path / name, "--device", "cpu")
    assert status == 1
    assert "has wrong values" in output


def test_a_bad_store_is_one_clear_line(run, tmp_path):
    np.save(tmp_path / "empty.npy", np.zeros((0, 3)))
    for name, message in [("absent.zarr", "does not exist"), ("empty.npy", "no window")]:
        status, output = run(tmp_path / name)
        assert (status, output.count("\n")) == (2, 1)
        assert message in output
