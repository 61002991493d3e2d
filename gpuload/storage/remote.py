"""Files that are reached by request: web servers, object stores, and any zarr store."""

import bisect
import operator
import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpuload.errors import ReadError
from gpuload.runtime import threads
from gpuload.storage.files import Extent, File
from gpuload.storage.location import Hint, Location

_GAP_BYTES = 256 << 10  # a shorter gap costs less to download than another request would
_REQUEST_BYTES = 8 << 20


class Reply(NamedTuple):
    data: np.ndarray
    offset: int
    size: int  # of the whole file
    tag: Hashable = None  # what the server calls this version
    settled: bool = False  # whether any later change is sure to alter the tag


class Client:
    """Fetches files by their keys below a root."""

    name: str  # the root's URL, with no credentials

    def get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        """At least those bytes, as far as the file has them, or None if there is no such file.

        A negative offset counts from the end, and `nbytes=None` means the whole file.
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

    def find(self, hint: Hint = Hint()) -> Extent | None:  # noqa: B008
        offset = -hint.nbytes if hint.nbytes and hint.from_end else 0
        reply = self._client.get(self._key, offset, hint.nbytes)
        if reply is None:
            return None
        return Extent(RemoteFile(self._client, self._key, reply), 0, reply.size, self.name)

    def children(self) -> list[str] | None:
        return self._client.children(self._key)


class RemoteFile(File):
    """It keeps what it has downloaded. It lives for one batch."""

    __slots__ = ("_client", "_held", "_key", "_lock", "_settled", "_tag")
    remote = True

    def __init__(self, client: Client, key: str, first: Reply) -> None:
        super().__init__(client.name_of(key), first.size)
        self._client, self._key, self._tag = client, key, first.tag
        self._settled = first.settled
        self._held = [first]  # none lies within another, so both starts and ends ascend
        self._lock = threading.Lock()

    @property
    def version(self) -> Hashable | None:
        return (self._client, self.name, self.size, self._tag) if self._settled else None

    def held_from(self, offset: int) -> np.ndarray:
        """What has been downloaded from `offset` on, in one piece."""
        held = self._held
        at = bisect.bisect_right(held, offset, key=operator.attrgetter("offset")) - 1
        return held[at].data[offset - held[at].offset :] if at >= 0 else held[0].data[:0]

    def download(self, offset: int, nbytes: int) -> None:
        if len(self.held_from(offset)) >= nbytes:
            return
        reply = self._client.get(self._key, offset, nbytes)
        if reply is None or (reply.size, reply.tag) != (self.size, self._tag):
            raise self.changed()
        end = reply.offset + len(reply.data)
        if reply.offset > offset or end < offset + nbytes:
            raise ReadError(f"{self.name} sent other bytes than {offset} to {offset + nbytes}")
        with self._lock:
            if len(self.held_from(reply.offset)) < len(reply.data):
                before = [p for p in self._held if p.offset < reply.offset]
                after = [p for p in self._held if p.offset + len(p.data) > end]
                self._held = [*before, reply, *after]

    def bytes_at(self, offset: int, nbytes: int) -> np.ndarray:
        held = self.held_from(offset)
        return held[:nbytes] if len(held) >= nbytes else self.read(offset, nbytes)

    def read_ranges(self, rows: Iterable[Sequence[int]], buffer: memoryview) -> None:
        target = np.frombuffer(buffer, np.uint8)
        for _, offset, position, nbytes in rows:
            while nbytes:
                count = len(data := self.held_from(offset)[:nbytes])
                if count == 0:
                    self.download(offset, nbytes)
                target[position : position + count] = data
                offset, position, nbytes = offset + count, position + count, nbytes - count


def download_all(wanted: Iterable[tuple[File, int, int]]) -> None:
    """Bring these (file, offset, size) at once, with near ones in one request."""
    by_file: dict[RemoteFile, list[tuple[int, int]]] = {}
    for file, offset, nbytes in wanted:
        if isinstance(file, RemoteFile) and (have := len(file.held_from(offset))) < nbytes:
            by_file.setdefault(file, []).append((offset + have, offset + nbytes))
    requests = []
    for file, ranges in by_file.items():
        joined: list[list[int]] = []
        for low, high in sorted(ranges):
            if joined and low <= joined[-1][1] + _GAP_BYTES:
                joined[-1][1] = max(joined[-1][1], high)
            else:
                joined.append([low, high])
        requests += [
            (file, offset, min(high - offset, _REQUEST_BYTES))
            for low, high in joined
            for offset in range(low, high, _REQUEST_BYTES)
        ]
    threads.map_requests(lambda request: RemoteFile.download(*request), requests)
