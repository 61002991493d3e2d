"""HTTP, S3 and Google Cloud Storage, through obstore."""

import base64
import importlib
import os
import re
import warnings
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from gpuload.common.optional import require
from gpuload.errors import AccessDenied, FallbackWarning, ReadError
from gpuload.storage import obstore_fork
from gpuload.storage.paths import without_secrets
from gpuload.storage.remote import Client, RemotePath, Reply

SCHEMES = ("http", "https", "s3", "gs")
DEADLINE_SECONDS = 30.0
RETRIES = 5
# What fsspec's users write, and obstore's name for it.
_ALIASES = {
    "anon": "skip_signature",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "endpoint_url": "endpoint",
}
_SETTLING = timedelta(seconds=3)  # Last-Modified counts in full seconds
_CLIENTS: dict[tuple[str, str], "_ObjectClient"] = {}
_CLIENTS_KEPT = 64
# How S3's answers to a request in the wrong region appear in obstore's errors, which have one type.
_MISDIRECTED = re.compile(r"redirect without LOCATION|status code: (301|400)")


class _RangeRefused(ReadError):
    """The server does not serve this byte range, but may serve the whole file."""


def url_location(url: str, options: Mapping[str, Any] | None) -> RemotePath:
    parts = urlsplit(url)
    if parts.scheme not in SCHEMES or not parts.netloc:
        raise ValueError(
            f"{without_secrets(url)} cannot be read: give a local path, or a URL that starts with "
            f"one of {', '.join(f'{scheme}://' for scheme in (*SCHEMES, 'file'))}"
        )
    root = f"{parts.scheme}://{parts.netloc}"
    key = url.partition("://")[2].partition("/")[2]  # in a bucket, "?" and "%" are literal
    if parts.scheme.startswith("http"):
        key = unquote(parts.path)
        root = f"{root}/?{parts.query}" if parts.query else root
    settings = {_ALIASES.get(name, name): value for name, value in (options or {}).items()}
    return RemotePath(_client(root, settings), "/".join(filter(None, key.split("/"))))


def _client(root: str, options: dict[str, Any]) -> "_ObjectClient":
    """Arrays on one server share a client, and so its connections."""
    environment = [(k, v) for k, v in os.environ.items() if k.startswith(("AWS_", "GOOGLE_"))]
    key = (root, repr((options, environment)))
    if len(_CLIENTS) > _CLIENTS_KEPT:
        _CLIENTS.clear()
    return _CLIENTS.get(key) or _CLIENTS.setdefault(key, _ObjectClient(root, options))


class _ObjectClient(Client):
    def __init__(self, root: str, options: dict[str, Any]) -> None:
        self.name = without_secrets(root).rstrip("/")
        self._root = root
        self._options = options
        self._is_bucket = not root.startswith("http")
        self._stores: dict[int, Any] = {}  # by process; a child must not touch its parent's
        self._warned = False
        self._region: str | None = None  # of an S3 bucket, once the server has named it

    def __reduce__(self) -> tuple[Any, ...]:
        return _client, (self._root, self._options)

    def get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        if nbytes is None:
            return self._request(key, {})
        wanted = {"suffix": -offset} if offset < 0 else (offset, offset + nbytes)
        try:
            return self._request(key, {"range": wanted})
        except _RangeRefused:
            pass
        reply = self._request(key, {})
        if reply is not None and reply.size > max(nbytes, 1 << 20) and not self._warned:
            self._warned = True
            message = f"{self.name} does not serve ranges, so whole files are downloaded"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        return reply

    def _request(self, key: str, options: dict[str, Any]) -> Reply | None:
        self._store()  # wrong options raise their own error
        try:
            result = self._ask(lambda store: store.get(key, options=options))
            meta, (start, stop) = result.meta, result.range
            data = np.frombuffer(result.bytes(), np.uint8)
        except FileNotFoundError:
            return None
        except Exception as error:
            kind, reason = self._classify(error, ranged="range" in options)
        else:
            if len(data) != stop - start:
                raise ReadError(f"{self.name_of(key)} sent {len(data)} of {stop - start} bytes")
            tag = meta["e_tag"], meta["last_modified"]
            return Reply(data, start, meta["size"], tag, _is_settled(*tag))
        # Raised out here, so that obstore's error, which quotes the full URL, is not attached.
        raise kind(f"{self.name_of(key)} cannot be read: {reason}")

    def _classify(self, error: Exception, ranged: bool) -> tuple[type[ReadError], str]:
        """Our type for an error of obstore's, which has the status only as text; and a reason."""
        text = str(error).split("\n\nDebug source")[0]
        status = re.search(r"status code: ((\d{3})[\w ]*)", text)
        code = int(status[2]) if status else None
        if status:  # tell only the status, since the body may quote the credentials
            tries = re.search(r"after \d+ retries", text)
            reason = f"HTTP {status[1]}, {tries[0]}" if tries else f"HTTP {status[1]}"
        else:
            reason = self._without_secrets(text)
        if code in (401, 403) and self._is_bucket:
            reason += ". For a public bucket, pass storage_options={'anon': True}"
        ignored = type(error).__name__ == "NotSupportedError"  # a forked child has its own class
        if ranged and (ignored or code in (400, 416, 501)):
            return _RangeRefused, reason
        return AccessDenied if code == 403 else ReadError, reason

    def _without_secrets(self, text: str) -> str:
        for secret in (urlsplit(self._root).query, *map(str, self._options.values())):
            if len(secret) > 5 and "://" not in secret:
                text = text.replace(secret, "...")
        return without_secrets(text)

    def children(self, key: str) -> list[str] | None:
        if not self._is_bucket:
            return None
        try:
            found = self._ask(lambda store: store.list_with_delimiter(key or None))
        except Exception:  # reading is often allowed where listing is not
            return None
        paths = [*found["common_prefixes"], *[each["path"] for each in found["objects"]]]
        return sorted(path.rpartition("/")[2] for path in paths)

    def _store(self) -> Any:
        process = os.getpid()
        if process not in self._stores:
            with obstore_fork.lock:
                if process not in self._stores:
                    self._stores[process] = self._connect()
        return self._stores[process]

    def _connect(self) -> Any:
        options = dict(self._options)
        if self._region:
            options.pop("aws_region", None)
            options["region"] = self._region
        return _connect(self._root, options)

    def _ask(self, request: Callable[[Any], Any]) -> Any:
        """Make a request of the store, and again if its bucket lies in another region."""
        store = self._store()
        try:
            return request(store)
        except Exception as error:
            if self._root.startswith("s3:") and _MISDIRECTED.search(str(error)):
                self._find_region()
            if self._store() is store:
                raise
        return request(self._store())

    def _find_region(self) -> None:
        from gpuload.storage.s3_region import region_of  # urllib is slow to import

        region = self._region or region_of(urlsplit(self._root).netloc, self._options)
        with obstore_fork.lock:
            if region and not self._region:
                self._region = region
                self._stores[os.getpid()] = self._connect()


def _is_settled(e_tag: str | None, modified: datetime) -> bool:
    """An ETag that is a hash can be trusted at once. Many servers make theirs from the time."""
    if re.fullmatch(r'"?[0-9a-f]{32,}(-\d+)?"?', e_tag or ""):
        return True
    has_version = bool(e_tag or modified.timestamp())  # the time is 0 if the server gives none
    return has_version and datetime.now(UTC) - modified > _SETTLING


def _connect(root: str, options: dict[str, Any]) -> Any:
    """An obstore store. The options that are ours are popped, and obstore gets the rest."""
    obstore = obstore_fork.load(os.getpid())
    parts = urlsplit(root)
    is_web = parts.scheme.startswith("http")
    # A retry may begin until half the deadline has passed, and may take the other half.
    half = timedelta(seconds=float(options.pop("deadline", DEADLINE_SECONDS)) / 2)
    backoff = {"init_backoff": half / 150, "max_backoff": half / 8, "base": 3}
    retries = options.pop("retries", RETRIES)
    retry = {"max_retries": retries, "backoff": backoff, "retry_timeout": half * 0.85}
    endpoint = options.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL") or ""
    client = {
        "allow_http": parts.scheme == "http" or str(endpoint).startswith("http:"),
        "connect_timeout": half / 3,
        "read_timeout": half * 0.6,
        "timeout": timedelta(hours=1),  # a download that keeps moving is not cut off
        "default_headers": dict(options.pop("headers", {})),
    } | options.pop("client_options", {})
    if parts.username and is_web:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        client["default_headers"]["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    if parts.scheme == "s3":
        options = _with_aws_profile(options)
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    try:
        if not is_web:
            return obstore.from_url(url, client_options=client, retry_config=retry, **options)
        if not options:
            return obstore.HTTPStore(url, client_options=client, retry_config=retry)
        reason = "HTTP takes only headers, deadline, retries and client_options"
    except Exception as error:
        reason = f"obstore raised {type(error).__name__}"  # its text may quote a value
    raise ValueError(f"{without_secrets(url)} cannot be opened with {sorted(options)}: {reason}")


def _with_aws_profile(options: dict[str, Any]) -> dict[str, Any]:
    """obstore reads AWS's variables and machine roles, but leaves its files to boto3."""
    profile = options.pop("profile", None)
    names = {name.removeprefix("aws_") for name in options}
    in_options = names & {"access_key_id", "credential_provider"} or options.get("skip_signature")
    in_variables = {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & os.environ.keys()
    file = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    in_file = "AWS_PROFILE" in os.environ or os.path.exists(os.path.expanduser(file))
    if not profile and (in_options or in_variables or not in_file):
        return options
    session = require("boto3", "use the credentials in ~/.aws").Session(profile_name=profile)
    provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider(session)
    return options | {"credential_provider": provider}
