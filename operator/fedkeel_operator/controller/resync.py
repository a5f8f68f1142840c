"""Lists the Federations and Consortia every few seconds, so that a quiet watch cannot leave one unattended.

Each listing also refreshes the gauges, and the liveness probe reports whether listings still succeed.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from fedkeel.spec.consortium import CONSORTIUM
from fedkeel.spec.schema import KIND
from fedkeel_operator.controller import metrics
from fedkeel_operator.controller.api import Api, Refused, Unavailable
from fedkeel_operator.manifests.names import Object

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 10
_ALL_NAMESPACES = ""

Wake = Callable[[str, str], None]
"""Asks for a pass over the object with this namespace and name."""


class ResyncLoop:
    """A background task that wakes the worker of each object whose status lags behind its spec."""

    def __init__(self, api: Api, namespaces: Sequence[str], wake: Wake, wake_consortium: Wake) -> None:
        self.last_error: str | None = None
        self._api = api
        self._namespaces = namespaces or [_ALL_NAMESPACES]
        self._wake = wake
        self._wake_consortium = wake_consortium
        self._succeeded_at = time.monotonic()
        self._task = asyncio.create_task(self._run())

    def seconds_since_success(self) -> float:
        return time.monotonic() - self._succeeded_at

    def close(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        while True:
            try:
                await self._resync()
                self._succeeded_at = time.monotonic()
            except (Refused, Unavailable) as error:
                self.last_error = f"Cannot list Federations: {error}"
                log.warning("%s", self.last_error)
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def _resync(self) -> None:
        federations = await self._list_federations()
        metrics.show(federations)
        _wake_the_lagging(federations, self._wake)
        consortia = await self._list_consortia()
        metrics.show_consortia(consortia)
        _wake_the_lagging(consortia, self._wake_consortium)

    async def _list_consortia(self) -> list[Object]:
        """List the watched namespaces. An operator that may not list Consortia still serves Federations."""
        consortia: list[Object] = []
        for namespace in self._namespaces:
            try:
                consortia += await self._api.find_if_served(CONSORTIUM, namespace)
            except Refused as refusal:
                log.warning("Cannot list the Consortia: %s", refusal)
        return consortia

    async def _list_federations(self) -> list[Object]:
        """List the watched namespaces, and raise Refused only if every one of them is refused.

        Deleting a namespace deletes the operator's Role in it, which must not affect the other namespaces.
        """
        federations: list[Object] = []
        refusals = 0
        for namespace in self._namespaces:
            try:
                federations += await self._api.find(KIND, namespace)
            except Refused as refusal:
                refusals += 1
                if refusals == len(self._namespaces):
                    raise
                log.warning("Cannot list the Federations of namespace %s: %s", namespace, refusal)
        return federations


def _wake_the_lagging(objects: list[Object], wake: Wake) -> None:
    for found in objects:
        meta = found["metadata"]
        if found.get("status", {}).get("observedGeneration") != meta["generation"]:
            wake(meta["namespace"], meta["name"])
