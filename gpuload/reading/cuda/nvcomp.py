"""A binding to the parts of nvCOMP 6's batched C API that decode and checksum.

The C API takes tables of pointers in device memory, runs on the caller's stream, and gives a
status per chunk. The Python API does none of these.
"""

import ctypes
from ctypes import POINTER, c_bool, c_char, c_int, c_size_t, c_uint32, c_void_p
from typing import Any

from gpuload.formats.codecs.layout import Codec

CRC32, CRC32C = 0x04C11DB7, 0x1EDC6F41  # polynomials; their other parameters agree
# zlib and gzip are deflate inside a wrapper, which `parse.cu` takes off.
FAMILIES = {Codec.ZSTD: "Zstd", Codec.LZ4: "LZ4", Codec.ZLIB: "Deflate", Codec.GZIP: "Deflate"}
MAX_BITSTREAM_BYTES = 2**31 - 1
# Not the hardware engine of newer GPUs: it needs special memory, and reports no corrupt input.
_CUDA_BACKEND = 2
_ONLY_SEGMENT = 0
_MAX_ALIGNMENTS = {"Zstd": (1, 1, 256), "LZ4": (1, 1, 256), "Deflate": (4, 1, 256)}


class DecompressOptions(ctypes.Structure):
    """Each codec has its own struct. All start alike, and zeros select defaults for the rest."""

    _fields_ = (("backend", c_int), ("rest", c_char * 60))


class Alignments(ctypes.Structure):
    _fields_ = (("input", c_size_t), ("output", c_size_t), ("temp", c_size_t))


class CrcSpec(ctypes.Structure):
    _fields_ = (
        ("poly", c_uint32),
        ("init", c_uint32),
        ("ref_in", c_bool),
        ("ref_out", c_bool),
        ("xorout", c_uint32),
        ("reserved", c_char * 16),
    )


class CrcKernel(ctypes.Structure):
    _fields_ = (
        ("kernel_kind", c_int),
        ("bytes_per_read", c_int),
        ("blocks_per_msg", c_int),
        ("reserved", c_char * 20),
    )


class CrcOptions(ctypes.Structure):
    _fields_ = (("spec", CrcSpec), ("kernel_conf", CrcKernel), ("reserved", c_char * 64))


_DECOMPRESS: dict[str, dict[str, Any]] = {
    "GetRequiredAlignments": {
        "decompress_opts": DecompressOptions,
        "alignment_requirements": POINTER(Alignments),
    },
    "GetTempSize": {
        "num_chunks": c_size_t,
        "max_uncompressed_chunk_bytes": c_size_t,
        "decompress_opts": DecompressOptions,
        "temp_bytes": POINTER(c_size_t),
        "max_total_uncompressed_bytes": c_size_t,
        "stream": c_void_p,
    },
    "Async": {
        "device_compressed_chunk_ptrs": c_void_p,
        "device_compressed_chunk_bytes": c_void_p,
        "device_uncompressed_buffer_bytes": c_void_p,
        "device_uncompressed_chunk_bytes": c_void_p,
        "num_chunks": c_size_t,
        "device_temp_ptr": c_void_p,
        "temp_bytes": c_size_t,
        "device_uncompressed_chunk_ptrs": c_void_p,
        "decompress_opts": DecompressOptions,
        "device_statuses": c_void_p,
        "stream": c_void_p,
    },
}
# Parameters have the names and the order of the headers, which the tests compare them with.
FUNCTIONS: dict[str, dict[str, Any]] = {
    **{
        f"nvcompBatched{family}Decompress{suffix}": parameters
        for family in FAMILIES.values()
        for suffix, parameters in _DECOMPRESS.items()
    },
    "nvcompBatchedCRC32GetHeuristicConf": {
        "device_input_chunk_bytes": c_void_p,
        "num_chunks": c_size_t,
        "kernel_conf": POINTER(CrcKernel),
        "max_input_chunk_bytes": c_size_t,
        "stream": c_void_p,
    },
    "nvcompBatchedCRC32Async": {
        "device_input_chunk_ptrs": c_void_p,
        "device_input_chunk_bytes": c_void_p,
        "num_chunks": c_size_t,
        "device_crc32_ptr": c_void_p,
        "opts": CrcOptions,
        "segment_kind": c_int,
        "device_statuses": c_void_p,
        "stream": c_void_p,
    },
}


class Nvcomp:
    """nvCOMP on the current GPU. Tables are addresses on it, and `stream` is a handle."""

    def __init__(self, library: Any) -> None:
        self._functions = {}
        for name, parameters in FUNCTIONS.items():
            # Indexing makes a private function, which leaves the library's other users alone.
            function = self._functions[name] = library[name]
            function.argtypes, function.restype = tuple(parameters.values()), c_int
        for family, most in _MAX_ALIGNMENTS.items():
            needed = self.alignments(family)
            if any(limit % need for limit, need in zip(most, needed, strict=True)):
                raise RuntimeError(f"nvCOMP's {family} needs alignments {needed}, beyond {most}")

    def _call(self, name: str, **arguments: Any) -> None:
        status = self._functions[name](*map(arguments.__getitem__, FUNCTIONS[name]))
        if status != 0:
            raise RuntimeError(f"{name} failed with nvcompStatus_t {status}")

    def alignments(self, family: str) -> tuple[int, int, int]:
        """What input, output and scratch must be aligned to."""
        needed = Alignments()
        self._call(
            f"nvcompBatched{family}DecompressGetRequiredAlignments",
            decompress_opts=DecompressOptions(_CUDA_BACKEND),
            alignment_requirements=ctypes.pointer(needed),
        )
        return needed.input, needed.output, needed.temp

    def scratch_nbytes(
        self, codec: Codec, count: int, largest: int, total: int, stream: int
    ) -> int:
        """The scratch for `count` bitstreams, given their largest and total decoded size."""
        nbytes = c_size_t()
        self._call(
            f"nvcompBatched{FAMILIES[codec]}DecompressGetTempSize",
            num_chunks=count,
            max_uncompressed_chunk_bytes=largest,
            decompress_opts=DecompressOptions(_CUDA_BACKEND),
            temp_bytes=ctypes.pointer(nbytes),
            max_total_uncompressed_bytes=total,
            stream=stream,
        )
        return nbytes.value

    def decompress(
        self, codec: Codec, stream: int, count: int, at: dict[str, int], scratch_nbytes: int
    ) -> None:
        """Queue the decoding of `count` bitstreams. The statuses are int32, and the rest int64."""
        self._call(
            f"nvcompBatched{FAMILIES[codec]}DecompressAsync",
            device_compressed_chunk_ptrs=at["sources"],
            device_compressed_chunk_bytes=at["source_nbytes"],
            device_uncompressed_buffer_bytes=at["target_nbytes"],
            device_uncompressed_chunk_bytes=at["actual_nbytes"],
            num_chunks=count,
            device_temp_ptr=at["scratch"],
            temp_bytes=scratch_nbytes,
            device_uncompressed_chunk_ptrs=at["targets"],
            decompress_opts=DecompressOptions(_CUDA_BACKEND),
            device_statuses=at["statuses"],
            stream=stream,
        )

    def crc(
        self,
        poly: int,
        stream: int,
        *,
        count: int,
        sources: int,
        nbytes: int,
        largest: int,
        crcs: int,
    ) -> None:
        """Queue the checksums of a batch into `crcs`, which is int32."""
        kernel = CrcKernel()
        # Given the largest size, this does not wait for the stream.
        self._call(
            "nvcompBatchedCRC32GetHeuristicConf",
            device_input_chunk_bytes=None,
            num_chunks=count,
            kernel_conf=ctypes.pointer(kernel),
            max_input_chunk_bytes=largest,
            stream=stream,
        )
        self._call(
            "nvcompBatchedCRC32Async",
            device_input_chunk_ptrs=sources,
            device_input_chunk_bytes=nbytes,
            num_chunks=count,
            device_crc32_ptr=crcs,
            opts=CrcOptions(CrcSpec(poly, 0xFFFFFFFF, True, True, 0xFFFFFFFF), kernel),
            segment_kind=_ONLY_SEGMENT,
            device_statuses=None,
            stream=stream,
        )
