"""The few API calls that the operator makes, on plain dicts.

The client's typed APIs would cost seconds and 80 MB to import, so only its transport is used.
"""

import asyncio
import json
import os
from collections.abc import Mapping
from typing import Any, Self

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient

from fedkeel.spec.consortium import CONSORTIUM, CONSORTIUMS, INVITATION, INVITATIONS
from fedkeel.spec.schema import API_VERSION, KIND, PLURAL
from fedkeel_operator.controller import metrics
from fedkeel_operator.manifests.names import Object

_FIELD_MANAGER = "fedkeel-operator"
_TIMEOUT_SECONDS = 30
_CALLS_AT_ONCE = 16
_BUSY = (429, 502, 503, 504)
_RESOURCES = {
    "ConfigMap": ("/api/v1", "configmaps"),
    "Event": ("/api/v1", "events"),
    "Node": ("/api/v1", "nodes"),
    "PersistentVolumeClaim": ("/api/v1", "persistentvolumeclaims"),
    "Pod": ("/api/v1", "pods"),
    "Secret": ("/api/v1", "secrets"),
    "Service": ("/api/v1", "services"),
    "Deployment": ("/apis/apps/v1", "deployments"),
    "Job": ("/apis/batch/v1", "jobs"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    KIND: (f"/apis/{API_VERSION}", PLURAL),
    CONSORTIUM: (f"/apis/{API_VERSION}", CONSORTIUMS),
    INVITATION: (f"/apis/{API_VERSION}", INVITATIONS),
}


class Refused(Exception):
    """The API server rejected a request. The message is the server's own."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unavailable(Exception):
    """The API server is unreachable or busy, so the same request may succeed later."""


class Api:
    """A client of the Kubernetes API. Any call may raise Refused or Unavailable."""

    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self._concurrency = asyncio.Semaphore(_CALLS_AT_ONCE)

    @classmethod
    async def connect(cls) -> Self:
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config()
        else:
            await config.load_kube_config()
        return cls(ApiClient())

    async def close(self) -> None:
        await self._client.close()

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return await self._unless_missing("GET", _path(kind, namespace, name))

    async def serves_federations(self) -> bool:
        found = await self._unless_missing("GET", f"/apis/{API_VERSION}")
        return any(resource["name"] == PLURAL for resource in (found or {}).get("resources", ()))

    async def find(self, kind: str, namespace: str, labels: str = "", *, fields: str = "") -> list[Object]:
        """List the objects that match the label and field selectors. An empty namespace means all."""
        query = {"labelSelector": labels, "fieldSelector": fields}
        found = await self._call("GET", _path(kind, namespace), query=query)
        return list(found["items"])

    async def find_if_served(self, kind: str, namespace: str) -> list[Object]:
        """List the objects of a kind whose CRD may not be installed. Without the CRD there are none."""
        found = await self._unless_missing("GET", _path(kind, namespace))
        return list(found["items"]) if found else []

    async def create(self, body: Object, *, dry_run: bool = False) -> Object:
        # Validate strictly. Otherwise the API server would drop a misspelt field in a podTemplate.
        query = {"fieldManager": _FIELD_MANAGER, "fieldValidation": "Strict"}
        if dry_run:
            query["dryRun"] = "All"
        return await self._call("POST", _path(body["kind"], body["metadata"]["namespace"]), body, query)

    async def apply(self, body: Object, subresource: str = "") -> Object:
        """Create or update an object by server-side apply, taking over fields that others have set."""
        path = _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"], subresource)
        query = {"fieldManager": _FIELD_MANAGER, "force": "true"}
        return await self._call("PATCH", path, body, query, "application/apply-patch+yaml")

    async def patch(self, kind: str, namespace: str, name: str, changes: Object) -> None:
        await self._call("PATCH", _path(kind, namespace, name), changes, {}, "application/merge-patch+json")

    async def delete(self, kind: str, namespace: str, name: str, *, after_its_pods: bool = False) -> None:
        policy = "Foreground" if after_its_pods else "Background"
        await self._unless_missing("DELETE", _path(kind, namespace, name), {"propagationPolicy": policy})

    async def _unless_missing(self, method: str, path: str, body: Object | None = None) -> Object | None:
        try:
            return await self._call(method, path, body)
        except Refused as error:
            if error.code != 404:
                raise
            return None

    async def _call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            async with self._concurrency:
                response = await self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
                content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            metrics.REQUESTS.labels(method, "none").inc()
            raise Unavailable(
                f"the API server does not answer ({str(error) or type(error).__name__})"
            ) from None
        metrics.REQUESTS.labels(method, response.status).inc()
        if response.status in _BUSY:
            raise Unavailable(f"the API server is busy ({_explanation(content)})")
        if response.status >= 400:
            raise Refused(response.status, _explanation(content))
        result: Object = json.loads(content)
        return result


def _path(kind: str, namespace: str, *rest: str) -> str:
    prefix, plural = _RESOURCES[kind]
    if namespace:
        prefix += f"/namespaces/{namespace}"
    return "/".join([prefix, plural, *filter(None, rest)])


def _explanation(content: bytes) -> str:
    try:
        status: dict[str, Any] = json.loads(content)
        return str(status["message"])
    except (ValueError, KeyError):
        return content.decode(errors="replace")
