"""Drives the round machine: it feeds in events, runs the deadline timer, and carries out the effects.

The machine is touched only on the event loop, so it needs no lock. Its slow effects wait in a queue, and the
worker carries them out one at a time.
"""

import asyncio
import time
import uuid
from collections.abc import Callable

from fedkeel.aggregator.failures import FATAL_ERRORS, ending_for
from fedkeel.aggregator.monitor import Monitor
from fedkeel.aggregator.roster import Roster
from fedkeel.aggregator.worker import Worker
from fedkeel.process import first_finished
from fedkeel.protocol.tasks import Order, Report, Verdict
from fedkeel.rounds.events import (
    Committed,
    DeadlinePassed,
    Effect,
    Ended,
    Event,
    Failed,
    JobDone,
    PhaseClosed,
    PhaseOpened,
    Recorded,
    Reduce,
    Reported,
    RunJob,
    SlowEffect,
    Started,
    TasksChanged,
    Transferred,
)
from fedkeel.rounds.machine import RoundMachine, State
from fedkeel.rounds.workflow import Commit
from fedkeel.storage.folder import is_disk_full
from fedkeel.storage.records import StorageError
from fedkeel.tensors.stored import StoredBundle

_MIN_REPEAT_SECONDS = 1
"""A phase that stays open past its deadline is looked at again at most this often."""


class Driver:
    """Passes events to the round machine, and carries out its effects.

    The gRPC handlers may read the machine, but they change it only through the driver.
    """

    def __init__(
        self,
        machine: RoundMachine,
        worker: Worker,
        roster: Roster,
        monitor: Monitor,
        deadline_seconds: float | None,
    ) -> None:
        self.id = uuid.uuid4().hex
        """A random id of this process. When it changes, a site knows that uncommitted reports are lost."""
        self.machine = machine
        self.ended = asyncio.Event()
        """Set when the machine has ended."""
        self.announced = monitor.announced
        self._worker = worker
        self._roster = roster
        self._monitor = monitor
        self._deadline_seconds = deadline_seconds
        self._deadline: asyncio.TimerHandle | None = None
        self._cut_off: set[str] = set()
        """The sites whose tasks a phase has closed on, and which have yet to be told."""
        self._phase_listeners: list[Callable[[], None]] = []
        self._slow_effects: asyncio.Queue[SlowEffect] = asyncio.Queue()
        self._machine_error: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def start(self, first_event: Started | Failed) -> None:
        """Start the machine, and update the result files.

        Call this before sites can join. Until then every assignment is empty, and an empty assignment makes a
        site abort its running task.
        """
        self.send(first_event)
        try:
            await self._worker.call(self._worker.saver.export)
        except (StorageError, OSError) as error:
            # A full disk does not fail an unfinished run. `work` waits for free space, and status shows that.
            if self.machine.ending or not is_disk_full(error):
                self.fail(error)

    async def work(self) -> None:
        """Carry out slow effects until cancelled.

        Raise Superseded if another aggregator has committed, and raise any error that the machine has raised.
        """
        await first_finished(self._run_slow_effects(), self._machine_error)

    def send(self, event: Event) -> None:
        try:
            effects = self.machine.handle(event, time.monotonic())
        except Exception as error:
            # This is a bug, and it has left the machine between two states. A gRPC handler or a timer would
            # only log the error, and the run would hang. So `work` raises it too, which ends the process.
            if not self._machine_error.done():
                self._machine_error.set_exception(error)
            raise
        for effect in effects:
            self._dispatch(effect)

    def fail(self, error: Exception) -> None:
        self.send(Failed(ending_for(error)))

    def hand_out(self, site: str) -> tuple[Order, ...]:
        """Return the site's assignment, and start the phase's deadline if it is not running yet.

        So a phase that opens while no site is connected has its whole time from when the first one joins.
        """
        self._start_deadline()
        return self.machine.assignment_for(site)

    def accept(self, site: str, report: Report, upload: StoredBundle | None) -> Verdict:
        """Count a validated report and keep its upload, unless the task has ended. Return the verdict."""
        verdict = self.machine.verdict(site, report)
        self._monitor.count_contribution(site, report, verdict)
        if upload and verdict is Verdict.COUNTED:
            self._worker.uploads.put(site, report, upload)
        self.send(Reported(site, report))
        return verdict

    def transferred(self, *, bytes_up: int = 0, bytes_down: int = 0) -> None:
        self.send(Transferred(bytes_up, bytes_down))
        self._monitor.metrics.count_transfer(bytes_up, bytes_down)

    def on_phase_closed(self, listener: Callable[[], None]) -> None:
        self._phase_listeners.append(listener)

    def stop_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None

    def _dispatch(self, effect: Effect) -> None:
        match effect:
            case Reduce() | RunJob() | Commit():
                self._slow_effects.put_nowait(effect)
            case Recorded(site, report):
                self._monitor.recorded(site, report)
            case TasksChanged(site):
                self._roster.wake(site)
            case PhaseOpened():
                self._monitor.phase_opened()
                if self._roster.connected():
                    self._start_deadline()
                self._wake_those_concerned()
            case PhaseClosed(cut_off):
                self._cut_off |= cut_off
                self.stop_deadline()
                for listener in self._phase_listeners:
                    listener()
            case Ended(ending):
                self.stop_deadline()
                self.ended.set()
                self._monitor.ended(ending)
                for site in self._roster.connected():
                    self._roster.wake(site)

    def _wake_those_concerned(self) -> None:
        """Have an assignment sent to each site that has a task, or one to abort. No other site is disturbed.

        The sites are woken in name order. Uploads are reduced in that order too, so few of them have to wait.
        """
        for site in sorted(self._cut_off.union(self.machine.busy_sites)):
            self._roster.wake(site)
        self._cut_off.clear()

    def _start_deadline(self) -> None:
        if self._deadline is None and self._deadline_seconds and self.machine.state is State.ASKING:
            self._set_deadline(self._deadline_seconds)

    def _set_deadline(self, seconds: float) -> None:
        self._deadline = asyncio.get_running_loop().call_later(seconds, self._on_deadline, seconds)

    def _on_deadline(self, seconds: float) -> None:
        self._set_deadline(max(seconds, _MIN_REPEAT_SECONDS))
        self.send(DeadlinePassed())
        # Send the assignments at once, so that the sites whose tasks are late abort them.
        self._wake_those_concerned()
        self._monitor.changes.announce()

    async def _run_slow_effects(self) -> None:
        try:
            if not self.machine.ending:
                await self._worker.prepare()
            while not self.machine.ending:
                await self._run_slow_effect(await self._slow_effects.get())
        except FATAL_ERRORS as error:
            self.fail(error)
        # The run has ended. Block until this task is cancelled.
        await asyncio.Event().wait()

    async def _run_slow_effect(self, effect: SlowEffect) -> None:
        metrics = self._monitor.metrics
        match effect:
            case Reduce():
                await self._worker.reduce(effect)
            case RunJob(job):
                metrics.record_time_spent_on("sites")
                value = await self._worker.run(job)
                metrics.record_time_spent_on("combine")
                self.send(JobDone(value))
            case Commit():
                metrics.record_time_spent_on("sites")
                await self._commit(effect)

    async def _commit(self, commit: Commit) -> None:
        metrics = self._monitor.metrics
        record, download = await self._worker.commit(
            commit, on_stored=lambda: metrics.record_time_spent_on("commit")
        )
        metrics.record_time_spent_on("encode")
        # Usually, delete old files after announcing the commit, so that the sites do not wait. If the
        # commit may end the run, delete them first, because the aggregator may then be stopped at once.
        may_end_the_run = commit.progress.is_line_finished
        if may_end_the_run:
            await self._worker.call(self._worker.saver.prune)
        self._monitor.committed(record)
        self.send(Committed(download))
        if not may_end_the_run:
            await self._worker.call(self._worker.saver.prune)
