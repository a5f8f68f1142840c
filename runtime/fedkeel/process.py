"""Exit codes, and helpers for starting and ending the aggregator's and the sites' processes."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Iterator
from enum import IntEnum
from typing import TypeVar

T = TypeVar("T")


class Exit(IntEnum):
    """The exit codes that tell a Job or the launcher whether to start the process again."""

    DONE = 0
    RETRY = 75
    """Another process took over, or the aggregator does not know this site yet."""
    FATAL = 78
    """Starting again cannot help. This is the only code that fails one of the operator's Jobs."""
    TERMINATED = 143


def exit_when_terminated() -> None:
    """Make SIGTERM end the process at once.

    Call this before slow imports, because a container's first process ignores SIGTERM until it has a handler.
    """
    signal.signal(signal.SIGTERM, lambda *_: os._exit(Exit.TERMINATED))


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """Pause the garbage collector during the block, and exempt all that exists at its end from collection.

    Imported modules last as long as the process, so scanning them would only cost time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def allow_many_files() -> None:
    """Raise the limit on open files as far as is allowed. Each site takes a few, wherever it is served."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def max_open_files() -> int:
    """Return the limit that `allow_many_files` can raise a process to."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if hard == resource.RLIM_INFINITY else hard


def describe_exit(returncode: int) -> str:
    """Say how a process ended, in words that follow its name."""
    if returncode >= 0:
        return f"exited with code {returncode}"
    number = -returncode
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    hint = " (often a lack of memory)" if number == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


async def first_finished(*activities: Awaitable[T]) -> T:
    """Run the activities together, and return the result or raise the error of the first to finish.

    The others are cancelled, and have ended by the time that this returns.
    """
    tasks = [asyncio.ensure_future(activity) for activity in activities]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
