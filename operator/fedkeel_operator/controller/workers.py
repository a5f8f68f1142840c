"""One task per Federation that has work to do, so that passes over it never overlap."""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime

from fedkeel_operator.controller.api import Api
from fedkeel_operator.controller.reconcile import RESYNC, Reconciler, Settings

log = logging.getLogger(__name__)

_PASS_INTERVAL_SECONDS = 1
"""Changes that come faster than this share a pass, which bounds the writes to the API server."""


class Workers:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._running: dict[tuple[str, str], tuple[asyncio.Event, asyncio.Task[None]]] = {}

    def wake(self, namespace: str, name: str) -> None:
        if (namespace, name) not in self._running:
            woken = asyncio.Event()
            self._running[namespace, name] = woken, asyncio.create_task(self._work(namespace, name, woken))
        self._running[namespace, name][0].set()

    async def close(self) -> None:
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _work(self, namespace: str, name: str, woken: asyncio.Event) -> None:
        reconciler = Reconciler(self._api, self._settings, namespace, name, woken.set)
        try:
            while True:
                woken.clear()
                try:
                    busy = await reconciler.reconcile(datetime.now(UTC))
                except Exception:
                    log.exception("%s/%s: the pass failed, and will be repeated", namespace, name)
                    busy = True
                await asyncio.sleep(_PASS_INTERVAL_SECONDS)
                if not busy and not woken.is_set():
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(woken.wait(), RESYNC.total_seconds())
        finally:
            del self._running[namespace, name]
            await reconciler.close()
