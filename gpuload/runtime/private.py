"""Folders for code that will be run. No other user may be able to put a file there."""

import contextlib
import os
import stat
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from gpuload.errors import FallbackWarning


@contextlib.contextmanager
def private_folder(parent: str | Path | None = None) -> Iterator[Path]:
    """A lasting folder that only this user can enter, and from which code may be run.

    It lies in the first that allows it of `parent`, the user's cache folder and the temporary
    folder. The path serves only within the block. On Linux it leads through the open folder, so
    whoever can write to a folder above cannot put another in its place.
    """
    home_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    problems = []
    # With no home folder, "~" stays as it is.
    for each in filter(os.path.isabs, (parent or "", home_cache, tempfile.gettempdir())):
        folder = Path(each, f"gpuload-{os.getuid()}")
        try:
            descriptor = _open_private(folder)
        except OSError as error:
            problems.append(str(error))
            continue
        try:
            opened = Path(os.path.realpath("/proc/self"), "fd", str(descriptor))
            yield opened if opened.exists() else folder
        finally:
            os.close(descriptor)
        return
    raise PermissionError(
        f"no folder can hold code ({'; '.join(problems)}): set XDG_CACHE_HOME to one of your own"
    )


def _open_private(folder: Path) -> int:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise PermissionError(f"{folder} is mounted noexec")
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    status = os.fstat(descriptor)
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        os.close(descriptor)
        raise PermissionError(f"{folder} is open to other users")
    return descriptor


def others_can_write(folder: str | Path) -> bool:
    """Whether a user other than this one and root can. False for a folder that does not exist."""
    if not (hasattr(os, "getuid") and os.path.exists(folder)):
        return False
    status = os.stat(folder)
    by_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return bool(status.st_uid not in (os.getuid(), 0) or by_group or status.st_mode & stat.S_IWOTH)


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and let it write by default."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return False
    return group.gr_name == user and set(group.gr_mem) <= {user}


def move_shared_cache(variable: str, default: str | Path) -> None:
    """If others can write to the cache of code that another library uses, give it a private one.

    Args:
        variable: The environment variable that names the cache.
        default: Where the cache lies without it.
    """
    folder = os.environ.get(variable) or default
    if others_can_write(folder):
        with private_folder() as own:
            moved = own.resolve() / variable.lower()
            moved.mkdir(mode=0o700, exist_ok=True)
        os.environ[variable] = str(moved)
        warnings.warn(
            f"other users can write to {folder}, so the code there is not used, and is compiled "
            f"again into {moved}. Set {variable} to a folder of your own",
            FallbackWarning,
            stacklevel=1,
        )
