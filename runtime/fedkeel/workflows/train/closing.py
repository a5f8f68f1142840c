"""The steps between a run's last scores and its last commit.

With `localTensors`, every site saves its own whole model. External sites are given the best and the last
model. With `crossSite`, one model after another is fetched from its owner and scored everywhere, so that the
aggregator holds only one at a time. No failure here fails the run, and a crash starts these steps again.
"""

from dataclasses import dataclass, replace

from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order, Outcome
from fedkeel.rounds.phase import Absent, Phase, PhaseResult
from fedkeel.rounds.scoring import pooled_result
from fedkeel.rounds.workflow import Exchange, Next, Setup, Stage, Work
from fedkeel.status.history import ALL_SITES, GLOBAL_BEST, GLOBAL_LAST, RecordedTask, SiteResult
from fedkeel.workflows.jobs import ServeModel
from fedkeel.workflows.orders import Orders
from fedkeel.workflows.train.state import Matrix, Position

_DEADLINES_TO_SAVE = 10
"""How many deadlines a site gets for saving a model.

It gets several, because it may still be aborting a task, and it has no other way to get a usable model.
"""


@dataclass(frozen=True)
class _Step:
    """One phase of the closing. `owner` names the owner of the model that the phase concerns."""

    kind: Kind
    owner: str = ""


def begin(setup: Setup, final: Position, last_model: Reference | None) -> Next:
    steps = []
    matrix: Matrix = {}
    if setup.spec.learner.local_tensors:
        steps.append(_Step(Kind.SAVE))
    if _external_sites(setup):
        steps += [_Step(Kind.KEEP, GLOBAL_BEST), _Step(Kind.KEEP, GLOBAL_LAST)]
    if setup.spec.evaluation.cross_site:
        matrix = {site: {} for site in sorted(setup.roles.scorers)}
        steps += [_Step(Kind.CROSS, GLOBAL_BEST), _Step(Kind.CROSS, GLOBAL_LAST)]
        for site, member in setup.sites.items():
            if "Train" not in member.entry.tasks:
                continue
            if site in final.progress.state_rounds:
                steps.append(_Step(Kind.SUBMIT, site))
            else:
                nothing = SiteResult(outcome=Outcome.EMPTY, message="no training of this site's has counted")
                final = _with_results(final, "submitModel", {site: nothing})
    return _Closing(final, last_model, tuple(steps), matrix).start_first_step(setup)


@dataclass(frozen=True)
class _Closing(Stage):
    """The stage that works through the closing's steps.

    The first of `steps` is under way. The results of the earlier steps are in `final` and `matrix`.
    """

    final: Position
    last_model: Reference | None
    steps: tuple[_Step, ...]
    matrix: Matrix

    def title(self, setup: Setup) -> str:
        return "After the last round"

    def start_first_step(self, setup: Setup) -> Next:
        if not self.steps:
            return self.final.commit(self.matrix)
        step = self.steps[0]
        if step.kind is Kind.SAVE:
            return self._ask(setup, list(setup.sites), self.last_model)
        if step.kind is Kind.SUBMIT:
            return self._ask(setup, [step.owner], None)
        best = self.final.training.ranking.best
        round = best.round if best and step.owner == GLOBAL_BEST else self.final.round
        return Work(ServeModel(step.owner, round), self)

    def after_job(self, setup: Setup, value: Reference) -> Next:
        """Give the sites the step's task, now that its model can be downloaded."""
        sites = _external_sites(setup) if self.steps[0].kind is Kind.KEEP else sorted(setup.roles.scorers)
        return self._ask(setup, sites, value)

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        step = self.steps[0]
        results = result.results(step.kind)
        stage = replace(self, steps=self.steps[1:])
        match step.kind:
            case Kind.SAVE:
                stage = replace(stage, final=_with_results(self.final, "saveModel", results))
            case Kind.KEEP:
                stage = replace(
                    stage, final=_with_results(self.final, "keepModel", self._worse_of_two(results))
                )
            case Kind.CROSS:
                if pooled := pooled_result(result.reports.get(Kind.CROSS, {})):
                    results[ALL_SITES] = pooled
                rows = {site: self.matrix.get(site, {}) | {step.owner: results[site]} for site in results}
                stage = replace(stage, matrix=self.matrix | rows)
            case Kind.SUBMIT:
                stage = replace(stage, final=_with_results(self.final, "submitModel", results))
                report = result.reports[Kind.SUBMIT][step.owner]
                if report.outcome is Outcome.OK:
                    return stage._score_submission(step.owner, report.order)
        return stage.start_first_step(setup)

    def _score_submission(self, owner: str, order: Order) -> Work:
        stage = replace(self, steps=(_Step(Kind.CROSS, owner), *self.steps))
        return Work(ServeModel(owner, self.final.round, upload=order), stage)

    def _ask(self, setup: Setup, sites: list[str], model: Reference | None) -> Exchange:
        kind = self.steps[0].kind
        orders = Orders(setup, self.final.progress, model, self.final.model_changes)
        phase = Phase(
            {site: [orders.make(site, kind, self.final.round)] for site in sites},
            deadlines=_DEADLINES_TO_SAVE if kind in (Kind.SAVE, Kind.KEEP) else 1,
            absent=Absent.SKIPPED if setup.spec.participation.may_close_early else Absent.AWAITED,
        )
        return Exchange(phase, self)

    def _worse_of_two(self, results: dict[str, SiteResult]) -> dict[str, SiteResult]:
        """Keep each site's worse result, because the history has one entry for saving both models."""
        worse = {}
        for site, result in results.items():
            earlier = self.final.progress.line.sites.get(site, {}).get("keepModel")
            if earlier is None or earlier.outcome in (Outcome.OK, result.outcome):
                worse[site] = result
        return worse


def _external_sites(setup: Setup) -> list[str]:
    return [site for site, member in setup.sites.items() if member.entry.external]


def _with_results(position: Position, task: RecordedTask, results: dict[str, SiteResult]) -> Position:
    line = position.progress.line.with_results(task, results)
    return replace(position, progress=replace(position.progress, line=line))
