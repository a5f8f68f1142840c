"""Lists the Federations from time to time, so that a watch that has gone quiet cannot leave one unattended.

The probe fails when that listing has not worked for a minute. The same port serves the metrics.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fedkeel.spec.schema import KIND
from fedkeel_operator.controller import metrics
from fedkeel_operator.controller.api import Api, Refused, Unavailable

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 10
_PATIENCE_SECONDS = 60


class Health:
    def __init__(self, api: Api, namespaces: Sequence[str], wake: Callable[[str, str], None]) -> None:
        self._api = api
        self._namespaces = namespaces or [""]
        self._wake = wake
        self._swept_at = time.monotonic()
        self._trouble = "the operator has stopped listing Federations"
        self._runner: web.AppRunner | None = None
        self._task = asyncio.create_task(self._keep_sweeping())

    async def serve(self, url: str) -> None:
        parts, application = urlsplit(url), web.Application()
        application.add_routes([web.get(parts.path, self._probe), web.get("/metrics", _metrics)])
        self._runner = web.AppRunner(application, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, parts.hostname, parts.port).start()

    async def close(self) -> None:
        self._task.cancel()
        if self._runner:
            await self._runner.cleanup()

    async def _probe(self, _: web.Request) -> web.Response:
        if time.monotonic() - self._swept_at > _PATIENCE_SECONDS:
            return web.Response(status=503, text=self._trouble)
        return web.Response(text="ok")

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                await self._sweep()
                self._swept_at = time.monotonic()
            except (Refused, Unavailable) as error:
                self._trouble = f"Cannot list Federations: {error}"
                log.warning("%s", self._trouble)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _sweep(self) -> None:
        found, refusals = [], []
        for namespace in self._namespaces:
            try:
                found += await self._api.find(KIND, namespace)
            except Refused as refusal:
                # A namespace that is deleted takes its Role along, and the others must not suffer for it.
                refusals.append(refusal)
                if len(refusals) == len(self._namespaces):
                    raise
                log.warning("Cannot list the Federations of namespace %s: %s", namespace, refusal)
        metrics.show(found)
        for federation in found:
            meta = federation["metadata"]
            if federation.get("status", {}).get("observedGeneration") != meta["generation"]:
                self._wake(meta["namespace"], meta["name"])


async def _metrics(_: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})
