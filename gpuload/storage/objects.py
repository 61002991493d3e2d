"""HTTP, S3 and Google Cloud Storage, through obstore."""

import base64
import functools
import importlib
import os
import re
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from gpuload.common.optional import require
from gpuload.errors import FallbackWarning, ReadError
from gpuload.storage.remote import Client, RemotePath, Reply
from gpuload.storage.urls import without_secrets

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
_UNSERVED_RANGE = ("400", "416", "501")
_SETTLING = timedelta(seconds=3)  # Last-Modified counts whole seconds


def url_location(url: str, options: Mapping[str, Any] | None) -> RemotePath:
    parts = urlsplit(url)
    if parts.scheme not in SCHEMES or not parts.netloc:
        raise ValueError(
            f"{without_secrets(url)} cannot be read: give a local path, or a URL that starts with "
            f"one of {', '.join(f'{scheme}://' for scheme in (*SCHEMES, 'file'))}"
        )
    web = parts.scheme.startswith("http")
    key = unquote(parts.path) if web else url.partition("://")[2].partition("/")[2]
    root = f"{parts.scheme}://{parts.netloc}" + f"/?{parts.query}" * (web and bool(parts.query))
    settings = {_ALIASES.get(name, name): value for name, value in (options or {}).items()}
    return RemotePath(_client(root, settings), "/".join(filter(None, key.split("/"))))


_CLIENTS: dict[tuple[str, str], "_ObjectClient"] = {}
_CLIENTS_KEPT = 64


def _client(root: str, options: dict[str, Any]) -> "_ObjectClient":
    """Arrays on one server share their connections."""
    environment = [(k, v) for k, v in os.environ.items() if k.startswith(("AWS_", "GOOGLE_"))]
    key = (root, repr((options, environment)))
    if len(_CLIENTS) > _CLIENTS_KEPT:
        _CLIENTS.clear()
    return _CLIENTS.get(key) or _CLIENTS.setdefault(key, _ObjectClient(root, options))


class _ObjectClient(Client):
    def __init__(self, root: str, options: dict[str, Any]) -> None:
        self._root, self._options = root, options
        self.name = without_secrets(root).rstrip("/")
        self._stores: dict[int, Any] = {}  # by process; a child must not touch its parent's
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _client, (self._root, self._options)

    def get(self, key: str, offset: int, nbytes: int | None) -> Reply | None:
        store = self._store()
        request = {"suffix": -offset} if offset < 0 else (offset, offset + (nbytes or 0))
        try:
            result = store.get(key, options={} if nbytes is None else {"range": request})
            meta, (low, high) = result.meta, result.range
            data = np.frombuffer(result.bytes(), np.uint8)
        except FileNotFoundError:
            return None
        except Exception as error:
            kind, reason = type(error).__name__, self._reason(error)
        else:
            if len(data) != high - low:
                raise ReadError(f"{self.name_of(key)} sent {len(data)} of {high - low} bytes")
            return Reply(
                data, low, meta["size"], (meta["e_tag"], meta["last_modified"]), _settled(meta)
            )
        # Raised out here, so that obstore's error, which quotes the full URL, is not attached.
        ignored = kind == "NotSupportedError"
        if nbytes is None or not (ignored or reason.startswith(_UNSERVED_RANGE, 5)):
            raise ReadError(f"{self.name_of(key)} cannot be read: {reason}")
        reply = self.get(key, 0, None)
        if reply is not None and reply.size > max(nbytes, 1 << 20) and not self._warned:
            self._warned = True
            message = f"{self.name} does not serve ranges, so whole files are downloaded"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        return reply

    def children(self, key: str) -> list[str] | None:
        if self._root.startswith("http"):
            return None
        try:
            found = self._store().list_with_delimiter(key or None)
        except Exception:  # reading is often allowed where listing is not
            return None
        paths = [*found["common_prefixes"], *[each["path"] for each in found["objects"]]]
        return sorted(path.rpartition("/")[2] for path in paths)

    def _reason(self, error: Exception) -> str:
        """Of a refusal only the status is told, since its body may quote the credentials."""
        text = str(error).split("\n\nDebug source")[0]
        tries = re.search(r"after (\d+) retries", text)
        if status := re.search(r"status code: (\d{3}[\w ]*)", text):
            hint = ""
            if status[1].startswith(("401", "403")) and not self._root.startswith("http"):
                hint = ". For a public bucket, pass storage_options={'anon': True}"
            return f"HTTP {status[1]}{f', {tries[0]}' if tries else ''}{hint}"
        secrets = [urlsplit(self._root).query, *map(str, self._options.values())]
        for secret in secrets:
            text = text.replace(secret, "...") if len(secret) > 5 and "://" not in secret else text
        return without_secrets(text)

    def _store(self) -> Any:
        process = os.getpid()
        if process not in self._stores:
            with _STARTING:
                if process not in self._stores:
                    self._stores[process] = _connect(self._root, dict(self._options))
        return self._stores[process]


def _settled(meta: dict[str, Any]) -> bool:
    """An ETag that is a hash can be trusted at once. Many servers make theirs from the time."""
    if re.fullmatch(r'"?[0-9a-f]{32,}(-\d+)?"?', meta["e_tag"] or ""):
        return True
    modified = meta["last_modified"]  # 1970 if the server does not say
    return bool(meta["e_tag"] or modified.timestamp()) and datetime.now(UTC) - modified > _SETTLING


def _connect(root: str, options: dict[str, Any]) -> Any:
    stores, parts = _obstore(os.getpid()), urlsplit(root)
    # A retry may begin until half the deadline has passed, and may take the other half.
    half = timedelta(seconds=float(options.pop("deadline", DEADLINE_SECONDS)) / 2)
    backoff = {"init_backoff": half / 150, "max_backoff": half / 8, "base": 3}
    retry = {"max_retries": options.pop("retries", RETRIES), "backoff": backoff}
    retry["retry_timeout"] = half * 0.85
    endpoint = options.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL") or ""
    client = {
        "allow_http": parts.scheme == "http" or str(endpoint).startswith("http:"),
        "connect_timeout": half / 3,
        "read_timeout": half * 0.6,
        "timeout": timedelta(hours=1),  # a download that keeps moving is not cut off
        "default_headers": dict(options.pop("headers", {})),
    } | options.pop("client_options", {})
    if parts.username and parts.scheme.startswith("http"):
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        client["default_headers"]["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    if parts.scheme == "s3":
        options = _with_aws_profile(options)
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    try:
        if not parts.scheme.startswith("http"):
            return stores.from_url(url, client_options=client, retry_config=retry, **options)
        if not options:
            return stores.HTTPStore(url, client_options=client, retry_config=retry)
        reason = "HTTP takes only headers, deadline, retries and client_options"
    except Exception as error:
        reason = f"obstore raised {type(error).__name__}"  # its text may quote a value
    raise ValueError(f"{without_secrets(url)} cannot be opened with {sorted(options)}: {reason}")


def _with_aws_profile(options: dict[str, Any]) -> dict[str, Any]:
    """obstore reads AWS's variables and machine roles, but leaves its files to boto3."""
    profile = options.pop("profile", None)
    names = {name.removeprefix("aws_") for name in options}
    given = names & {"access_key_id", "credential_provider"} or options.get("skip_signature")
    if not profile:
        shared = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
        filed = "AWS_PROFILE" in os.environ or os.path.exists(os.path.expanduser(shared))
        if given or not filed or {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & os.environ.keys():
            return options
    session = require("boto3", "use the credentials in ~/.aws").Session(profile_name=profile)
    provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider(session)
    return options | {"credential_provider": provider}


@functools.lru_cache(1)
def _obstore(process: int) -> Any:
    """`obstore.store`.

    obstore's threads do not survive `fork`, and every request in the child would wait for them
    for ever. So a child loads a second copy of the package, which starts threads of its own.
    """
    module = require("obstore.store", "read from URLs")
    if not _INHERITED:
        return module
    _INHERITED[:] = [sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] == "obstore"]
    package = os.path.dirname(module.__file__)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(package, f"{folder}/obstore")
        sys.path.insert(0, folder)
        try:
            fresh = importlib.import_module("obstore.store")
            sys.modules["obstore"].__path__ = [package]
            return fresh
        finally:
            sys.path.remove(folder)


_STARTING = threading.Lock()
_INHERITED: list[Any] = []  # modules from before a fork


def _after_fork() -> None:
    global _STARTING
    _STARTING = threading.Lock()
    if "obstore" in sys.modules:
        _INHERITED.append(sys.modules["obstore"])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
