"""How aggregator and collaborator processes end, for them and for whatever supervises them."""

import asyncio
import contextlib
import gc
import os
import signal
from collections.abc import Awaitable, Iterator
from enum import IntEnum
from typing import TypeVar

T = TypeVar("T")


class Exit(IntEnum):
    DONE = 0
    RETRY = 75
    """Another process took over, or the aggregator does not know this site yet."""
    FATAL = 78
    """Starting again cannot help. The only code that fails a Job."""
    TERMINATED = 143


def exit_when_terminated() -> None:
    """Call before slow imports: a container's first process ignores SIGTERM until it has a handler."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(Exit.TERMINATED))


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """What is imported stays, so the garbage collector need not go through it, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with code {returncode}"
    name = signal.Signals(-returncode).name if -returncode in set(signal.Signals) else f"signal {-returncode}"
    hint = " (often a lack of memory)" if -returncode == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


async def first_finished(*activities: Awaitable[T]) -> T:
    """Return or raise what the first to finish does, once the others are cancelled and have ended."""
    tasks = [asyncio.ensure_future(activity) for activity in activities]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
