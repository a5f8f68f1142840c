"""Ends the processes that a learner leaves behind.

A process group would miss those that start a session of their own. Instead, Linux is asked to make every
orphan among our descendants a child of ours, however its parent ended. Only `kill_group` works
where `can_be_found` is false.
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
_SWEEPS = 3
"""A process may start another while it is being ended. One that is stuck in the kernel never ends."""
_GRACE_SECONDS = 1
"""multiprocessing's resource tracker ignores SIGTERM, and uses this time to free shared memory."""


def can_be_found() -> bool:
    """/proc may be missing, or be that of another PID namespace, whose numbers mean other processes."""
    try:
        return sys.platform == "linux" and Path("/proc/self").readlink().name == str(os.getpid())
    except OSError:
        return False


def adopt() -> set[int]:
    """Return the children that this process has already, as when a script has replaced itself with it."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return {child.pid for child in psutil.Process().children()}


def end(spared: Collection[int]) -> None:
    """End all children but these, with their descendants. It blocks until they have gone."""
    for _ in range(_SWEEPS):
        doomed = [child for child in psutil.Process().children() if child.pid not in spared]
        if not doomed:
            return
        for child in list(doomed):
            with contextlib.suppress(psutil.Error):
                doomed += child.children(recursive=True)
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in doomed:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            _, doomed = psutil.wait_procs(doomed, _GRACE_SECONDS)


def kill_group(group_id: int) -> None:
    """Kill what is left of a process group, and those of its descendants that have left the group."""
    try:
        os.killpg(group_id, signal.SIGSTOP)
    except (ProcessLookupError, PermissionError):
        return
    for process in psutil.process_iter() if can_be_found() else ():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == group_id:
                for descendant in process.children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        descendant.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal.SIGKILL)


def reap(spared: Collection[int]) -> None:
    """Collect the orphans that have ended by themselves, which would otherwise pile up as zombies."""
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in spared:
                return
            os.waitpid(ended.si_pid, 0)
