"""Decode a chunk once for many batches: the loader's side of `gl.sampler(local=)`."""

import itertools
from collections.abc import Iterator

from gpuload.reading.held import HeldChunks
from gpuload.reading.stats import ReadStats
from gpuload.reading.stays import Read
from gpuload.runtime.turns import Limits
from gpuload.sampling.batching import BatchSpec, Cursor, RankOrder
from gpuload.sampling.local import Lanes, LocalOrder, LocalShuffle
from gpuload.sampling.orders import EpochOrder
from gpuload.sources.core import tree
from gpuload.sources.core.builtin import BuiltinSource
from gpuload.sources.core.unread import reads_of

ADVISED_RUN = 64
_MAX_HORIZON = 1024  # steps; the first batch waits while they are placed
_PLANNED_BATCHES = 8  # to estimate what an order decodes
_MAX_SORTED = 1 << 22  # samples that an estimate may sort by chunk


def held_chunks(
    source: BuiltinSource, order: RankOrder, start: Cursor, limits: Limits, stats: ReadStats
) -> HeldChunks | None:
    """For the pass from `start` on. None unless its order has runs."""
    samples = order.order_in(start.epoch)
    if not isinstance(samples, LocalOrder):
        return None
    if not any(each._reads_storage for each in tree.walk(source)):
        return None
    run_positions = samples.lanes.run_length * samples.lanes.total
    horizon = min(-(-run_positions // (order.batch_size * order.world_size)), _MAX_HORIZON)
    coming = _reads(source, order.specs(start))
    return HeldChunks(coming, horizon, limits.nbytes, limits.depth, stats)


def _reads(source: BuiltinSource, specs: Iterator[BatchSpec]) -> Iterator[list[Read]]:
    for spec in specs:
        try:
            reads = reads_of(source._patches_to_read(spec.indices, spec.source_keys))
        except Exception:  # the batch raises it again, in its turn
            reads = []
        yield reads


def plain_amplification(source: BuiltinSource, batch_size: int) -> float | None:
    """The bytes that a plain shuffle would decode for each one that it delivers."""
    return _amplification(source, EpochOrder(len(source), shuffle=True), batch_size)


def local_amplification(source: BuiltinSource) -> float | None:
    """The same with `local=ADVISED_RUN`. A batch that is one whole run shows it."""
    if len(source) > _MAX_SORTED:
        return None
    runs = LocalShuffle(len(source), Lanes(ADVISED_RUN, 1, 1), source._chunk_ids())
    return _amplification(source, runs, ADVISED_RUN)


def _amplification(source: BuiltinSource, samples: EpochOrder, batch_size: int) -> float | None:
    order = RankOrder(samples, samples.period, batch_size, 0, False, 0, 1)
    specs = itertools.islice(order.specs(Cursor(0, 0)), _PLANNED_BATCHES)
    costs = [tree.read_cost(source, each.indices, each.source_keys) for each in specs]
    decoded, delivered = map(sum, zip(*costs, strict=True))
    return decoded / delivered if decoded and delivered else None
