"""S3 and Google Cloud Storage, through obstore."""

import importlib
import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from gpuload.common.optional import require
from gpuload.storage import obstore_fork, servers
from gpuload.storage.remote import Reply, interruptibly
from gpuload.storage.servers import Failure, ServerClient, Wanted

# What fsspec's users write, and obstore's name for it.
_ALIASES = {
    "anon": "skip_signature",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "endpoint_url": "endpoint",
}
_ENDPOINT = re.compile(r"^(aws_|google_)?(endpoint|base_url)", re.IGNORECASE)
# How S3's answers to a request in the wrong region appear in obstore's errors, which have one type.
_MISDIRECTED = re.compile(r"redirect without LOCATION|status code: (301|400)")


class BucketClient(ServerClient):
    def __init__(self, root: str, options: dict[str, Any]) -> None:
        super().__init__(root, {_ALIASES.get(name, name): value for name, value in options.items()})
        self._stores: dict[int, Any] = {}  # by process; a child must not touch its parent's
        self._region: str | None = None  # of an S3 bucket, once the server has named it
        settings = self.options | dict(os.environ)
        endpoints = {name: str(v) for name, v in settings.items() if _ENDPOINT.search(name)}
        self.scope = servers.scope_of((endpoints | dict(self.options.get("headers", {}))).items())

    def attempt(self, key: str, wanted: Wanted | None, seconds: float) -> Reply | None:
        self._store()  # wrong options raise their own error
        options: dict[str, Any] = {}
        if wanted is not None:
            offset, nbytes = wanted[0], max(wanted[1], 1)
            options["range"] = {"suffix": -offset} if offset < 0 else (offset, offset + nbytes)
        try:
            result = self._ask(lambda store: store.get(key, options=options))
            meta, (start, stop) = result.meta, result.range
            data = np.frombuffer(result.bytes(), np.uint8)
        except FileNotFoundError:
            return None
        except Exception as error:
            raise self._failure_of(error) from None
        if len(data) != stop - start:
            raise Failure(f"it sent {len(data)} of {stop - start} bytes", transient=True)
        e_tag, modified = meta["e_tag"], meta["last_modified"]
        tag = e_tag, modified.timestamp()
        return Reply(data, start, meta["size"], tag, servers.is_settled(e_tag, modified))

    def _failure_of(self, error: Exception) -> Failure:
        """obstore's errors have the status only as text, and none of the reply's headers."""
        text = str(error).split("\n\nDebug source")[0]
        if type(error).__name__ == "NotSupportedError":  # a forked child has its own class
            return Failure("it ignores ranges", 416)
        if (found := re.search(r"status code: ((\d{3})[\w ]*)", text)) is None:
            return Failure(self.without_secrets(text))  # obstore has retried it
        reason, status = f"HTTP {found[1]}", int(found[2])  # the body may quote the credentials
        if status in (401, 403):
            reason += ". For a public bucket, pass storage_options={'anon': True}"
        if status in (429, 503):  # with no Retry-After to go by, keep asking until the deadline
            return Failure(reason, status, transient=True, wait=self.deadline / 15)
        return Failure(reason, status)

    def children(self, key: str) -> list[str] | None:
        try:
            found = interruptibly(self._ask, lambda store: store.list_with_delimiter(key or None))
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
        """An obstore store. The options that are ours are popped, and obstore gets the rest."""
        obstore = obstore_fork.load(os.getpid())
        options = dict(self.options)
        if self._region:
            options.pop("aws_region", None)
            options["region"] = self._region
        # obstore's own retries also serve listing and credentials. One may begin until half the
        # deadline has passed, and may take the other half.
        half = timedelta(seconds=self.deadline / 2)
        backoff = {"init_backoff": half / 150, "max_backoff": half / 8, "base": 3}
        retry = {"max_retries": self.retries, "backoff": backoff, "retry_timeout": half * 0.85}
        endpoint = options.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL") or ""
        client = {
            "allow_http": str(endpoint).startswith("http:"),
            "connect_timeout": half / 3,
            "read_timeout": half * 0.6,
            "timeout": timedelta(hours=1),  # a download that keeps moving is not cut off
            "default_headers": dict(options.pop("headers", {})),
        } | options.pop("client_options", {})
        if self.root.startswith("s3:"):
            options = _with_aws_profile(options)
        try:
            return obstore.from_url(self.name, client_options=client, retry_config=retry, **options)
        except Exception as error:
            reason = f"obstore raised {type(error).__name__}"  # its text may quote a value
        raise ValueError(f"{self.name} cannot be opened with {sorted(options)}: {reason}")

    def _ask(self, request: Callable[[Any], Any]) -> Any:
        """Make a request of the store, and again if its bucket lies in another region."""
        store = self._store()
        try:
            return request(store)
        except Exception as error:
            if self.root.startswith("s3:") and _MISDIRECTED.search(str(error)):
                self._find_region()
            if self._store() is store:
                raise
        return request(self._store())

    def _find_region(self) -> None:
        from gpuload.storage.s3_region import region_of  # urllib is slow to import

        region = self._region or region_of(urlsplit(self.root).netloc, self.options)
        with obstore_fork.lock:
            if region and not self._region:
                self._region = region
                self._stores[os.getpid()] = self._connect()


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
