"""Queue the work on one fetched wave: checksums, parsing, nvCOMP, verification and assembly.

Everything here runs on the current stream, in parts of the workspace. Nothing waits for the device.
"""

import numpy as np
import torch
from torch import Tensor

from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda import nvcomp, source
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.cuda.tables import PLACEHOLDERS, TILE, CopyTable, DecoderCall, WaveTables
from gpuload.reading.cuda.workspace import Buffers
from gpuload.runtime.device import Cuda

SLACK_BYTES = 64  # decoders read whole words, which may pass the end of the last bitstream
DEFLATED = (Codec.ZLIB, Codec.GZIP)
_SLICE_BYTES = 64 << 10  # of a bitstream, for each thread block that moves or sums it
_EMPTY_REPORT = np.zeros(len(source.fields("Report")), np.int64)
# The tables that have a row for each bitstream, and what a row is.
_COLUMNS = {
    "bitstreams": (len(source.fields("Bitstream")), torch.int64),
    "sources": (1, torch.int64),
    "source_nbytes": (1, torch.int64),
    "targets": (1, torch.int64),
    "target_nbytes": (1, torch.int64),
    "actual_nbytes": (1, torch.int64),
    "statuses": (1, torch.int32),
    "crcs": (1, torch.int32),
}
Parts = dict[str, Tensor]  # a wave's buffers, by the names that the kernels have for them


def wave_buffers(engine: Engine, wave: WaveTables, fetched_nbytes: int) -> Buffers:
    """All that `decode_wave` uses, beside the fetched bytes."""
    buffers = {
        "tables": (sum([table.size for table in _tables(wave, 0).values()]), torch.int64),
        "decoded": (wave.decoded_nbytes + SLACK_BYTES, torch.uint8),
    }
    if len(wave.checked_nbytes):
        buffers["chunk_crcs"] = len(wave.checked_nbytes), torch.int32
    if wave.calls:
        scratch = [
            engine.nvcomp.scratch_nbytes(codec, len(rows), largest, total, engine.gpu.handle())
            for codec, rows, largest, total in wave.calls
        ]
        deflated = any([call.codec in DEFLATED for call in wave.calls])
        buffers["scratch"] = max(*scratch, 1), torch.uint8
        buffers["aligned"] = fetched_nbytes if deflated else 1, torch.uint8
        count = wave.calls[-1].rows.stop
        buffers |= {name: (count * width, dtype) for name, (width, dtype) in _COLUMNS.items()}
    return buffers


def decode_wave(engine: Engine, wave: WaveTables, parts: Parts, out: Tensor) -> Tensor:
    """Returns the wave's `Report` in pinned memory, valid once the stream has got this far."""
    gpu = engine.gpu
    parts |= _upload(gpu, _tables(wave, parts["fetched"].data_ptr()), parts["tables"])
    if len(wave.checked_nbytes):
        _check_crcs(engine, wave, parts)
    if wave.calls:
        _decode(engine, wave, parts)
    _assemble(engine, wave.copies, parts, out)
    report = gpu.pinned(_EMPTY_REPORT.shape, torch.int64)
    gpu.copy(parts["report"], report)
    return report


def copy_buffers(table: CopyTable) -> Buffers:
    """All that `run_copies` uses."""
    return {"tables": (table.rows.size + table.axes.size, torch.int64)}


def run_copies(
    engine: Engine, table: CopyTable, parts: Parts, values: Tensor | None, out: Tensor
) -> None:
    parts |= _upload(engine.gpu, {"copies": table.rows, "axes": table.axes}, parts["tables"])
    values = parts["copies"].view(torch.uint8) if values is None else values
    _assemble(engine, table, parts | {"fetched": values, "decoded": values}, out)


def _tables(wave: WaveTables, fetched_address: int) -> dict[str, np.ndarray]:
    """What the host sends for a wave."""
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


def _upload(gpu: Cuda, tables: dict[str, np.ndarray], target: Tensor) -> Parts:
    """Send int64 tables in one copy."""
    sizes = [table.size for table in tables.values()]
    pinned = gpu.pinned((sum(sizes),), torch.int64)
    np.concatenate(list(tables.values()), axis=None, out=pinned.numpy())
    gpu.copy(pinned, target)
    return dict(zip(tables, target.split_with_sizes(sizes), strict=True))


def _check_crcs(engine: Engine, wave: WaveTables, parts: Parts) -> None:
    parts = parts | {"crcs": parts["chunk_crcs"]}
    engine.nvcomp.crc(
        nvcomp.CRC32C,
        engine.gpu.handle(),
        sources=parts["chunks"],
        nbytes=parts["chunk_nbytes"],
        largest=int(wave.checked_nbytes.max()),
        crcs=parts["crcs"],
    )
    engine.kernels.launch_each("compare_crcs", len(wave.checked_nbytes), parts)


def _decode(engine: Engine, wave: WaveTables, parts: Parts) -> None:
    kernels = engine.kernels
    parts["placeholders"] = parts["placeholders"].view(torch.uint8)
    blocks = len(wave.block_position)
    kernels.launch_each("parse_bitstreams", blocks, parts, span_count=len(wave.spans))
    for call in wave.calls:
        low, high = call.rows.start, call.rows.stop
        columns = _COLUMNS.items() if len(wave.calls) > 1 else ()
        own = {name: parts[name][low * width : high * width] for name, (width, _) in columns}
        _call_decoder(engine, call, parts | own)
    kernels.launch_each("verify_bitstreams", wave.calls[-1].rows.stop, parts)


def _call_decoder(engine: Engine, call: DecoderCall, parts: Parts) -> None:
    stream = engine.gpu.handle()
    slices = -(-call.largest // _SLICE_BYTES)  # thread blocks for a bitstream
    engine.kernels.launch("move_bitstreams", len(call.rows) * slices, parts, slices=slices)
    engine.nvcomp.decompress(
        call.codec,
        stream,
        sources=parts["sources"],
        source_nbytes=parts["source_nbytes"],
        targets=parts["targets"],
        target_nbytes=parts["target_nbytes"],
        actual_nbytes=parts["actual_nbytes"],
        statuses=parts["statuses"],
        scratch=parts["scratch"],
    )
    if call.codec == Codec.ZLIB:
        engine.kernels.launch("adler_sums", len(call.rows) * slices, parts, slices=slices)
    elif call.codec == Codec.GZIP:
        engine.nvcomp.crc(
            nvcomp.CRC32,
            stream,
            sources=parts["targets"],
            nbytes=parts["target_nbytes"],
            largest=call.largest,
            crcs=parts["crcs"],
        )


def _assemble(engine: Engine, table: CopyTable, parts: Parts, out: Tensor) -> None:
    engine.kernels.launch(
        "assemble",
        table.tiles,
        parts | {"out": out.view(-1).view(torch.uint8)},
        count=len(table.rows),
        ndim=table.axes.shape[1],
        tile=TILE,
        itemsize=out.element_size(),
    )
