"""Ends the processes that a learner leaves behind.

Killing a process group would miss those that start a session of their own. Instead, this process asks Linux
to make it the parent of every orphan among its descendants, however the orphan's own parent ended.

Where `can_be_found` is false, only `kill_group` may be used.
"""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_MAX_PASSES = 3
"""How often `end` looks for processes to end.

One pass is not enough, because a process may start another while it is being ended. The passes are limited,
because a process that is stuck in the kernel never ends.
"""
_GRACE_SECONDS = 1
"""The wait after each signal. multiprocessing's resource tracker ignores SIGTERM, and uses this time to free
shared memory."""


def can_be_found() -> bool:
    """Return whether this process can list its descendants reliably.

    /proc may be missing, or belong to another PID namespace, in which the same IDs mean other processes.
    """
    try:
        return sys.platform == "linux" and Path("/proc/self").readlink().name == str(os.getpid())
    except OSError:
        return False


def adopt() -> set[int]:
    """Become the parent of future orphans, and return the IDs of the children that this process has already.

    It has some if, for example, a script started them and then replaced itself with this program.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return {child.pid for child in psutil.Process().children()}


def end(keep: Collection[int]) -> None:
    """End all children except those in `keep`, with their descendants. Block until they have gone."""
    for _ in range(_MAX_PASSES):
        targets = [child for child in psutil.Process().children() if child.pid not in keep]
        if not targets:
            return
        for child in list(targets):
            with contextlib.suppress(psutil.Error):
                targets += child.children(recursive=True)
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in targets:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            _, targets = psutil.wait_procs(targets, _GRACE_SECONDS)


def kill_group(group_id: int) -> None:
    """Kill what is left of a process group, and those of its descendants that have left the group."""
    try:
        os.killpg(group_id, signal.SIGSTOP)
    except (ProcessLookupError, PermissionError):
        return
    if can_be_found():
        _kill_descendants_of_group(group_id)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal.SIGKILL)


def _kill_descendants_of_group(group_id: int) -> None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) != group_id:
                continue
            for descendant in process.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()


def reap(keep: Collection[int]) -> None:
    """Collect the orphans that have ended by themselves, which would otherwise pile up as zombies.

    A child in `keep` is left for whoever started it to collect.
    """
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in keep:
                return
            os.waitpid(ended.si_pid, 0)
