"""Put results in place so that a kill, at any moment, leaves nothing wrong to read.

A result grows in a hidden folder, and is renamed once it is whole. Every old result is moved away
before the first new one is moved in, so two runs never mix. Meanwhile a marker lies beside each
path, which tells a reader why it is missing. Nothing is undone: the next run clears what is left.
"""

import contextlib
import errno
import glob
import os
import secrets
import shutil
import signal
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import filelock

from gpuload.formats.zarr.nodes import METADATA_FILES
from gpuload.storage.location import UNFINISHED

_ALIVE = "alive.lock"  # in a workspace; its owner holds it


class Workspace:
    """A hidden folder in `parent` for one run. It is deleted once this is dropped.

    Attributes:
        is_published: A `turn` has come to its end.
    """

    def __init__(self, parent: Path, name: str, targets: Collection[Path]) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = parent / f".{name}.{secrets.token_hex(4)}.partial"
        self.is_published = False
        self._shared = parent / name  # the runs for one name take turns
        self._alive = filelock.FileLock(self.folder / _ALIVE, thread_local=False)
        self._finalizer = weakref.finalize(self, _delete_own, self.folder, os.getpid())
        with locked(self._shared):
            for other in parent.glob(f".{glob.escape(name)}.{'[0-9a-f]' * 8}.partial"):
                _delete_if_abandoned(other)
            self.folder.mkdir()
            self._alive.acquire()
        try:
            for target in targets:
                self._check_reach(target)
        except OSError:
            self.delete()
            raise

    def _check_reach(self, target: Path) -> None:
        """Refuse now what would fail after the last tile."""
        place = target.parent if target.is_symlink() else target
        while not place.is_dir():
            place = place.parent
        if not os.access(place, os.W_OK):
            raise PermissionError(f"{place} is not writable, so {target} cannot be written")
        try:  # this finds bind mounts too, which `os.path.ismount` does not
            os.rename(self.folder / "absent", place / "absent")
        except OSError as error:
            if error.errno == errno.EXDEV:
                raise OSError(
                    f"{place} is on another mount than {self.folder.parent}, so a result cannot "
                    "be renamed into place: give gl.stitch a path within that mount"
                ) from None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """For publishing. Other runs for this name wait for its end, as do Ctrl-C and SIGTERM."""
        with contextlib.ExitStack() as signals, locked(self._shared):
            if not (self.folder / _ALIVE).exists():
                raise FileNotFoundError(
                    f"{self.folder} was deleted while gl.stitch wrote to it: start again"
                )
            signals.enter_context(_signals_deferred())
            self._finalizer.detach()  # after a failure, the folder has the only whole results
            try:
                yield
            except OSError as error:
                error.add_note(f"The result is in {self.folder}, until gl.stitch runs again.")
                raise
            self.is_published = True

    def swap(self, results: Mapping[Path, Path]) -> None:
        """Rename each value to its key. What was there stays in the folder until `delete`."""
        replaced = Path(tempfile.mkdtemp(prefix="replaced", dir=self.folder))
        for number, target in enumerate(results):
            if os.path.lexists(target):
                os.rename(target, replaced / str(number))
        for target, result in results.items():
            os.rename(result, target)

    def delete(self) -> None:
        self._alive.release()
        _delete(self.folder)


def marker(target: Path) -> Path:
    return target.with_name(UNFINISHED.format(target.name))


@contextlib.contextmanager
def marked_unfinished(targets: Collection[Path]) -> Iterator[None]:
    """The markers stay if the block fails."""
    for target in targets:
        marker(target).touch()
    yield
    for target in targets:
        with contextlib.suppress(OSError):  # beside a result, a marker stops no reader
            marker(target).unlink()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep out others who lock this path. The lock's file is removed, since zarr warns of it."""
    file = path.with_name(f".{path.name}.lock")
    with filelock.FileLock(file):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows removes it on release
                file.unlink()


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Only the main thread may set handlers. One that is not Python's cannot be put back."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for each in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(each) is not None:
                handlers[each] = signal.signal(each, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for number in received:
            signal.raise_signal(number)


def _delete_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):  # its owner holds the lock, or is another user
        with filelock.FileLock(folder / _ALIVE, timeout=0):
            pass
        _delete(folder)


def _delete_own(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        _delete(folder)


def _delete(folder: Path) -> None:
    """The lock and metadata go first, so that nothing half deleted is published or opens."""
    for place, _, files in os.walk(folder):
        for name in {_ALIVE, *METADATA_FILES}.intersection(files):
            Path(place, name).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
