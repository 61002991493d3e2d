"""How long a read should take on each route, before anything has been measured on this machine.

The figures are from an H200 with 16 Xeon cores; `docs/benchmarks.md` has the measurements.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuload.formats.array import Array
from gpuload.formats.codecs.layout import Codec

GB = 1e9
# Decoded bytes a second: on one core, and on a GPU that has enough bitstreams to keep it busy.
CPU_DECODES = {Codec.ZSTD: 0.45 * GB, Codec.LZ4: 1.2 * GB, Codec.RAW: math.inf}
GPU_DECODES = {Codec.ZSTD: 90 * GB, Codec.LZ4: 30 * GB, Codec.RAW: 600 * GB}
CPU_INFLATES, GPU_INFLATES = 0.15 * GB, 10 * GB  # zlib and gzip
CPU_COPIES, ALL_CPUS_COPY, UPLOADS = 2 * GB, 33 * GB, 53 * GB
# A wave of zstd takes at least this long, by the decoded size of its largest bitstream.
ZSTD_LATENCY = {0: 0.0, 32 << 10: 0.0013, 256 << 10: 0.010, 2 << 20: 0.017, 8 << 20: 0.041}
_JOB_SECONDS, _WAVE_SECONDS = 0.0001, 0.0003  # however little there is to do
_ZSTD_SCRATCH = 3.2  # times the decoded size
_TYPICAL_BYTES, _BLOSC_BLOCK_BYTES = 256 << 20, 32 << 10


class Work(NamedTuple):
    """The size of one read, in bytes."""

    codec: Codec
    bitstream_nbytes: int  # decoded, of the largest part that decodes alone
    spans: int
    stored: float
    decoded: float
    delivered: float


class Cost(NamedTuple):
    """What a read took."""

    cpu_seconds: float = 0.0  # in which it kept all the host's threads busy
    gpu_seconds: float = 0.0  # of kernels
    waves: int = 0
    one_wave_nbytes: int = 0  # the `device_memory` that would have made it one wave


def typical_work(array: Array) -> Work:
    """A training batch from an array."""
    layout = array.layout
    assert layout is not None
    bitstream = min(array.chunk_nbytes, _BLOSC_BLOCK_BYTES if layout.blosc else array.chunk_nbytes)
    stored = _TYPICAL_BYTES if layout.codec == Codec.RAW else _TYPICAL_BYTES / 2
    spans = _TYPICAL_BYTES // (1 << 20 if layout.codec == Codec.RAW else max(bitstream, 1))
    return Work(layout.codec, bitstream, max(spans, 1), stored, _TYPICAL_BYTES, _TYPICAL_BYTES / 3)


def on_host(work: Work, threads: int) -> Cost:
    decoding = work.decoded / CPU_DECODES.get(work.codec, CPU_INFLATES)
    copying = _copy_seconds(work.stored + work.delivered, min(threads, work.spans))
    return Cost(decoding / min(threads, work.spans) + copying)


def on_gpu(work: Work, threads: int, budget: int) -> Cost:
    scratch = _ZSTD_SCRATCH if work.codec == Codec.ZSTD else 0.0
    decoded = 0.0 if work.codec == Codec.RAW else work.decoded
    waves = max(math.ceil((2 * work.stored + (1 + scratch) * decoded) / budget), 1)
    busy = work.decoded / GPU_DECODES.get(work.codec, GPU_INFLATES)
    gpu_seconds = max(busy, waves * wave_latency(work.codec, work.bitstream_nbytes))
    return Cost(_copy_seconds(work.stored, threads), gpu_seconds, waves)


def wave_latency(codec: Codec, bitstream_nbytes: int) -> float:
    """Only zstd's was measured. The other codecs are taken to be as slow on one long bitstream."""
    if codec == Codec.RAW:
        return _WAVE_SECONDS
    sizes, seconds = list(ZSTD_LATENCY), list(ZSTD_LATENCY.values())
    beyond = max(bitstream_nbytes / sizes[-1], 1)
    return max(float(np.interp(bitstream_nbytes, sizes, seconds)) * beyond, _WAVE_SECONDS)


def _copy_seconds(nbytes: float, threads: int) -> float:
    return _JOB_SECONDS + nbytes / min(threads * CPU_COPIES, ALL_CPUS_COPY)
