"""What the GPU routes need, and what to do about each part that is missing."""

import ctypes
import importlib.metadata
import warnings
from collections.abc import Iterator

import torch

from gpuload.errors import FallbackWarning, MissingLibrary
from gpuload.formats.array import Array
from gpuload.reading.cuda import libraries
from gpuload.reading.cuda.engine import engine_of
from gpuload.reading.native import library
from gpuload.runtime import device as devices
from gpuload.runtime.device import Cuda
from gpuload.tools.check.finding import Finding

_DRIVER_REMEDY = (
    "install NVIDIA's driver, so that nvidia-smi works; in a container, pass --gpus all"
)
_GDS_REMEDY = (
    "install NVIDIA's nvidia-gds package, keep the data on a file system that it supports, and "
    "unset KVIKIO_COMPAT_MODE; `gdscheck -p` tells more. Route 'staged' does not need it"
)


def survey(gpu: Cuda | None, array: Array) -> Iterator[Finding]:
    yield _core()
    yield _driver()
    yield _torch()
    for title, load, package in (
        ("CuPy", libraries.cupy, "cupy"),
        ("nvCOMP", libraries.nvcomp, "nvidia-libnvcomp"),
        ("kvikio", libraries.kvikio, "kvikio"),
    ):
        try:
            load()
        except MissingLibrary as error:
            yield Finding(title, "missing", error.problem, error.remedy)
        else:
            yield Finding(title, "ok", _version(package))
    yield _gds(gpu, array)


def _version(prefix: str) -> str:
    found = importlib.metadata.distributions()
    names = ((d.name.replace("_", "-"), d.version) for d in found if d.name)
    return next((f"{name} {v}" for name, v in names if name.startswith(prefix)), "installed")


def _core() -> Finding:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        if library.load():
            return Finding("C core", "ok", "reading holds no GIL")
    cause = str(caught[0].message) if caught else "it is turned off, or could not be built"
    return Finding("C core", "missing", cause, "install a C compiler, and unset GPULOAD_CORE")


def _driver() -> Finding:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        return Finding("driver", "missing", str(error), _DRIVER_REMEDY)
    return Finding("driver", "ok", f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}")


def _torch() -> Finding:
    if count := devices.count():
        return Finding("torch", "ok", f"{torch.__version__} sees {count} CUDA devices")
    remedy = "install a CUDA build of torch"
    if torch.version.cuda:
        remedy = f"use a driver for CUDA {torch.version.cuda}, and look at CUDA_VISIBLE_DEVICES"
    return Finding("torch", "missing", f"{torch.__version__} sees no CUDA device", remedy)


def _gds(gpu: Cuda | None, array: Array) -> Finding:
    obstacle: object = "the device is the CPU"
    if gpu is not None:
        engine = engine_of(gpu)
        obstacle = engine.obstacle("gds") or engine.gds_obstacle([array])
    if obstacle:
        return Finding("GPUDirect Storage", "missing", str(obstacle), _GDS_REMEDY)
    return Finding("GPUDirect Storage", "ok", f"cuFile reads {array.anchor} on a stream")
