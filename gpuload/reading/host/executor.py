"""The host executor: each thread of the C core fetches, verifies, decodes and copies a wave."""

import numpy as np

from gpuload.formats.codecs.layout import TIFF_CODECS, Codec
from gpuload.reading.files import warn_of_c_failure
from gpuload.reading.host import by_chunk, delegated
from gpuload.reading.native import library
from gpuload.reading.native.jobs import Job, Struct
from gpuload.reading.plan.planner import Copies, Plan
from gpuload.reading.plan.schedule import even_waves, make_schedule
from gpuload.reading.plan.windows import Fills
from gpuload.runtime.cores import thread_count
from gpuload.storage.remote import download_all

# A wave should stay in the processor's cache, and still repay the opening of its file.
_WAVE_BYTES = (64 << 10, 512 << 10)
_WAVES_A_THREAD = 4
_LONGEST_BITSTREAM = 2**30  # LZ4 and zlib count bytes in 32 bits


def download(plan: Plan) -> None:
    """Bring all that is remote at once, so that every executor finds it in memory."""
    hits = {chunk for chunk, cached in plan.cached.items() if cached.hit}
    extents = list(map(plan.locations.extent, set(plan.delegated.chunk.tolist()) - hits))
    wanted = []
    if not _core_for(plan):
        extents += [task.extent for task in by_chunk.tasks_of(plan)]
    elif len(plan.spans):
        ranges = make_schedule(plan, np.array([0, len(plan.spans)])).ranges
        wanted = [(plan.files[row[0]], row[1], row[3]) for row in ranges.rows()]
    download_all([*wanted, *[extent[:3] for extent in extents if extent]])


def execute(plan: Plan, out: np.ndarray) -> None:
    """Run a plan into `out`, a flat array of the plan's dtype."""
    if len(plan.delegated):
        delegated.execute(plan, out)
    if not (core := _core_for(plan)):
        by_chunk.execute(plan, out)
    elif not all(job.run() for job in _jobs(core, plan, out)):
        by_chunk.execute(plan, out)  # which raises an error that names the cause
        if not _needs_libtiff(plan):  # which leaves unusual tiles to tifffile
            warn_of_c_failure(plan.arrays[0].name)


def crop(copies: Copies, memory: np.ndarray, out: np.ndarray) -> None:
    """Run copies out of decoded chunks. Each one's `source` is a byte of `memory`."""
    if not len(copies) or (library.load() and _copying(copies, memory, _output(copies, out)).run()):
        return
    for copy in map(copies.__getitem__, range(len(copies))):
        part = np.ndarray(copy.extent, out.dtype, memory, int(copy.source), copy.source_stride)
        target, stride = int(copy.target) * out.itemsize, copy.stride * out.itemsize
        np.ndarray(copy.extent, out.dtype, out, target, stride)[...] = part


def _needs_libtiff(plan: Plan) -> bool:
    return any(array.layout and array.layout.codec in TIFF_CODECS for array in plan.arrays)


def _core_for(plan: Plan) -> library.NativeLibrary | None:
    chunks = plan.chunks
    if _needs_libtiff(plan) and library.from_imagecodecs("Libtiff") is None:
        return None
    too_long = (chunks.block_nbytes > _LONGEST_BITSTREAM) & (chunks.codec != Codec.ZSTD.value)
    return None if (chunks.snappy | too_long).any() else library.load()


def _output(copies: Copies, out: np.ndarray) -> Struct:
    if not (out.flags.c_contiguous and out.flags.writeable):
        raise ValueError("the output must be contiguous and writeable")
    ndim = copies.extent.shape[1]
    return Struct("Output", memory=out, nbytes=out.nbytes, itemsize=out.itemsize, ndim=ndim)


def _jobs(core: library.NativeLibrary, plan: Plan, out: np.ndarray) -> list[Job]:
    output = _output(plan.copies, out)
    jobs = [_decoding(core, plan, output)] if len(plan.spans) else []
    return [*jobs, _filling(plan.fills, output)] if len(plan.fills) else jobs


def _decoding(core: library.NativeLibrary, plan: Plan, output: Struct) -> Job:
    even = int(plan.spans.nbytes.sum()) // (_WAVES_A_THREAD * thread_count())
    smallest, largest = _WAVE_BYTES
    schedule = make_schedule(plan, even_waves(plan, min(max(even, smallest), largest)))
    deflated = (plan.chunks.codec == Codec.ZLIB.value).any()
    read = Struct(
        "Read",
        **vars(schedule),
        **plan.structs,
        codecs=core.codecs,
        libtiff=library.from_imagecodecs("Libtiff") if _needs_libtiff(plan) else None,
        libdeflate=library.from_imagecodecs("Libdeflate") if deflated else None,
        fetch=plan.files.request(schedule.ranges),
        copies=Struct.of("Copies", plan.copies),
        out=output,
        range_bounds=schedule.range_bounds(),
        copy_bounds=plan.copies.span.searchsorted(np.arange(len(plan.spans) + 1)),
    )
    return Job("run_wave", read, len(schedule), urgent=False, reading=plan.files.being_read)


def _filling(fills: Fills, output: Struct) -> Job:
    """A fill is a copy from one value, with strides of zero."""
    rows = np.arange(len(fills))
    source = rows * fills.value.itemsize
    no_stride = np.zeros_like(fills.stride)
    copies = Copies(rows, source, no_stride, fills.extent, fills.target, fills.stride)
    return _copying(copies, fills.value, output)


def _copying(copies: Copies, values: np.ndarray, output: Struct) -> Job:
    table = Struct.of("Copies", copies)
    fill = Struct("Fill", copies=table, out=output, values=values, nbytes=values.nbytes)
    return Job("run_fill", fill, len(copies), urgent=False)
