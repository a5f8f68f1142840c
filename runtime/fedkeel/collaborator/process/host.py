"""Runs learners in a child process, and starts another when that one dies or will not stop."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fedkeel.collaborator.process import orphans
from fedkeel.collaborator.process.child import Child
from fedkeel.collaborator.process.ipc import ABORT_GRACE_SECONDS, Abort, Build, Done, Run, Start
from fedkeel.process import describe_exit
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.tensors.shared_buffer import SharedBuffer

log = logging.getLogger(__name__)

_CHECKPOINT_GRACE_SECONDS = 3600
"""How long a task may take to save a checkpoint. In practice, whatever sent SIGTERM has a shorter limit."""


@dataclass(eq=False)
class _ProcessSlot:
    """Holds the child process that some sites share, and is kept when that process is replaced."""

    child: Child | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while a site uses the process, so that it runs one task at a time."""

    def close_seconds(self) -> float:
        """Return how long the process has to close its learners, one after another."""
        builds = self.child.builds.values() if self.child else ()
        return sum(build.source.close_seconds for build in builds)


def abort_grace(seconds_left: float, build_seconds: float) -> float:
    """Return how many seconds an aborted task may go on before its process is killed.

    A task that should finish sooner than a new process could be ready gets the time to finish. Starting a
    new process could make the site late for the next round too.
    """
    is_nearly_done = 0 < seconds_left <= ABORT_GRACE_SECONDS + build_seconds
    if is_nearly_done:
        return ABORT_GRACE_SECONDS + seconds_left
    return ABORT_GRACE_SECONDS


def _can_run(child: Child, build: Build) -> bool:
    """Return whether the process is alive, and has not built the site's learner with other settings."""
    if child.process.returncode is not None:
        return False
    earlier = child.builds.get(build.source.site)
    return earlier is None or earlier == build


class LearnerHost:
    """Runs the tasks of one or more sites in a shared child process, one task at a time.

    A learner that takes longer than `build_seconds` to build keeps that process for itself, and the other
    sites move to a new one.

    With `ends_orphans`, the host ends the processes that learners leave behind. Nothing else in this process
    may then start children, because they would be taken for orphans.
    """

    def __init__(
        self, sites: Iterable[str], *, build_seconds: float | None = None, ends_orphans: bool = False
    ) -> None:
        self.inboxes = {site: SharedBuffer.create() for site in sites}
        self.outboxes = {site: SharedBuffer.create() for site in self.inboxes}
        self._slots = dict.fromkeys(self.inboxes, _ProcessSlot())
        self._build_seconds = build_seconds
        self._task_seconds: dict[tuple[str, Kind], float] = {}
        """How long the last task of each site and kind took."""
        self._ends_orphans = ends_orphans and orphans.can_be_found()
        self._known_children = orphans.adopt() if self._ends_orphans else set()
        """The IDs of the child processes that are not orphans."""
        self._children_lock = asyncio.Lock()
        """Keeps a process that is just starting from being taken for an orphan."""

    def is_building(self, site: str) -> bool:
        child = self._slots[site].child
        return bool(child and child.building and child.building.site == site)

    async def run(
        self,
        build: Build,
        request: Run,
        is_wanted: Callable[[], bool] = lambda: False,
        on_start: Callable[[], None] = lambda: None,
    ) -> Done:
        """Run a task, after building the site's learner if that is needed.

        Cancelling this aborts the task. If `is_wanted()` is true at that moment, the aggregator still wants
        the result, and the task gets time to save a checkpoint.
        """
        while True:
            slot = self._slots[request.site]
            async with slot.lock:
                child = await self._prepare(slot, build)
                if child:
                    child.send(request)
                    on_start()
                    return await self._wait_for_result(slot, child, request, is_wanted)

    async def close(self) -> None:
        await asyncio.gather(*(self._stop(slot, slot.close_seconds()) for slot in set(self._slots.values())))
        for buffer in self._buffers():
            buffer.close()

    def _buffers(self) -> list[SharedBuffer]:
        return [*self.inboxes.values(), *self.outboxes.values()]

    async def _prepare(self, slot: _ProcessSlot, build: Build) -> Child | None:
        """Return the slot's process, with the site's learner built, or None if the site has been moved."""
        site = build.source.site
        await self._wait_for_building(slot)
        if self._slots[site] is not slot:
            return None
        child = slot.child
        if child is None or not _can_run(child, build):
            await self._stop(slot)
            async with self._children_lock:
                child = await Child.spawn([buffer.descriptor for buffer in self._buffers()])
                slot.child = child
                self._known_children.add(child.process.pid)
        if site not in child.builds:
            child.start_building(Start(build, self.inboxes[site].descriptor, self.outboxes[site].descriptor))
            await self._wait_for_building(slot)
        return child if self._slots[site] is slot else None

    async def _wait_for_building(self, slot: _ProcessSlot) -> None:
        """Wait for the learner that is being built in this slot. If it is too slow, give it its own slot.

        Cancelling this leaves the build running. Otherwise a learner that takes longer to build than a round
        lasts would never take part.
        """
        if not (slot.child and slot.child.building):
            return
        building = slot.child.building
        if not (self._build_seconds and list(self._slots.values()).count(slot) > 1):
            await asyncio.wait([building.task])
            return
        deadline = building.started_at + self._build_seconds
        await asyncio.wait([building.task], timeout=deadline - time.monotonic())
        if not building.task.done():
            log.warning(
                "%s: its learner is still being built, so the other sites move to a new process",
                building.site,
            )
            self._slots[building.site] = _ProcessSlot(slot.child)
            slot.child = None
            # Double the limit each time, so that there are few processes even if every learner is slow.
            self._build_seconds *= 2

    async def _wait_for_result(
        self, slot: _ProcessSlot, child: Child, request: Run, is_wanted: Callable[[], bool]
    ) -> Done:
        key = (request.site, request.order.kind)
        started_at = time.monotonic()
        child.is_resumable = False
        try:
            done = await child.reply()
        except asyncio.CancelledError:
            seconds_left = self._task_seconds.get(key, 0) - (time.monotonic() - started_at)
            await self._abort(slot, child, Abort(is_wanted()), seconds_left)
            raise
        if done:
            self._task_seconds[key] = time.monotonic() - started_at
            if self._ends_orphans and not self._children_lock.locked():
                orphans.reap(self._known_children)
            return done
        await self._stop(slot)
        message = f"the learner's process {describe_exit(await child.process.wait())}; see its log"
        return Done(Report(request.order, Outcome.EXCEPTION, message=message))

    async def _abort(self, slot: _ProcessSlot, child: Child, abort: Abort, seconds_left: float) -> None:
        """Tell the task to stop, and kill its process if it does not stop in time."""
        child.send(abort)
        reply = asyncio.create_task(child.reply())
        if abort.is_still_wanted:
            grace: float = ABORT_GRACE_SECONDS
        else:
            grace = abort_grace(seconds_left, child.build_seconds)
        try:
            await asyncio.wait([reply], timeout=grace)
            if abort.is_still_wanted and child.is_resumable:
                await asyncio.wait([reply], timeout=_CHECKPOINT_GRACE_SECONDS)
        finally:
            was_still_running = reply.cancel()
            if was_still_running:
                log.warning(
                    "Killing the learner's process: an aborted task goes on. Check task.aborted in it"
                )
                await self._stop(slot, grace_seconds=0)
            elif not reply.result():
                await self._stop(slot, grace_seconds=0)

    async def _stop(self, slot: _ProcessSlot, grace_seconds: float = ABORT_GRACE_SECONDS) -> None:
        child = slot.child
        if child is None:
            return
        slot.child = None
        try:
            await child.stop(grace_seconds)
        finally:
            await asyncio.shield(self._clean_up_after(child))

    async def _clean_up_after(self, child: Child) -> None:
        await child.process.wait()
        async with self._children_lock:
            self._known_children.discard(child.process.pid)
            if self._ends_orphans:
                await asyncio.to_thread(orphans.end, self._known_children)
