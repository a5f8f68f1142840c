"""One process in which learners run, as the site's own process sees it."""

import asyncio
import contextlib
import os
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from fedkeel.collaborator.process.ipc import DONE, REQUEST, RESUMABLE, Build, Done, Request, Start
from fedkeel.debugging import folder as debugger

_MAX_LINE_BYTES = 2**28
_IN_A_POD = {"OMP_WAIT_POLICY": "PASSIVE"}
"""Variables that stop idle threads from spinning. A pod sees all its node's cores, but has to share them."""


def _streams() -> list[int | None]:
    """Return the process's standard input, output and error. Under `--debug`, they are the launcher's."""
    if lent := os.environ.get(debugger.STREAMS_VARIABLE):
        return [int(descriptor) for descriptor in lent.split()]
    return [asyncio.subprocess.DEVNULL, None, None]


async def _wait_for_debugger() -> None:
    while debugger.is_in_use():
        await asyncio.sleep(debugger.POLL_SECONDS)


@dataclass(frozen=True)
class Building:
    """A learner that is being built."""

    site: str
    started_at: float
    task: asyncio.Task[None]


@dataclass
class Child:
    """The process, the channel to it, and what has been sent there."""

    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    builds: dict[str, Build] = field(default_factory=dict)
    exit_watch: asyncio.Task[int] = field(init=False)
    build_seconds: float = 0
    building: Building | None = None
    is_resumable: bool = False
    """Whether the running task can save its place."""

    def __post_init__(self) -> None:
        # Close the socket when the process ends, because its own children may hold the other end open.
        self.exit_watch = asyncio.create_task(self.process.wait())
        self.exit_watch.add_done_callback(lambda _: self.writer.transport.abort())

    @classmethod
    async def spawn(cls, buffer_descriptors: Sequence[int]) -> Self:
        ours, theirs = socket.socketpair()
        stdin, stdout, stderr = _streams()
        with theirs:
            descriptors = (theirs.fileno(), *buffer_descriptors)
            process = await asyncio.create_subprocess_exec(
                # -P keeps the working folder off the import path; -u gets the learner's prints to the log.
                *(
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "fedkeel.collaborator.process.worker",
                    *map(str, descriptors),
                ),
                env={**_IN_A_POD, **os.environ} if "KUBERNETES_SERVICE_HOST" in os.environ else None,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=descriptors,
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=_MAX_LINE_BYTES)
        return cls(process, reader, writer)

    async def stop(self, grace_seconds: float) -> None:
        """End the process, but never while the user is in its debugger."""
        self.writer.close()
        try:
            await _wait_for_debugger()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.process.wait(), grace_seconds)
        finally:
            await _wait_for_debugger()
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
        await self.process.wait()

    def send(self, request: Request) -> None:
        self.writer.write(REQUEST.dump_json(request, by_alias=True) + b"\n")

    def start_building(self, start: Start) -> None:
        site = start.build.source.site
        started_at = time.monotonic()

        async def wait_until_built() -> None:
            await self._line()
            self.build_seconds += time.monotonic() - started_at
            self.building = None

        self.builds[site] = start.build
        self.send(start)
        self.building = Building(site, started_at, asyncio.create_task(wait_until_built()))

    async def reply(self) -> Done | None:
        """Read how the running task ends. If this is cancelled, the next call goes on where it stopped."""
        while (line := await self._line()) == RESUMABLE:
            self.is_resumable = True
        return DONE.validate_json(line) if line else None

    async def _line(self) -> bytes | None:
        """Read the next message. Return None if the process has ended."""
        with contextlib.suppress(ConnectionError):
            line = await self.reader.readline()
            if line.endswith(b"\n"):
                return line
        return None
