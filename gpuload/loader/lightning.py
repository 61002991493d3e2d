"""Corrects a Lightning trainer's count of epochs, so that it resumes where the loader stopped.

Lightning loads a loader's state only if its counters say that an epoch is unfinished. They are
wrong in three cases:

- An epoch that `max_steps`, `max_time` or early stopping cuts short is counted as finished.
- After a checkpoint from an epoch's last batch, the next epoch is never counted as started.
- With `max_steps`, an epoch that had ended is resumed, and so the next one ends after one batch.

Lightning has no hook for loaders, so its loop is found among the callers.
"""

import inspect
from typing import Any


def _fit_loop(loader: Any, method: str) -> Any:
    """Lightning's loop, if this method of it is a caller, and it trains only on our loaders."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == method and module.endswith(".loops.fit_loop"):
            loop = frame.f_locals["self"]
            loaders = getattr(loop._combined_loader, "flattened", ())
            ours = all(isinstance(each, type(loader)) for each in loaders)
            return loop if ours and loader in loaders else None
    return None


def reopen_epoch(loader: Any) -> None:
    """When a trainer resumes, load the state with its seed, and finish any unfinished epoch."""
    if (loop := _fit_loop(loader, "setup_data")) is None:
        return
    combined, batches = loop._combined_loader, loop.epoch_loop.batch_progress
    if states := getattr(loop, "_combined_loader_states_to_load", None):  # from Lightning 2.2 on
        combined._load_state_dicts(states)
        states.clear()
    epochs = loop.epoch_progress.current
    has_ended = (
        epochs.processed == epochs.ready and batches.current.completed == batches.current.ready
    )
    if batches.is_last_batch and has_ended:
        loop._restarting = loop.epoch_loop.restarting = False  # the setter would overrule it
    if batches.is_last_batch or not batches.current.processed:
        return
    epoch, position = min(each.sampler.upcoming for each in combined.flattened)
    if position:
        for counts in (loop.epoch_progress.total, loop.epoch_progress.current):
            counts.processed = counts.completed = epoch
            counts.ready = counts.started = epoch + 1
        loop.restarting = True


def count_epoch_as_started(loader: Any) -> None:
    """Call this at an epoch's first batch."""
    if (loop := _fit_loop(loader, "advance")) is not None:
        for counts in (loop.epoch_progress.total, loop.epoch_progress.current):
            counts.ready = counts.started = counts.processed + 1
