"""Keeps one process going for each run that the site should be working on."""

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field

from fedkeel import logs
from fedkeel.process import Exit, describe_exit, first_finished
from fedkeel.standing.audit import AuditLog, Event
from fedkeel.standing.run import Job

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 60
_SECONDS_TO_HEAR_THE_END = 5
"""The desk may tell the site that a run has ended just before the run's aggregator does."""
_SECONDS_TO_STOP = 10
"""What a process gets for its own ending, on top of the time that its learner has."""


@dataclass
class _Place:
    """One of the site's `maxRuns` places, and the run that has it."""

    job: Job
    is_dismissed: asyncio.Event = field(default_factory=asyncio.Event)
    grace_seconds: float = 0
    task: asyncio.Task[None] | None = None


class Processes:
    """The processes of one site's runs. Each ends when this process does, because its input closes."""

    def __init__(self) -> None:
        self._places: dict[str, _Place] = {}
        self.restarts: Counter[str] = Counter()
        """By Federation, how often a process has failed."""

    def running(self) -> set[str]:
        return {name for name, place in self._places.items() if not place.is_dismissed.is_set()}

    def keep(self, jobs: list[Job], max_runs: int, ended: Set[str] = frozenset()) -> None:
        """Work on the first `max_runs` jobs and no others. A run that has `ended` may finish by itself."""
        wanted = {job.offer.federation: job for job in jobs[:max_runs]}
        for name, place in list(self._places.items()):
            job = wanted.get(name)
            if place.task and place.task.done():
                self._places.pop(name)
                place.task.result()
            elif job and job.essence == place.job.essence:
                place.job = job
            elif not place.is_dismissed.is_set():
                place.grace_seconds = _SECONDS_TO_HEAR_THE_END if name in ended else 0
                place.is_dismissed.set()
        for name, job in wanted.items():
            # A process that is still ending keeps its place, and its state folder.
            taken = {place.job.source.state_dir for place in self._places.values()}
            if (
                name not in self._places
                and job.source.state_dir not in taken
                and len(self._places) < max_runs
            ):
                place = self._places[name] = _Place(job)
                place.task = asyncio.create_task(self._occupy(place))

    async def close(self) -> None:
        self.keep([], 0)
        await asyncio.gather(*(place.task for place in self._places.values() if place.task))

    async def _occupy(self, place: _Place) -> None:
        """Start the run's process again and again, until the run is dismissed.

        That includes a process that has seen the run end, because the run may be extended at any moment.
        """
        name = place.job.offer.federation
        pause = _FIRST_PAUSE_SECONDS
        while not place.is_dismissed.is_set():
            started_at = time.monotonic()
            try:
                code = await _run_once(place)
            except OSError as error:
                log.error("Cannot start the run %s: %s", name, error)
                code = Exit.RETRY
            if time.monotonic() - started_at > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            if code != Exit.DONE and not place.is_dismissed.is_set():
                log.warning(
                    "The process of %s %s; starting it again in %d s", name, describe_exit(code), pause
                )
                self.restarts[name] += 1
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(place.is_dismissed.wait(), pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


async def _run_once(place: _Place) -> int:
    job = place.job
    name = job.offer.federation
    await _audit(job, "started", folder=os.fsdecode(job.source.state_dir))
    log.info("Starting the run %s", name)
    # With -P, a file in the working folder cannot stand in for one of our own modules.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "fedkeel", "site", "work"),
        stdin=asyncio.subprocess.PIPE,
        env=os.environ | {logs.FEDERATION_VARIABLE: name},
    )
    if process.stdin:
        process.stdin.write(job.to_json().encode() + b"\n")
    await first_finished(process.wait(), place.is_dismissed.wait())
    if not await _ends_within(process, place.grace_seconds):
        log.info("Stopping the run %s", name)
        process.terminate()
    if not await _ends_within(process, job.source.close_seconds + _SECONDS_TO_STOP):
        process.kill()
    code = await process.wait()
    with contextlib.suppress(OSError):
        await _audit(job, "stopped", exitCode=code)
    return code


async def _ends_within(process: asyncio.subprocess.Process, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), seconds)
    return process.returncode is not None


async def _audit(job: Job, event: Event, **details: object) -> None:
    await asyncio.to_thread(AuditLog(job.log_folder, job.log_limits).write, event, job.offer, details)
