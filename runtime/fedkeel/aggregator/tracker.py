"""Keeps a run's copy in MLflow up to date, beside the run and never in its way.

No round waits for any of this. Only the announcement of the run's ending does, and only while MLflow answers.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from fedkeel.rounds.machine import RoundMachine
from fedkeel.status.live import FROZEN_FIELD_CHANGED
from fedkeel.storage.commits import Head
from fedkeel.storage.records import StorageError
from fedkeel.tracking.client import Trouble
from fedkeel.tracking.mirror import Mirror, Snapshot

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 10
"""A call that takes longer gets a warning, and the run's ending waits no longer.

A whole update has no limit, or else a long history would never arrive, nor the models after it.
"""
_PAUSE_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 15
_LAST_ATTEMPTS = 3
_SLOW = "is slow to answer"


class Tracker:
    """Decides when the mirror is updated, and has the warning if that does not succeed."""

    def __init__(
        self,
        mirror: Mirror,
        machine: RoundMachine,
        newest_commit: Callable[[], Head | None],
        on_change: Callable[[], None],
    ) -> None:
        self._mirror = mirror
        self._machine = machine
        self._newest_commit = newest_commit
        self._on_change = on_change
        self._sent: Snapshot | None = None
        self._trouble: str | None = None
        self.warning: str | None = None

    async def follow(self, ended: asyncio.Event, on_done: Callable[[], None]) -> None:
        """Follow the run to its end. Call `on_done` when MLflow has it all, or has had its time."""
        sending = asyncio.create_task(self._send_all(ended))
        try:
            await ended.wait()
            if not await self._wait_patiently(sending):
                self._trouble = self._trouble or _SLOW
            if self._trouble:
                self._warn(
                    f"MLflow at {self._mirror.client.uri} does not have the whole run: it {self._trouble}. "
                    "To send the rest, run the same command again, or on a cluster make any change to "
                    "spec.aggregator.podTemplate"
                )
        finally:
            sending.cancel()
            on_done()

    async def _send_all(self, ended: asyncio.Event) -> None:
        pause_seconds = _PAUSE_SECONDS
        while not ended.is_set():
            await self._update()
            pause_seconds = min(2 * pause_seconds, _MAX_PAUSE_SECONDS) if self._trouble else _PAUSE_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), pause_seconds)
        await self._update()
        for _ in range(_LAST_ATTEMPTS - 1):
            if self._trouble:
                await asyncio.sleep(_PAUSE_SECONDS)
                await self._update()

    async def _update(self) -> None:
        snapshot = self._snapshot()
        if snapshot is None or (snapshot == self._sent and not self._trouble):
            return
        update = _in_daemon_thread(lambda: self._try_update(snapshot))
        try:
            if not await self._wait_patiently(update):
                self._note(self._trouble or _SLOW)
            self._note(await update)
        finally:
            # The thread may outlast the event loop, and must not call it then.
            update.cancel()
        self._sent = snapshot

    def _snapshot(self) -> Snapshot | None:
        head = self._newest_commit()
        ending = self._machine.ending
        # A refused edit leaves the stored run as it was, and so it leaves MLflow's.
        if head is None or (ending and ending.reason == FROZEN_FIELD_CHANGED):
            return None
        return Snapshot(head, self._machine.workflow_status().best, ending)

    def _try_update(self, snapshot: Snapshot) -> str | None:
        """Return what kept the update from succeeding, if anything did."""
        try:
            self._mirror.update(snapshot)
        except Trouble as trouble:
            return str(trouble)
        except (OSError, StorageError):
            return "cannot be sent what the aggregator cannot read from its storage"
        except Exception as error:
            # Whatever a server answers, it must not fail the run.
            log.debug("Cannot update MLflow", exc_info=True)
            return f"cannot be updated, for a cause that fedkeel does not expect ({type(error).__name__})"
        return None

    async def _wait_patiently(self, work: asyncio.Future[Any]) -> bool:
        """Wait until the work is done or one of its calls takes too long, and return whether it is done."""
        while not work.done() and self._mirror.client.seconds_waited() < PATIENCE_SECONDS:
            await asyncio.wait([work], timeout=_PAUSE_SECONDS)
        return work.done()

    def _note(self, trouble: str | None) -> None:
        self._trouble = trouble
        uri = self._mirror.client.uri
        if trouble is None and self.warning:
            log.info("MLflow at %s has caught up", uri)
            self.warning = None
            self._on_change()
        elif trouble and not self._machine.ending:
            self._warn(f"MLflow at {uri} {trouble}. The run goes on, and MLflow gets what it missed later")

    def _warn(self, warning: str) -> None:
        if warning != self.warning:
            log.warning("%s", warning)
            self.warning = warning
            self._on_change()


def _in_daemon_thread(function: Callable[[], str | None]) -> asyncio.Future[str | None]:
    """Call the function in a thread that the process does not wait for when it exits, unlike a pool's."""
    result: Future[str | None] = Future()
    result.set_running_or_notify_cancel()
    threading.Thread(target=lambda: result.set_result(function()), name="tracker", daemon=True).start()
    return asyncio.wrap_future(result)
