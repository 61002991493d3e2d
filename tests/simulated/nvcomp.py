"""libnvcomp, decoding on the host. Arguments get their names from the real headers.

It checks what the headers require, and like the real one it ignores a stream's own checksum. The
queries that need no driver go to the real library.
"""

import ctypes
import functools
import re
import threading
import zlib
from pathlib import Path

import google_crc32c
import numpy as np
from numcodecs import lz4, zstd

from tests.simulated.machine import POISON, memory_at

CANNOT_DECOMPRESS = 12


def package():
    import nvidia.libnvcomp

    return nvidia.libnvcomp


def include_folder():
    return Path(package().__file__).parent / "include"


@functools.cache
def header_parameters(function):
    text = "".join(path.read_text() for path in include_folder().glob("nvcomp/*.h"))
    declared = re.search(rf"nvcompStatus_t {function}\((.*?)\);", text, re.DOTALL)[1]
    return [re.search(r"(\w+)\s*$", parameter)[1] for parameter in declared.split(",")]


def _zstd(data, capacity):
    if data[4] & 4:
        data = data[:4] + bytes([data[4] & ~4]) + data[5:-4]
    return zstd.decompress(data)


DECODERS = {
    "Zstd": _zstd,
    "LZ4": lambda data, capacity: lz4.decompress(capacity.to_bytes(4, "little") + data),
    "Deflate": lambda data, capacity: zlib.decompress(data, -zlib.MAX_WBITS),
}
CHECKSUMS = {0x04C11DB7: zlib.crc32, 0x1EDC6F41: google_crc32c.value}


class _Function:
    def __init__(self, name, body):
        self.name, self.body = name, body

    def __call__(self, *values):
        for ctype, value in zip(self.argtypes, values, strict=True):
            ctype.from_param(value)
        return self.body(**dict(zip(header_parameters(self.name), values, strict=True))) or 0


class FakeNvcomp:
    def __init__(self, machine):
        self.machine = machine
        self.real = package().load_library()
        self._asked = threading.local()
        self.corrupt_streams = 0  # each would be undefined behaviour on a GPU
        self.tamper = lambda decoded: decoded  # lets a test make the decoder wrong

    def __getitem__(self, name):
        if name.endswith("DecompressAsync"):
            family = re.match(r"nvcompBatched(\w+)Decompress", name)[1]
            return _Function(name, functools.partial(self._decompress, family))
        if "CRC32" in name:
            return _Function(name, self._crc if name.endswith("Async") else self._configure_crc)
        if name.endswith("GetTempSize"):
            return _Function(name, functools.partial(self._scratch_size, name))
        return self.real[name]

    def _scratch_size(self, name, **arguments):
        """The real query. A batch's sizes reach the host only here, so they are noted too."""
        sizes = arguments["max_uncompressed_chunk_bytes"], arguments["max_total_uncompressed_bytes"]
        self._asked.sizes = sizes
        values = [ctypes.c_size_t(v) if isinstance(v, int) else v for v in arguments.values()]
        return self.real[name](*values)

    def _table(self, moment, address, count, dtype=np.int64, write=False):
        self.machine.access(moment, address, count * np.dtype(dtype).itemsize, write)
        return memory_at(address, count, dtype)

    def _pointers(self, moment, extent_of, addresses, sizes, count, write=False):
        """The buffers that a table points to, each of which must lie within one part."""
        pairs = zip(
            *[self._table(moment, t, count).tolist() for t in (addresses, sizes)], strict=True
        )
        pairs, seen = list(pairs), set()
        for address, nbytes in pairs:
            extent = extent_of(address)
            if extent is None or not 0 < nbytes <= extent[1] - address:
                raise self.machine.violation(f"{moment.label} was given a buffer out of bounds")
            if extent not in seen:
                seen.add(extent)
                self.machine.access(moment, extent[0], extent[1] - extent[0], write)
        return [memory_at(*pair) for pair in pairs]

    def _decompress(self, family, *, num_chunks, decompress_opts, stream, temp_bytes, **tables):
        extents = self.machine.extents()

        def run(moment):
            count = num_chunks
            sources = self._pointers(
                moment,
                extents,
                tables["device_compressed_chunk_ptrs"],
                tables["device_compressed_chunk_bytes"],
                count,
            )
            targets = self._pointers(
                moment,
                extents,
                tables["device_uncompressed_chunk_ptrs"],
                tables["device_uncompressed_buffer_bytes"],
                count,
                write=True,
            )
            actual = self._table(
                moment, tables["device_uncompressed_chunk_bytes"], count, write=True
            )
            statuses = self._table(moment, tables["device_statuses"], count, np.int32, write=True)
            self._check_requirements(family, decompress_opts, sources, targets, temp_bytes)
            if temp_bytes:
                self._table(moment, tables["device_temp_ptr"], temp_bytes, np.uint8, True)[:] = (
                    POISON
                )
            for i, (source, target) in enumerate(zip(sources, targets, strict=True)):
                try:
                    data = self.tamper(DECODERS[family](source.tobytes(), len(target)))
                    target[: len(data)] = np.frombuffer(data, np.uint8)
                    actual[i], statuses[i] = len(data), 0
                except (RuntimeError, ValueError, IndexError, MemoryError, zlib.error):
                    self.corrupt_streams += 1
                    actual[i], statuses[i] = 0, CANNOT_DECOMPRESS

        own = self.machine.stream_for_library(stream)
        self.machine.enqueue(own, f"nvcomp {family}", run, cost=("decode", *self._asked.sizes))

    def _check_requirements(self, family, options, sources, targets, temp_bytes):
        prefix, size = f"nvcompBatched{family}Decompress", ctypes.c_size_t
        alignments, needed = (size * 3)(), size()
        self.real[f"{prefix}GetRequiredAlignments"](options, alignments)
        for buffers, alignment in zip((sources, targets), alignments, strict=False):
            if any(buffer.ctypes.data % alignment for buffer in buffers):
                raise self.machine.violation(f"nvcomp {family} was given a misaligned buffer")
        sizes = [len(target) for target in targets]
        self.real[f"{prefix}GetTempSize"](
            size(len(sizes)),
            size(max(sizes)),
            options,
            ctypes.byref(needed),
            size(sum(sizes)),
            None,
        )
        if temp_bytes < needed.value:
            raise self.machine.violation(f"nvcomp {family} needs more scratch than {temp_bytes}")

    def _configure_crc(self, *, device_input_chunk_bytes, kernel_conf, max_input_chunk_bytes, **_):
        if device_input_chunk_bytes is not None or max_input_chunk_bytes == 0:
            raise self.machine.violation("choosing a CRC kernel this way waits for the stream")
        kernel_conf.contents.bytes_per_read = 4

    def _crc(self, *, num_chunks, opts, segment_kind, stream, **tables):
        spec, extents = opts.spec, self.machine.extents()
        assert (spec.init, spec.ref_in, spec.ref_out, spec.xorout) == (2**32 - 1, 1, 1, 2**32 - 1)
        assert (segment_kind, opts.kernel_conf.bytes_per_read) == (0, 4)

        def run(moment):
            buffers = self._pointers(
                moment,
                extents,
                tables["device_input_chunk_ptrs"],
                tables["device_input_chunk_bytes"],
                num_chunks,
            )
            crcs = self._table(
                moment, tables["device_crc32_ptr"], num_chunks, np.uint32, write=True
            )
            crcs[:] = [CHECKSUMS[spec.poly](buffer.tobytes()) for buffer in buffers]

        self.machine.enqueue(self.machine.stream_for_library(stream), "nvcomp CRC32", run)
