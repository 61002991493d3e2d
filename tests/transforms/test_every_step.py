"""The promises that every step keeps."""

import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpuload as gl
from gpuload import transforms as T
from tests.steps import CHAINS, RANDOM, STEPS, VOLUMES_ONLY, make, make_batch, pick

KEYS = gl.random.keys(4, 0)
every_step = pytest.mark.parametrize("name", STEPS)
every_step_and_rank = pytest.mark.parametrize(
    ("name", "ndim"), [(n, d) for n in STEPS for d in (2, 3) if d == 3 or n not in VOLUMES_ONLY]
)


def test_the_suite_has_every_step():
    others = {"Compiled", "Transform", "compile", "drawn", "functional", "invert", "read_size"}
    others |= {"repeat", "step"}  # one goes around steps, and the other has made solarize
    assert {name.split()[0] for name in STEPS} - {"solarize"} == set(T.__all__) - others
    assert {name for chain in CHAINS.values() for name in chain} == set(STEPS)


@every_step_and_rank
def test_is_pure(name, ndim, real_device):
    batch, step = make_batch(ndim, device=real_device), make(name)
    first = step(batch, KEYS)
    assert_close(batch, make_batch(ndim, device=real_device), rtol=0, atol=0)
    assert_close(step(batch, KEYS), first, rtol=0, atol=0)
    assert first["index"] is batch["index"]
    assert first["image"].dtype == torch.float32
    if name == "one_hot":
        return
    assert set(first["mask"].unique().tolist()) <= {0, 10}
    assert first["mask"].dtype == torch.uint16


@every_step_and_rank
def test_sample_ignores_its_batchmates(name, ndim, real_device):
    batch, step = make_batch(ndim, device=real_device), make(name)
    batch["image"][0], batch["image"][1] = 0, torch.nan
    assert_close(step(pick(batch, slice(2, 3)), KEYS[2:3]), pick(step(batch, KEYS), slice(2, 3)))


@every_step
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.uint16, torch.float16, torch.int32, torch.float64]
)
def test_any_stored_dtype_gives_float32(name, dtype):
    assert_close(make(name)(make_batch(dtype=dtype), KEYS), make(name)(make_batch(), KEYS))


@every_step
def test_autocast_changes_nothing(name):
    with torch.autocast("cpu", torch.bfloat16):
        inside = make(name)(make_batch(), KEYS)
    assert_close(inside, make(name)(make_batch(), KEYS), rtol=0, atol=0)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.uploads = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__.split(".")[0])
        self.uploads += any(
            t.is_cpu and t.ndim for t in tree_leaves(args) if isinstance(t, torch.Tensor)
        )
        return function(*args, **(kwargs or {}))


@every_step_and_rank
def test_nothing_is_read_back_sorted_or_uploaded(name, ndim):
    """Meta tensors have no values, so any read-back raises."""
    step = make(name)
    batch, keys, numbers = make_batch(ndim, device="meta"), KEYS.to("meta"), step.numbers.to("meta")
    with _Recorder() as seen:
        result = step.run(batch, keys, numbers)
    assert result["image"].shape == step(make_batch(ndim), KEYS)["image"].shape
    assert not seen.names & {"sort", "kthvalue", "topk", "quantile", "median"}
    assert seen.uploads == 0


@pytest.mark.parametrize("name", RANDOM)
def test_p_is_decided_per_sample(name):
    batch = pick(make_batch(3 if name in VOLUMES_ONLY else 2), [0] * 600)
    keys = gl.random.keys(600, 1)
    never, always, some = (make(name, p=p)(batch, keys)["image"] for p in (0, 1, 0.3))
    assert_close(never, T.center_crop(never.shape[2:])(batch["image"]), rtol=0, atol=0)
    changed, could = ((other != never).flatten(1).any(1) for other in (some, always))
    expected = 1 - 0.7**2 if name == "random_flip" else 0.3
    assert could.float().mean() > 0.7
    assert changed[could].float().mean() == pytest.approx(expected, abs=0.07)


@every_step
def test_prints_and_pickles(name):
    step = make(name)
    assert name.split()[0] + "(" in repr(step)
    for original in (step, T.compile(step, backend="eager")):
        copy = pickle.loads(pickle.dumps(original))
        assert repr(copy) == repr(original)
    assert_close(copy.uncompiled(make_batch(), KEYS), step(make_batch(), KEYS))
