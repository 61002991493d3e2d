"""Files that are reached by request: web servers, object stores, and any zarr store."""

import bisect
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpuload.errors import ReadError
from gpuload.runtime import h5py_lock, threads
from gpuload.storage.files import Extent, File, Ranges
from gpuload.storage.location import WHOLE_FILE, Hint, Location

T = TypeVar("T")
NO_BYTES = np.empty(0, np.uint8)
_GAP_BYTES = 256 << 10  # a shorter gap costs less to download than another request would
_REQUEST_BYTES = 8 << 20


class KeyRefused(ReadError):
    """A store that computes its files, as tifffile's does, can make nothing of a key."""


class Reply(NamedTuple):
    data: np.ndarray
    offset: int
    size: int  # of the whole file
    tag: Hashable = None  # what the server calls this version
    settled: bool = False  # whether any later change is sure to alter the tag


class Client:
    """Fetches files by their keys below a root."""

    name: str  # the root's URL, with no credentials
    scope = ""  # a hash of all else that decides which file a key means

    def get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        """At least those bytes, as far as the file has them, or None if there is no such file.

        A negative offset counts from the end, and `nbytes=None` means the whole file.
        With `nbytes=0`, the reply need only tell the file's size and tag.
        """
        raise NotImplementedError

    def children(self, key: str) -> list[str] | None:
        return None

    def name_of(self, key: str) -> str:
        return f"{self.name}/{key}" if key else self.name


class RemotePath(Location):
    remote = True

    def __init__(self, client: Client, key: str) -> None:
        self._client, self._key = client, key
        self.name = client.name_of(key)

    def child(self, key: str) -> "RemotePath":
        return RemotePath(self._client, f"{self._key}/{key}" if self._key else key)

    def parent(self) -> "RemotePath | None":
        return RemotePath(self._client, self._key.rpartition("/")[0]) if self._key else None

    def find(self, hint: Hint = WHOLE_FILE) -> Extent | None:
        offset = -hint.nbytes if hint.nbytes and hint.from_end else 0
        reply = self._client.get(self._key, offset, hint.nbytes)
        if reply is None:
            return None
        return Extent(RemoteFile(self._client, self._key, reply), 0, reply.size, self.name)

    def children(self) -> list[str] | None:
        return self._client.children(self._key)


class RemoteFile(File):
    """It lives for one batch, and keeps what it has downloaded."""

    __slots__ = ("_client", "_key", "_lock", "_replies", "_settled", "_tag")
    remote = True

    def __init__(self, client: Client, key: str, first: Reply) -> None:
        super().__init__(client.name_of(key), first.size)
        self._client, self._key = client, key
        self._tag, self._settled = first.tag, first.settled
        self._replies = [first]  # none lies within another, so both starts and ends ascend
        self._lock = threading.Lock()

    @property
    def version(self) -> Hashable | None:
        return (self._client, self.name, self.size, self._tag) if self._settled else None

    @property
    def identity(self) -> str:
        """Like `version`, but the same in every process and with any credentials."""
        return f"{self._client.scope} {self.name} {self.size} {self._tag}"

    def emptied(self) -> "RemoteFile":
        """The same version, with nothing downloaded."""
        nothing = Reply(NO_BYTES, 0, self.size, self._tag, self._settled)
        return RemoteFile(self._client, self._key, nothing)

    def downloaded_from(self, offset: int) -> np.ndarray:
        """The bytes from `offset` on that one earlier reply holds. There may be none."""
        replies = self._replies
        at = bisect.bisect_right(replies, offset, key=operator.attrgetter("offset")) - 1
        return replies[at].data[offset - replies[at].offset :] if at >= 0 else replies[0].data[:0]

    def download(self, offset: int, nbytes: int) -> None:
        if len(self.downloaded_from(offset)) >= nbytes:
            return
        reply = self._client.get(self._key, offset, nbytes)
        if reply is None or (reply.size, reply.tag) != (self.size, self._tag):
            raise self.changed()
        end = reply.offset + len(reply.data)
        if reply.offset > offset or end < offset + nbytes:
            raise ReadError(f"{self.name} sent other bytes than {offset} to {offset + nbytes}")
        with self._lock:
            if len(self.downloaded_from(reply.offset)) < len(reply.data):
                before = [old for old in self._replies if old.offset < reply.offset]
                after = [old for old in self._replies if old.offset + len(old.data) > end]
                self._replies = [*before, reply, *after]

    def bytes_at(self, offset: int, nbytes: int) -> np.ndarray:
        data = self.downloaded_from(offset)
        return data[:nbytes] if len(data) >= nbytes else self.read(offset, nbytes)

    def read_ranges(self, rows: Ranges, buffer: memoryview) -> None:
        target = np.frombuffer(buffer, np.uint8)
        for _, offset, position, nbytes in rows:
            while nbytes:
                count = len(data := self.downloaded_from(offset)[:nbytes])
                if count == 0:
                    self.download(offset, nbytes)
                target[position : position + count] = data
                offset, position, nbytes = offset + count, position + count, nbytes - count


def interruptibly(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that waits for a server, in such a way that Ctrl-C ends the wait at once.

    A request cannot be called back. So the main thread leaves the call to another, which ends by
    itself after Ctrl-C. The function must write to no memory of the caller's.
    """
    if threading.current_thread() is not threading.main_thread():
        return function(*arguments)
    stop = threading.Event()
    outcome: Future[T] = Future()

    def work() -> None:
        threads.stop_with(stop)
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="gpuload-request", daemon=True)
    try:
        thread.start()
        threads.wait_for(thread)
    finally:
        stop.set()
    return outcome.result()


def map_requests(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`[function(item) for item in items]` at once, for calls that each wait for a server."""
    if not items or h5py_lock.is_held():  # another thread could not call h5py
        return list(map(function, items))
    return interruptibly(threads.map_requests, function, items)


def download_all(wanted: Iterable[tuple[File, int, int]]) -> None:
    """Download these (file, offset, size) concurrently. Local files are skipped."""
    by_file: dict[RemoteFile, list[tuple[int, int]]] = {}
    for file, offset, nbytes in wanted:
        if isinstance(file, RemoteFile) and (have := len(file.downloaded_from(offset))) < nbytes:
            by_file.setdefault(file, []).append((offset + have, offset + nbytes))
    requests = [(file, *each) for file, ranges in by_file.items() for each in _requests(ranges)]
    map_requests(lambda request: RemoteFile.download(*request), requests)


def _requests(ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Merge (start, stop) ranges that lie close, and cut long ones. Yields (offset, size)."""
    merged: list[list[int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1] + _GAP_BYTES:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    for start, stop in merged:
        for offset in range(start, stop, _REQUEST_BYTES):
            yield offset, min(stop - offset, _REQUEST_BYTES)
