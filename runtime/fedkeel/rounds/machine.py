"""Every transition of a run.

A run is a chain of steps, each ending in a commit:

    first step    one site makes model 0
    round r       sites score model r-1, then train it; the updates become model r
    closing step  sites score the last model; the steps of the epilogue may follow before its commit

The caller feeds in events and carries out the effects that come back, in order:

    report() ... report()  ->  Fold ... Fold, then Adopt or Combine (the closing step goes to Commit)
    deadline_passed()      ->  the same closing effect, if enough results are in
    model_ready()          ->  Commit
    serving()              ->  after Serve: the epilogue's next tasks appear in orders_for()
    committed()            ->  the next step's tasks appear in orders_for(), or `ending` is set
    advance()              ->  Commit, if that step has no tasks

When a step closes early, its open tasks leave orders_for(), which makes the sites abort them. When patience
runs out at model r-1, round r's training is dropped in the same way, and the step goes to Commit.

Nothing of a step is visible before `committed`, so a machine built from the last commit's Progress
carries on as if nothing had happened. Updates are released in the order of site names, so the
order of arrival cannot reach the model.
"""

from collections.abc import Set
from dataclasses import dataclass

from fedkeel.aggregation.round import Round
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Verdict
from fedkeel.rounds import budget
from fedkeel.rounds.best import with_scores
from fedkeel.rounds.endings import Ending, failure, success
from fedkeel.rounds.epilogue import Epilogue, Serve, epilogue, is_over
from fedkeel.rounds.first_model import Supplier
from fedkeel.rounds.notes import Notes
from fedkeel.rounds.orders import Planner, Sampler
from fedkeel.rounds.progress import MixedCode, Progress
from fedkeel.rounds.resets import after_resets, due_resets
from fedkeel.rounds.scoring import weighted_means
from fedkeel.rounds.step import Step, site_result
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import HistoryLine, RecordedTask, SiteResult


@dataclass(frozen=True)
class Adopt:
    """Take this site's upload as model 0, then call `model_ready`."""

    site: str


@dataclass(frozen=True)
class Fold:
    """This update's turn has come: it may be combined and dropped."""

    round: int
    site: str
    weight: float


@dataclass(frozen=True)
class Combine:
    """Make the next model from these updates, or keep the model if they are no use. Then `model_ready`."""

    round: Round


@dataclass(frozen=True)
class Commit:
    """Store this, with the newest model, then call `committed`."""

    progress: Progress


Effect = Adopt | Fold | Combine | Serve | Commit


class RoundMachine:
    """`model_id` names the newest model: the committed one, or before that the one from `initialModel`.

    `present` is a live view of the connected sites, and `unbuilt` of those that have yet to build their
    learner. `state_in_pods` names the sites whose state has no storage of its own.
    """

    def __init__(
        self,
        spec: FederationSpec,
        now: float,
        progress: Progress | None = None,
        model_id: str = "",
        present: Set[str] = frozenset(),
        sample: Sampler | None = None,
        unbuilt: Set[str] = frozenset(),
        state_in_pods: Set[str] = frozenset(),
    ) -> None:
        self._unbuilt = unbuilt
        self._state_in_pods = state_in_pods
        self._sample = sample
        self._present = present
        self._spec = spec
        self._members = members(spec)
        self._supplier = Supplier(self._members)
        self._scorers = sum("Evaluate" in member.entry.tasks for member in self._members.values())
        self._started_at = now
        self._counted: dict[tuple[str, Kind], Order] = {}
        self._cut_off: dict[str, int] = {}
        self._proposed: Progress | None = None
        self._epilogue: Epilogue | None = None
        self._model_id = model_id
        self.notes = Notes()
        self._resets = due_resets(progress, self._members, state_in_pods) if progress else {}
        """They take effect at once, and go into the history with the next commit."""
        self.progress = progress and after_resets(progress, self._members, state_in_pods)
        self.ending: Ending | None = None
        self._step = self._open_step()

    @property
    def step_id(self) -> object:
        """Changes when a step opens, which has its own deadline."""
        return self._step

    @property
    def is_training(self) -> bool:
        """Whether sites have been asked to train in a round that is not committed."""
        return self._step.asked(Kind.TRAIN) > 0 and not (self.ending and self.ending.succeeded)

    @property
    def is_in_epilogue(self) -> bool:
        return self._epilogue is not None

    def orders_for(self, site: str) -> tuple[Order, ...]:
        """The site's open tasks, in the order in which to do them."""
        return () if self.ending else tuple(self._step.open.get(site, ()))

    def take_called_up(self) -> list[str]:
        """The sites that have been given a task in mid-step since the last call."""
        sites, self._step.called_up = self._step.called_up, []
        return sites

    def verdict(self, site: str, order: Order) -> Verdict:
        """What would become of a report on `order`."""
        if order in self.orders_for(site):
            return Verdict.COUNTED
        return Verdict.DUPLICATE if self._counted.get((site, order.kind)) == order else Verdict.LATE

    def was_cut_off(self, site: str, order: Order) -> bool:
        """Whether this round, or a later one, has closed without the site's update."""
        return order.round <= self._cut_off.get(site, 0)

    @property
    def overdue_shortfall(self) -> int:
        """How many results keep a round open past its deadline."""
        return (
            self._step.shortfall() if self._step.overdue and not (self._step.closed or self._epilogue) else 0
        )

    def transferred(self, *, bytes_up: int = 0, bytes_down: int = 0) -> None:
        self._step.bytes_up += bytes_up
        self._step.bytes_down += bytes_down

    def report(self, site: str, report: Report) -> list[Effect]:
        """Take a screened report whose tensors have all arrived. A duplicate or late one does nothing."""
        order, step = report.order, self._step
        if self.verdict(site, order) is not Verdict.COUNTED:
            return []
        self._counted[site, order.kind] = order
        step.record(site, report)
        is_excused = order.kind is Kind.INITIALIZE and report.outcome.failed and not step.open
        if is_excused and self._supplier.replace_after(report, self._present):
            self._step = self._open_step()
        return self.advance()

    def deadline_passed(self) -> list[Effect]:
        """Call this again from time to time. For model 0, a site that is ready replaces one that is not."""
        if self.progress is not None:
            self._step.deadlines_passed += 1
        elif self._step.open and self._supplier.replace_if_late(self._present, self._unbuilt):
            self._step = self._open_step()
        return self.advance()

    def advance(self) -> list[Effect]:
        """Draw the consequences of the step as it stands."""
        step = self._step
        if self.ending or step.closed or not (self.progress or step.asked(Kind.INITIALIZE)):
            return []
        if self._epilogue:
            if not is_over(step, self._spec, self._present):
                return []
            step.close(self._present, self._unbuilt)
            return self._continue(self._epilogue)
        step.call_up_reserves(self._present)
        # Scores that may end the run come before any failure of the training that would then be dropped.
        may_stop = self._may_stop_early()
        if (
            may_stop
            and step.has_ended(Kind.EVALUATE)
            and not self._failure(Kind.EVALUATE)
            and self._final_progress()
        ):
            return self._close_step()
        is_pending = may_stop and not step.has_ended(Kind.EVALUATE) and not step.overdue
        kinds = (Kind.INITIALIZE, Kind.EVALUATE, *(() if is_pending else (Kind.TRAIN,)))
        self.ending = next(filter(None, map(self._failure, kinds)), None)
        if self.ending:
            return []
        effects: list[Effect] = [Fold(r.order.round, name, r.weight) for name, r in step.release_updates()]
        return effects + self._close_step() if step.is_due(self._present) else effects

    def model_ready(self, now: float, note: str | None = None) -> Commit:
        """The new model exists. `note` says why, if it is only a copy of the one before."""
        trained, tuned = self._step.results(Kind.TRAIN), self._step.tuned_results()
        sites: dict[str, dict[RecordedTask, SiteResult]] = {s: {"train": r} for s, r in trained.items()}
        for site, result in tuned.items():
            sites[site]["locallyTuned"] = result
        if self.progress is None:
            sites = {site: {"initialize": site_result(r)} for site, r in self._supplier.failures.items()}
        before = self.progress and self._with_scores(self.progress)
        if before:
            before = before.model_copy(update={"privacy_spent": budget.after_round(self._spec, before)})
        line = HistoryLine(
            round=before.round + 1 if before else 0,
            train=weighted_means(trained.values()),
            locally_tuned=weighted_means(tuned.values()) or None,
            sites=sites,
            state_reset=self._resets or None,
            software=self._step.software() or None,
            bytes_up=self._step.bytes_up,
            seconds=round(now - self._started_at, 6),
            epsilon=budget.spent_epsilon(self._spec, before),
            note=note,
        )
        # A commit cannot record its own duration, so that counts towards the next round.
        self._started_at = now
        if before is None:
            return self._propose(after_resets(Progress(line=line), self._members, self._state_in_pods))
        saved = {
            site: line.round for site, r in sorted(self._step.reports[Kind.TRAIN].items()) if r.saved_state
        }
        changes = {
            "line": line,
            "scored": False,
            "cross_site": None,
            "previous": before.line,
            "skipped": before.skipped + bool(note),
            "state_rounds": before.state_rounds | saved,
            "mixed_code": before.mixed_code or MixedCode.found_in(line),
        }
        return self._propose(before.model_copy(update=changes))

    def serving(self, model_id: str) -> list[Effect]:
        if self._epilogue is None:
            raise RuntimeError("serving() was called with no Serve outstanding")
        return self._continue(self._epilogue, model_id)

    def committed(self, model_id: str) -> None:
        if self._proposed is None:
            raise RuntimeError("committed() was called with no Commit outstanding")
        self.progress, self._proposed, self._model_id = self._proposed, None, model_id
        self._resets = {}
        self._step = self._open_step()

    def _open_step(self) -> Step:
        spec = self._spec
        if self.progress is None:
            first = {self._supplier.site: [Order(Kind.INITIALIZE, 0, model_id=self._model_id)]}
            return Step({} if spec.initial_model and not self._model_id else first, spec)
        self.ending = self.ending or success(spec, self.progress)
        return Planner(spec, self._members, self.progress, self._model_id).next_step(self._sample)

    def _may_stop_early(self) -> bool:
        progress, patience = self.progress, self._spec.evaluation.patience
        if not (progress and patience and self._step.asked(Kind.EVALUATE)):
            return False
        return progress.scores_since_best + 1 >= patience

    def _failure(self, kind: Kind) -> Ending | None:
        # The few that a group deals out to score may all fail while others would not.
        if kind is Kind.EVALUATE and self._step.asked(kind) < self._scorers:
            return None
        # Failing, and so drawing again, would make some samples likelier than is accounted for.
        if kind is Kind.TRAIN and self._spec.central_privacy and self._spec.participation.sample_fraction < 1:
            return None
        failures = self._step.failures_if_hopeless(kind)
        if failures and kind is Kind.INITIALIZE:
            failures = list(self._supplier.failures.items())
        return (
            failure(failures, self._step.asked(kind), self._spec.participation.min_results)
            if failures
            else None
        )

    def _close_step(self) -> list[Effect]:
        self._step.close(self._present, self._unbuilt)
        if self.progress is None:
            return [Adopt(self._supplier.site)]
        if final := self._final_progress():
            # Under Local, updates that patience makes useless have left their sites all the same.
            final = budget.closed(self._spec, final, has_dropped_round=self._step.asked(Kind.TRAIN) > 0)
            if self._resets:
                line = final.line.model_copy(
                    update={"state_reset": (final.line.state_reset or {}) | self._resets}
                )
                final = final.model_copy(update={"line": line})
            self._epilogue = epilogue(Planner(self._spec, self._members, final, self._model_id))
            return self._continue(self._epilogue)
        trained, number = self._step.reports[Kind.TRAIN], self.progress.round + 1
        self._cut_off |= {site: number for site in trained if trained[site].outcome is Outcome.LATE}
        weights = {site: report.weight for site, report in sorted(trained.items()) if report.weight > 0}
        metrics = {site: trained[site].metrics for site in weights}
        least = self._spec.participation.min_results
        return [
            Combine(Round(number, self.progress.step, weights, metrics, self._step.expected_updates, least))
        ]

    def _continue(self, steps: Epilogue, model_id: str = "") -> list[Effect]:
        try:
            following = steps.send(model_id) if model_id else next(steps)
        except StopIteration as end:
            self._epilogue = None
            return [self._propose(end.value)]
        if isinstance(following, Serve):
            return [following]
        self._step = following
        return self.advance()

    def _final_progress(self) -> Progress | None:
        """The progress with this step's scores, if the run ends with them."""
        scored = self.progress and self._with_scores(self.progress)
        return scored if scored and success(self._spec, scored) else None

    def _with_scores(self, progress: Progress) -> Progress:
        if progress.scored:
            return progress
        step, noted = self._step, progress.model_copy(update={"line": self.notes.added_to(progress.line)})
        return with_scores(noted, step.results(Kind.EVALUATE), step.bytes_down, self._spec.evaluation)

    def _propose(self, progress: Progress) -> Commit:
        if self.progress and not self.progress.scored:
            self.notes.written()
        self._proposed = progress
        return Commit(progress)
