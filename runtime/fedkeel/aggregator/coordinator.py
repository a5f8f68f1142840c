"""Drives the round machine.

The machine is touched only on the event loop, so it needs no lock. Its effects are carried out
one at a time in a worker thread, so the loop goes on receiving while updates are combined.
"""

import asyncio
import logging
import statistics
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Set
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fedkeel import logs
from fedkeel.aggregation.custom import RuleFailed
from fedkeel.aggregator import cautions
from fedkeel.aggregator.downloads import Download
from fedkeel.aggregator.keeper import ModelKeeper
from fedkeel.aggregator.metrics import RunMetrics
from fedkeel.aggregator.roster import Roster
from fedkeel.aggregator.site_health import Ledger
from fedkeel.aggregator.storage_wait import Room
from fedkeel.aggregator.summary import summarize
from fedkeel.limits import MAX_MESSAGE_CHARS, MAX_TRACEBACK_CHARS
from fedkeel.privacy import entropy
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Verdict
from fedkeel.rounds import budget
from fedkeel.rounds.endings import Ending
from fedkeel.rounds.epilogue import Serve
from fedkeel.rounds.machine import Adopt, Combine, Commit, Effect, Fold, RoundMachine
from fedkeel.rounds.progress import Progress
from fedkeel.spec.changes import frozen_changes
from fedkeel.spec.members import members
from fedkeel.spec.schema import Federation
from fedkeel.status.absences import Absences
from fedkeel.status.live import FROZEN_FIELD_CHANGED, RunStatus
from fedkeel.storage.bucket import Unreachable
from fedkeel.storage.commits import StoredRun
from fedkeel.storage.folder import is_disk_full
from fedkeel.storage.records import StorageError
from fedkeel.storage.sources import SourceError
from fedkeel.tensors.key import AGGREGATOR
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.stored import Region
from fedkeel.text import printable

log = logging.getLogger(__name__)
T = TypeVar("T")

_ROUNDS_TIMED = 15
_CONFIGURE = Order(Kind.CONFIGURE, 0)


class Coordinator:
    def __init__(
        self, federation: Federation, keeper: ModelKeeper, entries_without_storage: Set[str]
    ) -> None:
        self.id = uuid.uuid4().hex
        self.federation = federation
        self.members = members(federation.spec)
        self.issues_certificates = federation.spec.certificate_seconds is not None
        self.keeper = keeper
        self.roster = Roster()
        self.room = Room(self.touch)
        self._accounted_spec = federation.spec
        self._unconfigured: set[str] = set()
        self._state_in_pods = {
            site for site, member in self.members.items() if member.entry.name in entries_without_storage
        }
        self.machine = self._new_machine(None, "")
        self.metrics = RunMetrics(federation, self.roster.connected, self._epsilon)
        self.floors: dict[str, int] = {}
        """By external site, the lowest generation that has not been revoked."""
        self.download: Download | None = None
        self.changed = asyncio.Event()
        """Set, and replaced by a new event, whenever the status may have changed."""
        self._ledger = Ledger()
        self._not_scoring: set[str] = set()
        self._step_id = self.machine.step_id
        self._warnings: list[str] = []
        self._round_seconds: deque[float] = deque(maxlen=_ROUNDS_TIMED)
        self._resumed_round: int | None = None
        self._rule_traceback: dict[str, str] = {}
        self._offered_layout: Layout | None = None
        self._local_in_offer: Collection[str] = ()
        self._deadline: asyncio.TimerHandle | None = None
        self._effects: asyncio.Queue[Effect] = asyncio.Queue()
        self._worker = ThreadPoolExecutor(1, "keeper")

    async def resume(self) -> None:
        """Go on from the last commit, if there is one. A store that cannot be used fails the run."""
        try:
            self.floors = await self._call(self.keeper.raise_floors)
            if run := await self._call(self.keeper.load):
                await self._go_on_from(run)
            await self._call(self.keeper.export)
        except Unreachable:
            # Nothing can be served without the last commit, so the process ends and is started again.
            raise
        except (StorageError, OSError) as error:
            # A run that has more to do waits for room in `work`, where status can say so.
            ending = self.machine.ending
            if ending.succeeded if ending else not is_disk_full(error):
                self.fail_on_storage(error)

    async def _go_on_from(self, run: StoredRun) -> None:
        spec = self.federation.spec
        self.download = await self._call(lambda: self.keeper.encode(run.record))
        self.machine = self._new_machine(run.record.progress, self.download.model_id)
        self.metrics.show(run.record)
        self._round_seconds.extend(line.seconds for line in run.history[1:])
        self._ledger.absences = Absences(run.history)
        self._ledger.with_state.update(run.record.progress.state_rounds)
        logs.context["round"] = run.record.progress.round
        self._warnings, self._resumed_round = run.warnings, run.record.progress.round
        for warning in run.warnings:
            log.warning("%s", warning)
        log.info("Resuming after round %d", run.record.progress.round)
        if changes := "; ".join(frozen_changes(run.spec, spec.for_storing())):
            message = (
                f"The stored run cannot go on with this manifest: {changes}. Undo that, or start a new run"
            )
            self.machine.ending, self._accounted_spec = Ending(False, FROZEN_FIELD_CHANGED, message), run.spec
        self._announce()

    async def work(self) -> None:
        """Carry out effects until cancelled. Raises Superseded if another aggregator has committed."""
        try:
            if not self.machine.ending:
                await self._store(self.keeper.export)
                await self._call(self.keeper.prepare)
                await self._offer_initial_model()
            self._enqueue(self.machine.advance())
            while True:
                await self._carry_out(await self._effects.get())
        except (StorageError, OSError) as error:
            self.fail_on_storage(error)
        except RuleFailed as error:
            self._fail_in_rule(str(error), error.traceback)
        except SourceError as error:
            message = printable(f"spec.initialModel.url cannot be used: {error}"[:MAX_MESSAGE_CHARS])
            self.machine.ending = Ending(False, "NoInitialModel", message)
            self._announce()
        await asyncio.Event().wait()

    async def close(self) -> None:
        self._stop_clock()
        self.keeper.stopping.set()
        await self._call(self.keeper.close)
        self._worker.shutdown()

    def welcome(self, site: str, features: Collection[str], is_new_process: bool) -> None:
        if is_new_process:
            self._ledger.restarted(site)
        self._not_scoring.discard(site)
        if Kind.CONFIGURE in features:
            self._unconfigured.add(site)
        else:
            self._unconfigured.discard(site)
        self.touch()

    def note_beat(self, site: str, *, is_building: bool) -> None:
        if is_building != (site in self._ledger.building):
            self._ledger.building ^= {site}
            self.touch()

    def note_departure(self, site: str) -> None:
        """The steps after the last round may pass over a site that is not connected."""
        if site not in self.roster.present:
            self._ledger.left(site, self.machine.orders_for(site))
        if self.machine.is_in_epilogue:
            self._enqueue(self.machine.advance())
        self.touch()

    def hand_out(self, site: str) -> tuple[Order, ...]:
        """The site's open tasks. A step's time runs from when the first site hears of the step."""
        if not self._deadline:
            self._start_clock()
        for order in self.machine.orders_for(site) if site in self._not_scoring else ():
            if order.kind is Kind.EVALUATE:
                self.accept(site, Report(order, Outcome.UNSUPPORTED), None)
        return (_CONFIGURE,) * (site in self._unconfigured) + self.machine.orders_for(site)

    def accept(self, site: str, report: Report, upload: tuple[Layout, Region] | None) -> Verdict:
        """Count a screened report and its whole upload, unless the task is settled already."""
        order = report.order
        if order.kind is Kind.CONFIGURE or report.outcome is Outcome.ABORTED:
            return self._note(site, report)
        verdict = self.machine.verdict(site, order)
        is_counted_as_late = verdict is Verdict.LATE and self.machine.was_cut_off(site, order)
        if order.kind is Kind.TRAIN and not is_counted_as_late:
            self.metrics.count_update(report.outcome if verdict is Verdict.COUNTED else verdict)
        if verdict is not Verdict.COUNTED:
            return verdict
        if upload and (order.kind is not Kind.TRAIN or report.weight > 0):
            self._offered_layout = upload[0]
            self._local_in_offer = report.local_tensors
            self.keeper.take(site, order, *upload)
        if report.is_lasting and order.kind is Kind.EVALUATE:
            self._not_scoring.add(site)
        self._enqueue(self.machine.report(site, report))
        self._enter(site, report)
        return verdict

    def transferred(self, *, bytes_up: int = 0, bytes_down: int = 0) -> None:
        self.machine.transferred(bytes_up=bytes_up, bytes_down=bytes_down)
        self.metrics.count_transfer(bytes_up, bytes_down)

    def fail_on_storage(self, error: Exception) -> None:
        self.machine.ending = Ending(
            False, "StorageFailed", printable(f"The aggregator cannot use its storage: {error}")
        )
        self._announce()

    def status(self) -> RunStatus:
        status = summarize(
            self.federation,
            self.machine,
            list(self.members),
            self.roster.connected(),
            self._ledger,
            self._all_warnings(),
            self.room.lack,
        )
        return status.model_copy(
            update={
                "doubts_about_best": self._doubts_about_best(),
                "epsilon": self._epsilon(),
                "resumed_round": self._resumed_round,
                "seconds_per_round": statistics.median(self._round_seconds) if self._round_seconds else None,
                "tracebacks": status.tracebacks | self._rule_traceback,
            }
        )

    def touch(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _all_warnings(self) -> list[str]:
        spec, progress = self.federation.spec, self.machine.progress
        return [
            *map(printable, self._warnings),
            *cautions.about_credentials(self.members, self.floors),
            *cautions.about_frozen_buffers(spec, self.keeper.layout),
            *self._doubts_about_best(),
            *cautions.about_the_spec(spec),
            *cautions.about_mixed_code(progress),
            *cautions.about_state_generations(self.members, progress),
            *cautions.about_state_in_pods(self._ledger.with_state, self._state_in_pods),
        ]

    def _doubts_about_best(self) -> list[str]:
        progress, has_ended = self.machine.progress, self.machine.ending is not None
        return list(cautions.about_the_best_model(self.federation.spec, progress, has_ended=has_ended))

    def _epsilon(self) -> float | None:
        machine = self.machine
        return budget.shown_epsilon(self._accounted_spec, machine.progress, is_training=machine.is_training)

    def _note(self, site: str, report: Report) -> Verdict:
        """Take a report that settles none of the machine's tasks."""
        if report.order.kind is Kind.CONFIGURE:
            self._unconfigured.discard(site)
        self.machine.notes.take(site, report)
        self._enter(site, report)
        return Verdict.LATE if report.outcome is Outcome.ABORTED else Verdict.COUNTED

    def _enter(self, site: str, report: Report) -> None:
        self._ledger.enter(site, report)
        self.room.found_for(site)
        self.metrics.count_task(report)
        if self.machine.ending:
            self._announce()
            return
        # A site knows from its receipt that a task is done, but not what follows a failure or an abort.
        if report.outcome.failed or report.outcome is Outcome.ABORTED:
            self.roster.wake(site)
        self.touch()

    async def _offer_initial_model(self) -> None:
        spec = self.federation.spec
        if (source := spec.initial_model) and not self.machine.progress:
            self.download = await self._store(lambda: self.keeper.offer(source.url))
            self.machine = self._new_machine(None, self.download.model_id)

    def _enqueue(self, effects: list[Effect]) -> None:
        for effect in effects:
            self._effects.put_nowait(effect)
        for site in self.machine.take_called_up():
            self.roster.wake(site)
        if self._step_id is not self.machine.step_id:
            self._step_id = self.machine.step_id
            self._stop_clock()
            self.room.forget_updates()
            self._announce()

    def _new_machine(self, progress: Progress | None, model_id: str) -> RoundMachine:
        return RoundMachine(
            self.federation.spec,
            time.monotonic(),
            progress,
            model_id,
            self.roster.present,
            entropy.poisson_sample,
            self._unconfigured,
            self._state_in_pods,
        )

    def _start_clock(self, least_seconds: float = 0) -> None:
        if (seconds := self.federation.spec.participation.deadline_seconds) and not self.machine.ending:
            self._deadline = asyncio.get_running_loop().call_later(
                max(seconds, least_seconds), self._on_deadline
            )

    def _on_deadline(self) -> None:
        self._start_clock(least_seconds=1)
        self._enqueue(self.machine.deadline_passed())
        self._announce()

    def _stop_clock(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None

    async def _carry_out(self, effect: Effect) -> None:
        keeper = self.keeper
        match effect:
            case Fold(round, site, weight):
                await self._compute(lambda: keeper.fold(round, site, weight))
            case Adopt(site):
                if (layout := self._offered_layout) is None:
                    raise RuntimeError("no initial model was uploaded")
                await self._call(lambda: keeper.adopt(site, layout, self._local_in_offer))
                await self._carry_out(self.machine.model_ready(time.monotonic()))
            case Combine(updates):
                self.download = None
                self.metrics.end_phase("sites")
                note = await self._compute(lambda: keeper.combine(updates))
                self.metrics.end_phase("combine")
                await self._carry_out(self.machine.model_ready(time.monotonic(), note))
            case Serve(owner, round):
                self.download = None
                self.download = await self._store(lambda: keeper.serve(owner, round))
                self._enqueue(self.machine.serving(self.download.model_id))
            case Commit(progress):
                self.metrics.end_phase("sites")
                record = await self._store(lambda: keeper.commit(progress, time.time()))
                if progress.scored:
                    await self._call(keeper.prune)
                self.metrics.end_phase("commit")
                logs.context["round"] = progress.round
                if not progress.scored:
                    self.download = await self._compute(lambda: keeper.encode(record))
                    self.metrics.end_phase("encode")
                    log.info("Committed round %d of %d", progress.round, self.federation.spec.rounds)
                    if progress.round:
                        self.metrics.count_round(progress.line)
                        self._round_seconds.append(progress.line.seconds)
                self.metrics.show(record)
                if progress.last_scored:
                    self._ledger.absences.add(progress.last_scored)
                self.machine.committed(record.model.content_id)
                self._enqueue(self.machine.advance())
                if not progress.scored:
                    await self._call(keeper.prune)

    def _fail_in_rule(self, message: str, traceback: str) -> None:
        if traceback:
            log.error("%s", traceback)
            self._rule_traceback = {AGGREGATOR: printable(traceback[-MAX_TRACEBACK_CHARS:])}
        message = printable(f"The aggregation rule failed: {message}"[:MAX_MESSAGE_CHARS])
        self.machine.ending = Ending(False, "AggregationFailed", message)
        self._announce()

    def _announce(self) -> None:
        if ending := self.machine.ending:
            log.log(logging.INFO if ending.succeeded else logging.ERROR, "%s", ending.message)
        self.roster.wake_all()
        self.touch()

    async def _store(self, function: Callable[[], T]) -> T:
        return await self.room.wait_for(lambda: self._call(lambda: self.keeper.with_room(function)))

    async def _compute(self, function: Callable[[], T]) -> T:
        return function() if self.keeper.is_quick else await self._call(function)

    async def _call(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, function)
