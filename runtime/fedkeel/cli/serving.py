"""What the aggregator and collaborator commands share: logs, credentials and signals."""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from fedkeel.pki.credentials import Credentials
from fedkeel.process import Exit, first_finished

log = logging.getLogger(__name__)


def serve_and_exit(
    activity: Callable[[Credentials], Awaitable[Exit]], credentials_dir: Path, exit_with_stdin: bool
) -> NoReturn:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        credentials = Credentials.read(credentials_dir)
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


async def _until_terminated() -> Exit:
    terminated = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, terminated.set)
    await terminated.wait()
    return Exit.TERMINATED


def _terminate_at_end_of_input() -> None:
    """The launcher holds the other end of the pipe, which closes however the launcher ends."""
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
