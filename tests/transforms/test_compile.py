"""The compile-once contract."""

import contextlib
import functools
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import gpuload as gl
from benchmarks.transforms import cells3d_recipe
from gpuload import transforms as T
from gpuload.transforms.compiling.common import lacks_compiler
from gpuload.transforms.functional import selection
from tests import interpreted
from tests.cuda_codegen import generate
from tests.steps import CHAINS, STEPS, WITH_FUNCTIONS, CountingBackend, make, make_batch, make_chain

KEYS = gl.random.keys(4, 0)


def recipe(degrees=180):
    return T.compose(
        T.percentile_normalize(1, 99),
        T.random_affine(degrees=degrees, scale=(0.9, 1.1)),
        T.random_flip(axes=(-2, -1)),
        T.random_crop((10, 12)),
        T.center_crop((8, 9)),
        T.random_gamma((1, 1.5), p=0.5),
        T.random_gain(),
        T.standardize(where="mask"),
        T.random_noise(std=(0.0, 0.1), p=0.5),
        masks=["mask"],
    )


@pytest.mark.inductor
def test_inductor_matches_eager_with_one_graph(real_device):
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    for size, degrees in [(4, 180), (1, 180), (3, 20), (33, 180)]:
        batch, keys = make_batch(3, size, torch.uint16, real_device), gl.random.keys(size, size)
        assert_close(
            T.compile(recipe(degrees))(batch, keys), recipe(degrees)(batch, keys), atol=2e-4, rtol=0
        )
    assert graphs["unique_graphs"] == before + 1


@pytest.mark.parametrize("name", CHAINS)
def test_one_graph_serves_all_keys_numbers_and_batch_sizes(name):
    backend = CountingBackend()
    for size, renumbered in [(4, False), (4, True), (3, False), (1, False), (9, True)]:
        step, batch = make_chain(name, renumbered), make_batch(size=size)
        keys = gl.random.keys(size, size)
        expected = step(batch, keys)
        assert expected["image"].std() > 0
        assert_close(T.compile(step, backend=backend)(batch, keys), expected)
    assert len(backend.graphs) == 1


@pytest.mark.exhaustive
@pytest.mark.inductor
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("through_dynamo", [False, True])
def test_inductor_matches_eager_for_every_step(half, through_dynamo, real_device, monkeypatch):
    """Each step is a view of the same input, so that an error in one cannot hide in the next."""
    monkeypatch.setattr(selection, "by_partition", selection.by_histogram)  # the GPU's fallback
    names = [name for name in STEPS if name not in WITH_FUNCTIONS][half::2]
    names += ["apply"] * through_dynamo
    every = T.views(**{name.replace(" ", "_"): make(name) for name in names})
    batch = make_batch(dtype=torch.float32 if half else torch.uint8, device=real_device)
    actual, expected = T.compile(every)(batch, KEYS), every(batch, KEYS)
    assert actual.keys() == expected.keys()
    for name in expected:
        wrong = (actual[name].float() - expected[name].float()).abs() > 0.01
        assert wrong.float().mean() < 0.002, name  # a tie may round either way


def readme_recipe():
    return T.compose(
        T.percentile_normalize(1, 99),
        T.random_affine(degrees=180, scale=(0.9, 1.1)),
        T.random_flip(axes=(-2, -1)),
        T.center_crop((8, 96, 96)),
        T.random_noise(std=(0.0, 0.1), p=0.5),
    )


EXAMPLES = {
    cells3d_recipe: torch.empty(8, 2, 15, 256, 256, dtype=torch.float32, device="meta"),
    readme_recipe: torch.empty(8, 2, 8, 128, 128, dtype=torch.uint16, device="meta"),
}


@functools.cache
def cuda_code(make_recipe):
    return generate(make_recipe(), {"image": EXAMPLES[make_recipe]})


@pytest.mark.inductor
@pytest.mark.parametrize("make_recipe", EXAMPLES)
def test_cuda_code_is_a_few_launches_and_little_memory(make_recipe, tmp_path):
    image = EXAMPLES[make_recipe]
    code = cuda_code(make_recipe)
    output = make_recipe()(image).nbytes
    print(
        f"{image.dtype}: {code.launches} launches, {code.allocated / output:.1f} times the output"
    )
    assert code.external == ["bracket_select"]
    assert "sort" not in code.source
    assert 3 < code.launches <= 12
    assert output <= code.allocated <= 1.5 * output
    # It indexes with 32 bits, so a batch of 2**31 values must get other code.
    assert all(map(code.program.accepts, [2, 3, 8, 500]))
    assert not code.program.accepts(2**31 // image[0].numel() + 1)
    assert [cubin[:4] for cubin in code.cubins(tmp_path)] == [b"\x7fELF"] * code.calls.count(
        ".run("
    )


@pytest.mark.inductor
def test_cuda_code_gives_the_eager_result_in_tritons_interpreter(interpreter, tmp_path):
    step, keys = readme_recipe(), KEYS[:2]
    image = torch.randint(999, (2, 2, 8, 128, 128)).to(torch.uint16)
    program = cuda_code(readme_recipe).program  # made for another batch size
    arrays = [tensor.numpy() for tensor in (keys, step.numbers, image)]
    result = interpreter(interpreted.run_cuda_program, program, tmp_path, *arrays)
    assert_close(torch.from_numpy(result), step(image, keys), atol=2e-4, rtol=0)


@pytest.mark.inductor
def test_plain_torch_compile_matches_eager(real_device):
    batch = make_batch(2, device=real_device)
    step = T.compose(
        T.percentile_normalize(), T.random_affine(180), T.random_noise(p=0.5), masks="mask"
    )
    compiled = torch.compile(step, fullgraph=True)
    assert_close(compiled(batch, KEYS), step(batch, KEYS), atol=2e-4, rtol=0)


def test_a_compiled_transform_joins_its_callers_graph():
    backend, batch = CountingBackend(), make_batch()
    inner = T.compile(T.random_gain((1, 2)))
    outer = torch.compile(lambda b, keys: inner(b, keys)["image"], fullgraph=True, backend=backend)
    assert_close(outer(batch, KEYS), inner.uncompiled(batch, KEYS)["image"])
    assert len(backend.graphs) == 1


def test_torchs_switch_for_compiling_is_obeyed(capsys):
    with torch.compiler.set_stance("force_eager"):
        assert (T.compile(T.random_gain(3))(torch.ones(2, 1, 3, 11)) == 3).all()
    assert "compiling" not in capsys.readouterr().err


def test_plain_torch_compile_needs_no_keys_and_reuses_its_graph():
    backend, batch = CountingBackend(), make_batch()
    steps = [T.compose(T.random_gain((1, high)), T.random_flip(on="image")) for high in (9, 9, 70)]
    results = [torch.compile(step, fullgraph=True, backend=backend)(batch) for step in steps]
    assert not torch.equal(results[0]["image"], results[1]["image"])
    assert len(backend.graphs) == 1


def test_the_callers_modes_and_other_entries_compile_nothing():
    backend = CountingBackend()
    step = T.compose(T.random_flip(), T.random_noise(), masks="mask")
    compiled, expected = T.compile(step, backend=backend), step(make_batch(), KEYS)
    modes = [contextlib.nullcontext(), torch.no_grad(), torch.inference_mode()]
    for i, mode in enumerate([*modes, torch.autocast("cpu"), torch.autocast("cpu", torch.float16)]):
        with mode:
            batch = make_batch() | {"name": [f"well {i}"] * 4, "step": i}
            if i % 2:
                batch["image"] = batch["image"].contiguous(memory_format=torch.channels_last_3d)
            result = compiled(batch, KEYS)
        assert (result.pop("name"), result.pop("step")) == (batch["name"], i)
        assert_close(result, expected)
    assert len(backend.graphs) == 1


def test_gradients_are_never_dropped():
    image = torch.ones(2, 1, 4, 4, requires_grad=True)
    T.compile(T.compose(T.random_flip(), T.random_gain(3)), backend="eager")(image).sum().backward()
    assert (image.grad == 3).all()


def test_entries_that_are_one_tensor_compile_nothing_more():
    backend, image = CountingBackend(), make_batch()["image"]
    compiled = T.compile(T.compose(T.random_gain(2), images=["a", "b"]), backend=backend)
    for other in (image, image + 1):
        assert_close(compiled({"a": image, "b": other})["b"], other * 2)
    assert len(backend.graphs) == 1


@pytest.fixture
def limit_of_two_graphs():
    with torch._dynamo.config.patch(recompile_limit=2):
        yield


@pytest.mark.parametrize(
    "compile", [T.compile, lambda f, **o: torch.compile(f, fullgraph=True, **o)]
)
def test_many_pipelines_never_reach_dynamos_limit(compile, limit_of_two_graphs):
    image = make_batch(2)["image"]
    for size in (2, 3, 4):
        assert compile(T.center_crop(size), backend="eager")(image).shape[2:] == (size, size)


def test_many_image_sizes_never_reach_dynamos_limit(limit_of_two_graphs):
    compiled = T.compile(T.center_crop(2), backend="eager")
    assert all(compiled(torch.ones(2, 1, n, n)).shape == (2, 1, 2, 2) for n in (3, 4, 5))


def test_user_functions_compile_alone_and_as_steps():
    def jitter(batch, keys):
        noise = gl.random.normal(gl.random.fold(keys, 3), batch["image"].shape[1:])
        return {"image": batch["image"] + noise, "noise": noise}

    for step in (jitter, T.compose(T.apply(torch.nn.Softplus()), jitter)):
        for size in (1, 4):
            batch = make_batch(size=size)
            assert_close(
                T.compile(step, backend="eager")(batch, KEYS[:size]), step(batch, KEYS[:size])
            )


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Triton brings its own")
def test_cuda_lacks_a_compiler_where_triton_would_find_none(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert lacks_compiler(RuntimeError(), torch.device("cuda"))
    assert not lacks_compiler(RuntimeError(), torch.device("cpu"))
    monkeypatch.setenv("CC", "cc")
    assert not lacks_compiler(RuntimeError(), torch.device("cuda"))


def test_without_a_compiler_it_warns_once_and_runs_eagerly(tmp_path):
    program = """
import torch, warnings, gpuload as gl
from gpuload import transforms as T
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for step, value in [(T.random_gain(3), 3), (T.random_gain(2), 2), (T.random_flip(), 1)]:
        assert (T.compile(step)(torch.ones(2, 1, 4, 4)) == value).all()
print([str(w.message) for w in caught if w.category is gl.FallbackWarning])
"""
    environment = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("run eagerly") == 1
