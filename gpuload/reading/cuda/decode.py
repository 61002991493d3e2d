"""Queue the work on one fetched wave: checksums, parsing, nvCOMP, verification and assembly.

Everything here runs on the current stream, in parts of the workspace. Nothing waits for the device.
Buffers are plain addresses, since making a tensor of each would cost more than all the launches.
"""

import itertools

import numpy as np
import torch
from torch import Tensor

from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda import nvcomp, source
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.cuda.launch import THREADS, Addresses
from gpuload.reading.cuda.tables import PLACEHOLDERS, TILE, CopyTable, DecoderCall, WaveTables
from gpuload.reading.cuda.workspace import Claim, Sizes
from gpuload.runtime.device import Cuda

SLACK_BYTES = 64  # decoders read whole words, which may pass the end of the last bitstream
DEFLATED = (Codec.ZLIB, Codec.GZIP)
_SLICE_BYTES = 64 << 10  # of a bitstream, for each thread block that moves or sums it
_EMPTY_REPORT = np.zeros(len(source.fields("Report")), np.int64)
# The tables that have a row for each bitstream, and the bytes of a row.
_COLUMNS = {
    "bitstreams": 8 * len(source.fields("Bitstream")),
    "sources": 8,
    "source_nbytes": 8,
    "targets": 8,
    "target_nbytes": 8,
    "actual_nbytes": 8,
    "statuses": 4,
    "crcs": 4,
}


def wave_buffers(engine: Engine, wave: WaveTables, fetched_nbytes: int) -> Sizes:
    """All that `decode_wave` uses, beside the fetched bytes."""
    sizes = {
        "tables": sum([table.nbytes for table in _tables(wave, 0).values()]),
        "decoded": wave.decoded_nbytes + SLACK_BYTES,
    }
    if len(wave.checked_nbytes):
        sizes["chunk_crcs"] = 4 * len(wave.checked_nbytes)
    if wave.calls:
        deflated = any([call.codec in DEFLATED for call in wave.calls])
        sizes["scratch"] = max([_scratch_nbytes(engine, call) for call in wave.calls])
        sizes["aligned"] = fetched_nbytes if deflated else 1
        sizes |= {name: wave.calls[-1].rows.stop * width for name, width in _COLUMNS.items()}
    return sizes


def decode_wave(engine: Engine, wave: WaveTables, claim: Claim, out: Tensor) -> Tensor:
    """Returns the wave's `Report` in pinned memory, valid once the stream has got this far."""
    gpu = engine.gpu
    at = claim.addresses | _upload(gpu, _tables(wave, claim.addresses["fetched"]), claim)
    if len(wave.checked_nbytes):
        _check_crcs(engine, wave, at)
    if wave.calls:
        _decode(engine, wave, at, claim.sizes["scratch"])
    if slices := -(-wave.summed_rows // THREADS):
        engine.kernels.launch("undo_differences", len(wave.spans) * slices, at, slices=slices)
    _assemble(engine, wave.copies, at, out)
    report = gpu.pinned((_EMPTY_REPORT.nbytes,), torch.uint8)
    gpu.copy(claim.tensor(at["report"], _EMPTY_REPORT.nbytes), report)
    return report


def copy_buffers(table: CopyTable) -> Sizes:
    """All that `run_copies` uses."""
    return {"tables": table.rows.nbytes + table.axes.nbytes}


def run_copies(
    engine: Engine, table: CopyTable, claim: Claim, values: Tensor | None, out: Tensor
) -> None:
    at = _upload(engine.gpu, {"copies": table.rows, "axes": table.axes}, claim)
    origin = at["copies"] if values is None else values.data_ptr()
    _assemble(engine, table, at | {"fetched": origin, "decoded": origin}, out)


def _scratch_nbytes(engine: Engine, call: DecoderCall) -> int:
    sizes = len(call.rows), call.largest, call.total
    return max(engine.nvcomp.scratch_nbytes(call.codec, *sizes, engine.gpu.handle()), 1)


def _tables(wave: WaveTables, fetched_address: int) -> dict[str, np.ndarray]:
    """What the host sends for a wave. All of it is int64."""
    tables = {
        "report": _EMPTY_REPORT,
        "placeholders": PLACEHOLDERS,
        "spans": wave.spans,
        "positions": wave.block_position,
        "sizes": wave.block_stored_nbytes,
        "copies": wave.copies.rows,
        "axes": wave.copies.axes,
    }
    if len(wave.checked_nbytes):
        tables["chunks"] = fetched_address + wave.checked_position
        tables["chunk_nbytes"] = wave.checked_nbytes
        tables["ends"] = wave.checked_position + wave.checked_nbytes
    return tables


def _upload(gpu: Cuda, tables: dict[str, np.ndarray], claim: Claim) -> Addresses:
    """Send tables in one copy."""
    first, nbytes = claim.addresses["tables"], claim.sizes["tables"]
    pinned = gpu.pinned((nbytes,), torch.uint8)
    np.concatenate([table.ravel() for table in tables.values()], out=pinned.numpy().view(np.int64))
    gpu.copy(pinned, claim.tensor(first, nbytes))
    addresses = itertools.accumulate([table.nbytes for table in tables.values()], initial=first)
    return dict(zip(tables, addresses, strict=False))


def _check_crcs(engine: Engine, wave: WaveTables, at: Addresses) -> None:
    count = len(wave.checked_nbytes)
    engine.nvcomp.crc(
        nvcomp.CRC32C,
        engine.gpu.handle(),
        count=count,
        sources=at["chunks"],
        nbytes=at["chunk_nbytes"],
        largest=int(wave.checked_nbytes.max()),
        crcs=at["chunk_crcs"],
    )
    engine.kernels.launch_each("compare_crcs", count, at | {"crcs": at["chunk_crcs"]})


def _decode(engine: Engine, wave: WaveTables, at: Addresses, scratch_nbytes: int) -> None:
    kernels = engine.kernels
    blocks = len(wave.block_position)
    kernels.launch_each("parse_bitstreams", blocks, at, span_count=len(wave.spans))
    for call in wave.calls:
        own = {name: at[name] + call.rows.start * width for name, width in _COLUMNS.items()}
        _call_decoder(engine, call, at | own, scratch_nbytes)
    kernels.launch_each("verify_bitstreams", wave.calls[-1].rows.stop, at)


def _call_decoder(engine: Engine, call: DecoderCall, at: Addresses, scratch_nbytes: int) -> None:
    stream, count = engine.gpu.handle(), len(call.rows)
    slices = -(-call.largest // _SLICE_BYTES)
    engine.kernels.launch("move_bitstreams", count * slices, at, slices=slices)
    engine.nvcomp.decompress(call.codec, stream, count, at, scratch_nbytes)
    if call.codec == Codec.ZLIB:
        engine.kernels.launch("adler_sums", count * slices, at, slices=slices)
    elif call.codec == Codec.GZIP:
        engine.nvcomp.crc(
            nvcomp.CRC32,
            stream,
            count=count,
            sources=at["targets"],
            nbytes=at["target_nbytes"],
            largest=call.largest,
            crcs=at["crcs"],
        )


def _assemble(engine: Engine, table: CopyTable, at: Addresses, out: Tensor) -> None:
    engine.kernels.launch(
        "assemble",
        table.tiles,
        at | {"out": out.data_ptr()},
        count=len(table.rows),
        ndim=table.axes.shape[1],
        tile=TILE,
        itemsize=out.element_size(),
    )
