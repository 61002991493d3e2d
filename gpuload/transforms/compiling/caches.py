"""Where Inductor and Triton keep code. They load it from there without asking who wrote it."""

import contextlib
import getpass
import os
import tempfile
from pathlib import Path

from gpuload.runtime.private import move_shared_cache, others_can_write


def _default_folder() -> Path:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")


def inductor_folder() -> Path:
    """Inductor's cache, found without importing it."""
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or _default_folder()).absolute()


def leave_shared_caches() -> None:
    """Call this before Inductor or Triton compiles or loads anything."""
    for folder in (_default_folder(), inductor_folder()):
        with contextlib.suppress(OSError):  # made now, so nobody else makes it after the check
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    move_shared_cache("TORCHINDUCTOR_CACHE_DIR", _default_folder())
    move_shared_cache("TRITON_CACHE_DIR", inductor_folder() / "triton")


def header_options() -> dict[str, bool]:
    """Precompiled headers lie in the default folder, wherever the cache is."""
    return {"cpp_cache_precompile_headers": False} if others_can_write(_default_folder()) else {}
