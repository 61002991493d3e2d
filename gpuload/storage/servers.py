"""What web servers and buckets share: the limit on requests, retries, and messages."""

import hashlib
import os
import random
import re
import threading
import time
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from gpuload.errors import AccessDenied, FallbackWarning, ReadError
from gpuload.runtime import threads
from gpuload.storage.paths import without_secrets
from gpuload.storage.remote import Client, Reply, interruptibly

Wanted = tuple[int, int]  # an offset, which counts from the end if it is negative, and a size
_DEADLINE_SECONDS = 30.0
_RETRIES = 5
_MAX_REQUESTS = 256
_CLIENTS: dict[tuple[str, str], "ServerClient"] = {}
_CLIENTS_KEPT = 64
_PERMITS: dict[int, threading.Semaphore] = {}
# The header with credentials, and the parts of a URL that S3, Google, CloudFront or Azure signed.
_GRANTS = re.compile(
    r"authorization|x-(amz|goog)-(algorithm|credential|date|expires|security-token|signature)"
    r"|awsaccesskeyid|googleaccessid|expires|policy|signature|key-pair-id|sig|s[et]|sk[et]",
    re.IGNORECASE,
)
_SETTLING = timedelta(seconds=3)  # Last-Modified counts in full seconds


class Failure(Exception):
    """One attempt at a request has failed. The reason holds no secret.

    Args:
        transient: Another attempt may succeed.
        wait: The seconds for which the server is busy.
    """

    def __init__(
        self, reason: str, status: int = 0, *, transient: bool = False, wait: float | None = None
    ) -> None:
        self.reason, self.status = reason, status
        self.transient, self.wait = transient, wait


class _RangeRefused(ReadError):
    """The server does not serve this byte range, but may serve the whole file."""


_ERRORS = {403: AccessDenied}
_RANGE_ERRORS = _ERRORS | dict.fromkeys((400, 416, 501), _RangeRefused)


def descriptor_limit() -> int:
    """`ulimit -n`. Windows has no such limit on sockets."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else 1 << 20


def request_limit() -> int:
    """How many requests this process may have in flight. Each takes a few file descriptors."""
    return min(descriptor_limit() // 8, _MAX_REQUESTS)


def _permits() -> threading.Semaphore:
    """Each process makes its own at its first request. A child inherits no request in flight."""
    process = os.getpid()
    return _PERMITS.get(process) or _PERMITS.setdefault(
        process, threading.Semaphore(request_limit())
    )


class ServerClient(Client):
    """A subclass makes single attempts. `options` keeps those of the user's that are its own."""

    def __init__(self, root: str, options: dict[str, Any]) -> None:
        self.name = without_secrets(root).rstrip("/")
        self.root = root
        self.options = dict(options)
        self.deadline = float(self.options.pop("deadline", _DEADLINE_SECONDS))
        self.retries = self.options.pop("retries", _RETRIES)
        self._given = options
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_client, (type(self), self.root, self._given)

    def attempt(self, key: str, wanted: Wanted | None, seconds: float) -> Reply | None:
        """Ask once, or raise `Failure`. `seconds` are left until the deadline."""
        raise NotImplementedError

    def get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        return interruptibly(self._get, key, offset, nbytes)

    def _get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        if nbytes is None:
            return self._request(key, None)
        try:
            reply = self._request(key, (offset, nbytes))
        except _RangeRefused:
            reply = self._request(key, None)
        if reply is not None and len(reply.data) > max(nbytes, 1 << 20) and not self._warned:
            self._warned = True
            message = f"{self.name} does not serve ranges, so whole files are downloaded"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        return reply

    def _request(self, key: str, wanted: Wanted | None) -> Reply | None:
        """Attempt it until the retries or the time run out. A busy server uses up only time."""
        with _permits():
            threads.check_stop()
            give_up = time.monotonic() + self.deadline
            retries = 0
            left = self.deadline
            while True:
                try:
                    return self.attempt(key, wanted, left)
                except Failure as error:
                    failure = error
                backoff = self.deadline * min(3**retries / 300, 1 / 16) * random.uniform(0.5, 1)
                pause = (failure.wait or 0) + backoff
                left = give_up - time.monotonic() - pause
                if not failure.transient or retries >= self.retries or left <= 0:
                    # Raised out here, so that no error that quotes the full URL is attached.
                    raise self._error(key, wanted, failure, retries)
                retries += failure.wait is None
                _sleep(pause)

    def _error(self, key: str, wanted: Wanted | None, failure: Failure, retries: int) -> ReadError:
        reason = failure.reason
        if failure.wait is not None and retries < self.retries:
            reason += (
                f". The server is busy for longer than {self.deadline:g} s: to wait for it, pass "
                "more seconds in storage_options={'deadline': ...}"
            )
        elif retries:
            reason += f", after {retries} retries"
        kind = (_RANGE_ERRORS if wanted else _ERRORS).get(failure.status, ReadError)
        return kind(f"{self.name_of(key)} cannot be read: {reason}")

    def without_secrets(self, text: str) -> str:
        for secret in (urlsplit(self.root).query, *map(str, self.options.values())):
            if len(secret) > 5 and "://" not in secret:
                text = text.replace(secret, "...")
        return without_secrets(text)


def shared_client(kind: type[ServerClient], root: str, options: dict[str, Any]) -> ServerClient:
    """Arrays below one root share a client, and so what is cached of its files."""
    environment = [(k, v) for k, v in os.environ.items() if k.startswith(("AWS_", "GOOGLE_"))]
    key = (root, repr((options, environment)))
    if len(_CLIENTS) > _CLIENTS_KEPT:
        _CLIENTS.clear()
    return _CLIENTS.get(key) or _CLIENTS.setdefault(key, kind(root, options))


def scope_of(settings: Iterable[tuple[str, Any]]) -> str:
    """A hash of headers or a query, without those that only grant access and change often."""
    kept = sorted(f"{name}={value}" for name, value in settings if not _GRANTS.fullmatch(name))
    return hashlib.sha256(repr(kept).encode()).hexdigest()


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, threads.POLL_SECONDS))
        threads.check_stop()


def is_settled(e_tag: str | None, modified: datetime | None) -> bool:
    """An ETag that is a hash can be trusted at once. Many servers make theirs from the time."""
    if re.fullmatch(r'"?[0-9a-f]{32,}(-\d+)?"?', e_tag or ""):
        return True
    if modified is None or not modified.timestamp():  # obstore gives 0 if the server gives none
        return bool(e_tag)
    return datetime.now(UTC) - modified > _SETTLING
