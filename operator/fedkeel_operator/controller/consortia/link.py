"""The operator's connection to one gateway."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from datetime import UTC, datetime

from fedkeel.consortium.calls import ControlClient
from fedkeel.consortium.messages import WAIT_SECONDS, Attendance, Directory
from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_ANSWER_SECONDS = WAIT_SECONDS + 10
"""A gateway that has not answered by then is taken for gone. One on a dead node closes no connection."""
_FIRST_CALL_SECONDS = 5
_FAILURES = (CallFailed, Incompatible, Rejected, TimeoutError)


class GatewayLink:
    """Follows a gateway's attendance in the background, and reconnects whenever a call fails."""

    def __init__(self, address: str, control: Authority, on_change: Callable[[], None]) -> None:
        self.control = control
        self.attendance: Attendance | None = None
        """What the gateway has last said, or None while it does not answer."""
        self.incompatibility: str | None = None
        """Set while the gateway answers in a way that this operator cannot use."""
        self._address = address
        self._on_change = on_change
        self._has_called = asyncio.Event()
        self._client = self._open()
        self._task = asyncio.create_task(self._follow())

    async def wait_for_first_call(self) -> None:
        """Wait a little, so that an operator that has just started reports no working gateway as silent."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_called.wait(), _FIRST_CALL_SECONDS)

    async def deliver(self, directory: Directory) -> bool:
        """Send the directory unless the gateway has it. Return whether the gateway has it now."""
        if self.attendance is None:
            return False
        digest = directory.digest
        if self.attendance.directory_digest == digest:
            return True
        # This call has a connection of its own, because `_follow` closes its client after a failure.
        client = self._open()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answer = await client.send(directory)
        except _FAILURES as error:
            log.warning("Cannot send the directory to the gateway at %s: %s", self._address, error)
            return False
        finally:
            await client.close()
        if answer.directory_digest != digest:
            self.incompatibility = "it has read the directory differently"
            return False
        self.incompatibility = None
        return True

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._client.close()

    def _open(self) -> ControlClient:
        return ControlClient.open(self._address, self.control.issue_client(OBSERVER_NAME, datetime.now(UTC)))

    async def _follow(self) -> None:
        while True:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    self._note(await self._client.watch(self.attendance))
                continue
            except Incompatible as error:
                self.incompatibility = str(error)
            except _FAILURES as error:
                self.incompatibility = None
                if self.attendance:
                    log.info("Lost the gateway at %s: %s", self._address, error)
            except Exception:
                log.exception("Cannot follow the gateway at %s", self._address)
            self._note(None)
            await self._client.close()
            await asyncio.sleep(_RETRY_SECONDS)
            self._client = self._open()

    def _note(self, attendance: Attendance | None) -> None:
        self._has_called.set()
        if attendance != self.attendance:
            self.attendance = attendance
            self._on_change()
