"""Lists the Federations every few seconds, so that a watch that has gone quiet cannot leave one unattended.

Each listing also refreshes the gauges, and the liveness probe reports whether listings still succeed.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from fedkeel.spec.schema import KIND
from fedkeel_operator.controller import metrics
from fedkeel_operator.controller.api import Api, Refused, Unavailable
from fedkeel_operator.manifests.names import Object

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 10
_ALL_NAMESPACES = ""


class ResyncLoop:
    """A background task that wakes the worker of each Federation whose status lags behind its spec."""

    def __init__(self, api: Api, namespaces: Sequence[str], wake: Callable[[str, str], None]) -> None:
        self.last_error: str | None = None
        self._api = api
        self._namespaces = namespaces or [_ALL_NAMESPACES]
        self._wake = wake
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
        for federation in federations:
            meta = federation["metadata"]
            if federation.get("status", {}).get("observedGeneration") != meta["generation"]:
                self._wake(meta["namespace"], meta["name"])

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
