"""Ask S3 in which region a bucket lies. obstore only reports that it tried the wrong one."""

import http.client
import os
import re
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any

_TIMEOUT_SECONDS = 5


def region_of(bucket: str, options: Mapping[str, Any]) -> str | None:
    """S3 names the region in any reply about a bucket, so no credentials are sent."""
    settings = {name.lower().removeprefix("aws_"): value for name, value in options.items()}
    endpoint = (
        settings.get("endpoint")
        or settings.get("endpoint_url")
        or os.environ.get("AWS_ENDPOINT_URL")
        or os.environ.get("AWS_ENDPOINT")
        or "https://s3.amazonaws.com"
    )
    try:
        request = urllib.request.Request(f"{endpoint.rstrip('/')}/{bucket}", method="HEAD")
        reply = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    except (OSError, ValueError, http.client.HTTPException):
        return None  # the caller reports its own failure
    with reply:
        region = reply.headers.get("x-amz-bucket-region", "")
    return region if re.fullmatch(r"[a-z0-9-]+", region) else None  # it becomes part of a host name
