"""Real processes: torchrun on loopback, SIGKILL, SIGINT and Lightning."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpuload as gl

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples")]),
}
RANKS = """
import json, sys, torch, torch.distributed as dist, gpuload as gl
torch.seed()
source = gl.patches(torch.arange(900.0).view(30, 30), (2, 2), gl.anywhere(25))
early = gl.Loader(source, 5, shuffle=True)
dist.init_process_group("gloo")
loaders = {"early": early, "train": gl.Loader(source, 5, shuffle=True)}
seen = {}
for name, loader in (loaders | {"validation": gl.Loader(range(10), 2)}).items():
    steps, states = [], []
    for batch in loader:
        dist.all_reduce(torch.ones(1))  # it would hang if a rank took a step more
        if name != "validation":
            batch = torch.column_stack([batch["index"], batch["origin"]])
        steps.append(batch.tolist())
        states.append(loader.state_dict())
    seen[name] = {"steps": steps, "length": len(loader), "states": states}
with open(f"{sys.argv[1]}/{dist.get_rank()}.json", "w") as file:
    json.dump(seen, file)
dist.destroy_process_group()
"""
KILLED = """
import os, pathlib, signal, sys, ddp
steps = iter(range(1, 999))
def after_step(_):
    if next(steps) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
ddp.main(pathlib.Path(sys.argv[1]), after_step)
"""


def torchrun(ranks, program, folder, *arguments):
    (script := folder / "program.py").write_text(program)
    options = [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1"]
    command += map(str, [script, *arguments])
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_share_uneven_data(tmp_path, world):
    done = torchrun(world, RANKS, tmp_path, tmp_path)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(world)]
    for name in ranks[0]:
        each = [rank[name] for rank in ranks]
        assert all(
            len(r["steps"]) == r["length"] and r["states"] == each[0]["states"] for r in each
        )
        steps = zip(*[rank["steps"] for rank in each], strict=True)
        seen = [sample for step in steps for batch in step for sample in batch]
        if name == "validation":
            assert seen == list(range(10))
            continue
        source = gl.patches(torch.arange(900.0).view(30, 30), (2, 2), gl.anywhere(25))
        alone = gl.Loader(source, 25, shuffle=True, seed=each[0]["states"][0]["seed"]).peek()
        assert seen == torch.column_stack([alone["index"], alone["origin"]]).tolist()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    whole, broken = tmp_path / "whole.pt", tmp_path / "broken.pt"
    done = torchrun(2, KILLED, tmp_path, whole, 0)
    assert done.returncode == 0, done.stderr
    assert "SIGKILL" in torchrun(2, KILLED, tmp_path, broken, 12).stderr
    stopped = torch.load(broken)["loader"]
    assert (stopped["epoch"], stopped["position"]) == (1, 32)
    assert torchrun(2, KILLED, tmp_path, broken, 0).returncode == 0
    whole, broken = torch.load(whole), torch.load(broken)
    torch.testing.assert_close(broken["model"], whole["model"], rtol=0, atol=0)
    assert broken["loader"] == whole["loader"]


@pytest.mark.skipif(os.name == "nt", reason="it sends SIGINT to a process group")
@pytest.mark.parametrize("processes", [False, True])
def test_ctrl_c_ends_a_stalled_read(processes):
    program = f"""
import signal, threading, time, gpuload as gl
signal.signal(signal.SIGINT, signal.default_int_handler)
def fetch(n):
    time.sleep(9999 * n)
    return n
for batch in gl.Loader(gl.map(range(3), fetch, processes={processes}), 1):
    threading.Timer(0.5, print, ["waiting"], {{"flush": True}}).start()
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", program], start_new_session=True, **pipes
    ) as child:
        assert child.stdout.readline() == "waiting\n"
        os.killpg(child.pid, signal.SIGINT)
        _, errors = child.communicate(timeout=60)  # the pipes close only once the workers end too
    assert child.returncode == -signal.SIGINT
    assert errors.count("Traceback") == 1
    assert f"waits for {'a worker process' if processes else 'fetch at'}" in errors


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
@pytest.mark.parametrize("stop", [5, 13, 19])  # an epoch has 13 steps
def test_lightning_fits_and_resumes(tmp_path, stop, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import lightning
    import with_lightning

    class Watch(lightning.Callback):
        def __init__(self, stop=None):
            self.stop, self.seen = stop, []

        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.global_step == self.stop:
                raise InterruptedError
            self.seen.append(batch["origin"].tolist())

    def fit(name, watch):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
        return with_lightning.main(tmp_path / name, [watch], **quiet).state_dict()

    whole, first, second = Watch(), Watch(stop), Watch()
    expected = fit("whole", whole)
    with pytest.raises(InterruptedError):
        fit("broken", first)
    actual = fit("broken", second)
    assert first.seen + second.seen == whole.seen
    torch.testing.assert_close(actual, expected)
