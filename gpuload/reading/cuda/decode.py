"""Queue the work on one fetched wave: checksums, parsing, nvCOMP, verification and assembly.

Everything here runs on the current stream, and nothing waits for the device.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.formats.codecs.layout import Codec
from gpuload.reading.cuda import nvcomp, source, tables
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.cuda.fetch import SLACK_BYTES
from gpuload.reading.files import Ranges
from gpuload.runtime.device import Cuda

_PART_BYTES = 64 << 10  # of a bitstream, for each thread block that moves or sums it
_RANGE_BYTES = 1 << 20  # ranges are split, so that the longest does not size the whole launch
_EMPTY_REPORT = np.zeros(len(source.fields("Report")), np.int64)
DEFLATED = (Codec.ZLIB, Codec.GZIP)


class _Buffers(NamedTuple):
    fetched: Tensor
    decoded: Tensor


class _BitstreamColumns(NamedTuple):
    """Tables on the device, with a row for each bitstream."""

    bitstreams: Tensor
    sources: Tensor
    source_nbytes: Tensor
    targets: Tensor
    target_nbytes: Tensor
    actual_nbytes: Tensor
    statuses: Tensor
    crcs: Tensor


def decode_wave(engine: Engine, wave: tables.Wave, fetched: Tensor, out: Tensor) -> Tensor:
    """Returns the wave's `Report` in pinned memory, valid once the stream has got this far."""
    gpu = engine.gpu
    sent = _upload(
        gpu,
        report=_EMPTY_REPORT,
        placeholders=tables.PLACEHOLDERS,
        spans=wave.spans,
        positions=wave.block_position,
        sizes=wave.block_stored_nbytes,
        copies=wave.copies.rows,
        axes=wave.copies.axes,
    )
    decoded = gpu.empty((wave.decoded_nbytes + SLACK_BYTES,), torch.uint8)
    buffers = _Buffers(fetched, decoded)
    if len(wave.checked_nbytes):
        _check_crcs(engine, wave, fetched, sent["report"])
    if wave.calls:
        _decode(engine, sent, wave, buffers)
    _assemble(engine, wave.copies, sent, buffers, out)
    report = gpu.pinned(_EMPTY_REPORT.shape, torch.int64)
    gpu.copy(sent["report"], report)
    return report


def run_copies(engine: Engine, table: tables.CopyTable, values: Tensor | None, out: Tensor) -> None:
    """Copy out of uncompressed `values`. With none, each row brings its own value."""
    sent = _upload(engine.gpu, copies=table.rows, axes=table.axes)
    values = sent["copies"].view(torch.uint8) if values is None else values
    _assemble(engine, table, sent, _Buffers(values, values), out)


def copy_ranges(engine: Engine, ranges: Ranges, cached: Tensor, fetched: Tensor) -> None:
    ranges = ranges.split(_RANGE_BYTES)
    sent = _upload(
        engine.gpu, offsets=ranges.offset, positions=ranges.position, sizes=ranges.nbytes
    )
    parts = -(-int(ranges.nbytes.max()) // _PART_BYTES)
    engine.kernels.launch(
        "copy_ranges", len(ranges) * parts, parts=parts, cached=cached, fetched=fetched, **sent
    )


def _upload(gpu: Cuda, **arrays: np.ndarray) -> dict[str, Tensor]:
    """Send int64 tables in one copy."""
    sizes = [array.size for array in arrays.values()]
    pinned = gpu.pinned((sum(sizes),), torch.int64)
    np.concatenate([array.ravel() for array in arrays.values()], out=pinned.numpy())
    joined = gpu.empty((sum(sizes),), torch.int64)
    gpu.copy(pinned, joined)
    return dict(zip(arrays, joined.split_with_sizes(sizes), strict=True))


def _check_crcs(engine: Engine, wave: tables.Wave, fetched: Tensor, report: Tensor) -> None:
    gpu = engine.gpu
    position = wave.checked_position
    covered = wave.checked_nbytes - 4  # all but the checksum itself
    sent = _upload(
        gpu, sources=fetched.data_ptr() + position, nbytes=covered, ends=position + covered
    )
    ends = sent.pop("ends")
    crcs = gpu.empty(covered.shape, torch.int32)
    engine.nvcomp.crc(nvcomp.CRC32C, gpu.handle(), largest=int(covered.max()), crcs=crcs, **sent)
    engine.kernels.launch_each(
        "compare_crcs", len(covered), fetched=fetched, ends=ends, crcs=crcs, report=report
    )


def _decode(engine: Engine, sent: dict[str, Tensor], wave: tables.Wave, buffers: _Buffers) -> None:
    gpu, kernels = engine.gpu, engine.kernels
    fetched, decoded = buffers
    calls = wave.calls
    count = calls[-1].rows.stop
    deflated = any(call.codec in DEFLATED for call in calls)
    aligned = gpu.empty((len(fetched) if deflated else 1,), torch.uint8)
    pointers = gpu.empty((5, count), torch.int64).unbind()
    columns = _BitstreamColumns(
        gpu.empty((count, len(source.fields("Bitstream"))), torch.int64),
        *pointers,
        *gpu.empty((2, count), torch.int32).unbind(),
    )
    kernels.launch_each(
        "parse_bitstreams",
        len(wave.block_position),
        spans=sent["spans"],
        span_count=len(wave.spans),
        positions=sent["positions"],
        sizes=sent["sizes"],
        fetched=fetched,
        aligned=aligned,
        decoded=decoded,
        placeholders=sent["placeholders"].view(torch.uint8),
        bitstreams=columns.bitstreams,
        sources=columns.sources,
        source_nbytes=columns.source_nbytes,
        targets=columns.targets,
        target_nbytes=columns.target_nbytes,
        report=sent["report"],
    )
    for call in calls:
        own = (
            _BitstreamColumns(*[column[call.rows] for column in columns]) if calls[1:] else columns
        )
        _call_decoder(engine, call, own, buffers, aligned)
    kernels.launch_each(
        "verify_bitstreams",
        count,
        bitstreams=columns.bitstreams,
        decoded=decoded,
        targets=columns.targets,
        target_nbytes=columns.target_nbytes,
        actual_nbytes=columns.actual_nbytes,
        statuses=columns.statuses,
        crcs=columns.crcs,
        report=sent["report"],
    )


def _call_decoder(
    engine: Engine,
    call: tables.DecoderCall,
    columns: _BitstreamColumns,
    buffers: _Buffers,
    aligned: Tensor,
) -> None:
    codec, rows, largest, total = call
    stream = engine.gpu.handle()
    kernels = engine.kernels
    count = rows.stop - rows.start
    parts = -(-largest // _PART_BYTES)
    each_part: dict[str, Tensor | int] = {
        "bitstreams": columns.bitstreams,
        "parts": parts,
        "decoded": buffers.decoded,
    }
    results = {"targets": columns.targets, "target_nbytes": columns.target_nbytes}
    kernels.launch(
        "move_bitstreams", count * parts, fetched=buffers.fetched, aligned=aligned, **each_part
    )
    nbytes = engine.nvcomp.scratch_nbytes(codec, count, largest, total, stream)
    engine.nvcomp.decompress(
        codec,
        stream,
        sources=columns.sources,
        source_nbytes=columns.source_nbytes,
        actual_nbytes=columns.actual_nbytes,
        statuses=columns.statuses,
        scratch=engine.gpu.empty((max(nbytes, 1),), torch.uint8),
        **results,
    )
    if codec == Codec.ZLIB:
        kernels.launch("adler_sums", count * parts, **each_part, **results)
    elif codec == Codec.GZIP:
        engine.nvcomp.crc(
            nvcomp.CRC32,
            stream,
            sources=columns.targets,
            nbytes=columns.target_nbytes,
            largest=largest,
            crcs=columns.crcs,
        )


def _assemble(
    engine: Engine, table: tables.CopyTable, sent: dict[str, Tensor], buffers: _Buffers, out: Tensor
) -> None:
    engine.kernels.launch(
        "assemble",
        table.tiles,
        copies=sent["copies"],
        count=len(table.rows),
        axes=sent["axes"],
        ndim=table.axes.shape[1],
        tile=tables.TILE,
        fetched=buffers.fetched,
        decoded=buffers.decoded,
        out=out.view(-1).view(torch.uint8),
        itemsize=out.element_size(),
    )
