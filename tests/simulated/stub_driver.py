"""Run the real kvikio over the simulated device, with a stub in place of NVIDIA's driver.

A library cannot be unloaded, so this is a program: `python -m tests.simulated.stub_driver FOLDER`.
"""

import ctypes
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch

import gpuload as gl
from gpuload.reading import runner
from gpuload.reading.cuda import engine, libraries
from tests import stores
from tests.simulated import simulate

REAL = {
    "cuMemHostAlloc": "(void** p, size_t n, unsigned f) { return posix_memalign(p, 4096, n); }",
    "cuMemFreeHost": "(void* p) { free(p); return 0; }",
    "cuMemcpyAsync": "(void* a, void* b, size_t n) { memcpy(a, b, n); copies++; return 0; }",
    "cuDriverGetVersion": "(int* version) { *version = 12000; return 0; }",
    "cuCtxGetCurrent": "(void** context) { *context = (void*)1; return 0; }",
    "cuStreamCreate": "(void** stream, unsigned flags) { *stream = (void*)1; return 0; }",
    "cuStreamSynchronize": "(size_t stream) { if (stream != 1) synchronize(stream); return 0; }",
}


def build(folder):
    header = Path(find_spec("libkvikio").origin).parent / "include/kvikio/shim/cuda.hpp"
    code = "#include <stdlib.h>\n#include <string.h>\n"
    code += "void (*synchronize)(size_t); _Atomic int copies;\n"
    for name in sorted(set(re.findall(r"decltype\((cu\w+)\)", header.read_text()))):
        for suffix in ("", "_v2", "_v3", "_v4"):
            code += f"int {name}{suffix}{REAL.get(name, '() { return 0; }')}\n"
    path = folder / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
    subprocess.run(command, input=code, text=True, check=True)
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def main(folder):
    torch.cuda.is_available()  # asked now, so that torch never meets the stub
    driver, load_kvikio = build(folder), libraries.kvikio
    copies = ctypes.c_int.in_dll(driver, "copies")
    with simulate() as machine:

        @ctypes.CFUNCTYPE(None, ctypes.c_size_t)
        def synchronize(handle):
            if handle == 0:
                machine.violation("kvikio waited for the default stream")
            else:
                machine.block(machine.enqueue(machine.streams[handle], "synchronize"))

        ctypes.c_void_p.in_dll(driver, "synchronize").value = ctypes.cast(
            synchronize, ctypes.c_void_p
        ).value
        machine.kvikio = load_kvikio()
        origins, shape = stores.random_origins(stores.SHAPE, (5, 20, 31)), (5, 20, 31)
        for name, options in stores.LAYOUTS.items():
            array = stores.write(folder / name, **options)
            expected = stores.windows(array, origins, shape)
            stores.assert_same_bytes(
                stores.read(folder / name, origins, shape, route="gds"), expected
            )
            assert copies.value == 0, "kvikio copied on a stream that waits for the default one"
        for name in stores.LAYOUTS:  # the calls for GPUDirect Storage, which kvikio then emulates
            with mock.patch.object(engine.Engine, "gds_obstacle", lambda *_: None):
                actual = stores.read(folder / name, origins, shape, route="gds")
            stores.assert_same_bytes(
                actual, stores.read(folder / name, origins, shape, route="host")
            )
        runner.host_memory = lambda: 0
        print(gl.explain_route(folder / "zstd"))

        # Told that GDS is there, the probe must still find that cuFile cannot read.
        machine.kvikio.defaults.is_compat_mode_preferred = lambda: False
        machine.kvikio.cufile_driver.get = lambda name: True
        before = machine.kvikio.defaults.get("compat_mode")
        print(gl.explain_route(folder / "zstd", "cuda:1"))
        assert machine.kvikio.defaults.get("compat_mode") == before
    print("copies:", copies.value)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
