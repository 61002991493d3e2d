"""The compile-once contract."""

import contextlib
import functools
import os
import subprocess
import sys
import sysconfig

import pytest
import torch
from torch.testing import assert_close

import gpuload as gl
from benchmarks.transforms import cells3d_recipe
from gpuload import transforms as T
from gpuload.transforms.compiling.common import missing_tool
from tests import interpreted
from tests.cuda_codegen import generate
from tests.steps import CHAINS, CountingBackend, make_batch, make_chain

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


@pytest.mark.parametrize(
    ("channels", "ndim", "backend"),
    [(2, 3, "eager"), (3, 2, "eager"), pytest.param(4, 2, "inductor", marks=pytest.mark.inductor)],
)
def test_uint8_channels_that_are_gathered_together_keep_their_values(channels, ndim, backend):
    """Compiled code packs them into an int32, whose sign is the top bit of the fourth."""
    shape = (4, channels, *(5, 11, 14)[-ndim:])
    image = torch.randint(256, shape, dtype=torch.uint8, generator=torch.manual_seed(0))
    step = T.random_affine(degrees=180, scale=(0.9, 1.1))
    compiled = T.compile(step, backend=backend)
    assert_close(compiled(image, KEYS), step(image.float(), KEYS), atol=2e-3, rtol=0)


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
    assert "Install gcc" in missing_tool(RuntimeError(), torch.device("cuda"))
    assert missing_tool(RuntimeError(), torch.device("cpu")) is None
    monkeypatch.setenv("CC", "cc")
    assert missing_tool(RuntimeError(), torch.device("cuda")) is None


@pytest.fixture
def real_headers(tmp_path, monkeypatch):
    """Leaves Python with an empty folder of headers, and gives the real one."""
    paths = sysconfig.get_paths()
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths | {"include": str(tmp_path)})
    for variable in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)
    return paths["include"]


def test_tritons_failure_without_python_headers_names_the_package(
    real_headers, tmp_path, monkeypatch
):
    """Triton builds C code like this before its first kernel. That needs no GPU."""
    build = pytest.importorskip("triton.runtime.build")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with pytest.raises(subprocess.CalledProcessError) as failure:
        build.compile_module_from_src("#include <Python.h>", "driver")
    assert "python3-dev" in missing_tool(failure.value, torch.device("cuda"))


def test_headers_that_the_compiler_finds_elsewhere_are_not_missing(real_headers, monkeypatch):
    monkeypatch.setenv("CPATH", f"/no/such/folder{os.pathsep}{real_headers}")
    assert missing_tool(RuntimeError(), torch.device("cpu")) is None


def test_missing_headers_do_not_hide_the_error_of_another_backend(real_headers):
    def backend(graph, inputs):
        raise RuntimeError("a broken backend")

    with pytest.raises(Exception, match="a broken backend"):
        T.compile(T.random_gain(3), backend=backend)(torch.ones(2, 1, 4, 4))


NO_COMPILER = "os.environ['CXX'] = 'no-such-compiler'"
NO_HEADERS = """
paths = sysconfig.get_paths() | {"include": os.environ["TORCHINDUCTOR_CACHE_DIR"]}
sysconfig.get_paths = lambda *_, **__: paths
"""


@pytest.mark.parametrize(
    ("machine", "first", "remedy"),
    [
        pytest.param(NO_COMPILER, "T.random_gain(3)", "Install g++", id="compiler"),
        pytest.param(
            NO_HEADERS, "T.random_gain(3)", "python3-dev", id="headers", marks=pytest.mark.inductor
        ),
        pytest.param(
            NO_HEADERS,
            "lambda image, keys: 3 * image",
            "python3-dev",
            id="headers, through torch.compile",
            marks=[pytest.mark.inductor, pytest.mark.exhaustive],
        ),
    ],
)
def test_without_a_tool_it_warns_once_and_runs_eagerly(machine, first, remedy, tmp_path):
    program = f"""
import os, sysconfig, warnings
{machine}
import torch, gpuload as gl
from gpuload import transforms as T
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for step, value in [({first}, 3), (T.random_gain(2), 2), (T.random_flip(), 1)]:
        assert (T.compile(step)(torch.ones(2, 1, 4, 4)) == value).all()
print(*[w.message for w in caught if w.category is gl.FallbackWarning], sep="\\n")
"""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (warning,) = done.stdout.splitlines()
    assert "run eagerly" in warning
    assert remedy in warning
