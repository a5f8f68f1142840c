"""Runs the learner in a child process, and starts another when that one dies or will not stop."""

import asyncio
import contextlib
import logging
import socket
import sys
import time
from dataclasses import dataclass

from fedkeel.collaborator.exchange import (
    ABORT_GRACE_SECONDS,
    DONE,
    REQUEST,
    Abort,
    Build,
    Done,
    Request,
    Run,
    SharedBuffer,
)
from fedkeel.process import describe_exit, first_finished
from fedkeel.rounds.tasks import Kind, Outcome, Report

log = logging.getLogger(__name__)
_MAX_LINE_BYTES = 2**28


@dataclass
class _Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    build: Build

    def __post_init__(self) -> None:
        self.build_seconds = 0.0
        self.built = asyncio.create_task(self._time_build())

    async def _time_build(self) -> None:
        started_at = time.monotonic()
        await self._line()
        self.build_seconds = time.monotonic() - started_at

    def send(self, request: Request) -> None:
        self.writer.write(REQUEST.dump_json(request, by_alias=True) + b"\n")

    async def reply(self) -> Done | None:
        line = await self._line()
        return DONE.validate_json(line) if line else None

    async def _line(self) -> bytes | None:
        """None if the process ended. Its children may hold the socket open, so its exit is watched too."""
        with contextlib.suppress(ConnectionError):
            line: object = await first_finished(self.reader.readline(), self.process.wait())
            if isinstance(line, bytes) and line.endswith(b"\n"):
                return line
        return None


def abort_grace(seconds_left: float, build_seconds: float) -> float:
    """Let a task run out if that should beat a new process, whose start could make the site late again."""
    return ABORT_GRACE_SECONDS + (
        seconds_left if 0 < seconds_left <= ABORT_GRACE_SECONDS + build_seconds else 0
    )


class LearnerHost:
    """One caller at a time."""

    def __init__(self) -> None:
        self.inbox = SharedBuffer.create()
        self.outbox = SharedBuffer.create()
        self._child: _Child | None = None
        self._task_seconds: dict[Kind, float] = {}

    async def prepare(self, build: Build) -> _Child:
        """Make sure that a process with this learner is running, or on its way."""
        child = self._child
        if child is None or child.process.returncode is not None or child.build != build:
            await self._stop()
            child = self._child = await self._spawn(build)
            child.send(build)
        return child

    async def run(self, build: Build, request: Run) -> Done:
        """Cancelling this aborts the task."""
        child = await self.prepare(build)
        # An abort must not kill a learner that is still being built, or short rounds would never let it in.
        await asyncio.shield(child.built)
        child.send(request)
        kind, started_at = request.order.kind, time.monotonic()
        try:
            done = await child.reply()
        except asyncio.CancelledError:
            seconds_left = self._task_seconds.get(kind, 0) - (time.monotonic() - started_at)
            await self._abort(child, abort_grace(seconds_left, child.build_seconds))
            raise
        if done:
            self._task_seconds[kind] = time.monotonic() - started_at
            return done
        await self._stop()
        message = f"the learner's process {describe_exit(await child.process.wait())}; see the site's log"
        return Done(Report(request.order, Outcome.EXCEPTION, message=message))

    async def close(self) -> None:
        await self._stop()
        self.inbox.close()
        self.outbox.close()

    async def _abort(self, child: _Child, grace_seconds: float) -> None:
        child.send(Abort())
        returned = False
        try:
            with contextlib.suppress(TimeoutError):
                returned = bool(await asyncio.wait_for(child.reply(), grace_seconds))
        finally:
            if not returned:
                log.warning(
                    "Killing the learner's process: an aborted task goes on. Check task.aborted in it"
                )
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

    async def _spawn(self, build: Build) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (theirs.fileno(), self.inbox.descriptor, self.outbox.descriptor)
            process = await asyncio.create_subprocess_exec(
                # -P keeps the working folder off the import path; -u gets the learner's prints to the log.
                *(sys.executable, "-P", "-u", "-m", "fedkeel.collaborator.worker", *map(str, descriptors)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=_MAX_LINE_BYTES)
        return _Child(process, reader, writer, build)
