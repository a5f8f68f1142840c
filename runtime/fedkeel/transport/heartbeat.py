"""Shows the aggregator that a process is alive, and notices when the aggregator has fallen silent.

The sites of one process share one heartbeat, and the aggregator takes a call from any of them as a sign of
life from all. So a process with thousands of idle sites beats no more often than a process with one.
"""

import asyncio
import contextlib
import math
import uuid
from collections.abc import Iterator
from typing import Any, Protocol

import grpc

from fedkeel.transport import messages

_OVERSLEPT_SECONDS = 2
_JOINS_AT_ONCE = 64
"""gRPC cancels calls once about a thousand wait for the aggregator to take them."""


class Member(Protocol):
    """A site's client, as its process's heartbeat sees it."""

    is_welcomed: bool
    """Whether the aggregator has answered the site's present Join."""

    def has_news(self) -> bool:
        """Whether the site has something to say in a beat of its own."""

    def beat(self) -> Any:
        """Start a Beat call, and return it."""

    def abandon_connections(self) -> "asyncio.Future[Any]":
        """Fail the site's calls, and have its next ones connect anew."""


class Heartbeat:
    """Beats for as long as any site of this process is joined."""

    def __init__(self) -> None:
        self.instance = uuid.uuid4().hex
        """The id by which the aggregator knows this process."""
        self.is_first_release = False
        """Whether the aggregator is. It needs a beat from each site, and may be slow to answer."""
        self.join_slots = asyncio.Semaphore(_JOINS_AT_ONCE)
        """A site holds a slot until the aggregator has answered its Join."""
        self._members: dict[Member, None] = {}
        self._task: asyncio.Task[None] | None = None
        self._heard_at = 0.0

    @contextlib.contextmanager
    def including(self, member: Member) -> Iterator[None]:
        self._members[member] = None
        if self._task is None:
            self._task = asyncio.create_task(self._keep_beating())
        try:
            yield
        finally:
            self._members.pop(member, None)
            if self._task and not self._members:
                self._task.cancel()
                self._task = None

    def note_heard(self) -> None:
        self._heard_at = asyncio.get_running_loop().time()

    async def _keep_beating(self) -> None:
        while True:
            self.note_heard()
            if await self._hears_during(messages.BEAT_SECONDS):
                while await self._beat():
                    pass
            # The last Join to fail cancels this task, which must not leave some of the channels open.
            await asyncio.shield(asyncio.gather(*(member.abandon_connections() for member in self._members)))

    async def _beat(self) -> bool:
        """Make a beat, and return False if the aggregator falls silent before the next is due."""
        for member in self._senders():
            # The error means that the site's channel has been closed.
            with contextlib.suppress(grpc.aio.UsageError):
                call = member.beat()
                call.add_done_callback(self._note_answer)
                # An answer counts even if it comes after the next beat.
                asyncio.get_running_loop().call_later(messages.SILENCE_SECONDS, call.cancel)
        return await self._hears_during(messages.BEAT_SECONDS)

    def _senders(self) -> list[Member]:
        if self.is_first_release:
            return list(self._members)
        with_news = [member for member in self._members if member.has_news()]
        return with_news or [max(self._members, key=lambda member: member.is_welcomed)]

    def _note_answer(self, call: Any) -> None:
        if not call.cancelled():
            self.note_heard()

    async def _hears_during(self, seconds: float) -> bool:
        """Wait for this long. Return False as soon as the aggregator has been silent for too long."""
        clock = asyncio.get_running_loop().time
        end = clock() + seconds
        while True:
            # The first release's answers may queue for minutes behind a transfer, so it has no limit.
            silent_at = math.inf if self.is_first_release else self._heard_at + messages.SILENCE_SECONDS
            wake_at = min(silent_at, end)
            await asyncio.sleep(wake_at - clock())
            if clock() - wake_at > _OVERSLEPT_SECONDS:
                # This process has been frozen or starved, so the silence may be its own.
                self.note_heard()
            if wake_at == end:
                return True
            if self._heard_at + messages.SILENCE_SECONDS == silent_at:
                return False
