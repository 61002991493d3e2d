"""Read through kvikio, without ever waiting for the default stream, where training runs.

With GPUDirect Storage, `raw_read_async` reads into the workspace on streams of our own. kvikio's
other reads to a GPU all wait for the default stream, and so does that one in compatibility mode.
In that mode kvikio therefore reads into pinned memory, and the executor uploads it.
"""

import contextlib
import functools
import itertools
import operator
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpuload.errors import RouteError
from gpuload.reading.cuda import libraries
from gpuload.reading.cuda.workspace import PAGE_BYTES, Block, Claim
from gpuload.reading.files import Files, Ranges
from gpuload.runtime import threads
from gpuload.runtime.device import Cuda
from gpuload.storage.files import LocalFile, Stamp

GAP_BYTES = 128 << 10  # a shorter gap costs less to read through than another call does
_LONGEST_READ = 8 << 20
_STREAMS = 8  # reads on one stream run in turn
_READS_AT_ONCE = 64  # cuFile is reported to fail with much over a hundred queued
_MAX_OPEN_FILES = 4096
_SETTINGS = threading.Lock()  # a probe changes kvikio's mode for the whole process

# Takes a handle, an offset in its file, a position and a size. The result waits for the read.
_Start = Callable[[Any, int, int, int], Callable[[], int]]


class Gds:
    """kvikio on one GPU. Call its methods with that GPU current."""

    def __init__(self, gpu: Cuda) -> None:
        self._gpu = gpu
        self._kvikio = libraries.kvikio()
        self._streams = []
        for _ in range(_STREAMS):
            with gpu.use(gpu.new_stream(urgent=True)):
                self._streams.append(gpu.handle())
        # A handle has two descriptors, and closes when it is dropped.
        kept = min(os.sysconf("SC_OPEN_MAX") // 8, _MAX_OPEN_FILES)
        self._handle_of = functools.lru_cache(kept)(self._open)

    def probe(self, path: str) -> None:
        """Raise `RouteError` unless GPUDirect Storage reads this file."""
        kvikio = self._kvikio
        try:
            with _SETTINGS:
                if kvikio.defaults.is_compat_mode_preferred():
                    raise RouteError("kvikio is in compatibility mode")
                kvikio.cufile_driver.initialize()  # until then, cuFile reports no nvidia-fs
                # P2PDMA needs no nvidia-fs. Its users say so with KVIKIO_COMPAT_MODE=OFF.
                insists = kvikio.defaults.get("compat_mode") == kvikio.CompatMode.OFF
                if not (insists or kvikio.cufile_driver.get("is_gds_available")):
                    raise RouteError("the nvidia-fs driver is not loaded")
                # Left to itself kvikio falls back silently, file by file. Forbidden to, it raises.
                with kvikio.defaults.set("compat_mode", kvikio.CompatMode.OFF):
                    file = kvikio.CuFile(path, "r")
            with file:
                buffer = self._gpu.empty((PAGE_BYTES,), torch.uint8)
                file.raw_read_async(buffer, self._gpu.handle(), 1, 0, 0).check_bytes_done()
        except (RouteError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, OSError) as error:
            raise RouteError(f"cuFile cannot read {path} on a stream ({error})") from error

    def read_to_gpu(self, files: Files, ranges: Ranges, claim: Claim) -> None:
        """Fill a wave's fetch buffer. Every read has ended when this returns."""
        self._gpu.block(self._gpu.record())  # earlier work on this stream may use that memory
        is_registered = self._register(claim.block)
        streams = itertools.cycle(self._streams)

        def start(handle: Any, offset: int, position: int, nbytes: int) -> Callable[[], int]:
            address = claim.addresses["fetched"] + position
            # cuFile knows a registered buffer by its first byte, and takes no offset in others.
            within = address - claim.block.address if is_registered else 0
            target = _DeviceBytes(address - within, within + nbytes)
            future = handle.raw_read_async(target, next(streams), nbytes, offset, within)
            return future.check_bytes_done

        self._read(files, ranges, start)

    def read_to_host(self, files: Files, ranges: Ranges, buffer: np.ndarray) -> None:
        def start(handle: Any, offset: int, position: int, nbytes: int) -> Callable[[], int]:
            # As one task, since a failed read of several returns while the others still write.
            target = buffer[position : position + nbytes]
            return handle.pread(target, nbytes, offset, _LONGEST_READ).get

        self._read(files, ranges, start)

    def _read(self, files: Files, ranges: Ranges, start: _Start) -> None:
        rows = ranges.split(_LONGEST_READ).rows()
        for first in range(0, len(rows), _READS_AT_ONCE):
            threads.check_stop()
            # A read keeps neither its file nor its buffer alive, so all end even after an error.
            with contextlib.ExitStack() as ending:
                some = rows[first : first + _READS_AT_ONCE]
                for number, own in itertools.groupby(some, operator.itemgetter(0)):
                    if not isinstance(file := files[number], LocalFile):
                        raise RuntimeError(f"{file.name} is no local file, which kvikio needs")
                    handle = self._handle_of(file.name, file.stamp)
                    ending.callback(_verify, file, handle)
                    for _, offset, position, nbytes in own:
                        ending.callback(_finish, start(handle, offset, position, nbytes), nbytes)

    def _open(self, path: str, version: Stamp) -> Any:
        with _SETTINGS:
            return self._kvikio.CuFile(path, "r")

    def _register(self, block: Block) -> bool:
        """Unregistered memory is filled through cuFile's own buffers, which is slower."""
        with _SETTINGS:
            if block.is_registered is None:
                block.is_registered = False
                with contextlib.suppress(RuntimeError):  # some GPUs cannot map so much
                    self._kvikio.memory_register(block.memory)
                    block.before_free.callback(self._kvikio.memory_deregister, block.memory)
                    block.is_registered = True
        return block.is_registered


class _DeviceBytes:
    """Device memory as kvikio takes it. This is several times quicker than a slice of a tensor."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def _finish(wait: Callable[[], int], nbytes: int) -> None:
    if (count := wait()) != nbytes:
        raise RuntimeError(f"kvikio read {count} bytes instead of {nbytes}")


def _verify(file: LocalFile, handle: Any) -> None:
    file.verify(handle.fileno())
