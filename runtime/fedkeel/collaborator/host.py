"""Runs learners in a child process, and starts another when that one dies or will not stop."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fedkeel.collaborator.exchange import (
    ABORT_GRACE_SECONDS,
    DONE,
    REQUEST,
    RESUMABLE,
    Abort,
    Build,
    Done,
    Request,
    Run,
    SharedBuffer,
    Start,
)
from fedkeel.process import describe_exit
from fedkeel.rounds.tasks import Kind, Outcome, Report
from fedkeel.tensors.layout import Rows

log = logging.getLogger(__name__)

_MAX_LINE_BYTES = 2**28
_CHECKPOINT_GRACE_SECONDS = 3600
"""Whatever sent SIGTERM has its own, shorter, limit."""
_IN_A_POD = {"OMP_WAIT_POLICY": "PASSIVE"}
"""A pod sees all of its node's cores but shares them, and idle threads that spin starve the working ones."""


@dataclass
class _Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    builds: dict[str, Build] = field(default_factory=dict)
    layouts: dict[str, Rows] = field(default_factory=dict)
    """By site, the last that was sent."""
    exit_watch: asyncio.Task[int] = field(init=False)
    build_seconds: float = 0
    building: asyncio.Task[None] | None = None
    is_resumable: bool = False
    """Whether the running task can save its place."""

    def __post_init__(self) -> None:
        # The process's own children may hold the socket open after it has ended.
        self.exit_watch = asyncio.create_task(self.process.wait())
        self.exit_watch.add_done_callback(lambda _: self.writer.transport.abort())

    def start_task(self, request: Run) -> None:
        if request.layout and request.layout is self.layouts.get(request.site):
            request = Run(request.site, request.order, None, has_same_layout=True)
        elif request.layout:
            self.layouts[request.site] = request.layout
        self.send(request)

    def send(self, request: Request) -> None:
        self.writer.write(REQUEST.dump_json(request, by_alias=True) + b"\n")

    async def build(self, start: Start) -> None:
        started_at = time.monotonic()
        self.send(start)
        await self._line()
        self.build_seconds += time.monotonic() - started_at

    async def reply(self) -> Done | None:
        self.is_resumable = False
        while (line := await self._line()) == RESUMABLE:
            self.is_resumable = True
        return DONE.validate_json(line) if line else None

    async def _line(self) -> bytes | None:
        """None if the process ended."""
        with contextlib.suppress(ConnectionError):
            if (line := await self.reader.readline()).endswith(b"\n"):
                return line
        return None


def abort_grace(seconds_left: float, build_seconds: float) -> float:
    """Let a task run out if that should beat a new process, whose start could make the site late again."""
    is_nearly_done = 0 < seconds_left <= ABORT_GRACE_SECONDS + build_seconds
    return ABORT_GRACE_SECONDS + (seconds_left if is_nearly_done else 0)


class LearnerHost:
    """Its sites take turns, a task at a time."""

    def __init__(self, sites: Iterable[str]) -> None:
        self.inboxes = {site: SharedBuffer.create() for site in sites}
        self.outboxes = {site: SharedBuffer.create() for site in self.inboxes}
        self._turn = asyncio.Lock()
        self._child: _Child | None = None
        self._task_seconds: dict[tuple[str, Kind], float] = {}

    async def run(
        self,
        build: Build,
        request: Run,
        is_wanted: Callable[[], bool] = lambda: False,
        on_start: Callable[[], None] = lambda: None,
    ) -> Done:
        """Cancelling this aborts the task. If its result `is_wanted` still, it may save its place."""
        async with self._turn:
            child = await self._prepare(build)
            child.start_task(request)
            on_start()
            key, started_at = (request.site, request.order.kind), time.monotonic()
            reply = asyncio.create_task(child.reply())
            try:
                done = await asyncio.shield(reply)
            except asyncio.CancelledError:
                seconds_left = self._task_seconds.get(key, 0) - (time.monotonic() - started_at)
                await self._abort(child, reply, Abort(is_wanted()), seconds_left)
                raise
            if done:
                self._task_seconds[key] = time.monotonic() - started_at
                return done
            await self._stop()
        message = f"the learner's process {describe_exit(await child.process.wait())}; see its log"
        return Done(Report(request.order, Outcome.EXCEPTION, message=message))

    async def close(self) -> None:
        await self._stop(ABORT_GRACE_SECONDS * len(self.inboxes))
        for buffer in self._buffers():
            buffer.close()

    def _buffers(self) -> list[SharedBuffer]:
        return [*self.inboxes.values(), *self.outboxes.values()]

    async def _prepare(self, build: Build) -> _Child:
        """An abort leaves a learner that is being built alone, or short rounds would never let it in."""
        site, child = build.source.site, self._child
        if child and child.building:
            await asyncio.shield(child.building)
        if child is None or child.process.returncode is not None or child.builds.get(site, build) != build:
            await self._stop()
            child = self._child = await self._spawn()
        if site not in child.builds:
            child.builds[site] = build
            start = Start(build, self.inboxes[site].descriptor, self.outboxes[site].descriptor)
            child.building = asyncio.create_task(child.build(start))
            await asyncio.shield(child.building)
        return child

    async def _abort(
        self, child: _Child, reply: asyncio.Task[Done | None], abort: Abort, seconds_left: float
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
                await self._stop(grace_seconds=0)
            elif not reply.result():
                await self._stop(grace_seconds=0)

    async def _stop(self, grace_seconds: float = ABORT_GRACE_SECONDS) -> None:
        child, self._child = self._child, None
        if child is None:
            return
        child.writer.close()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(child.process.wait(), grace_seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.process.kill()
        await child.process.wait()

    async def _spawn(self) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (theirs.fileno(), *(buffer.descriptor for buffer in self._buffers()))
            process = await asyncio.create_subprocess_exec(
                # -P keeps the working folder off the import path; -u gets the learner's prints to the log.
                *(sys.executable, "-P", "-u", "-m", "fedkeel.collaborator.worker", *map(str, descriptors)),
                env={**_IN_A_POD, **os.environ} if "KUBERNETES_SERVICE_HOST" in os.environ else None,
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=_MAX_LINE_BYTES)
        return _Child(process, reader, writer)
