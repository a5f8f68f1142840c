"""Calls an MLflow server's REST API, and puts its failures into words.

The words never change while their cause lasts, because the status shows a warning anew whenever its text is
new. They quote nothing that could hold the credentials.
"""

import json
import os
import time
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

import urllib3
from urllib3 import exceptions

from fedkeel.storage.download import pool_for
from fedkeel.text import printable

_TOKEN = "MLFLOW_TRACKING_TOKEN"
_USERNAME = "MLFLOW_TRACKING_USERNAME"
_PASSWORD = "MLFLOW_TRACKING_PASSWORD"
_CA_BUNDLE = "MLFLOW_TRACKING_SERVER_CERT_PATH"

_SILENCE_SECONDS = 30
_UPLOAD_BYTES_PER_SECOND = 10**6
"""An upload that moves at least this fast does not count as waiting."""
_FILING_BYTES_PER_SECOND = 10**7
"""A server may copy an upload to its object store before it answers, and is given time for that."""
_ARTEFACTS = "api/2.0/mlflow-artifacts/artifacts"
_PROXIED = "mlflow-artifacts:/"
_NOT_MLFLOW = "check that spec.tracking.mlflow.uri is the server's own address"


class Trouble(Exception):
    """A call has failed. The message has the server as its unnamed subject, as in "does not answer"."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code
        """MLflow's own name for the error, if it gave one."""


class Client:
    """Makes one call at a time, and repeats none. The methods block, and raise Trouble."""

    def __init__(self, uri: str) -> None:
        self.uri = uri.rstrip("/")
        self._called_at: float | None = None
        """When the call that is under way began."""
        self._bytes_uploaded = 0

    def seconds_waited(self) -> float:
        """Return how long the present call has waited for the server. Another thread may call this."""
        upload_seconds = self._bytes_uploaded / _UPLOAD_BYTES_PER_SECOND
        called_at = self._called_at
        return 0 if called_at is None else time.monotonic() - called_at - upload_seconds

    def get(self, method: str, **query: str) -> Any:
        return self._request("GET", f"api/2.0/mlflow/{method}?{urlencode(query)}")

    def post(self, method: str, **fields: Any) -> Any:
        body = json.dumps(fields, ensure_ascii=False).encode()
        return self._request("POST", f"api/2.0/mlflow/{method}", body, {"Content-Type": "application/json"})

    def upload(self, artifact_uri: str, name: str, size: int, pieces: Iterable[bytes]) -> None:
        """Store a file under a run's `artifact_uri`, through the server."""

        def counted() -> Iterator[bytes]:
            for piece in pieces:
                yield piece
                self._bytes_uploaded += len(piece)

        path = f"{_ARTEFACTS}/{self._proxied_folder(artifact_uri)}/{quote(name)}"
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        self._request("PUT", path, counted(), headers, extra_seconds=size / _FILING_BYTES_PER_SECOND)

    def _proxied_folder(self, artifact_uri: str) -> str:
        """Return the folder's path on this server. Files and credentials go to no other host."""
        host = urllib3.util.parse_url(self.uri).netloc
        for prefix in (f"{self.uri}/{_ARTEFACTS}/", f"{_PROXIED}/{host}/"):
            if artifact_uri.startswith(prefix):
                return artifact_uri.removeprefix(prefix)
        if artifact_uri.startswith(_PROXIED) and not artifact_uri.startswith(f"{_PROXIED}/"):
            return artifact_uri.removeprefix(_PROXIED)
        raise Trouble(
            "takes no result files, because it does not serve this experiment's artifacts itself; "
            "start it with --serve-artifacts and no --default-artifact-root, and name a new experiment"
        )

    @cached_property
    def _pool(self) -> urllib3.PoolManager:
        return pool_for(self.uri, ca_certs=os.environ.get(_CA_BUNDLE) or None)

    def _request(
        self,
        verb: str,
        path: str,
        body: bytes | Iterator[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        extra_seconds: float = 0,
    ) -> Any:
        self._bytes_uploaded = 0
        self._called_at = time.monotonic()
        try:
            # Without retries urllib3 follows no redirect either, which would turn a POST into a GET.
            response = self._pool.request(
                verb,
                f"{self.uri}/{path}",
                body=body,
                headers={**(headers or {}), **_authorization()},
                retries=False,
                timeout=urllib3.Timeout(connect=_SILENCE_SECONDS, read=_SILENCE_SECONDS + extra_seconds),
            )
        except exceptions.HTTPError as error:
            raise Trouble(_describe_failure(error)) from None
        finally:
            self._called_at = None
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.status == HTTPStatus.OK and isinstance(answer, dict):
            return answer
        raise self._refusal(response, answer if isinstance(answer, dict) else {})

    def _refusal(self, response: urllib3.BaseHTTPResponse, answer: dict[str, Any]) -> Trouble:
        status = response.status
        if status == HTTPStatus.FORBIDDEN and b"Invalid Host header" in response.data:
            host = urllib3.util.parse_url(self.uri).netloc
            return Trouble(f"refuses to be called {host}; add that to the server's --allowed-hosts")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return Trouble(
                f"refuses access (HTTP {status}); give the aggregator {_TOKEN}, or {_USERNAME} and "
                f"{_PASSWORD}, of a user who may edit the experiment"
            )
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return Trouble("refuses a file as too large (HTTP 413); raise the limit of the proxy before it")
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
            return Trouble(f"fails with HTTP {status}; see its log")
        if code := answer.get("error_code"):
            message = printable(f"{code}: {answer.get('message')}")
            return Trouble(f"refuses a request ({message:.300})", str(code))
        return Trouble(f"does not answer as MLflow does (HTTP {status}); {_NOT_MLFLOW}")


def _authorization() -> dict[str, str]:
    """Return the header with the environment's credentials. As in MLflow, a password goes before a token."""
    username = os.environ.get(_USERNAME)
    password = os.environ.get(_PASSWORD)
    if username and password:
        return {"Authorization": f"Basic {b64encode(os.fsencode(f'{username}:{password}')).decode()}"}
    # A Secret that was made from a file often ends with a line break.
    token = os.environ.get(_TOKEN, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise Trouble(f"cannot be sent {_TOKEN}, which has a character that no token has; set it anew")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _describe_failure(error: exceptions.HTTPError) -> str:
    match error:
        case exceptions.NameResolutionError():
            return f"cannot be found by its name; {_NOT_MLFLOW}"
        case exceptions.SSLError():
            return f"cannot be reached over TLS; if it has a CA of its own, name that file in {_CA_BUNDLE}"
        case exceptions.ProxyError():
            return "cannot be reached through the environment's proxy; check that, or set NO_PROXY"
        case exceptions.NewConnectionError() | exceptions.LocationValueError():
            return "cannot be reached"
        case _:
            return "does not answer"
