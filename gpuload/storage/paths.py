"""Paths and URLs as people type them, and as messages may show them."""

import os
import re
import unicodedata
from urllib.parse import urlsplit

_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\")>]*")


def is_url(where: str | os.PathLike[str]) -> bool:
    return isinstance(where, str) and "://" in where and not where.lower().startswith("file://")


def without_secrets(text: str) -> str:
    """`text` with the user, password and query of every URL in it left out."""
    return _URL_QUERY.sub(r"\1", _URL_LOGIN.sub("", text))


def local_path(where: str | os.PathLike[str]) -> str:
    """An absolute path. Accents may be typed in another Unicode form than the disk has them in."""
    text = os.fsdecode(where)
    if text.lower().startswith("file://"):
        url = urlsplit(text, allow_fragments=False)
        if url.netloc not in ("", "localhost"):
            raise ValueError(f"{text} names a host: write file:///, with three slashes")
        from urllib.request import url2pathname  # slow to import

        text = url2pathname(f"{url.path}?{url.query}" if url.query else url.path)
    path = os.path.abspath(os.path.expanduser(text))
    if path.isascii():
        return path
    forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, forms), path)
