"""Say what a thread waits for, from its stack. Nothing is recorded while all goes well."""

import sys
import sysconfig
from types import FrameType

from gpuload.runtime import threads

_STANDARD = sysconfig.get_path("stdlib")
_SHOWN = 3


def describe(thread: int) -> str:
    """The files that this thread and its helpers are reading, or the code that they are in."""
    frames = sys._current_frames()
    stacks = [frames[each] for each in (thread, *threads.helpers_of(thread)) if each in frames]
    found = list(dict.fromkeys(filter(None, map(_activity, stacks))))
    more = f" and {len(found) - _SHOWN} more" * (len(found) > _SHOWN)
    return ", ".join(found[:_SHOWN]) + more if found else "gpuload's own work, or the GPU"


def _activity(frame: FrameType | None) -> str:
    names = [""]  # of a server or an archive, and of the file in it
    while frame is not None:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        path = code.co_filename
        standard = path.startswith((_STANDARD, "<frozen")) and "-packages" not in path
        if module.startswith(("gpuload.formats.", "gpuload.storage.", "gpuload.reading.native.")):
            name = getattr(frame.f_locals.get("self"), "name", "")
            names += [name] if isinstance(name, str) else []
        elif module == "gpuload.runtime.processes":
            return "a worker process of gl.map"
        elif (
            module == "gpuload.runtime.threads"
        ):  # what lies further out only waits for the helpers
            break
        elif not (standard or module.startswith(("gpuload.", "obstore")) or any(names)):
            return f"{code.co_qualname} at {path}:{frame.f_lineno}"
        frame = frame.f_back
    return max(names, key=len)
