"""The limit on a process's open files, which many sites in one process would otherwise run into."""

import contextlib
import resource
import sys


def allow_many() -> None:
    """Raise the limit as far as is allowed."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def most_allowed() -> int:
    """Return the limit that `allow_many` can raise a process to."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if hard == resource.RLIM_INFINITY else hard
