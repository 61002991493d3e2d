"""Answers to the options that people know from torch's `DataLoader`."""

from collections.abc import Mapping
from typing import Any

from gpuload.common.options import suggestion

_ADVICE = {
    "num_workers": (
        "gpuload's own sources are read by threads on every core, with no option. For a dataset, "
        "pass threads=N; for one that holds the GIL, use gl.map(dataset, workers=N, processes=True)"
    ),
    "pin_memory": "batches are always pinned and uploaded to device=, so leave it out",
    "pin_memory_device": "batches are always pinned and uploaded, so pass device=",
    "prefetch_factor": "pass depth=, the number of batches that are kept ready",
    "persistent_workers": "leave it out, or pass head_start=True to keep the workers of gl.map",
    "worker_init_fn": "gl.map seeds its workers for each sample, from seed=, so leave it out",
    "multiprocessing_context": "for processes, use gl.map(dataset, processes=True)",
    "generator": "pass seed=",
    "batch_sampler": "pass sampler=gl.sampler(group=..., balance=...)",
    "in_order": "batches always come in order, so leave it out",
    "num_replicas": "pass world_size=",
}
_SAMPLERS = {
    "DistributedSampler": "the loader divides samples among ranks: pass world_size='auto'",
    "RandomSampler": "pass shuffle=True, and for num_samples, sampler=gl.sampler(steps=...)",
    "SequentialSampler": "that is the default, so leave it out",
    "SubsetRandomSampler": "use gl.subset(source, indices) with shuffle=True",
    "WeightedRandomSampler": "pass sampler=gl.sampler(weights=..., steps=...)",
}


def refuse(options: Mapping[str, Any], known: list[str]) -> None:
    for name in options:
        advice = f": {_ADVICE[name]}" if name in _ADVICE else suggestion(name, known)
        raise TypeError(f"gl.Loader has no option {name}={advice}")


def refuse_sampler(sampler: Any) -> None:
    kind = type(sampler).__name__
    advice = _SAMPLERS.get(kind, "use gl.sampler(...), or gl.subset(source, indices)")
    raise TypeError(f"a {kind} cannot be resumed or divided among ranks exactly: {advice}")
