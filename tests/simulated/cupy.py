"""CuPy's `RawModule`, with the real kernel source compiled for the host."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
import threading
import types
from pathlib import Path

import numpy as np


@functools.cache
def compile_for_host(code):
    """The library has `launch_<kernel>`, and `kinds_<kernel>` for the true signature."""
    names = re.findall(r"__global__ void (\w+)", code)
    exports = "".join(f"EXPORT({name})\n" for name in names)
    flags = ["-O2"]
    if os.environ.get("GPULOAD_TEST_SANITIZE"):
        flags = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kernels.so"
        command = ["c++", "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", *flags]
        command += [
            "-include",
            str(Path(__file__).with_name("threads.h")),
            "-xc++",
            "-",
            "-o",
            path,
        ]
        subprocess.run(command, input=code + exports, text=True, check=True)
        return ctypes.CDLL(path)


class FakeCupy:
    def __init__(self, machine):
        self.machine = machine
        self.cuda = types.SimpleNamespace(Stream=types.SimpleNamespace(from_external=self._borrow))
        self._current = threading.local()

    @contextlib.contextmanager
    def _borrow(self, foreign):
        version, self._current.handle = foreign.__cuda_stream__()
        assert version == 0
        yield
        del self._current.handle

    def RawModule(self, code, options):
        library = compile_for_host(code)
        return types.SimpleNamespace(
            compile=lambda: None,
            get_function=lambda name: functools.partial(self._launch, library, name),
        )

    def _launch(self, library, name, grid, block, arguments):
        machine = self.machine
        stream = machine.stream_for_library(self._current.handle)
        describe = library[f"kinds_{name}"]
        describe.restype = ctypes.c_char_p
        kinds = describe().decode()
        given = [type(value) for value in arguments]
        if given != [np.int64 if kind == "i" else np.uint64 for kind in kinds] or "?" in kinds:
            raise machine.violation(f"{name} takes {kinds}, but was given {given}")
        if not (0 < grid[0] < 2**31 and 0 < block[0] <= 1024):
            raise machine.violation(f"{name} cannot be launched with {grid} x {block}")
        words = (ctypes.c_int64 * len(kinds))(*map(int, arguments))
        pointers = [int(value) for kind, value in zip(kinds, arguments, strict=True) if kind != "i"]
        extents = list(filter(None, map(machine.extents(), pointers)))

        def run(_):
            with machine.only_parts(extents):
                library[f"launch_{name}"](grid[0], block[0], words)

        moment = machine.enqueue(stream, name, run)
        for kind, value in zip(kinds, arguments, strict=True):
            if kind != "i":
                machine.access(moment, int(value), write=kind == "w")
