"""Wraps a workflow, and puts the three steps of secure aggregation in place of each phase that combines."""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

from fedkeel.aggregation.reduction import Reduction
from fedkeel.protocol.cohorts import Cohort, Step, cohort_to_json
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order
from fedkeel.rounds.endings import Ending, who_failed
from fedkeel.rounds.phase import Phase, PhaseResult, Quorum
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.workflow import (
    Checkpoint,
    Commit,
    Damage,
    Exchange,
    Next,
    Setup,
    Stage,
    Work,
    Workflow,
    WorkflowStatus,
)
from fedkeel.spec.secure_aggregation import SecureAggregation
from fedkeel.text import some
from fedkeel.workflows.jobs import Compute, SealCohort, UpdateModel
from fedkeel.workflows.secure import warnings
from fedkeel.workflows.secure.choosing import choose_cohort
from fedkeel.workflows.secure.seal import Seal, left_out_of

_BY_DEFAULT = "secureAggregation.minSites, which by default is every site that trains,"


class Secured(Workflow):
    """Runs another workflow, which then gets only the totals of masked uploads."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self.result_files = workflow.result_files

    def resume(self, setup: Setup, last: Checkpoint | None) -> Next:
        return _secured(setup, self._workflow.resume(setup, last), _SinceCommit())

    def repair(self, setup: Setup, progress: Progress, damage: Damage) -> Progress:
        return self._workflow.repair(setup, progress, damage)

    def status(
        self, setup: Setup, progress: Progress | None, asked: Set[Kind], has_ended: bool
    ) -> WorkflowStatus:
        status = self._workflow.status(setup, progress, asked, has_ended)
        found = [*status.warnings, *warnings.about_the_spec(setup.spec)]
        if has_ended:
            found += warnings.about_earlier_seals(setup.sealed, progress)
        return replace(status, warnings=found)


def _settings(setup: Setup) -> SecureAggregation:
    if setup.spec.secure_aggregation is None:
        raise RuntimeError("the workflow is secured without spec.secureAggregation")
    return setup.spec.secure_aggregation


@dataclass(frozen=True)
class _SinceCommit:
    """What the masked exchanges since the last commit have come to."""

    exchanges: int = 0
    left_out: frozenset[str] = frozenset()
    """The sites whose sums were not added, because the others are bound to a cohort without them."""


def _secured(setup: Setup, answer: Next, since_commit: _SinceCommit) -> Next:
    """Pass on the workflow's answer."""
    if isinstance(answer, Ending):
        return answer
    if isinstance(answer, Commit):
        progress = warnings.with_any_change_of_cohort(answer.progress)
        return replace(answer, progress=warnings.with_any_left_out(progress, since_commit.left_out))
    if isinstance(answer, Exchange):
        orders = (order for orders in answer.phase.orders.values() for order in orders)
        if order := next((order for order in orders if order.kind.can_be_masked), None):
            step = Step(order.round, since_commit.exchanges + 1)
            return _Plan(answer, order.kind, order.input, step, since_commit.left_out).begin(setup)
    return replace(answer, stage=_Between(answer.stage, since_commit))


@dataclass(frozen=True)
class _Between(Stage):
    """One of the workflow's own stages, in which nothing is masked."""

    stage: Stage
    since_commit: _SinceCommit

    def title(self, setup: Setup) -> str:
        return self.stage.title(setup)

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        return _secured(setup, self.stage.after_phase(setup, result), self.since_commit)

    def after_job(self, setup: Setup, value: Any) -> Next:
        return _secured(setup, self.stage.after_job(setup, value), self.since_commit)

    def has_seen_enough(self, setup: Setup, so_far: PhaseResult) -> bool:
        return self.stage.has_seen_enough(setup, so_far)

    def needs_more(self, setup: Setup, so_far: PhaseResult) -> bool:
        return self.stage.needs_more(setup, so_far)


@dataclass(frozen=True)
class _Plan:
    """A phase that the workflow has asked for, and whose tasks of this `kind` have to be masked."""

    plain: Exchange
    kind: Kind
    input: Reference | None
    step: Step
    left_out: frozenset[str]
    """The sites that the earlier exchanges since the last commit have left out."""

    def begin(self, setup: Setup) -> Next:
        if self.step in setup.sealed:
            return Work(SealCohort(self.step), _Sealing(self))
        return self.ask_for_offers(setup)

    def is_abandoned(self, setup: Setup) -> bool:
        return self.kind is Kind.TRAIN and self.step.round == _settings(setup).abandon_round

    def ask_for_offers(self, setup: Setup) -> Exchange:
        """Open the workflow's phase. In a round that is given up, it has only its other tasks."""
        phase = self.plain.phase
        if self.is_abandoned(setup):
            return Exchange(replace(phase, orders={}, reserves=None, reduction=None), _Offering(self))
        orders = {
            site: [replace(order, exchange=self.step.number) for order in orders]
            for site, orders in phase.orders.items()
        }
        quorum = phase.quorums.get(self.kind, Quorum())
        min_sites = _settings(setup).min_sites
        needed = min_sites or len(orders)
        if needed > quorum.to_succeed:
            quorum = replace(
                quorum,
                to_close=max(needed, quorum.to_close),
                to_succeed=needed,
                setting="secureAggregation.minSites" if min_sites else _BY_DEFAULT,
            )
        quorums = {**phase.quorums, self.kind: quorum}
        phase = replace(phase, orders=orders, quorums=quorums, reserves=None, reduction=None)
        return Exchange(phase, _Offering(self))

    def ask_for_uploads(self, setup: Setup, seal: Seal) -> Exchange:
        cohort = seal.cohort
        # An update is encoded as its change from the model. Sums need nothing from the question.
        model = None if cohort.sums else self.input
        order = Order(Kind.MASK, self.step.round, input=model, exchange=self.step.number)
        everyone = len(cohort.entries)
        phase = Phase(
            {site: [replace(order, state_round=self._state_round(site, seal))] for site in cohort.members},
            {Kind.MASK: Quorum(to_close=everyone, to_succeed=everyone)},
            reduction=self._masked_reduction(cohort),
            cohort_json=cohort_to_json(cohort),
            advice=f"the cohort is sealed, so no deadline applies. If it is gone for good, {self.way_out}",
        )
        return Exchange(phase, _Masking(self, seal))

    def go_on(self, setup: Setup, result: PhaseResult) -> Next:
        """Give the workflow the result of its phase."""
        answer = self.plain.stage.after_phase(setup, result)
        if self.is_abandoned(setup) and isinstance(answer, Work) and isinstance(answer.job, UpdateModel):
            answer = replace(answer, job=replace(answer.job, is_abandoned=True))
        left_out = self.left_out
        if self.kind.is_summed:
            left_out |= left_out_of(result.reports.get(self.kind, {}))
        return _secured(setup, answer, _SinceCommit(self.step.number, left_out))

    @property
    def way_out(self) -> str:
        if self.kind is Kind.TRAIN:
            return f"set spec.secureAggregation.abandonRound to {self.step.round}"
        return "start a new run"

    def cannot_finish(self, cause: str) -> Ending:
        message = (
            f"The cohort of {self.step} is sealed, and {cause}. If that cannot be put right, {self.way_out}"
        )
        return Ending(False, "CohortIncomplete", message)

    def _state_round(self, member: str, seal: Seal) -> int:
        """Return the state from which the member would start now. A reset since the seal changes that."""
        (order,) = self.plain.phase.orders.get(member, [seal.reports[self.kind][member].order])
        return order.state_round

    def _masked_reduction(self, cohort: Cohort) -> Reduction:
        plain = self.plain.phase.reduction
        if plain is None:
            raise RuntimeError("a phase with uploads to combine has no reduction")
        rule = "MaskedSum" if cohort.sums else "MaskedMean"
        return replace(plain, rule=rule, in_any_order=True, sums=cohort.sums)


@dataclass(frozen=True)
class _Step(Stage):
    """What the three steps share."""

    plan: _Plan

    def title(self, setup: Setup) -> str:
        return self.plan.plain.stage.title(setup)


@dataclass(frozen=True)
class _Offering(_Step):
    """The stage in which the sites do their tasks, and keep the results."""

    def has_seen_enough(self, setup: Setup, so_far: PhaseResult) -> bool:
        return self.plan.plain.stage.has_seen_enough(setup, so_far)

    def needs_more(self, setup: Setup, so_far: PhaseResult) -> bool:
        return self.plan.kind in so_far.open_kinds and isinstance(self._cohort(setup, so_far), Ending)

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        answer = self.plan.go_on(setup, result)
        # Nothing is uploaded if the workflow has no use for it, as when the scores have ended the run.
        if not _combines(answer) or self.plan.is_abandoned(setup):
            return answer
        cohort = self._cohort(setup, result)
        if isinstance(cohort, Ending):
            return cohort
        proposal = Seal.of(cohort, self.plan.kind, result).to_json()
        return Work(SealCohort(self.plan.step, proposal), _Sealing(self.plan))

    def _cohort(self, setup: Setup, result: PhaseResult) -> Cohort | Ending:
        return choose_cohort(result.reports[self.plan.kind], _settings(setup).min_sites)


def _combines(answer: Next) -> bool:
    job = answer.job if isinstance(answer, Work) else None
    return isinstance(job, UpdateModel | Compute) and job.reduction is not None


@dataclass(frozen=True)
class _Sealing(_Step):
    """The stage in which the aggregator stores the seal, or reads the one that there is."""

    def after_job(self, setup: Setup, value: bytes | None) -> Next:
        plan = self.plan
        seal = Seal.model_validate_json(value) if value else None
        if plan.is_abandoned(setup):
            if seal and seal.input == plan.input:
                return plan.go_on(setup, seal.result())
            return plan.ask_for_offers(setup)
        if seal is None:
            return plan.cannot_finish(f"its file, seals/{plan.step.stem}.json, is damaged")
        if seal.input != plan.input:
            return plan.cannot_finish("its members have worked on another input than the run has now")
        if gone := [site for site in seal.cohort.members if site not in setup.sites]:
            return plan.cannot_finish(f"the manifest no longer has {some(gone)}")
        return plan.ask_for_uploads(setup, seal)


@dataclass(frozen=True)
class _Masking(_Step):
    """The stage in which the members upload. It needs every one of them."""

    seal: Seal

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        if failure := result.failures.get(Kind.MASK):
            report = next(iter(failure.reports.values()))
            return self.plan.cannot_finish(f"{who_failed(failure)} at uploading: {report.message}")
        return self.plan.go_on(setup, self.seal.result(result.bytes_up, result.bytes_down))
