"""What is done to each batch, and how long that takes."""

import contextlib
import inspect
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gpuload.loader.report import Report
from gpuload.reading.reader import Reader
from gpuload.runtime import turns
from gpuload.sampling.order import Cursor, Draw
from gpuload.sources.core.builtin import BuiltinSource

_NOTHING = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in `torch.profiler`. It costs nothing while no profiler runs."""
    running = getattr(torch.autograd.profiler, "_is_profiler_enabled", True)
    return torch.profiler.record_function(f"gpuload.{name}") if running else _NOTHING


class Item(NamedTuple):
    """A batch on its way through the prefetcher."""

    batch: Any
    keys: Any
    samples: int
    after: Cursor


class Stages:
    """Threads refer to this and not to the loader, which can therefore be dropped."""

    def __init__(self, source: BuiltinSource, reader: Reader, report: Report) -> None:
        self._source, self._reader, self._report = source, reader, report

    def load(self, draw: Draw) -> Item:
        elapsed = turns.stopwatch()
        try:
            with profiled("load"):
                batch = self._source.load(draw.indices, draw.source_keys, self._reader)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"the source raised StopIteration at {draw.indices}") from error
        seconds = elapsed()
        self._report.load_seconds += seconds
        return Item(batch, draw.transform_keys, len(draw.indices), draw.after)

    def transform(self, function: Callable[..., Any], item: Item) -> Item:
        began, graphs, report = time.perf_counter(), _graphs(), self._report
        try:
            with profiled("transform"):
                batch = (
                    function(item.batch) if item.keys is None else function(item.batch, item.keys)
                )
        except StopIteration as error:
            raise RuntimeError("the transform raised StopIteration") from error
        if compiled := max(_graphs() - graphs, 0):
            report.compilations += compiled
            report.compile_seconds += time.perf_counter() - began
        else:
            report.transform_seconds += time.perf_counter() - began
        return item._replace(batch=batch)


def _graphs() -> int:
    """How many graphs Dynamo has compiled in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return counters["stats"]["unique_graphs"] if counters else 0


def takes_keys(transform: Callable[..., Any]) -> bool:
    """Whether it has a second parameter that is required, or is named `keys`."""
    transform = getattr(transform, "_orig_mod", transform)  # under plain torch.compile
    function = transform.forward if isinstance(transform, torch.nn.Module) else transform
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin
        return False
    if inspect.isfunction(function) and any(p.kind == p.VAR_POSITIONAL for p in parameters[:2]):
        return True  # a wrapper that hands its arguments on
    positional = [
        p for p in parameters[1:2] if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    return any(p.name == "keys" or p.default in (p.empty, None) for p in positional)
