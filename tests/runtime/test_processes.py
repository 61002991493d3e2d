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
ONE_RUN = "import gpuload, torch.distributed.run; torch.distributed.run.main()"
RANKS = """
import json, unittest, torch, torch.distributed as dist, gpuload as gl
torch.seed()
source = gl.patches(torch.arange(900.0).view(30, 30), (2, 2), gl.anywhere(25))
early = gl.Loader(source, 5, shuffle=True)
shared, untold = gl.Loader(range(10), 2, world_size="auto"), gl.Loader(range(10), 2)
dist.init_process_group()
if dist.get_rank() == 0:  # none of these may wait for the other ranks
    assert torch.cat(list(gl.Loader(range(10), 2, world_size=1))).tolist() == list(range(10))
    groups = gl.sampler(group=[0, 1] * 5)
    for use in (lambda: list(untold), lambda: gl.Loader(range(10), 2, sampler=groups)):
        with unittest.TestCase().assertRaisesRegex(ValueError, "world_size='auto'.*world_size=1"):
            use()
gl.Loader(range(10), 2, sampler=gl.sampler(weights=range(10)))  # its order is random
loaders = {"early": early, "train": gl.Loader(source, 5, shuffle=True)}
seen = {}
for name, loader in (loaders | {"validation": shared}).items():
    steps, states = [], []
    for batch in loader:
        dist.all_reduce(torch.ones(1))  # it would hang if a rank took a step more
        if name != "validation":
            batch = torch.column_stack([batch["index"], batch["origin"]])
        steps.append(batch.tolist())
        states.append(loader.state_dict())
    seen[name] = {"steps": steps, "length": len(loader), "states": states}
with open(f"{dist.get_rank()}.json", "w") as file:
    json.dump(seen, file)
dist.destroy_process_group()
"""
ACCELERATE = """
import accelerate, json, gpuload as gl
accelerator = accelerate.Accelerator(cpu=True)
loader = gl.Loader(range(11), 2, shuffle=True, device=accelerator.device)
assert accelerator.prepare(loader) is loader
accelerator.register_for_checkpointing(loader)
whole = []
for batch in loader:
    whole.append(accelerator.gather_for_metrics(batch.tolist()))
    if len(whole) == 1:
        accelerator.save_state("saved")
accelerator.wait_for_everyone()
accelerator.load_state("saved")
rest = [accelerator.gather_for_metrics(batch.tolist()) for batch in loader]
with open(f"{accelerator.process_index}.json", "w") as file:
    json.dump([whole, rest], file)
accelerator.end_training()
"""
KILLED = """
import os, pathlib, signal, sys, ddp
steps = iter(range(1, 999))
def after_step(_):
    if next(steps) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
ddp.main(pathlib.Path(sys.argv[1]), after_step)
"""
# One launcher starts all three runs. An optimizer imports Dynamo, which is slow too.
THREE_RUNS = """
import shutil, sys, ddp, torch._dynamo
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main
main([*sys.argv[1:], "whole.pt", "0"])
try:
    main([*sys.argv[1:], "broken.pt", "12"])
except ChildFailedError as error:
    print(error)
shutil.copy("broken.pt", "stopped.pt")
main([*sys.argv[1:], "broken.pt", "0"])
"""


def torchrun(ranks, program, folder, launcher=ONE_RUN):
    """The launcher forks its ranks, which spares each of them the time to import torch."""
    (script := folder / "program.py").write_text(program)
    options = [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options += ["--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
    command = [sys.executable, "-c", launcher, *options, script]
    done = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_share_uneven_data(tmp_path, world):
    torchrun(world, RANKS, tmp_path)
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


def test_accelerate_gathers_each_sample_once_and_resumes(tmp_path):
    torchrun(2, ACCELERATE, tmp_path, f"import accelerate; {ONE_RUN}")
    for rank in range(2):
        whole, rest = json.loads((tmp_path / f"{rank}.json").read_text())
        assert [len(step) for step in whole] == [4, 4, 3]
        assert sorted(sample for step in whole for sample in step) == list(range(11))
        assert rest == whole[1:]


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on fork, and on Linux's prctl")
def test_busy_workers_end_with_a_killed_parent():
    program = """
import ctypes, os, threading, time
from gpuload.runtime.processes import Workers
def stall(holding_the_gil):
    os.write(1, b"%d\\n" % os.getpid())
    ctypes.PyDLL(None).sleep(99) if holding_the_gil else time.sleep(99)
threading.Thread(target=Workers(stall), args=[0, False]).start()
Workers(stall)(0, True)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        workers = [int(parent.stdout.readline()) for _ in range(2)]
        parent.kill()
        try:
            assert parent.communicate(timeout=30)[0] == b""  # the pipe closes once they have ended
        except subprocess.TimeoutExpired:
            for worker in workers:
                os.kill(worker, signal.SIGKILL)
            raise


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    assert "SIGKILL" in torchrun(2, KILLED, tmp_path, THREE_RUNS)
    whole, stopped, broken = (
        torch.load(tmp_path / f"{n}.pt") for n in ("whole", "stopped", "broken")
    )
    assert (stopped["loader"]["epoch"], stopped["loader"]["position"]) == (1, 32)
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
def test_lightning_fits_and_resumes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import lightning
    import with_lightning

    class Watch(lightning.Callback):
        def __init__(self):
            self.stop = None
            self.seen = []

        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.global_step == self.stop:
                raise InterruptedError
            self.seen.append(batch["origin"].tolist())

    def fit(name, watch):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
        return with_lightning.main(tmp_path / name, [watch], **quiet).state_dict()

    whole, broken = Watch(), Watch()
    expected = fit("whole", whole)
    for stop in (5, 13, 19, 26):  # an epoch has 13 steps
        broken.stop = stop
        with pytest.raises(InterruptedError):
            fit("broken", broken)
    broken.stop = None
    actual = fit("broken", broken)
    assert broken.seen == whole.seen
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
@pytest.mark.parametrize("last_limit", [{"max_epochs": 3}, {"max_steps": 12}])
def test_lightning_finishes_an_epoch_that_max_steps_cut_short(tmp_path, last_limit):
    import lightning

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen.append((self.current_epoch, batch.tolist()))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def loader(seed):
        return gl.Loader(range(12), 3, shuffle=True, seed=seed, device="cpu")

    path = tmp_path / "last.ckpt"
    limits = [{"max_steps": 2}, {"max_steps": 3}, {"max_epochs": 1}, {"max_steps": 6}, last_limit]
    for seed, limit in enumerate(limits):  # a checkpoint brings the first run's seed
        trainer = lightning.Trainer(accelerator="cpu", barebones=True, **limit)
        trainer.fit(Model(), loader(seed), ckpt_path=path if path.exists() else None)
        trainer.save_checkpoint(path)
    unbroken = loader(0)
    assert seen == [(epoch, batch.tolist()) for epoch in range(3) for batch in unbroken]
