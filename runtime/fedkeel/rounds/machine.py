"""Every transition of a run.

A run is a chain of steps, each ending in a commit:

    first step    one site makes model 0
    round r       every site scores model r-1, then trains it; the updates become model r
    closing step  every site scores the last model

The caller feeds in reports and carries out the effects that come back, in order:

    report() ... report()  ->  Fold ... Fold, then Adopt or Combine (the closing step goes to Commit)
    model_ready()          ->  Commit
    committed()            ->  the next step's tasks appear in orders_for(), or `ending` is set

Nothing of a step is visible before `committed`, so a machine built from the last commit's Progress
carries on as if nothing had happened. Updates are released in the order of site names, so the
order of arrival cannot reach the model.
"""

from dataclasses import dataclass

from fedkeel.aggregation.round import Round
from fedkeel.aggregation.schedules import scheduled_rate
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.scoring import choose_best, weighted_means
from fedkeel.rounds.step import Step
from fedkeel.rounds.tasks import Kind, Order, Report, Verdict, task_seed
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import HistoryLine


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


Effect = Adopt | Fold | Combine | Commit


@dataclass(frozen=True)
class Ending:
    succeeded: bool
    reason: str
    message: str


class RoundMachine:
    def __init__(
        self, spec: FederationSpec, now: float, progress: Progress | None = None, model_id: str = ""
    ) -> None:
        self._spec = spec
        self._members = members(spec)
        self._sites = list(self._members)
        self._started_at = now
        self._counted: dict[tuple[str, Kind], Order] = {}
        self._proposed: Progress | None = None
        self.progress = progress
        self.ending: Ending | None = None
        self._step = self._open_step(model_id)

    def orders_for(self, site: str) -> tuple[Order, ...]:
        """The site's open tasks, in the order in which to do them."""
        return () if self.ending else tuple(self._step.open.get(site, ()))

    def verdict(self, site: str, order: Order) -> Verdict:
        """What would become of a report on `order`."""
        if order in self.orders_for(site):
            return Verdict.COUNTED
        return Verdict.DUPLICATE if self._counted.get((site, order.kind)) == order else Verdict.LATE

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
        if failures := step.failures_if_hopeless(order.kind):
            self.ending = _failure(failures)
            return []
        effects: list[Effect] = [Fold(r.order.round, name, r.weight) for name, r in step.release_updates()]
        if not step.open:
            effects.append(self._close_step())
        return effects

    def model_ready(self, now: float, note: str | None = None) -> Commit:
        """The new model exists. `note` says why, if it is only a copy of the one before."""
        trained = self._step.results(Kind.TRAIN)
        before = self.progress and self._with_scores(self.progress)
        line = HistoryLine(
            round=before.round + 1 if before else 0,
            train=weighted_means(trained.values()),
            sites={site: {"train": result} for site, result in trained.items()},
            bytes_up=self._step.bytes_up,
            seconds=round(now - self._started_at, 6),
            note=note,
        )
        # A commit cannot record its own duration, so that counts towards the next round.
        self._started_at = now
        if before is None:
            return self._propose(Progress(line=line))
        saved = {
            site: line.round for site, r in sorted(self._step.reports[Kind.TRAIN].items()) if r.saved_state
        }
        changes = {
            "line": line,
            "scored": False,
            "previous": before.line,
            "skipped": before.skipped + bool(note),
            "state_rounds": before.state_rounds | saved,
        }
        return self._propose(before.model_copy(update=changes))

    def committed(self, model_id: str) -> None:
        if self._proposed is None:
            raise RuntimeError("committed() was called with no Commit outstanding")
        self.progress, self._proposed = self._proposed, None
        self._step = self._open_step(model_id)

    def _open_step(self, model_id: str) -> Step:
        progress, learner = self.progress, self._spec.learner
        if progress is None:
            return Step({self._sites[0]: [Order(Kind.INITIALIZE, 0)]}, learner.max_attempts)
        wanted = [] if progress.scored else [(Kind.EVALUATE, progress.round)]
        if progress.round < self._spec.rounds:
            wanted.append((Kind.TRAIN, progress.round + 1))
        if not wanted:
            plural = "" if progress.round == 1 else "s"
            self.ending = Ending(True, "RoundsCompleted", f"Completed {progress.round} round{plural}")
        rate = learner.learning_rate and scheduled_rate(
            learner.learning_rate, learner.schedule, progress.step
        )
        orders = {
            site: [
                Order(
                    kind,
                    number,
                    model_id=model_id,
                    seed=task_seed(self._spec.seed, number, site, kind),
                    learning_rate=rate,
                    state_round=progress.state_rounds.get(site, 0),
                    site_count=member.count,
                )
                for kind, number in wanted
            ]
            for site, member in self._members.items()
        }
        return Step(orders, learner.max_attempts)

    def _close_step(self) -> Effect:
        if self.progress is None:
            return Adopt(self._sites[0])
        if trained := self._step.reports[Kind.TRAIN]:
            weights = {site: report.weight for site, report in sorted(trained.items()) if report.weight > 0}
            metrics = {site: trained[site].metrics for site in weights}
            return Combine(Round(self.progress.round + 1, self.progress.step, weights, metrics))
        return self._propose(self._with_scores(self.progress))

    def _with_scores(self, progress: Progress) -> Progress:
        if progress.scored:
            return progress
        results, sites = self._step.results(Kind.EVALUATE), dict(progress.line.sites)
        for site, result in results.items():
            sites[site] = {**sites.get(site, {}), "evaluate": result}
        line = progress.line.model_copy(
            update={
                "evaluate": weighted_means(results.values()),
                "sites": sites,
                "bytes_down": self._step.bytes_down,
            }
        )
        return choose_best(
            progress.model_copy(update={"line": line, "scored": True}), self._spec.evaluation.best
        )

    def _propose(self, progress: Progress) -> Commit:
        self._proposed = progress
        return Commit(progress)


def _failure(failures: list[tuple[str, Report]]) -> Ending:
    site, report = failures[0]
    order = report.order
    who = site if len(failures) == 1 else f"{site} and {len(failures) - 1} more"
    attempts = f"{order.attempt} attempt{'' if order.attempt == 1 else 's'}"
    if order.kind is Kind.INITIALIZE:
        return Ending(False, "NoInitialModel", f"{site} failed {attempts} at {order}: {report.message}")
    return Ending(
        False, "NoResults", f"No site succeeded in {order}; {who} failed {attempts}: {report.message}"
    )
