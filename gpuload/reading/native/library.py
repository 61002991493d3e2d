"""Compile the C core at its first use, keep it in the user's cache folder, and load it.

So installing gpuload needs no compiler. Without the core, Python decodes whole chunks.
"""

import ctypes
import functools
import hashlib
import importlib
import os
import platform
import shlex
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from gpuload.errors import FallbackWarning
from gpuload.reading.declarations import Declarations
from gpuload.runtime.fork import after_fork
from gpuload.runtime.private import private_folder

SOURCE = Declarations(
    "gpuload.reading.native",
    "source",
    (
        "common.c",
        "pool.c",
        "files.c",
        "schedule.c",
        "decode.c",
        "libtiff.c",
        "copy.c",
        "execute.c",
        "resample.c",
    ),
)
# Nothing here depends on the processor's model, since a cluster's nodes share one home folder.
FLAGS = ("-O3", "-std=gnu11", "-shared", "-fPIC", "-pthread")
_TASKS = ("stamp_file", "fetch_part", "fill_schedule", "run_wave", "run_fill", "resample_plane")
_DIGEST_BYTES = 32


class NativeLibrary(NamedTuple):
    library: ctypes.CDLL
    tasks: dict[str, int]  # the address of each function that a job can run
    codecs: np.ndarray  # a `struct Codecs`


_loaded: list[NativeLibrary | None] = []
_loading = threading.Lock()


def load() -> NativeLibrary | None:
    """The C core, or None. If it cannot be had, the first call warns."""
    if not _loaded:
        with _loading:
            if not _loaded:
                _loaded.append(None if os.environ.get("GPULOAD_CORE") == "0" else _attempt())
    return _loaded[0]


def _attempt() -> NativeLibrary | None:
    try:
        codecs, library = _codecs(), _library()
    except (OSError, ImportError) as error:
        warnings.warn(
            "gpuload's C core cannot be used, so reading decodes whole chunks on the host, which "
            f"is slower: {error}. It needs Linux and a C compiler (set CC to choose one). "
            "GPULOAD_CORE=0 turns it off without this warning",
            FallbackWarning,
            stacklevel=1,
        )
        return None
    library.advance.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    library.advance.restype = ctypes.c_bool
    library.finish.argtypes, library.finish.restype = (ctypes.c_void_p,), None
    library.decode_tile.argtypes = (ctypes.c_void_p,)
    tasks = {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _TASKS}
    return NativeLibrary(library, tasks, codecs)


def _codecs() -> np.ndarray:
    """The decoders that Python's path uses too. Their extension modules export them."""
    from google_crc32c import _crc32c
    from numcodecs import blosc, zstd

    return _functions("Codecs", [zstd, blosc, _crc32c])


@functools.cache
def from_imagecodecs(struct: str) -> np.ndarray | None:
    """A "Libtiff" or "Libdeflate". None if imagecodecs is not installed, or was built without."""
    module = {"Libtiff": "imagecodecs._tiff", "Libdeflate": "imagecodecs._deflate"}[struct]
    try:
        return _functions(struct, [importlib.import_module(module)])
    except (OSError, ImportError):
        return None


def _functions(struct: str, modules: list[ModuleType]) -> np.ndarray:
    """A struct of functions, from these extension modules and the libraries that they link."""
    libraries = [ctypes.CDLL(each.__file__) for each in modules]

    def address(name: str) -> int:
        for library in libraries:
            if hasattr(library, name):
                return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
        raise OSError(f"no installed library exports {name}")

    return np.array([address(name) for name in SOURCE.fields(struct)], np.int64)


def _library() -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS]
    identity = repr((SOURCE.text, command, platform.machine(), platform.libc_ver()))
    name = f"core-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    try:
        with private_folder() as folder:
            return _load_from(folder / name, command)
    except OSError:  # in a container, the home folder may be read-only
        with private_folder(tempfile.gettempdir()) as folder:
            return _load_from(folder / name, command)


def _load_from(path: Path, command: list[str]) -> ctypes.CDLL:
    """The file ends with a digest of the rest, since loading a damaged library may crash."""
    content = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            built = Path(scratch) / path.name
            done = subprocess.run(
                [*command, "-xc", "-", "-o", built],
                input=SOURCE.text,
                capture_output=True,
                text=True,
                env=os.environ | {"TMPDIR": scratch},  # the compiler's own files are code too
            )
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise OSError(f"{command[0]} failed: {errors[0] if errors else done.stderr[:200]}")
            content = built.read_bytes()
            built.write_bytes(content + hashlib.sha256(content).digest())
            built.replace(path)  # in one step, since ranks may all build it at once
    return ctypes.CDLL(str(path))


@after_fork
def _reset_lock() -> None:
    global _loading
    _loading = threading.Lock()
