"""Decides how many worker processes host a local run's sites."""

import math
import os
from dataclasses import dataclass
from typing import Self

from fedkeel.process import max_open_files

_MANY_SITES = 16
"""Up to this many sites get a worker each, unless the user says otherwise."""
_MANY_TIMED_SITES = 64
"""The same if rounds may close early. A site that waits for its turn in a worker could then be late."""
_FILES_PER_SITE = 3
"""A worker holds a connection and two shared buffers for each of its sites."""
_SPARE_FILES = 64


class TooFewFiles(Exception):
    """The limit on open files is too low for this many sites. The message says what to do."""


@dataclass(frozen=True)
class Machine:
    """What this machine allows a run's processes."""

    cores: int
    max_open_files: int

    @classmethod
    def this(cls) -> Self:
        if hasattr(os, "sched_getaffinity"):
            return cls(len(os.sched_getaffinity(0)), max_open_files())
        return cls(os.cpu_count() or 1, max_open_files())


def worker_count(sites: int, wanted: int | None, machine: Machine, *, may_close_early: bool = False) -> int:
    """Return the number of workers. `wanted` is the value of `--workers`, if that was given."""
    usable_files = machine.max_open_files - _SPARE_FILES
    limit = f"a process may open only {machine.max_open_files:,} files"
    # The aggregator holds a connection for each site.
    if sites > usable_files:
        raise TooFewFiles(f"{limit}, which is too few for {sites:,} sites; raise the hard limit, ulimit -Hn")
    fewest = math.ceil(sites * _FILES_PER_SITE / max(1, usable_files))
    if wanted and wanted < min(fewest, sites):
        raise TooFewFiles(f"{limit}, so {sites:,} sites need --workers {fewest} or more")
    if wanted:
        return min(wanted, sites)
    if sites <= (_MANY_TIMED_SITES if may_close_early else _MANY_SITES):
        return sites
    return min(max(machine.cores, fewest), sites)
