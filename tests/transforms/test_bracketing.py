"""The GPU's percentile kernels against NumPy: in Triton's interpreter, and on hardware."""

import importlib.metadata
import subprocess
import sys

import numpy as np
import pytest
import torch

import gpuload as gl
from gpuload import transforms as T
from gpuload.transforms.functional import bracketing, selection
from tests import interpreted

pytest.importorskip("triton")
KERNELS = "gpuload.transforms.functional.bracket_kernels"


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    """Calls a function of `interpreted.py`, with the kernels interpreted or on the GPU."""
    if request.param == "cuda":
        return lambda function, *args, **options: function(*args, device="cuda", **options)
    if importlib.metadata.version("triton").startswith("3.6."):
        pytest.skip("Triton 3.6 cannot interpret a loop with a variable bound under NumPy 2.4")
    return request.getfixturevalue("interpreter")


def assert_exact(run, rows, q, counted=None, **constants):
    pairs, counts = run(interpreted.select, rows, q, counted, **constants)
    assert pairs.shape == (*rows.shape[:2], len(q), 2)
    for at in np.ndindex(counts.shape):
        row = (rows[at] if counted is None else rows[at][counted[at]]).astype("f4")
        row = np.sort(row[~np.isnan(row)])
        assert counts[at] == len(row)
        if len(row):
            ranks = (np.array(q) / 100 * (len(row) - 1)).astype(int)
            neighbours = np.minimum(ranks[:, None] + [0, 1], len(row) - 1)
            np.testing.assert_array_equal(pairs[at], row[neighbours])


def row_of(kind, length):
    rng = np.random.default_rng(0)
    noise, chance = rng.normal(size=length), rng.random(length)
    rows = {
        "noise": noise,
        "ties": rng.poisson(30, length),
        "constant": np.full(length, 7),
        "half zero": noise.clip(0),
        "ramp": np.arange(length),
        "NaN": np.where(chance < 0.3, np.nan, noise),
        "only NaN": np.full(length, np.nan),
        "infinities": np.where(chance < 0.05, np.copysign(np.inf, noise), noise),
    }
    return rows[kind].astype("f4")[None, None]


@pytest.mark.parametrize(
    "kind", ["noise", "ties", "constant", "half zero", "ramp", "NaN", "only NaN", "infinities"]
)
def test_awkward_values(run, kind):
    assert_exact(run, row_of(kind, 9001), [1, 100])


@pytest.mark.parametrize("length", [1, 2, 4096, 4097])
def test_short_rows_and_whole_tiles(run, length):
    assert_exact(run, row_of("ties", length), [0, 50])


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_integers(run, dtype):
    limits = np.iinfo(dtype)
    rows = np.random.default_rng(0).integers(limits.min, limits.max, (1, 1, 5000), dtype, True)
    assert_exact(run, rows, [0.5, 99])


def test_zeros_keep_their_signs_as_in_the_histograms(run):
    rows, q = np.array([[[0.0, -0.0, -0.0, 0.0, 0.0]]], "f4"), [0, 25, 100]
    expected, _ = selection.by_histogram(torch.from_numpy(rows), torch.tensor(q).double(), None)
    pairs, _ = run(interpreted.select, rows, q)
    assert np.signbit(pairs).ravel().tolist() == [True, True, True, False, False, False]
    assert pairs.tobytes() == expected.numpy().tobytes()


def test_each_row_has_its_own_mask(run):
    rng = np.random.default_rng(0)
    rows = rng.poisson(50, (2, 2, 5000)).astype("f4")
    rows[0, 0, ::3] = np.nan
    counted = rng.random(rows.shape) < np.array([[0.5, 0.002], [0, 1]])[..., None]
    assert_exact(run, rows, [30], counted)


def test_a_missed_bracket(run):
    """A negative margin puts the bracket's low end above the median, and its high end below."""
    assert_exact(run, row_of("ramp", 9001), [50], MARGIN_SIGMAS=-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sample_that_misleads(run, sign):
    """Just the values that the kernel samples are shifted, so the bracket lies to one side."""
    rows = np.arange(2 * 4096, dtype="f4")[None, None]
    part = np.arange(4096)
    sampled = 2 * part + ((part * 2654435761 >> 7) & 0xFFFF) // 32768
    rows[0, 0, sampled] += sign * 10_000
    assert_exact(run, rows, [50 - sign * 25])


def test_an_overfull_bracket(run):
    """So wide a margin puts the whole row inside, and there is room for an eighth."""
    assert_exact(run, row_of("ramp", 9001), [50], MARGIN_SIGMAS=1000)


def test_more_percentiles_than_one_launch_takes(run):
    assert_exact(run, row_of("ties", 20), list(range(0, 101, 12)))


def test_a_rank_that_float32_cannot_hold(run):
    """Neighbouring ranks have different values. Larger tiles only make the interpreter faster."""
    length = 2**24 + 4100
    rows = np.zeros((1, 1, length), "u2")
    rows[0, 0, np.random.default_rng(0).choice(length, 9000, replace=False)] = np.arange(1, 9001)
    q = 100 * (2**24 + 1.5) / (length - 1)
    pairs, counts = run(interpreted.select, rows, [q], SPLIT_TILE=16384)
    assert counts.item() == length
    assert pairs.ravel().tolist() == [9000 - 4098, 9000 - 4097]


def test_no_rows(run):
    pairs, counts = run(interpreted.select, np.zeros((0, 2, 5), "f4"), [50])
    assert (pairs.shape, counts.shape) == ((0, 2, 1, 2), (0, 2))


def test_the_step_under_a_mask_that_may_be_empty(run):
    image = np.random.default_rng(0).poisson(50, (2, 1, 1, 101)).astype("f4")
    mask = np.stack([image[0] > 45, image[1] < 0])
    # 57 / 100 and 57 * 0.01 differ, and times 100 they lie on either side of a rank.
    step = T.percentile_normalize(5, 57, where="mask")
    result = run(interpreted.normalize, step, {"image": image, "mask": mask})
    for sample, counted in enumerate([image[0][mask[0]], image[1]]):
        low, high = np.percentile(counted, [5, 57])
        np.testing.assert_allclose(result[sample], (image[sample] - low) / (high - low), atol=1e-6)


def test_compiled_graphs_call_the_operator_at_any_batch_size(run):
    rng = np.random.default_rng(0)
    batches = [{"image": rng.integers(240, 249, (size, 1, 5, 7), "u1")} for size in (2, 3)]
    ours, plain, graphs = run(interpreted.normalize_compiled, batches)
    assert graphs == 2
    for batch, *results in zip(batches, ours, plain, strict=True):
        low, high = np.percentile(batch["image"], [5, 90], axis=(2, 3), keepdims=True)
        for result in results:
            np.testing.assert_allclose(result, (batch["image"] - low) / (high - low), atol=1e-6)


def test_it_is_a_valid_operator(run):
    assert set(run(interpreted.check_operator).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["noise", "ties", "half zero", "NaN"])
def test_on_a_gpu_long_rows_give_the_bits_of_the_histograms(kind):
    rows = torch.from_numpy(row_of(kind, 6 * 1_000_003)).view(3, 2, -1).cuda()
    q = torch.tensor([0, 1, 57, 99.9], dtype=torch.float64, device="cuda")
    expected = selection.by_histogram(rows, q, None)
    torch.testing.assert_close(bracketing.by_bracket(rows, q, None), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("capability", "dtype", "masked"), [(80, torch.float32, True), (90, torch.uint16, False)]
)
def test_kernels_compile_for_real_gpus(capability, dtype, masked, monkeypatch):
    """With the arguments that `select` launches them with."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from gpuload.transforms.functional import bracket_kernels

    cubins = []

    def compile_only(kernel, *args, grid, warmup, num_warps, **constants):
        types = dict(zip(kernel.arg_names, map(mangle_type, args), strict=False))
        types |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(
            kernel, {n: types[n] for n in kernel.arg_names}, constants
        )
        target, options = GPUTarget("cuda", capability, 32), {"num_warps": num_warps}
        cubins.append(triton.compile(source, target, options).asm["cubin"])

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    rows = torch.zeros(2, 2, 5000, dtype=dtype)
    counted = torch.ones(rows.shape, dtype=torch.bool) if masked else None
    bracket_kernels.select(rows, torch.tensor([0.01, 0.99], dtype=torch.float64), counted)
    assert [cubin[:4] for cubin in cubins] == [b"\x7fELF"] * 3


def test_without_triton_it_warns_once_and_uses_histograms(monkeypatch, real_device):
    monkeypatch.setitem(sys.modules, KERNELS, None)  # importing it then fails
    monkeypatch.setattr(bracketing, "_devices_without_triton", set())

    def run_here(function, *args):
        return function(*args, device=real_device)

    with pytest.warns(gl.FallbackWarning, match="come from histograms"):
        assert_exact(run_here, row_of("NaN", 999), [1, 99])
    assert_exact(run_here, row_of("ties", 999), [50])  # a second warning would be an error


def test_importing_the_transforms_imports_no_compiler():
    program = "import sys, gpuload.transforms; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"triton", "torch._dynamo", "torch._inductor"} & set(modules)
