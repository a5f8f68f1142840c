"""One round of training: the phase in which sites score and train, and the making of the next model."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from fedkeel.aggregation.reduction import Reduction
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.rounds.endings import no_results, too_few_results
from fedkeel.rounds.phase import Phase, PhaseResult, Quorum
from fedkeel.rounds.scoring import with_metrics, with_scores
from fedkeel.rounds.selection import Roles, assign_groups, reserves, select_sites
from fedkeel.rounds.workflow import Exchange, Next, Setup, Stage, Work
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import HistoryLine
from fedkeel.workflows.jobs import UpdateModel
from fedkeel.workflows.orders import Orders, scoring_phase
from fedkeel.workflows.train import budget, closing
from fedkeel.workflows.train.best import compare_with_best
from fedkeel.workflows.train.state import Position
from fedkeel.workflows.train.stopping import ending_after, may_stop_early


def open_round(setup: Setup, position: Position, model: Reference | None) -> Exchange:
    """Open the next round's phase.

    The sites score the newest model if an evaluation is due. They also train that model, unless the run has
    had its last round.

    `position` is the run's progress at the last commit. A model's history line is finished once the next
    phase has scored the model.
    """
    spec = setup.spec
    round = position.round + 1
    last_round = budget.last_round(spec, position)
    orders = Orders(setup, position.progress, model, position.model_changes)
    able = budget.without_spent_sites(setup.roles, position.training)
    roles = assign_groups(spec, able, round)

    scorers: Set[str] = frozenset()
    if not position.progress.is_line_finished and _is_scored(spec, position.round, last_round):
        scorers = roles.scorers
    scoring = orders.scoring(scorers, position.round)
    # Fail the run for lack of scores only if every site that can score was asked. A smaller group may fail
    # where the other sites would succeed.
    requires_a_score = len(scorers) == len(setup.roles.scorers)

    trainers, reduction = _choose_trainers(spec, setup, roles, round)
    stage = _Round(position, model, reduction)
    if round > last_round or not trainers:
        return Exchange(scoring_phase(setup, scoring, requires_a_score=requires_a_score), stage)

    # With locallyTuned, a site also scores the model that it has just trained. crossSite needs those scores
    # too, to pick each site's best model.
    needs_tuned_scores = spec.evaluation.locally_tuned or spec.evaluation.cross_site
    are_tuned_scores_due = needs_tuned_scores and _is_scored(spec, round, last_round)

    def training(site: str) -> Order:
        score_tuned = are_tuned_scores_due and site in roles.scorers
        return orders.make(site, Kind.TRAIN, round, score_tuned=score_tuned)

    # Central privacy uses no reserve sites, because its accounting assumes that each site is sampled
    # independently of the others.
    idle = frozenset() if spec.central_privacy else able.trainers - trainers
    quorums = {
        Kind.EVALUATE: Quorum(to_succeed=1 if requires_a_score else 0),
        Kind.TRAIN: _quorum_of_updates(spec, position),
    }
    phase = Phase(
        {site: [training(site)] for site in sorted(trainers)},
        quorums,
        fraction=spec.participation.close_at_fraction,
        optional=scoring,
        reserves=reserves(spec, idle, round, Kind.TRAIN, training),
        reduction=reduction,
    )
    return Exchange(phase, stage)


def _is_scored(spec: FederationSpec, round: int, last_round: int) -> bool:
    return round % spec.evaluation.every_rounds == 0 or round >= last_round


def _choose_trainers(
    spec: FederationSpec, setup: Setup, roles: Roles, round: int
) -> tuple[Set[str], Reduction]:
    """Return the sites that train, and how their updates are combined."""
    if not spec.central_privacy:
        return select_sites(spec, roles, round), Reduction(spec.aggregation.method, round)
    able = roles.trainers
    rate = spec.participation.sample_fraction
    return setup.sample_secretly(able, rate), Reduction("PrivateMean", round, expected_count=len(able) * rate)


def _quorum_of_updates(spec: FederationSpec, position: Position) -> Quorum:
    minimum = spec.participation.min_results
    # With Central privacy and sampling, failed training must not fail the run. A restart would sample the
    # sites again, which favours the samples that succeed and makes the reported epsilon too low.
    must_not_fail = spec.central_privacy and spec.participation.sample_fraction < 1
    return Quorum(
        to_close=minimum,
        # Wait for as many updates as the rule needs, if they can still arrive. Fewer would waste the round.
        wanted=spec.aggregation.updates_to_compare,
        to_succeed=0 if must_not_fail else minimum,
        # An update with no weight does not count. Sites with no data answer first, and could close the round.
        needs_weight=True,
        # If the scores may stop the run early, wait for them before failing on training, which would then
        # not be needed.
        fails_after=Kind.EVALUATE if may_stop_early(spec, position) else None,
    )


@dataclass(frozen=True)
class _Round(Stage):
    """The stage in which the sites score `model`, and train it."""

    position: Position
    model: Reference | None
    reduction: Reduction

    def title(self, setup: Setup) -> str:
        return _title(setup.spec, self.position)

    def has_seen_enough(self, setup: Setup, so_far: PhaseResult) -> bool:
        """Say whether the scores have triggered early stopping, so that training need not be waited for."""
        if Kind.EVALUATE in so_far.open_kinds or not may_stop_early(setup.spec, self.position):
            return False
        return ending_after(setup.spec, self._scored(setup.spec, so_far)) is not None

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        spec = setup.spec
        if failure := result.failures.get(Kind.EVALUATE):
            return no_results(failure)
        scored = self._scored(spec, result)
        if ending_after(spec, scored):
            final = _with_all_privacy_spent(spec, scored, has_discarded_round=Kind.TRAIN in result.reports)
            return closing.begin(setup, final, self.model)
        trained = result.reports.get(Kind.TRAIN, {})
        scored = replace(scored, training=budget.with_spent_sites(spec, scored.training, trained))
        if _lacks_updates_for_budget(spec, scored, trained):
            return self._end_without_this_round(setup, scored, result)
        if failure := result.failures.get(Kind.TRAIN):
            return too_few_results(failure)
        training = budget.charge_for_round(spec, scored.training)
        line = _line_of_training(self.reduction.round, result, budget.spent_epsilon(spec, training))
        following = Position(scored.progress.with_next_line(line), training)
        return Work(
            UpdateModel(self.reduction, scored.model_changes), _Combining(following, self.title(setup))
        )

    def _end_without_this_round(self, setup: Setup, scored: Position, result: PhaseResult) -> Next:
        """End with the input model, which is scored first if `everyRounds` has skipped it."""
        if Kind.EVALUATE in result.reports or self.position.progress.is_line_finished:
            return closing.begin(setup, scored, self.model)
        training = replace(self.position.training, spent_sites=scored.training.spent_sites)
        return open_round(setup, replace(self.position, training=training), self.model)

    def _scored(self, spec: FederationSpec, result: PhaseResult) -> Position:
        """Add the scores to the input model's history line, and compare that model with the best so far."""
        progress = self.position.progress
        if progress.is_line_finished:
            return self.position
        scores = result.reports.get(Kind.EVALUATE, {})
        recorded = _scores_to_record(progress.line, scores, result.excused)
        line = with_scores(progress.line, recorded, result.bytes_down, spec.evaluation.best)
        ranking = self.position.training.ranking
        # The last model is scored even if `everyRounds` would skip it. That extra score does not count
        # towards `patience`. Otherwise a run that is extended later could stop at another round than a run
        # that was long from the start.
        is_regular = line.round % spec.evaluation.every_rounds == 0
        has_an_answer = result.excused or any(score.outcome != Outcome.LATE for score in scores.values())
        if is_regular and has_an_answer:
            ranking = replace(ranking, scores_since_best=ranking.scores_since_best + 1)
        ranking = compare_with_best(ranking, line, spec.evaluation.best)
        return Position(progress.finished_as(line), replace(self.position.training, ranking=ranking))


@dataclass(frozen=True)
class _Combining(Stage):
    """The stage in which the aggregator combines the updates into the next model."""

    position: Position
    round_title: str

    def title(self, setup: Setup) -> str:
        return self.round_title

    def after_job(self, setup: Setup, value: str | None) -> Next:
        unchanged_reason = value
        if unchanged_reason is None:
            return self.position.commit()
        note = f"The model is unchanged: {unchanged_reason}"
        line = self.position.progress.line.model_copy(update={"note": note})
        training = replace(self.position.training, skipped=self.position.training.skipped + 1)
        return Position(replace(self.position.progress, line=line), training).commit()


def _lacks_updates_for_budget(
    spec: FederationSpec, position: Position, trained: Mapping[str, Report]
) -> bool:
    """Whether so many sites could not afford this round that neither it nor another can make a model."""
    outcomes = [report.outcome for report in trained.values()]
    has_too_few = outcomes.count(Outcome.OK) < budget.trainers_needed(spec)
    return Outcome.SPENT in outcomes and has_too_few and budget.is_spent(spec, position.training)


def _title(spec: FederationSpec, position: Position) -> str:
    last_round = budget.last_round(spec, position)
    if position.round >= last_round:
        return "Closing evaluation"
    return f"Round {position.round + 1} of {last_round}"


def _scores_to_record(
    line: HistoryLine, scores: Mapping[str, Report], excused: Set[str]
) -> Mapping[str, Report]:
    """Return the scores that go into a model's history line.

    After model 0, a site that does not evaluate is listed only if it was asked to train the model. It makes
    no difference whether the site was excused or asked, because that depends on when it last joined.
    """
    if line.round == 0:
        return scores
    unsupported = Report(Order(Kind.EVALUATE, line.round), Outcome.UNSUPPORTED)
    recorded = {site: unsupported for site in line.sites if site in excused}
    for site, score in scores.items():
        if site in line.sites or score.outcome != Outcome.UNSUPPORTED:
            recorded[site] = score
    return recorded


def _line_of_training(round: int, result: PhaseResult, epsilon: float | None) -> HistoryLine:
    trained = result.reports.get(Kind.TRAIN, {})
    tuned = {site: report.tuned for site, report in trained.items() if report.tuned}
    line = HistoryLine(round=round, software=result.software(), bytes_up=result.bytes_up, epsilon=epsilon)
    line = with_metrics(line, "train", trained)
    return with_metrics(line, "locallyTuned", tuned)


def _with_all_privacy_spent(spec: FederationSpec, final: Position, *, has_discarded_round: bool) -> Position:
    """Put the total epsilon in the run's last history line.

    Under Local privacy, the total includes a round that early stopping discarded.
    """
    training = final.training
    if has_discarded_round:
        training = budget.charge_for_unfinished_round(spec, training)
    line = final.progress.line.model_copy(update={"epsilon": budget.spent_epsilon(spec, training)})
    return Position(replace(final.progress, line=line), training)
