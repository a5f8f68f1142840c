"""What the aggregator, collaborator and join commands share: logs, credentials, memory and signals."""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NoReturn

from fedkeel import allocator, logs
from fedkeel.pki.credentials import CredentialsFolder
from fedkeel.process import Exit, allow_many_files, first_finished

log = logging.getLogger(__name__)

_CHUNK_POOL_BYTES = 192 * 2**20


def serve_and_exit(
    activity: Callable[[list[CredentialsFolder]], Awaitable[int]],
    credentials_dirs: Sequence[Path],
    exit_with_stdin: bool,
) -> NoReturn:
    """Set up the process, run `activity` until it ends or a signal arrives, and exit with its code.

    `activity` is passed the credentials of each of `credentials_dirs`, in order.
    """
    logs.configure()
    allocator.share_one_arena()
    allocator.keep_freed(_CHUNK_POOL_BYTES)
    allow_many_files()
    try:
        credentials = [CredentialsFolder(folder) for folder in credentials_dirs]
    except OSError as error:
        log.error("Cannot read the credentials: %s", error)
        sys.exit(Exit.FATAL)
    if exit_with_stdin:
        threading.Thread(target=_terminate_at_end_of_input, daemon=True).start()
    try:
        sys.exit(asyncio.run(first_finished(activity(credentials), _until_terminated())))
    except OSError as error:
        log.error("Stopping: %s", error)
        sys.exit(Exit.RETRY)


async def _until_terminated() -> int:
    terminated = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, terminated.set)
    await terminated.wait()
    return Exit.TERMINATED


def _terminate_at_end_of_input() -> None:
    """Send this process SIGTERM once its standard input closes.

    The launcher holds the other end of the pipe, so the pipe closes however the launcher ends.
    """
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
