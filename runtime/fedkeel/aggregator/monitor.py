"""Follows a run for those who watch it: it keeps the metrics and the log, and puts the status together."""

import asyncio
import logging
import statistics
from collections.abc import Callable, Iterable, Mapping

from fedkeel import logs
from fedkeel.aggregator.metrics import RunMetrics
from fedkeel.aggregator.resuming import Past
from fedkeel.aggregator.roster import Roster
from fedkeel.aggregator.site_health import SiteHealth
from fedkeel.aggregator.status import describe_run, describe_sites
from fedkeel.aggregator.storage_wait import StorageWait
from fedkeel.protocol.tasks import Outcome, Report, Verdict
from fedkeel.rounds.endings import Ending
from fedkeel.rounds.machine import RoundMachine
from fedkeel.spec.members import members
from fedkeel.spec.schema import Federation
from fedkeel.status.live import TRAINING, Metrics, RunStatus
from fedkeel.storage.records import CommitRecord
from fedkeel.tensors.key import AGGREGATOR
from fedkeel.text import printable

log = logging.getLogger(__name__)


class Changes:
    """Wakes those who wait for the status to change."""

    def __init__(self) -> None:
        self.next = asyncio.Event()
        """An event that is set at the next change, and then replaced by a new one."""

    def announce(self) -> None:
        self.next.set()
        self.next = asyncio.Event()


class Monitor:
    """Keeps a run's metrics and log, and builds its status. Nothing here affects the run.

    `warnings` gives the warnings that concern neither the workflow nor the store. `transfers` gives
    the progress of each site's long transfer.
    """

    def __init__(
        self,
        federation: Federation,
        machine: RoundMachine,
        roster: Roster,
        past: Past,
        *,
        storage_wait: StorageWait,
        changes: Changes,
        health: SiteHealth,
        transfers: Callable[[], Mapping[str, str]],
        warnings: Callable[[], Iterable[str]],
    ) -> None:
        self._federation = federation
        self._sites = list(members(federation.spec))
        self._machine = machine
        self._roster = roster
        self._past = past
        self._storage_wait = storage_wait
        self._health = health
        self._transfers = transfers
        self._warnings = warnings
        self._has_committed = False
        self.changes = changes
        self.announced = asyncio.Event()
        """Set once the status shows the run's ending. With `tracking`, that waits for the last report."""
        self.metrics = RunMetrics(
            federation,
            roster.connected,
            lambda: machine.workflow_status().epsilon,
            lambda: machine.site_epsilons,
        )
        if past.resumed_from:
            self.metrics.show(past.resumed_from)
            logs.context["round"] = past.resumed_from.progress.round

    def count_contribution(self, site: str, report: Report, verdict: Verdict) -> None:
        if not report.order.kind.contributes or report.outcome is Outcome.ABORTED:
            return
        if verdict is Verdict.COUNTED:
            self.metrics.count_update(report.outcome)
        # Skip a late report if its round has closed without it. `count_round` counts that site as late.
        elif not (verdict is Verdict.LATE and self._machine.was_cut_off(site, report.order)):
            self.metrics.count_update(verdict)

    def recorded(self, site: str, report: Report) -> None:
        self._health.record(site, report)
        self._storage_wait.end(site)
        self.metrics.count_task(report)
        self.changes.announce()

    def phase_opened(self) -> None:
        self._storage_wait.end_for_all_uploads()
        self.changes.announce()

    def committed(self, record: CommitRecord) -> None:
        """Log a commit, and add it to the metrics. Call this before the machine gets the Committed event."""
        progress = record.progress
        before = self._machine.progress
        logs.context["round"] = progress.round
        self._has_committed = True
        if before is None or progress.round > before.round:
            planned = self._federation.spec.planned_rounds
            log.info("Committed round %d%s", progress.round, f" of {planned}" if planned else "")
            if progress.round:
                self.metrics.count_round(progress.line)
                self._past.round_seconds.append(progress.line.seconds)
        self.metrics.show(record)
        if progress.last_finished:
            self._past.absences.add(progress.last_finished)
        self.changes.announce()

    def ended(self, ending: Ending) -> None:
        if ending.traceback:
            log.error("%s", ending.traceback)
        log.log(logging.INFO if ending.succeeded else logging.ERROR, "%s", ending.message)
        if not self._federation.spec.tracking:
            self.announced.set()
        self.changes.announce()

    def reported(self) -> None:
        """Show the ending, because MLflow has the whole run or has been waited for long enough."""
        self.announced.set()
        self.changes.announce()

    def status(self) -> RunStatus:
        machine = self._machine
        past = self._past
        workflow_status = machine.workflow_status()
        connected = self._roster.connected()
        tasks = {site: machine.orders_for(site)[0] for site in sorted(machine.busy_sites)}
        transfers = self._transfers()
        phase, reason, message = describe_run(
            machine, tasks, connected, self._health, transfers, self._storage_wait.reason
        )
        had_ended = phase == "Succeeded" and not self._has_committed
        # The launcher and the operator read no status after a final one, and may then stop the aggregator.
        if machine.ending and not self.announced.is_set():
            phase, reason, message = "Running", TRAINING, "The run has ended: sending its results to MLflow"
        collaborators, tracebacks = describe_sites(
            self._sites, tasks, connected, self._health, transfers, machine.site_epsilons
        )
        if machine.ending and machine.ending.traceback:
            tracebacks[AGGREGATOR] = machine.ending.traceback
        return RunStatus(
            generation=self._federation.metadata.generation,
            phase=phase,
            reason=reason,
            message=message,
            round=machine.progress.round if machine.progress else 0,
            resumed_round=past.resumed_from.progress.round if past.resumed_from else None,
            had_ended=had_ended,
            seconds_per_round=statistics.median(past.round_seconds) if past.round_seconds else None,
            metrics=self._newest_metrics(),
            best=workflow_status.best,
            epsilon=workflow_status.epsilon,
            collaborators=collaborators,
            tracebacks=tracebacks,
            warnings=[
                *map(printable, past.store_warnings),
                *workflow_status.doubts_about_best,
                *workflow_status.warnings,
                *self._warnings(),
                *self._health.notices(),
            ],
            doubts_about_best=list(workflow_status.doubts_about_best),
            absences=past.absences.worst(),
        )

    def _newest_metrics(self) -> Metrics:
        progress = self._machine.progress
        if progress is None:
            return Metrics()
        scored = progress.newest_scores
        return Metrics(
            train=progress.line.train, evaluate=scored.evaluate if scored else {}, answer=progress.line.answer
        )
