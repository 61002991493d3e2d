"""HTTP and HTTPS, through urllib3.

obstore cannot serve here: it hides `Retry-After`, and gives each signed URL connections of its own.
"""

import base64
import contextlib
import functools
import logging
import re
import threading
from datetime import UTC, datetime
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

import numpy as np

from gpuload.common.optional import require
from gpuload.runtime.fork import after_fork
from gpuload.storage import servers
from gpuload.storage.remote import Reply
from gpuload.storage.servers import Failure, ServerClient, Wanted

_LITERAL = "/!$&'()*+,;=:@"  # what a URL's path may hold without an escape
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_TRANSIENT = (408, 429, 500, *range(502, 600))
_REDIRECTS = 10
_MAX_HOSTS = 16
_LOGGERS = ("connection", "connectionpool", "poolmanager", "util.retry")  # these quote URLs
_ASKING: set[int] = set()  # the threads that are inside urllib3 for us
# Idle pool managers, by proxy. Each serves one request at a time, and keeps a connection to each of
# its last few hosts. So the limit on requests bounds the connections, whatever the URLs.
_IDLE: dict[str | None, list[Any]] = {}
after_fork(_IDLE.clear)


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
        self._start = f"{parts.scheme}://{host}/"
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = dict(self.options.get("headers", {})) | _login(parts, "Authorization")
        proxies = {} if proxy_bypass(host) else getproxies()
        self._proxy = proxies.get(parts.scheme) or proxies.get("all")

    def attempt(self, key: str, wanted: Wanted | None, seconds: float) -> Reply | None:
        headers = self._headers
        if wanted is not None:
            offset, nbytes = wanted
            span = offset if offset < 0 else f"{offset}-{offset + nbytes - 1}"
            headers = headers | {"Range": f"bytes={span}"}
        url = self._start + quote(key, _LITERAL) + self._query
        response = self._send(url, headers, min(seconds, 0.3 * self.deadline))
        if response.status == 404:
            return None
        if response.status not in (200, 206):
            raise _failure_of(response)
        return _reply_of(response)

    def _send(self, url: str, headers: dict[str, str], timeout: float) -> Any:
        """The timeout is for each wait, so a download that keeps moving is not cut off."""
        faults = _urllib3().exceptions
        idle = _IDLE.setdefault(self._proxy, [])
        try:
            manager = idle.pop()
        except IndexError:
            manager = _new_manager(self._proxy)
        _ASKING.add(threading.get_ident())
        try:
            return manager.urlopen(
                "GET", url, headers=headers, timeout=timeout, decode_content=False
            )
        except ValueError:  # its text quotes the culprit
            raise Failure("its address or a header holds a character that HTTP forbids") from None
        except faults.HTTPError as error:
            cause = error.reason if isinstance(error, faults.MaxRetryError) else error
            raise Failure(self.without_secrets(str(cause)), transient=True) from None
        finally:
            _ASKING.discard(threading.get_ident())
            idle.append(manager)


def _failure_of(response: Any) -> Failure:
    """It tells only the status, since the body may quote the credentials."""
    from http.client import responses

    status, wait = response.status, None
    with contextlib.suppress(_urllib3().exceptions.InvalidHeader):
        wait = _urllib3().Retry().get_retry_after(response)
    reason = f"HTTP {status} {responses.get(status, '')}".strip()
    if status not in _TRANSIENT:
        return Failure(reason, status)
    return Failure(reason, status, transient=True, wait=wait or None)


def _reply_of(response: Any) -> Reply:
    header = response.headers.get
    data = np.frombuffer(response.data, np.uint8)
    start, size = 0, len(data)
    if response.status == 206:
        if (span := _CONTENT_RANGE.fullmatch(header("Content-Range", ""))) is None:
            raise Failure("it does not say which bytes it sent", 416)
        start, last, size = map(int, span.groups())
        if len(data) != last + 1 - start:
            raise Failure(f"it sent {len(data)} of {last + 1 - start} bytes", transient=True)
    elif response.length_remaining is None and not response.chunked:
        raise Failure("it sends no Content-Length, so a cut reply could not be noticed")
    e_tag, modified = header("ETag"), header("Last-Modified")
    return Reply(data, start, size, (e_tag, modified), servers.is_settled(e_tag, _date(modified)))


@functools.lru_cache(1024)
def _date(text: str | None) -> datetime | None:
    from email.utils import parsedate_to_datetime

    try:
        return parsedate_to_datetime(text or "").replace(tzinfo=UTC)
    except ValueError:
        return None


def _login(url: SplitResult, header: str) -> dict[str, str]:
    login = unquote(f"{url.username}:{url.password or ''}").encode()
    return {header: f"Basic {base64.b64encode(login).decode()}"} if url.username else {}


@functools.cache
def _urllib3() -> Any:
    """Its log is silenced during our requests, since their URLs may hold tokens."""
    for name in _LOGGERS:
        logging.getLogger(f"urllib3.{name}").addFilter(lambda record: record.thread not in _ASKING)
    return require("urllib3", "read from web servers")


@functools.cache
def _tls() -> Any:
    """One for all connections, since loading the system's certificates is slow."""
    context = _urllib3().util.create_urllib3_context()
    context.load_default_certs()
    return context


def _new_manager(proxy: str | None) -> Any:
    urllib3 = _urllib3()
    hosts = servers.descriptor_limit() // 2 // servers.request_limit()
    only_redirects = urllib3.Retry(
        None, connect=0, read=0, other=0, redirect=_REDIRECTS, respect_retry_after_header=False
    )
    options = {"num_pools": min(hosts, _MAX_HOSTS), "retries": only_redirects}
    if proxy is None:
        return urllib3.PoolManager(ssl_context=_tls(), **options)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = _login(urlsplit(proxy), "Proxy-Authorization")
    return urllib3.ProxyManager(proxy, proxy_headers=login, ssl_context=_tls(), **options)
