"""Keeps a process running, as a Job does, and kills whatever it leaves behind."""

import asyncio
import contextlib
import os
from collections import Counter

from fedkeel.collaborator.process import orphans
from fedkeel.launcher.commands import Command
from fedkeel.launcher.display import Display
from fedkeel.launcher.workspace import LaunchError
from fedkeel.process import Exit, describe_exit
from fedkeel.status.live import FINAL_PHASES

_DEATHS_IN_ONE_ROUND = 10
_RESTART_SECONDS = 0.2
_STOP_GRACE_SECONDS = 10
_LOG_TAIL_BYTES = 2000


class KeepsDying(LaunchError):
    """Restarting a process does not help. The message quotes the end of its log."""

    def __init__(self, summary: str, command: Command) -> None:
        super().__init__(f"{summary}. {command.log} ends:\n{_tail(command)}")
        self.summary = summary


async def supervise(command: Command, display: Display) -> None:
    """Run the command, and restart it when it dies. Cancelling this stops the process.

    Return when the process has finished, or has died after the run's end.
    """
    deaths: Counter[int | None] = Counter()
    while (code := await _run_once(command)) != Exit.DONE:
        status = display.status
        if status and status.phase in FINAL_PHASES:
            return
        round = status.round if status else None
        deaths[round] += 1
        what = f"{command.name} {describe_exit(code)}"
        if code == Exit.FATAL or deaths[round] >= _DEATHS_IN_ONE_ROUND:
            raise KeepsDying(f"{what}, and restarting it does not help", command)
        display.warn(f"{what}; restarting it")
        await asyncio.sleep(_RESTART_SECONDS)


async def _run_once(command: Command) -> int:
    with command.log.open("ab") as log:
        # The process gets a session of its own, so that Ctrl-C reaches only the launcher, and so that one
        # signal to the process group reaches everything that the process has started.
        process = await asyncio.create_subprocess_exec(
            *command.arguments,
            env=command.environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=[command.lock, *command.streams],
        )
    try:
        return await process.wait()
    finally:
        try:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), _STOP_GRACE_SECONDS)
        finally:
            orphans.kill_group(process.pid)
            await process.wait()


def _tail(command: Command) -> str:
    with command.log.open("rb") as log:
        size = log.seek(0, os.SEEK_END)
        log.seek(max(0, size - _LOG_TAIL_BYTES))
        return log.read().decode(errors="replace").rstrip()
