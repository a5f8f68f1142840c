"""Fetches a file over HTTP. urllib3 checks its length, and decides when to try again."""

import logging
import threading
import urllib.request
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import HTTPError, LocationValueError, MaxRetryError, ProtocolError

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 60
_PIECE_BYTES = 2**16
_RETRIES = 6
_BACKOFF_SECONDS = 0.5
"""The pause doubles with each retry, so the retries take half a minute in all."""
_REDIRECTS = 10
_TRANSIENT_STATUSES = (408, 429, *range(500, 600))


class DownloadFailed(Exception):
    """The file cannot be downloaded. The message says why, without the URL, which may hold a token."""


def download(url: str, path: Path, stopping: threading.Event, is_whole: Callable[[Path], bool]) -> None:
    """Save the file at `url` to `path`, or raise DownloadFailed. Setting `stopping` ends the download.

    `is_whole` checks the saved file, and is called only if the server does not say where the file ends.
    """
    # Silence urllib3, which would log the URL, and any token in it, with each retry and redirect.
    logging.getLogger("urllib3").setLevel(logging.ERROR)

    class Retry(urllib3.Retry):
        """A retry policy whose pauses end as soon as `stopping` is set."""

        def sleep(self, response: object = None) -> None:
            if stopping.wait(self.get_backoff_time()):
                raise DownloadFailed("the download was stopped")

    retries: urllib3.Retry = Retry(
        total=None,
        connect=_RETRIES,
        read=_RETRIES,
        status=_RETRIES,
        other=_RETRIES,
        redirect=_REDIRECTS,
        status_forcelist=_TRANSIENT_STATUSES,
        backoff_factor=_BACKOFF_SECONDS,
    )
    try:
        _check(url)
        with pool_for(url, timeout=_SILENCE_SECONDS) as pool:
            while True:
                response = pool.request("GET", url, retries=retries, preload_content=False)
                try:
                    _save(response, path, stopping, is_whole)
                    return
                except HTTPError as error:
                    # urllib3 does not repeat a request by itself once it has handed over the response.
                    log.warning("The download of the initial model was cut: %s", error)
                    retries = retries.increment("GET", error=error)
                    retries.sleep()
                finally:
                    response.close()
    except LocationValueError:
        raise DownloadFailed("it, or the proxy's, is not a valid URL") from None
    except MaxRetryError as error:
        raise DownloadFailed(f"the download failed, and so did its retries: {error.reason}") from None


def _check(url: str) -> None:
    has_whitespace = url.split() != [url]
    if has_whitespace:
        raise DownloadFailed("it is not a valid URL; write spaces and the like as %XX")
    if urllib3.util.parse_url(url).auth:
        raise DownloadFailed("a user name in the URL is not supported; use a signed URL, or mount the file")


def pool_for(url: str, **options: Any) -> urllib3.PoolManager:
    """Return a pool that uses the environment's proxy for this URL, which urllib3 does not look up."""
    target = urllib3.util.parse_url(url)
    address = urllib.request.getproxies().get(target.scheme or "")
    if not address or urllib.request.proxy_bypass(target.netloc or ""):
        return urllib3.PoolManager(**options)
    if "://" not in address:
        address = f"http://{address}"
    proxy = urllib3.util.parse_url(address)
    user_and_password = None if proxy.auth is None else unquote(proxy.auth)
    headers = urllib3.make_headers(proxy_basic_auth=user_and_password)
    return urllib3.ProxyManager(proxy.url, proxy_headers=headers, **options)


def _save(
    response: urllib3.BaseHTTPResponse,
    path: Path,
    stopping: threading.Event,
    is_whole: Callable[[Path], bool],
) -> None:
    if response.status != HTTPStatus.OK:
        raise DownloadFailed(f"the download failed: HTTP Error {response.status}: {response.reason}")
    with path.open("wb") as file:
        for piece in response.stream(_PIECE_BYTES):
            if stopping.is_set():
                raise DownloadFailed("the download was stopped")
            file.write(piece)
    is_end_marked = response.chunked or "Content-Length" in response.headers
    if not is_end_marked and not is_whole(path):
        raise ProtocolError("the server closed the connection, and what it had sent is not a whole file")
