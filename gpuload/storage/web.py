"""HTTP and HTTPS, through libcurl.

obstore cannot serve here: it hides `Retry-After`, and gives each signed URL connections of its own.
A client in Python holds the GIL several times as long for each request.
"""

import base64
import functools
import math
import os
import re
import string
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import numpy as np

from gpuload.common.optional import require
from gpuload.runtime.buffers import BufferPool
from gpuload.runtime.fork import after_fork
from gpuload.storage import servers
from gpuload.storage.remote import NO_BYTES, Reply
from gpuload.storage.servers import Failure, ServerClient, Wanted

_LITERAL = "/!$&'()*+,;=:@"  # what a URL's path may hold without an escape
_HEADER_LINE = re.compile(r"[\w!#$%&'*+.^`|~-]+: [\t -~\x80-\xff]*", re.ASCII)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_TRANSIENT = (408, 429, 500, *range(502, 600))
_REDIRECTS = 10
_MAX_HOSTS = 16
_HANDLE_DESCRIPTORS = 2  # that a handle takes beside its connections
# Idle handles, by process: a child must neither use nor close its parent's. Each serves one request
# at a time, and keeps a connection to each of its last few hosts. So the limit on requests bounds
# the connections, whatever the URLs.
_IDLE: defaultdict[int, list[Any]] = defaultdict(list)
_BODIES = BufferPool(max_idle_bytes=256 << 20)
after_fork(_BODIES.reset)


class _Body:
    """Takes a reply as it comes. The bytes that were asked for go into memory that is reused."""

    def __init__(self, expected: int) -> None:
        self._memory = _BODIES.take(expected)
        self._view = memoryview(self._memory.data)
        self._filled = 0
        self._further: list[bytes] = []

    def write(self, data: bytes) -> None:
        end = self._filled + len(data)
        if self._further or end > len(self._view):
            self._further.append(data)
        else:
            self._view[self._filled : end] = data
            self._filled = end

    def joined(self) -> np.ndarray:
        first = self._memory[: self._filled]
        if not self._further:
            return first
        return np.frombuffer(b"".join([first.data, *self._further]), np.uint8)


class _Response(NamedTuple):
    status: int
    headers: dict[str, str]  # the names are in lower case
    body: np.ndarray
    retry_after: int  # seconds, or 0


class WebClient(ServerClient):
    def __init__(self, root: str, options: dict[str, Any]) -> None:
        from urllib.request import getproxies, proxy_bypass  # slow to import

        super().__init__(root, options)
        if unknown := sorted(self.options.keys() - {"headers"}):
            raise ValueError(
                f"{self.name} cannot be opened with {unknown}: HTTP takes only headers, deadline "
                "and retries. Name a proxy in $HTTPS_PROXY, and certificates in $SSL_CERT_FILE"
            )
        parts = urlsplit(root)
        host = parts.netloc.rpartition("@")[2]
        self._start = (
            f"{parts.scheme}://{host if host.isascii() else host.encode('idna').decode()}/"
        )
        self._query = f"?{quote(parts.query, string.punctuation)}" if parts.query else ""
        headers = {"Accept-Encoding": "identity"} | dict(self.options.get("headers", {}))
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        lines = [f"{name}: {value}" for name, value in headers.items()]
        if not all(map(_HEADER_LINE.fullmatch, lines)):
            raise ValueError(f"a header for {self.name} holds a character that HTTP forbids")
        self._headers = [line.encode("latin-1") for line in lines]
        query = parse_qsl(parts.query, keep_blank_values=True)
        self.scope = servers.scope_of([*query, *headers.items()])
        proxies = {} if proxy_bypass(host) else getproxies()
        self._proxy = proxies.get(parts.scheme) or proxies.get("all") or ""

    def attempt(self, key: str, wanted: Wanted | None, seconds: float) -> Reply | None:
        url = self._start + quote(key, _LITERAL) + self._query
        timeout = min(seconds, 0.3 * self.deadline)
        headers = self._headers
        if wanted == (0, 0):
            response = self._send(url, headers, timeout, head=True)
            if response.status in _TRANSIENT:
                raise _failure_of(response)
            length = response.headers.get("content-length", "")
            if response.status == 200 and length.isdecimal() and int(length):
                return _reply_with(response, NO_BYTES, 0, int(length))
            wanted = 0, 1  # a URL may be signed for GET alone, and some servers have no HEAD
        if wanted is not None:
            offset, nbytes = wanted
            span = offset if offset < 0 else f"{offset}-{offset + nbytes - 1}"
            headers = [*headers, f"Range: bytes={span}".encode()]
        response = self._send(url, headers, timeout, wanted[1] if wanted else 0)
        if response.status == 404:
            return None
        if response.status not in (200, 206):
            raise _failure_of(response)
        return _reply_of(response)

    def _send(
        self,
        url: str,
        headers: list[bytes],
        timeout: float,
        expected: int = 0,
        *,
        head: bool = False,
    ) -> _Response:
        """The timeout is for each wait, so a download that keeps moving is not cut off."""
        curl = _pycurl()
        idle = _IDLE[os.getpid()]
        try:
            handle = idle.pop()
        except IndexError:
            handle = _new_handle()
        lines: list[bytes] = []
        body = _Body(expected)
        try:
            handle.setopt(curl.URL, url)
            handle.setopt(curl.NOBODY if head else curl.HTTPGET, True)
            handle.setopt(curl.HTTPHEADER, headers)
            handle.setopt(curl.PROXY, self._proxy)
            handle.setopt(curl.CONNECTTIMEOUT_MS, math.ceil(1000 * timeout))
            handle.setopt(curl.LOW_SPEED_TIME, math.ceil(timeout))
            handle.setopt(curl.HEADERFUNCTION, lines.append)
            handle.setopt(curl.WRITEFUNCTION, body.write)
            handle.perform()
            status, wait = handle.getinfo(curl.RESPONSE_CODE), handle.getinfo(curl.RETRY_AFTER)
            return _Response(status, _last_headers(lines), body.joined(), max(wait, 0))
        except curl.error as error:
            raise Failure(self.without_secrets(str(error.args[-1])), transient=True) from None
        finally:
            handle.setopt(curl.WRITEFUNCTION, len)  # or the handle would keep the body
            idle.append(handle)


def _last_headers(lines: list[bytes]) -> dict[str, str]:
    """Those of redirects and of a proxy come first. An empty line ends each group."""
    text = b"".join(lines).decode("latin-1").replace("\r", "").rstrip().rpartition("\n\n")[2]
    fields = (line.partition(":") for line in text.split("\n"))
    return {name.lower(): value.strip() for name, _, value in fields}


def _failure_of(response: _Response) -> Failure:
    """It tells only the status, since the body may quote the credentials."""
    from http.client import responses

    status = response.status
    reason = f"HTTP {status} {responses.get(status, '')}".strip()
    if status not in _TRANSIENT:
        return Failure(reason, status)
    return Failure(reason, status, transient=True, wait=response.retry_after or None)


def _reply_of(response: _Response) -> Reply:
    header = response.headers.get
    data = response.body
    start, size = 0, len(data)
    if response.status == 206:
        if (span := _CONTENT_RANGE.fullmatch(header("content-range", ""))) is None:
            raise Failure("it does not say which bytes it sent", 416)
        start, last, size = map(int, span.groups())
        if len(data) != last + 1 - start:
            raise Failure(f"it sent {len(data)} of {last + 1 - start} bytes", transient=True)
    elif not (header("content-length") or "chunked" in header("transfer-encoding", "").lower()):
        raise Failure("it sends no Content-Length, so a cut reply could not be noticed")
    return _reply_with(response, data, start, size)


def _reply_with(response: _Response, data: np.ndarray, start: int, size: int) -> Reply:
    e_tag, modified = response.headers.get("etag"), response.headers.get("last-modified")
    return Reply(data, start, size, (e_tag, modified), servers.is_settled(e_tag, _date(modified)))


@functools.lru_cache(1024)
def _date(text: str | None) -> datetime | None:
    from email.utils import parsedate_to_datetime

    try:
        return parsedate_to_datetime(text or "").replace(tzinfo=UTC)
    except ValueError:
        return None


@functools.cache
def _pycurl() -> Any:
    return require("pycurl", "read from web servers")


def _new_handle() -> Any:
    import ssl  # slow to import

    curl = _pycurl()
    descriptors = servers.descriptor_limit() // 2 // servers.request_limit()
    trusted = ssl.get_default_verify_paths()
    options = {
        curl.NOSIGNAL: True,  # threads need this
        curl.HTTP_VERSION: curl.CURL_HTTP_VERSION_1_1,
        curl.FOLLOWLOCATION: True,
        curl.MAXREDIRS: _REDIRECTS,
        curl.REDIR_PROTOCOLS: curl.PROTO_HTTP | curl.PROTO_HTTPS,
        curl.MAXCONNECTS: min(descriptors - _HANDLE_DESCRIPTORS, _MAX_HOSTS),
        curl.LOW_SPEED_LIMIT: 1,  # bytes a second
        curl.BUFFERSIZE: 256 << 10,
        curl.CAINFO: trusted.cafile,
        curl.CAPATH: trusted.capath,
    }
    handle = curl.Curl()
    for option, value in options.items():
        if value is not None:
            handle.setopt(option, value)
    return handle
