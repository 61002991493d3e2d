"""Old import paths keep working, and the tables of `gpuload.compat` do what they say."""

import copy
import pickle
import pkgutil
import subprocess
import sys

import pytest

import gpuload as gl
from gpuload import compat
from gpuload import transforms as T
from tests.compat import recording

# In a new interpreter, so that the pickle is what imports gpuload.
FIRST_IMPORT = """
import pickle, sys
assert pickle.loads(b"cgpuload.loading.loader\\nLoader\\n.") is sys.modules["gpuload"].Loader
assert not {"gpuload.transforms", "gpuload.cli", "gpuload.sources.placements"} & set(sys.modules)
from gpuload.cli.main import main
assert main is sys.modules["gpuload.cli"].main
main(["--version"])
"""


@pytest.mark.parametrize("path", recording.results()["pickled names"])
def test_a_name_in_a_released_pickle_resolves(path):
    assert callable(pkgutil.resolve_name(path))


def test_public_names_import_from_their_old_modules():
    for path in recording.results()["public names"]:
        module, _, name = path.partition(":")
        public = gl
        if module.startswith("gpuload.transforms"):
            public = T.functional if ".functional." in module else T
        assert pkgutil.resolve_name(path) is getattr(public, name), path


def test_old_modules_replace_no_public_name():
    before = [getattr(module, name) for module in (gl, T) for name in module.__all__]
    for path in recording.results()["pickled names"]:
        pkgutil.resolve_name(path)
    assert [getattr(module, name) for module in (gl, T) for name in module.__all__] == before
    assert all(callable(getattr(T, name)) for name in T.__all__ if name != "functional")


def test_a_pickle_can_be_the_first_to_import_gpuload_and_the_old_script_runs():
    result = subprocess.run([sys.executable, "-c", FIRST_IMPORT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert gl.__version__ in result.stdout


def test_unknown_names_are_still_refused():
    with pytest.raises(ImportError):
        from gpuload.loading.loader import Nothing  # noqa: F401
    with pytest.raises(ImportError):
        import gpuload.loading.nothing  # noqa: F401


CLASSES = """
class Base: pass
class Derived(Base): pass
class Custom:
    def __setstate__(self, state): self.received = state
"""


def test_declared_changes_upgrade_old_states_and_leave_new_ones(tmp_path, monkeypatch):
    (tmp_path / "changed.py").write_text(CLASSES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(compat, "_WATCHED", {"changed"})
    monkeypatch.setattr(compat, "_OLD_MODULES", {"changed"})
    monkeypatch.setattr(compat, "_MOVED", {"changed:Old": "changed:Derived"})
    states = {
        "changed:Derived": lambda state: {"added": 0} | state,
        "changed:Base": {"share": "fraction"},
        "changed:Custom": {"share": "fraction"},
    }
    monkeypatch.setattr(compat, "_STATES", states)

    def load(name):
        """An instance of the class, with share=1."""
        return pickle.loads(b"cchanged\n%b\n)R(dVshare\nI1\nsb." % name)

    try:
        old = load(b"Old")
        assert type(old).__name__ == "Derived"
        assert vars(old) == {"fraction": 1, "added": 0}
        assert load(b"Custom").received == {"fraction": 1}
        old.share, old.added = "another meaning", 2
        assert vars(copy.copy(old)) == vars(old)
    finally:
        sys.modules.pop("changed", None)
