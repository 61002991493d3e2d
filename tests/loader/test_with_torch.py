"""A loader beside torch: CUDA's start, queued steps, modes and pinned memory."""

import subprocess
import sys
import time

import pytest
import torch

import gpuload as gl
from gpuload.runtime import device as devices

simulated = pytest.mark.simulated_cuda


def test_making_a_loader_a_prefetcher_or_a_cache_does_not_start_cuda():
    program = """
import torch, gpuload as gl
def starts(*_):
    raise SystemExit("CUDA was started")
torch.cuda.device_count = lambda: 2
torch.cuda.is_available = torch.cuda.current_device = torch.cuda._lazy_init = starts
for device in (None, "cuda", 1):
    loader = gl.Loader(range(4), 2, device=device, cache=gl.Cache("1MB", "cuda"))
    print(len(loader), loader.state_dict()["epoch"], loader, gl.prefetch([], device))
    loader.close()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("cuda:0"), done.stdout.count("cuda:1")) == (4, 2)


@simulated
def test_a_rank_may_choose_its_gpu_after_the_loader_is_made(machine):
    loader, prefetcher = gl.Loader(range(4), 2), gl.prefetch([torch.ones(1)])
    devices.cuda(1).select()
    assert all(map(devices.cuda(1).holds, [*loader, *prefetcher]))
    assert str(loader.device) == loader.explain().device == "cuda:1"
    later = gl.Loader(range(4), 2)  # CUDA has started, so this is the GPU of the moment
    devices.cuda(0).select()
    assert all(map(devices.cuda(1).holds, later))


@simulated
@pytest.mark.parametrize("depth", [1, 3])
def test_the_loop_leads_the_gpu_by_depth_steps(machine, depth):
    steps, queued = [], []
    for _ in gl.prefetch([torch.ones(4)] * 12, depth=depth):
        queued.append(sum(not machine.has_seen(step) for step in steps))
        steps.append(devices.cuda(0).record())
    assert queued[depth:] == [depth] * (12 - depth)


@simulated
def test_waiting_for_its_own_steps_is_not_blamed_on_loading(machine, monkeypatch):
    monkeypatch.setattr(devices.cuda(0), "block", lambda event: time.sleep(0.2))
    loader = gl.Loader(range(8), 1, head_start=False)
    assert len(list(loader)) == 8
    report = loader.explain()
    assert report.loop_seconds - report.waited_seconds >= 6 * 0.2


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_mode_of_one_call_does_not_reach_the_next_batch(device, mode):
    seen = []

    def note(batch):
        modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        seen.append((torch.is_grad_enabled(), *modes))
        return batch * 2

    with gl.Loader(range(6), 1, note, device=device) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(0.2)  # so that the next ones are loaded
        with mode():
            next(batches)
        assert not any(batch.is_inference() for batch in batches)
        assert seen == [(True, False, False)] * 6
        with torch.inference_mode():
            loader.peek()
    assert seen[6:] == [(False, False, False)]


def test_a_pinned_tensor_is_uploaded_as_it_is_and_may_be_refilled(cuda, monkeypatch):
    gpu = devices.resolve(cuda)
    buffer = gpu.pinned((1 << 16,), torch.float32)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is buffer)
    monkeypatch.setattr(gpu, "pinned", None)
    batches = list(gl.prefetch((buffer.fill_(n) for n in range(6)), cuda))
    assert [batch.cpu().unique().item() for batch in batches] == list(range(6))


@pytest.mark.gpu
def test_the_loop_may_capture_a_graph_while_batches_load():
    weights = torch.ones(1 << 10, device="cuda")
    slow = (time.sleep(0.02) or torch.full((n + 1 << 18,), n) for n in range(20))
    for n, batch in enumerate(gl.prefetch(slow, "cuda")):
        if n % 5 == 0:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                doubled = weights * 2
                time.sleep(0.1)
            graph.replay()
        assert (batch[0].item(), doubled[0].item()) == (n, 2)
