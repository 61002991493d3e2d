"""Queue the work on one fetched wave: checksums, parsing, nvCOMP, verification and assembly.

Everything here runs on the current stream, and nothing waits for the device.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuload.device import Cuda
from gpuload.formats.layout import Codec
from gpuload.reading.cuda import nvcomp, source, tables
from gpuload.reading.cuda.engine import Engine
from gpuload.reading.cuda.fetch import SLACK_BYTES
from gpuload.reading.plan import Plan
from gpuload.reading.schedule import Schedule
from gpuload.reading.windows import Fills

_PART_BYTES = 64 << 10  # of a stream, for each thread block that moves or sums it
DEFLATED = (Codec.ZLIB, Codec.GZIP)


class _Buffers(NamedTuple):
    fetched: Tensor
    decoded: Tensor


def decode_wave(
    engine: Engine,
    plan: Plan,
    schedule: Schedule,
    counts: np.ndarray,
    wave: int,
    fetched: Tensor,
    out: Tensor,
) -> Tensor:
    """Returns the wave's `Report` in pinned memory, valid once the stream has got this far."""
    gpu = engine.gpu
    blocks, batches = tables.block_table(plan, schedule, counts, wave)
    gather = tables.box_table(plan, schedule, wave)
    checks = schedule.checks[slice(*schedule.check_bounds[wave : wave + 2])]
    covered = checks.nbytes - 4
    sent = _upload(
        gpu,
        report=np.zeros(len(source.fields("Report")), np.int64),
        placeholders=tables.PLACEHOLDERS,
        blocks=blocks,
        boxes=gather.boxes,
        axes=gather.axes,
        crc_sources=fetched.data_ptr() + checks.position,
        crc_nbytes=covered,
        crc_ends=checks.position + covered,
    )
    decoded = gpu.empty((schedule.decoded_nbytes[wave] + SLACK_BYTES,), torch.uint8)
    buffers = _Buffers(fetched, decoded)
    if len(checks):
        crcs = gpu.empty((len(checks),), torch.int32)
        engine.nvcomp.crc(
            nvcomp.CRC32C,
            gpu.handle(),
            sources=sent["crc_sources"],
            nbytes=sent["crc_nbytes"],
            largest=int(covered.max()),
            crcs=crcs,
        )
        engine.kernels.launch_each(
            "compare_crcs",
            len(checks),
            fetched=fetched,
            ends=sent["crc_ends"],
            crcs=crcs,
            report=sent["report"],
        )
    if batches:
        _decode(engine, sent, len(blocks), batches, buffers)
    _assemble(engine, gather, sent, buffers, out)
    report = gpu.pinned((len(sent["report"]),), torch.int64)
    gpu.copy(sent["report"], report)
    return report


def fill(engine: Engine, fills: Fills, out: Tensor) -> None:
    gather = tables.fill_table(fills)
    sent = _upload(engine.gpu, boxes=gather.boxes, axes=gather.axes)
    unused = sent["boxes"].view(torch.uint8)
    _assemble(engine, gather, sent, _Buffers(unused, unused), out)


def _upload(gpu: Cuda, **arrays: np.ndarray) -> dict[str, Tensor]:
    """Send int64 tables in one copy."""
    joined = gpu.upload(torch.from_numpy(np.concatenate([a.ravel() for a in arrays.values()])))
    return dict(zip(arrays, joined.split([a.size for a in arrays.values()]), strict=True))


def _decode(
    engine: Engine,
    sent: dict[str, Tensor],
    block_count: int,
    batches: list[tables.Batch],
    buffers: _Buffers,
) -> None:
    gpu, kernels = engine.gpu, engine.kernels
    fetched, decoded = buffers
    count = batches[-1].rows.stop
    deflated = any(batch.codec in DEFLATED for batch in batches)
    aligned = gpu.empty((len(fetched) if deflated else 1,), torch.uint8)
    streams = gpu.empty((count, len(source.fields("Stream"))), torch.int64)
    sources, source_nbytes, targets, target_nbytes, actual_nbytes = gpu.empty(
        (5, count), torch.int64
    )
    statuses, crcs = gpu.empty((2, count), torch.int32)
    kernels.launch_each(
        "parse_streams",
        block_count,
        blocks=sent["blocks"],
        fetched=fetched,
        aligned=aligned,
        decoded=decoded,
        placeholders=sent["placeholders"].view(torch.uint8),
        streams=streams,
        sources=sources,
        source_nbytes=source_nbytes,
        targets=targets,
        target_nbytes=target_nbytes,
        report=sent["report"],
    )
    for codec, rows, largest, total in batches:
        length, parts = rows.stop - rows.start, -(-largest // _PART_BYTES)
        each_part: dict[str, Tensor | int] = {
            "streams": streams[rows],
            "parts": parts,
            "decoded": decoded,
        }
        results = {"targets": targets[rows], "target_nbytes": target_nbytes[rows]}
        kernels.launch(
            "move_streams", length * parts, fetched=fetched, aligned=aligned, **each_part
        )
        nbytes = engine.nvcomp.scratch_nbytes(codec, length, largest, total, gpu.handle())
        engine.nvcomp.decompress(
            codec,
            gpu.handle(),
            sources=sources[rows],
            source_nbytes=source_nbytes[rows],
            actual_nbytes=actual_nbytes[rows],
            statuses=statuses[rows],
            scratch=gpu.empty((max(nbytes, 1),), torch.uint8),
            **results,
        )
        if codec == Codec.ZLIB:
            kernels.launch("adler_sums", length * parts, **each_part, **results)
        elif codec == Codec.GZIP:
            engine.nvcomp.crc(
                nvcomp.CRC32,
                gpu.handle(),
                sources=targets[rows],
                nbytes=target_nbytes[rows],
                largest=largest,
                crcs=crcs[rows],
            )
    kernels.launch_each(
        "verify_streams",
        count,
        streams=streams,
        decoded=decoded,
        targets=targets,
        target_nbytes=target_nbytes,
        actual_nbytes=actual_nbytes,
        statuses=statuses,
        crcs=crcs,
        report=sent["report"],
    )


def _assemble(
    engine: Engine, gather: tables.Gather, sent: dict[str, Tensor], buffers: _Buffers, out: Tensor
) -> None:
    engine.kernels.launch(
        "assemble",
        gather.tiles,
        boxes=sent["boxes"],
        count=len(gather.boxes),
        axes=sent["axes"],
        ndim=gather.axes.shape[1],
        tile=tables.TILE,
        fetched=buffers.fetched,
        decoded=buffers.decoded,
        out=out.view(-1).view(torch.uint8),
        itemsize=out.element_size(),
    )
