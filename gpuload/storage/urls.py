"""From a URL to its location, on a web server or in a bucket."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from gpuload.storage.buckets import BucketClient
from gpuload.storage.paths import SCHEMES, without_secrets
from gpuload.storage.remote import RemotePath
from gpuload.storage.servers import shared_client
from gpuload.storage.web import WebClient


def url_location(url: str, options: Mapping[str, Any] | None) -> RemotePath:
    parts = urlsplit(url)
    if parts.scheme not in SCHEMES or not parts.netloc:
        raise ValueError(
            f"{without_secrets(url)} cannot be read: give a local path, or a URL that starts with "
            f"one of {', '.join(f'{scheme}://' for scheme in (*SCHEMES, 'file'))}"
        )
    root = f"{parts.scheme}://{parts.netloc}"
    key = url.partition("://")[2].partition("/")[2]  # in a bucket, "?" and "%" are literal
    is_web = parts.scheme.startswith("http")
    if is_web:
        key = unquote(parts.path)
        root = f"{root}/?{parts.query}" if parts.query else root
    client = shared_client(WebClient if is_web else BucketClient, root, dict(options or {}))
    return RemotePath(client, "/".join(filter(None, key.split("/"))))
