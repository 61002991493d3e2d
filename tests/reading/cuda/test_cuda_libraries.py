"""The kernels and bindings against NVIDIA's real compiler, headers and libraries, with no GPU."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda import libraries, nvcomp, source, tables
from tests.simulated.cupy import compile_for_host
from tests.simulated.nvcomp import DECODERS, header_parameters, include_folder

pytest.importorskip("nvidia.libnvcomp", reason="these checks need the cu12 or cu13 extra")

ROOT = Path(__file__).parents[3]
KERNELS = re.findall(r"__global__ void (\w+)", source.text())


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_kernels_compile_with_nvrtc_without_warnings(architecture):
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source.text(), "gpuload.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*source.OPTIONS, f"--gpu-architecture={architecture}"])
    finally:
        assert nvrtc.getProgramLog(program) == ""
    cubin = nvrtc.getCUBIN(program)
    assert len(KERNELS) == 7
    assert all(f".text.{name}\0".encode() in cubin for name in KERNELS)


@pytest.mark.parametrize("kernel", KERNELS)
def test_python_reads_each_signature_as_the_compiler_does(kernel):
    describe = compile_for_host(source.text())[f"kinds_{kernel}"]
    describe.restype = ctypes.c_char_p
    assert [kind != "i" for kind in describe().decode()] == [
        p.pointer for p in source.signature(kernel)
    ]


def compiles(code, *flags):
    done = subprocess.run(
        ["c++", "-std=c++17", "-fsyntax-only", *flags, "-xc++", "-"],
        input=code,
        text=True,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr


def test_python_reads_each_struct_as_the_compiler_does():
    code = source.text()
    for struct in ("Report", "Bitstream", "Span", "Copy", "Axis"):
        code += f"static_assert(sizeof({struct}) == {8 * len(source.fields(struct))});\n"
        for i, field in enumerate(source.fields(struct)):
            code += f"static_assert(offsetof({struct}, {field}) == {8 * i});\n"
    compiles(code, "-include", ROOT / "tests/simulated/threads.h")
    assert all(Codec[name] == number for name, number in source.enum("Codec").items())


STRUCTS = {
    nvcomp.Alignments: "nvcompAlignmentRequirements_t",
    nvcomp.CrcSpec: "nvcompCRC32Spec_t",
    nvcomp.CrcKernel: "nvcompCRC32KernelConf_t",
    nvcomp.CrcOptions: "nvcompBatchedCRC32Opts_t",
}
PRELUDE = """
#include <cstddef>
#include <tuple>
#include <type_traits>
#include "nvcomp.h"
template <class R, class... P> std::tuple<P...> parameters(R (*)(P...));
#define PARAMETER(f, i) std::tuple_element_t<i, decltype(parameters(f))>
static_assert(sizeof(nvcompStatus_t) == 4 && nvcompSuccess == 0 && NVCOMP_TYPE_CHAR == 0);
static_assert(NVCOMP_BITSHUFFLE_NONE == 0 && sizeof(size_t) == 8);
"""


def test_the_binding_matches_nvcomps_headers(tmp_path):
    claims = [
        f"NVCOMP_DECOMPRESS_BACKEND_CUDA == {nvcomp._CUDA_BACKEND}",
        f"nvcompCRC32OnlySegment == {nvcomp._ONLY_SEGMENT}",
        f"nvcompZstdDecompressionMaxAllowedChunkSize == {nvcomp.MAX_BITSTREAM_BYTES}",
    ]
    for struct, name in STRUCTS.items():
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, ctype in struct._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
            claims.append(f"sizeof({name}::{field}) == {ctypes.sizeof(ctype)}")
    exact = {ctypes.c_size_t: "size_t", **STRUCTS}
    exact |= {ctypes.POINTER(ctype): f"{name}*" for ctype, name in exact.items()}
    for function, parameters in nvcomp.FUNCTIONS.items():
        assert list(parameters) == header_parameters(function)
        for i, ctype in enumerate(parameters.values()):
            actual = f"PARAMETER({function}, {i})"
            claims.append(f"sizeof({actual}) == {ctypes.sizeof(ctype)}")
            if ctype in exact:
                claims.append(f"std::is_same_v<{actual}, {exact[ctype]}>")
            elif ctype is nvcomp.DecompressOptions:
                claims.append(f"offsetof({actual}, backend) == 0")
            else:
                claims.append(
                    f"std::is_{'enum' if ctype is ctypes.c_int else 'pointer'}_v<{actual}>"
                )
    (tmp_path / "cuda_runtime.h").write_text("typedef struct CUstream_st* cudaStream_t;\n")
    compiles(
        PRELUDE + "".join(f"static_assert({claim});\n" for claim in claims),
        f"-I{include_folder()}",
        f"-I{tmp_path}",
    )
    presets = (include_folder() / "nvcomp/crc32.h").read_text()
    for name, poly in (("nvcompCRC32", nvcomp.CRC32), ("nvcompCRC32_C", nvcomp.CRC32C)):
        assert f"{name} = {{0x{poly:08X}, 0xFFFFFFFF, true, true, 0xFFFFFFFF" in presets


def test_nvcomps_driverless_queries():
    library = nvcomp.Nvcomp(libraries.nvcomp())
    assert [library.alignments(f) for f in ("Zstd", "LZ4", "Deflate")] == [
        (1, 1, 8),
        (1, 1, 1),
        (4, 1, 1),
    ]
    assert 2 << 30 < library.scratch_nbytes(Codec.ZSTD, 4096, 256 << 10, 1 << 30, 0) < 4 << 30
    assert library.scratch_nbytes(Codec.LZ4, 4096, 256 << 10, 1 << 30, 0) == 0


def test_each_placeholder_decodes_to_one_byte():
    for codec, family in nvcomp.FAMILIES.items():
        assert DECODERS[family](tables._PAYLOADS[codec], 1) == b"\0"


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.simulated_cuda
def test_real_kvikio_reads_through_a_stub_driver(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("the real driver is loaded, and the gpu tests use it")
    output = run(
        "-m",
        "tests.simulated.stub_driver",
        tmp_path,
        KVIKIO_COMPAT_MODE="ON",
        CUFILE_LOGFILE_PATH=f"{tmp_path}/log",
    )
    assert re.search("staged.*compatibility mode.*staged.*cuFile cannot read", output, re.DOTALL)
    assert int(re.search(r"copies: (\d+)", output)[1]) > 100


@pytest.mark.simulated_cuda
def test_the_core_and_the_kernels_run_clean_under_address_sanitizer(tmp_path):
    def library(name):
        return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()

    modules = [f"tests/reading/test_{name}.py" for name in ("read_properties", "damage", "core")]
    reads = "(cpu-host or simulated-staged) and (any_layout or random_damage or truncated)"
    output = run(
        *("-m", "pytest", "-qxs", "-p", "no:cacheprovider", *modules),
        *("-k", f"({reads}) or whatever_damage or wrong_table or columns_cut"),
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
        CC="cc -g -fsanitize=address,undefined -fno-sanitize-recover=all",
        XDG_CACHE_HOME=str(tmp_path),
        GPULOAD_TEST_SANITIZE="1",
        GPULOAD_TEST_EXAMPLES="60",
    )
    assert int(re.search(r"(\d+) passed", output)[1]) > 80
    (core,) = tmp_path.glob("gpuload-*/*")
    assert b"__asan_report" in core.read_bytes()
