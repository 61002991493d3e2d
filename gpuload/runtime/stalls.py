"""Report what a late batch waits for, from its threads' stacks. It costs nothing until then."""

import sys
import sysconfig
import time
import warnings
from types import FrameType
from typing import Any

from gpuload.errors import StallWarning
from gpuload.runtime import h5py_lock, threads
from gpuload.runtime.turns import BatchQueue

_STALL_SECONDS = 30.0  # before the first warning; each later one waits twice as long
_MAX_CAUSES = 3
_STDLIB = sysconfig.get_path("stdlib")
# In these packages, `self.name` is the name of a file, an archive or a server.
_READERS = ("gpuload.formats.", "gpuload.storage.", "gpuload.reading.native.")
_OURS = ("gpuload.", "obstore")  # these are never the user's code


def take_or_warn(queue: BatchQueue) -> Any:
    """Wait for the queue's first batch. Warn while it is late, and raise at the queue's timeout."""
    began = time.monotonic()
    warn_after = _STALL_SECONDS
    timeout = queue.limits.timeout
    while True:
        try:
            if result := queue.take(began + min(warn_after, timeout) - time.monotonic()):
                return result
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(_describe(queue, began))
            raise
        if queue.closed:  # by another thread
            raise StopIteration
        if timeout <= warn_after:
            raise TimeoutError(_describe(queue, began))
        warnings.warn(_describe(queue, began), StallWarning, stacklevel=1)
        warn_after *= 2


def _describe(queue: BatchQueue, began: float) -> str:
    thread = queue.awaited_thread
    frames = sys._current_frames()
    stacks = [frames[each] for each in (thread, *threads.helpers_of(thread)) if each in frames]
    causes = list(dict.fromkeys(filter(None, map(_activity, stacks))))
    cause = ", ".join(causes[:_MAX_CAUSES]) or "gpuload's own work, or the GPU"
    if len(causes) > _MAX_CAUSES:
        cause += f" and {len(causes) - _MAX_CAUSES} more"
    if h5py_lock.is_held():
        cause += ". This loop holds h5py's lock: iterate over list(group.items()) instead"
    return f"no batch has come for {time.monotonic() - began:.1f} s: it waits for {cause}"


def _activity(frame: FrameType | None) -> str:
    """The file that a stack is reading, or else its innermost frame in the user's code."""
    names = [""]  # the longest has both the server or archive, and the file in it
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        path = frame.f_code.co_filename
        in_stdlib = path.startswith((_STDLIB, "<frozen")) and "-packages" not in path
        if module.startswith(_READERS):
            if isinstance(name := getattr(frame.f_locals.get("self"), "name", ""), str):
                names.append(name)
        elif module == "gpuload.runtime.processes":
            return "a worker process of gl.map"
        elif module == threads.__name__:  # the outer frames only wait for the helpers
            break
        elif not (in_stdlib or module.startswith(_OURS) or any(names)):
            return f"{frame.f_code.co_qualname} at {path}:{frame.f_lineno}"
        frame = frame.f_back
    return max(names, key=len)
