"""Keep credentials out of messages."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\")>]*")


def without_secrets(text: str) -> str:
    """`text` with the user, password and query of every URL in it left out."""
    return _QUERY.sub(r"\1", _USER.sub("", text))
