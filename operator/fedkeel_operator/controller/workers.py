"""Runs one task for each Federation or Consortium with work to do, so that passes over it never overlap."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Protocol

from fedkeel_operator.controller import metrics
from fedkeel_operator.controller.api import Unavailable

log = logging.getLogger(__name__)

RESYNC = timedelta(seconds=10)
"""The longest time between two passes over an object that has pods."""
_PASS_INTERVAL_SECONDS = 1
"""Changes that come faster than this share a pass, which bounds the writes to the API server."""


class Reconciling(Protocol):
    """Makes the passes over one object."""

    async def reconcile(self, now: datetime) -> timedelta | None: ...

    async def close(self) -> None: ...


class Workers:
    """The running tasks for one kind. Each ends when its object needs no further pass, until `wake`.

    `new_reconciler` is given an object's namespace, its name, and a function that asks for another pass.
    """

    def __init__(
        self, kind: str, new_reconciler: Callable[[str, str, Callable[[], None]], Reconciling]
    ) -> None:
        self._kind = kind
        self._new_reconciler = new_reconciler
        self._running: dict[tuple[str, str], tuple[asyncio.Event, asyncio.Task[None]]] = {}

    def wake(self, namespace: str, name: str) -> None:
        """Ask for a pass over this object."""
        if (namespace, name) in self._running:
            woken, _ = self._running[namespace, name]
        else:
            woken = asyncio.Event()
            task = asyncio.create_task(self._work(namespace, name, woken))
            self._running[namespace, name] = (woken, task)
        woken.set()

    async def close(self) -> None:
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _work(self, namespace: str, name: str, woken: asyncio.Event) -> None:
        reconciler = self._new_reconciler(namespace, name, woken.set)
        try:
            while True:
                woken.clear()
                next_pass = await _pass(reconciler, self._kind, namespace, name)
                await asyncio.sleep(_PASS_INTERVAL_SECONDS)
                if next_pass is None and not woken.is_set():
                    return
                with contextlib.suppress(TimeoutError):
                    seconds = (next_pass or RESYNC).total_seconds() - _PASS_INTERVAL_SECONDS
                    await asyncio.wait_for(woken.wait(), max(0.01, seconds))
        finally:
            del self._running[namespace, name]
            await reconciler.close()


async def _pass(reconciler: Reconciling, kind: str, namespace: str, name: str) -> timedelta | None:
    """Make one pass, and return how soon the next is needed. An error is logged, and leads to a retry."""
    fields = {"namespace": namespace, kind.lower(): name}
    try:
        with metrics.PASS_SECONDS.time():
            next_pass = await reconciler.reconcile(datetime.now(UTC))
    except Unavailable as error:
        log.warning("%s/%s: the pass will be repeated: %s", namespace, name, error, extra=fields)
    except Exception:
        log.exception("%s/%s: the pass failed, and will be repeated", namespace, name, extra=fields)
    else:
        metrics.PASSES.labels("ok").inc()
        return next_pass
    metrics.PASSES.labels("error").inc()
    return RESYNC
