"""Paths and URLs as people type them, and as messages may show them."""

import os
import re
import unicodedata
from urllib.parse import urlsplit

SCHEMES = ("http", "https", "s3", "gs")
_URL_START = rf"(?:://|\b(?:{'|'.join(SCHEMES)}):/(?!/))"  # pathlib leaves one of the two slashes
_URL_LOGIN = re.compile(rf"({_URL_START})[^/\s]*@")
_URL_QUERY = re.compile(rf"({_URL_START}[^\n?]*)\?[^\s'\">]*")  # a path may hold spaces


def is_url(where: str | os.PathLike[str]) -> bool:
    return isinstance(where, str) and "://" in where and not where.lower().startswith("file://")


def without_secrets(text: str) -> str:
    """`text` with the user, password and query of every URL in it left out."""
    return _URL_QUERY.sub(r"\1", _URL_LOGIN.sub(r"\1", text))


def local_path(where: str | os.PathLike[str]) -> str:
    """An absolute path. Accents may be typed in another Unicode form than the disk has them in."""
    text = os.fsdecode(where)
    if text.lower().startswith("file://"):
        url = urlsplit(text, allow_fragments=False)
        if url.netloc not in ("", "localhost"):
            problem = f"{without_secrets(text)} names a host"
            raise ValueError(f"{problem}: write file:///, with three slashes")
        from urllib.request import url2pathname  # slow to import

        text = url2pathname(f"{url.path}?{url.query}" if url.query else url.path)
    elif is_url(text):
        raise ValueError(f"{without_secrets(text)} is a URL, but a local path is needed here")
    elif re.match(rf"({'|'.join(SCHEMES)}):/", text):
        raise ValueError(f"{without_secrets(text)} is a URL that pathlib has altered: pass a str")
    path = os.path.abspath(os.path.expanduser(text))
    if path.isascii():
        return path
    forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, forms), path)
