"""Compiled code on disk: a new process reuses it, and never when it is stale or damaged."""

import ast
import dataclasses
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import clear_caches
from torch.testing import assert_close

import gpuload as gl
from gpuload import transforms as T
from gpuload.transforms.compiling import caches, direct, dynamo
from gpuload.transforms.compiling.common import Input
from gpuload.transforms.compiling.direct import fingerprint, graph, store
from gpuload.transforms.compiling.direct.store import Program
from gpuload.transforms.functional import selection
from gpuload.transforms.running import transform
from gpuload.transforms.running.factory import single
from gpuload.transforms.steps.step import Step
from tests.steps import STEPS, WITH_FUNCTIONS, make

pytestmark = pytest.mark.skipif(not graph.is_available(), reason="only the direct way saves code")
CPU = torch.device("cpu")
IMAGE = torch.arange(3 * 35.0).view(3, 1, 5, 7)
INPUT = Input("image", True, (1, 5, 7), torch.float32, CPU)
NOTICE = "gpuload: compiling a transform"


def crop_and_check(image=IMAGE):
    """With no graph in memory, as in a new process."""
    graph._shared_graph.cache_clear()
    assert_close(T.compile(T.center_crop(3))(image), image[..., 1:4, 2:5].float())


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    gl.Loader(IMAGE, 1, T.random_flip()).peek()  # what a loader imports must not change the key
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
        crop_and_check()
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def saved(filled_cache, cache):
    """The file of `crop_and_check`'s program, in a cache of the test's own."""
    shutil.copytree(filled_cache, cache)
    (path,) = cache.rglob("*.program")
    return path


@pytest.mark.inductor
def test_a_new_process_neither_traces_nor_builds(saved):
    program = f"""
import sys, torch
from gpuload import transforms as T
torch.set_num_threads({torch.get_num_threads()})
print(T.compile(T.center_crop(3))(torch.arange(9 * 35.0).view(9, 1, 5, 7))[8, 0, 0].tolist())
assert "torch._inductor.lowering" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("[289.0, 290.0, 291.0]\n", 0), done.stderr
    assert NOTICE not in done.stderr


@pytest.mark.inductor
def test_a_saved_program_serves_any_mode_and_layout(saved, capsys):
    crop_and_check(IMAGE.transpose(2, 3).contiguous().transpose(2, 3))
    crop_and_check(IMAGE[1:])
    with torch.inference_mode(), torch.autocast("cpu"):
        assert not T.compile(T.center_crop(3))(IMAGE.clone()).is_inference()
    compiled = T.compile(T.center_crop(3))
    assert_close(compiled(IMAGE), pickle.loads(pickle.dumps(compiled))(IMAGE))
    assert NOTICE not in capsys.readouterr().err


@pytest.mark.inductor
@pytest.mark.parametrize("damage", ["truncated", "unloadable"])
def test_a_bad_program_is_compiled_again_with_one_notice_and_replaced(damage, saved, capsys):
    if damage == "truncated":
        saved.write_bytes(saved.read_bytes()[:-9000])
    else:  # the file is intact, but its library does not fit this system
        key = saved.name.partition("-")[0]
        store.save(key, store.find(key, 3)._replace(libraries=[b"not a library"]))
    crop_and_check()
    for size in (1, 2):
        assert_close(T.compile(T.center_crop(3))(IMAGE[:size]), IMAGE[:size, :, 1:4, 2:5])
    assert capsys.readouterr().err.count(NOTICE) == 1
    crop_and_check()
    assert NOTICE not in capsys.readouterr().err


def test_the_store_gives_only_intact_programs_that_accept_the_size(cache):
    small, large = (Program("", {}, [b"code"], [], [], f"L['t0'] {c} 9") for c in ("<=", ">"))
    store.save("key", small)
    assert (store.find("key", 9), store.find("key", 10)) == (small, None)
    (path,) = cache.rglob("*.program")
    store.save("key", large)
    assert (store.find("key", 9), store.find("key", 10)) == (small, large)

    intact = path.read_bytes()
    path.with_name(path.name.replace("key", "other")).write_bytes(intact)
    assert store.find("other", 9) is None
    for damaged in (b"", intact[:-1], intact.replace(b"code", b"cod3")):
        path.write_bytes(damaged)
        assert store.find("key", 9) is None


def test_a_folder_that_others_can_write_to_is_not_used(cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache.with_name("home")))
    program = Program("", {}, [], [], [], "True")
    store.save("key", program)
    next(cache.iterdir()).chmod(0o777)
    assert store.find("key", 2) is None
    store.save("key", program)
    assert store.find("key", 2) == program
    assert len(list(cache.with_name("home").rglob("*.program"))) == 1


@pytest.mark.parametrize("variable", ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"])
def test_a_compiler_s_cache_that_others_can_write_to_is_left(cache, monkeypatch, variable):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home := cache.with_name("home")))
    cache = cache.with_name("shared")
    monkeypatch.setenv(variable, str(cache))
    cache.mkdir(0o755)
    caches.leave_shared_caches()
    assert os.environ[variable] == str(cache)
    cache.chmod(0o777)
    with pytest.warns(gl.FallbackWarning, match=f"other users can write.*{variable}"):
        caches.leave_shared_caches()
    assert os.environ[variable].startswith(str(home))


def key(step=None, described=INPUT):
    return fingerprint.key(step or T.random_gain(), [described], CPU)


def test_the_key_follows_structure_and_inputs_but_not_numbers():
    names = [name for name in STEPS if name not in WITH_FUNCTIONS]
    structures = [fingerprint.describe(make(name).structure) for name in names]
    assert len(set(structures)) == len(names)
    assert structures == [fingerprint.describe(make(name, True).structure) for name in names]
    changes = {"name": "other", "per_sample": False, "shape": (1, 7, 5), "dtype": torch.uint8}
    keys = [key(described=INPUT._replace(**{field: to})) for field, to in changes.items()]
    keys += [key(), key(T.random_gain(per_channel=True)), key(T.random_offset())]
    assert len(set(keys)) == len(keys)
    assert key(T.random_gain((5, 6), p=0.5)) == key()


CHANGES = {
    "function": lambda patch: patch.setattr(selection, "by_partition", selection.by_histogram),
    "method": lambda patch: patch.setattr(transform.Transform, "run", lambda *_: None),
    "constant": lambda patch: patch.setattr(gl.random, "_FOLD", 1),
    "torch": lambda patch: patch.setattr(torch, "__version__", "9.0.0"),
    "kornia": lambda patch: patch.setattr("importlib.metadata.version", lambda name: "9.0.0"),
    "processor": lambda patch: patch.setattr("platform.machine", lambda: "another"),
    "threads": lambda patch: patch.setattr(torch, "get_num_threads", lambda: 999),
    "default dtype": lambda patch: patch.setattr(torch, "get_default_dtype", lambda: torch.float64),
    "variable": lambda patch: patch.setenv("ATEN_CPU_CAPABILITY", "default"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_key_changes_with_what_decides_the_code(change):
    def fresh_key():
        fingerprint._versions.cache_clear()
        fingerprint._processor.cache_clear()
        return key()

    before = fresh_key()
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[change](patch)
        changed = fresh_key()
    assert fresh_key() == before != changed


def test_the_key_ignores_what_dynamo_has_compiled():
    before = key()
    assert_close(T.compile(lambda image, keys: -image, backend="eager")(IMAGE), -IMAGE)
    assert key() == before


def test_the_key_changes_with_inductors_settings():
    before = key()
    with config.patch({"cpp.simdlen": 1}):
        assert key() != before
    assert key() == before


@pytest.mark.parametrize(
    "file", ["random.py", "common/inductor.py", "transforms/functional/resampling.py"]
)
def test_the_key_changes_with_the_source_files(file, tmp_path, monkeypatch):
    package, before = Path(gl.__file__).parent, key()
    copy = shutil.copytree(package, tmp_path / "gpuload")
    own_file = copy / Path(fingerprint.__file__).relative_to(package)
    monkeypatch.setattr(fingerprint, "__file__", str(own_file))
    assert key() == before
    (copy / file).write_text((copy / file).read_text() + "\n# edited\n")
    assert key() != before


def test_steps_import_nothing_of_ours_that_the_key_misses():
    package = Path(gl.__file__).parent
    files = [*package.glob("transforms/**/*.py"), package / "random.py"]
    files += [package / "common/inductor.py", package / "common/dtypes.py"]
    imported = {
        f"{node.module}.{alias.name}."
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gpuload")
        for alias in node.names
    }
    outside_graphs = ["gpuload.common.options", "gpuload.common.padding"]
    outside_graphs += ["gpuload.runtime.cores", "gpuload.errors", "gpuload.runtime.private"]
    outside_graphs += ["gpuload.runtime.interrupts"]
    allowed = tuple(f"{name}." for name in (*fingerprint.TRACED_MODULES, *outside_graphs))
    assert not {name for name in imported if not name.startswith(allowed)}
    for traced in fingerprint.TRACED_MODULES:
        assert any(name.startswith(f"{traced}.") for name in imported)


@dataclasses.dataclass(frozen=True)
class UsersStep(Step):
    pass


@pytest.mark.parametrize(
    "step",
    [
        lambda batch, keys: batch,
        T.apply(torch.tanh),
        T.compose(T.random_flip(), T.views(a=lambda batch, keys: batch)),
        single(UsersStep(name="theirs"), {}, "theirs"),
        make("warp"),
        make("solarize"),
    ],
)
def test_a_users_code_is_left_to_dynamo(step):
    assert direct.graph_for(step, (INPUT,), CPU) is None


@pytest.mark.inductor
def test_if_inductors_private_parts_change_dynamo_takes_over(monkeypatch):
    monkeypatch.delattr("gpuload.transforms.compiling.direct.generating.GraphLowering")
    graph_for = dynamo.graph_for  # with the eager backend, no C++ has to be built
    monkeypatch.setattr(dynamo, "graph_for", lambda *given: graph_for(*given[:2], "eager"))
    with pytest.warns(gl.FallbackWarning, match="goes through torch.compile"):
        assert_close(T.compile(T.center_crop(1))(IMAGE), IMAGE[..., 2:3, 3:4])
    assert_close(T.compile(T.center_crop(1))(IMAGE), IMAGE[..., 2:3, 3:4])  # no second warning


@pytest.mark.inductor
def test_damage_to_inductors_own_cache_compiles_again(cache, monkeypatch, capsys):
    def check():
        assert_close(T.compile(lambda image, keys: image * 2)(IMAGE), IMAGE * 2)

    clear_caches()
    check()
    assert capsys.readouterr().err.count(NOTICE) == 1
    # In a copy, since this process has the original libraries loaded.
    copy = shutil.copytree(cache, cache.with_name("copy"))
    for library in copy.rglob("*.main.so"):
        library.write_bytes(os.urandom(100))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(copy))
    clear_caches()
    for name in [name for name in sys.modules if re.fullmatch(r"c\w{51}\.kernel", name)]:
        monkeypatch.delitem(sys.modules, name)  # torch 2.11 would find the library there
    with pytest.warns(gl.FallbackWarning, match="is corrupted"):
        check()


@pytest.mark.gpu
@pytest.mark.inductor
def test_on_a_gpu_a_saved_program_is_reused_for_misaligned_batches(cache, capsys):
    image = IMAGE.cuda()
    crop_and_check(image)
    crop_and_check(image[1:])  # it starts 140 bytes into the allocation
    assert capsys.readouterr().err.count(NOTICE) == 1
