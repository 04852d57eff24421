"""Downloads one URL, with progress. A download that is cut off leaves nothing under the final name."""

import os
import time
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import requests

from tunecast import progress

T = TypeVar("T")
ATTEMPTS = 3


def offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def public(url: str) -> str:
    """A URL without the password or query that may hold a secret."""
    parts = urllib.parse.urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}" if parts.scheme else url


def failure(error: requests.RequestException) -> str:
    """The cause, without the URL that `requests` puts in its own messages."""
    if error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    cut = isinstance(error, requests.exceptions.ChunkedEncodingError)
    return "the download was cut off" if cut else "the server cannot be reached"


def passing(error: requests.RequestException) -> bool:
    """Whether the same request may work a moment later."""
    return error.response is None or error.response.status_code >= 500 or error.response.status_code == 429


def _pause(error: Exception, attempt: int) -> float | None:
    return attempt / 2 if isinstance(error, requests.RequestException) and passing(error) else None


def with_retries(action: Callable[[], T], pause: Callable[[Exception, int], float | None] = _pause) -> T:
    """urllib3's own retries end where the body begins, and that is where a long download fails.

    `pause` gives the seconds to wait after a failed attempt, or None for a fault that will not pass.
    """
    for attempt in range(1, ATTEMPTS):
        try:
            return action()
        except Exception as error:
            if (seconds := pause(error, attempt)) is None:
                raise
            time.sleep(seconds)
    return action()


def download(url: str, target: Path, headers: Mapping[str, str] | None = None) -> Mapping[str, str] | None:
    """Returns the response's headers, or None when the server says that the file has not changed."""
    draft = target.with_name(target.name + ".partial")
    label = f"downloading {target.name}"
    try:
        with requests.get(url, headers=headers, stream=True, timeout=(10, 120)) as response:
            response.raise_for_status()
            if response.status_code == 304:
                return None
            total = int(response.headers.get("Content-Length", 0)) or None
            with draft.open("wb") as file:
                for block in response.iter_content(1 << 20):
                    file.write(block)
                    progress.update(label, response.raw.tell(), total, "B")
        draft.replace(target)
        return response.headers
    finally:
        draft.unlink(missing_ok=True)
        progress.close_bars()
