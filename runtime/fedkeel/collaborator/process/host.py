"""Runs learners in a child process, and starts another when that one dies or will not stop."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fedkeel.collaborator.process import orphans
from fedkeel.collaborator.process.child import Child
from fedkeel.collaborator.process.ipc import ABORT_GRACE_SECONDS, Abort, Build, Done, Run, SharedBuffer, Start
from fedkeel.process import describe_exit
from fedkeel.protocol.tasks import Kind, Outcome, Report

log = logging.getLogger(__name__)

_CHECKPOINT_GRACE_SECONDS = 3600
"""Whatever sent SIGTERM has its own, shorter, limit."""


@dataclass(eq=False)
class _Seat:
    """A place for one process, at which its sites take turns."""

    child: Child | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


def abort_grace(seconds_left: float, build_seconds: float) -> float:
    """Let a task run out if that should beat a new process, whose start could make the site late again."""
    is_nearly_done = 0 < seconds_left <= ABORT_GRACE_SECONDS + build_seconds
    return ABORT_GRACE_SECONDS + (seconds_left if is_nearly_done else 0)


class LearnerHost:
    """Its sites share one process, and take turns in it, a task at a time.

    A learner that takes longer than `build_seconds` to build keeps that process for itself, and the other
    sites move to a new one. A host that `ends_orphans` has to be all that starts children in its process.
    """

    def __init__(
        self, sites: Iterable[str], *, build_seconds: float | None = None, ends_orphans: bool = False
    ) -> None:
        self.inboxes = {site: SharedBuffer.create() for site in sites}
        self.outboxes = {site: SharedBuffer.create() for site in self.inboxes}
        self._seats = dict.fromkeys(self.inboxes, _Seat())
        self._build_seconds = build_seconds
        self._task_seconds: dict[tuple[str, Kind], float] = {}
        self._ends_orphans = ends_orphans and orphans.can_be_found()
        self._spared = orphans.adopt() if self._ends_orphans else set()
        """The children that are no orphans."""
        self._census = asyncio.Lock()
        """Keeps a process that is just starting from being taken for an orphan."""

    def is_building(self, site: str) -> bool:
        child = self._seats[site].child
        return bool(child and child.building and child.building.site == site)

    async def run(
        self,
        build: Build,
        request: Run,
        is_wanted: Callable[[], bool] = lambda: False,
        on_start: Callable[[], None] = lambda: None,
    ) -> Done:
        """Cancelling this aborts the task. If its result `is_wanted` still, it may save its place."""
        while True:
            seat = self._seats[request.site]
            async with seat.turn:
                if child := await self._prepare(seat, build):
                    child.start_task(request)
                    on_start()
                    return await self._finish(seat, child, request, is_wanted)

    async def close(self) -> None:
        grace_seconds = ABORT_GRACE_SECONDS * len(self.inboxes)
        await asyncio.gather(*(self._stop(seat, grace_seconds) for seat in set(self._seats.values())))
        for buffer in self._buffers():
            buffer.close()

    def _buffers(self) -> list[SharedBuffer]:
        return [*self.inboxes.values(), *self.outboxes.values()]

    async def _prepare(self, seat: _Seat, build: Build) -> Child | None:
        """Return the seat's process, with the site's learner built, or None if the site has been moved."""
        site = build.source.site
        await self._wait_for_building(seat)
        if self._seats[site] is not seat:
            return None
        child = seat.child
        if child is None or child.process.returncode is not None or child.builds.get(site, build) != build:
            await self._stop(seat)
            async with self._census:
                child = seat.child = await Child.spawn([buffer.descriptor for buffer in self._buffers()])
                self._spared.add(child.process.pid)
        if site not in child.builds:
            child.start_building(Start(build, self.inboxes[site].descriptor, self.outboxes[site].descriptor))
            await self._wait_for_building(seat)
        return child if self._seats[site] is seat else None

    async def _wait_for_building(self, seat: _Seat) -> None:
        """An abort leaves a learner that is being built alone, or short rounds would never let it in."""
        if not (seat.child and (building := seat.child.building)):
            return
        is_shared = sum(other is seat for other in self._seats.values()) > 1
        if not (is_shared and self._build_seconds):
            await asyncio.wait([building.task])
            return
        await asyncio.wait(
            [building.task], timeout=building.started_at + self._build_seconds - time.monotonic()
        )
        if not building.task.done():
            log.warning(
                "%s: its learner is still being built, so the other sites move to a new process",
                building.site,
            )
            self._seats[building.site] = _Seat(seat.child)
            seat.child = None
            # Where every learner is slow to build, this keeps the number of processes small.
            self._build_seconds *= 2

    async def _finish(self, seat: _Seat, child: Child, request: Run, is_wanted: Callable[[], bool]) -> Done:
        key, started_at = (request.site, request.order.kind), time.monotonic()
        reply = asyncio.create_task(child.reply())
        try:
            done = await asyncio.shield(reply)
        except asyncio.CancelledError:
            seconds_left = self._task_seconds.get(key, 0) - (time.monotonic() - started_at)
            await self._abort(seat, child, reply, Abort(is_wanted()), seconds_left)
            raise
        if done:
            self._task_seconds[key] = time.monotonic() - started_at
            if self._ends_orphans and not self._census.locked():
                orphans.reap(self._spared)
            return done
        await self._stop(seat)
        message = f"the learner's process {describe_exit(await child.process.wait())}; see its log"
        return Done(Report(request.order, Outcome.EXCEPTION, message=message))

    async def _abort(
        self, seat: _Seat, child: Child, reply: asyncio.Task[Done | None], abort: Abort, seconds_left: float
    ) -> None:
        child.send(abort)
        grace = (
            ABORT_GRACE_SECONDS if abort.is_still_wanted else abort_grace(seconds_left, child.build_seconds)
        )
        try:
            await asyncio.wait([reply], timeout=grace)
            if abort.is_still_wanted and child.is_resumable:
                await asyncio.wait([reply], timeout=_CHECKPOINT_GRACE_SECONDS)
        finally:
            if reply.cancel():
                log.warning(
                    "Killing the learner's process: an aborted task goes on. Check task.aborted in it"
                )
                await self._stop(seat, grace_seconds=0)
            elif not reply.result():
                await self._stop(seat, grace_seconds=0)

    async def _stop(self, seat: _Seat, grace_seconds: float = ABORT_GRACE_SECONDS) -> None:
        child, seat.child = seat.child, None
        if child is None:
            return
        try:
            await child.stop(grace_seconds)
        finally:
            await asyncio.shield(self._clear_up_after(child))

    async def _clear_up_after(self, child: Child) -> None:
        await child.process.wait()
        async with self._census:
            self._spared.discard(child.process.pid)
            if self._ends_orphans:
                await asyncio.to_thread(orphans.end, self._spared)
