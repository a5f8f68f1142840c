"""One round of training: the phase in which sites score and train, and the making of the next model."""

from dataclasses import dataclass, replace

from fedkeel.aggregation.reduction import Reduction
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order, Outcome
from fedkeel.rounds.endings import no_results, too_few_results
from fedkeel.rounds.phase import Phase, PhaseResult, Quorum
from fedkeel.rounds.scoring import site_result, weighted_means, with_scores
from fedkeel.rounds.selection import Roles, assign_groups, reserves, select_sites
from fedkeel.rounds.workflow import Exchange, Next, Setup, Stage, Work
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import HistoryLine, RecordedTask, SiteResult
from fedkeel.workflows.jobs import UpdateModel
from fedkeel.workflows.orders import Orders, scoring_phase, sites_that_evaluate
from fedkeel.workflows.train import budget, closing
from fedkeel.workflows.train.best import challenge
from fedkeel.workflows.train.state import Position
from fedkeel.workflows.train.stopping import ending_after, may_run_out_of_patience


def open_round(setup: Setup, position: Position, model: Reference | None) -> Exchange:
    """Ask the sites to score the newest model if that is due, and to train it unless it is the last."""
    spec = setup.spec
    round = position.round + 1
    last_round = budget.last_round(spec, position)
    orders = Orders(setup, position.progress, model, position.step)
    roles = assign_groups(spec, setup.sites, round)

    scorers = []
    if not position.progress.is_line_finished and _is_scored(spec, position.round, last_round):
        scorers = [site for site, tasks in roles.items() if "Evaluate" in tasks]
    tasks = {site: [orders.make(site, Kind.EVALUATE, position.round)] for site in scorers}
    # If a group has picked only a few sites to score, they may all fail although others would not.
    scores_may_fail = len(scorers) == len(sites_that_evaluate(setup))

    trainers, reduction = _draw(spec, setup, roles, round)
    stage = _Round(position, model, reduction)
    if round > last_round or not trainers:
        return Exchange(scoring_phase(setup, tasks, may_fail=scores_may_fail), stage)

    # A site picks its own best model for crossSite by the scores of the models that it has trained.
    wants_tuned = spec.evaluation.locally_tuned or spec.evaluation.cross_site
    scores_tuned = wants_tuned and _is_scored(spec, round, last_round)

    def training(site: str) -> Order:
        return orders.make(site, Kind.TRAIN, round, score_tuned=scores_tuned and "Evaluate" in roles[site])

    for site in sorted(trainers):
        tasks.setdefault(site, []).append(training(site))
    # Under Central privacy nobody stands in, because the accounting assumes independent draws.
    idle = [] if spec.central_privacy else reserves(spec, setup.sites, trainers, round)
    quorums = {
        Kind.EVALUATE: Quorum(to_succeed=1 if scores_may_fail else 0),
        Kind.TRAIN: _quorum_of_updates(spec, position),
    }
    phase = Phase(
        tasks,
        quorums,
        fraction=spec.participation.close_at_fraction,
        reserves={site: training(site) for site in idle},
        reduction=reduction,
    )
    return Exchange(phase, stage)


def _is_scored(spec: FederationSpec, round: int, last_round: int) -> bool:
    return round % spec.evaluation.every_rounds == 0 or round >= last_round


def _draw(spec: FederationSpec, setup: Setup, roles: Roles, round: int) -> tuple[set[str], Reduction]:
    """Return the sites that train, and how their updates are combined."""
    if not spec.central_privacy:
        return select_sites(spec, roles, round), Reduction(spec.aggregation.method, round)
    able = {site for site, tasks in roles.items() if "Train" in tasks}
    rate = spec.participation.sample_fraction
    return setup.draw_secretly(able, rate), Reduction("PrivateMean", round, expected_count=len(able) * rate)


def _quorum_of_updates(spec: FederationSpec, position: Position) -> Quorum:
    minimum = spec.participation.min_results
    # A failed run draws again when it is restarted, which would make some samples likelier than is accounted
    # for.
    must_not_fail = spec.central_privacy and spec.participation.sample_fraction < 1
    return Quorum(
        to_close=minimum,
        # Closing with fewer updates than the rule can work with would only waste the round.
        wanted=spec.aggregation.updates_to_compare,
        to_succeed=0 if must_not_fail else minimum,
        # Sites with no data answer first, and must not close a round by themselves.
        needs_weight=True,
        fails_after=Kind.EVALUATE if may_run_out_of_patience(spec, position) else None,
    )


@dataclass(frozen=True)
class _Round(Stage):
    """The sites score `model`, and train it."""

    position: Position
    model: Reference | None
    reduction: Reduction

    def title(self, setup: Setup) -> str:
        return _title(setup.spec, self.position)

    def has_seen_enough(self, setup: Setup, so_far: PhaseResult) -> bool:
        """The training is not waited for if the scores have used up the patience."""
        if Kind.EVALUATE in so_far.open_kinds or not may_run_out_of_patience(setup.spec, self.position):
            return False
        return ending_after(setup.spec, self._scored(setup.spec, so_far)) is not None

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        spec = setup.spec
        if failure := result.failures.get(Kind.EVALUATE):
            return no_results(failure)
        scored = self._scored(spec, result)
        if ending_after(spec, scored):
            final = _with_all_privacy_spent(spec, scored, has_dropped_round=Kind.TRAIN in result.reports)
            return closing.begin(setup, final, self.model)
        if failure := result.failures.get(Kind.TRAIN):
            return too_few_results(failure)
        training = budget.charge_for_round(spec, scored.training)
        line = _line_of_training(self.reduction.round, result, budget.spent_epsilon(spec, training))
        following = Position(scored.progress.with_next_line(line), training)
        return Work(UpdateModel(self.reduction, scored.step), _Combining(following, self.title(setup)))

    def _scored(self, spec: FederationSpec, result: PhaseResult) -> Position:
        """Finish the history line of the model that the phase began with, and let it challenge the best."""
        progress = self.position.progress
        if progress.is_line_finished:
            return self.position
        scores = result.results(Kind.EVALUATE)
        line = with_scores(progress.line, scores, result.bytes_down)
        ranking = self.position.training.ranking
        # A last model that is scored out of turn uses no patience, or raising `rounds` would move the stop.
        is_regular = line.round % spec.evaluation.every_rounds == 0
        if is_regular and any(score.outcome != Outcome.LATE for score in scores.values()):
            ranking = replace(ranking, scores_since_best=ranking.scores_since_best + 1)
        ranking = challenge(ranking, line, spec.evaluation.best)
        return Position(progress.finished_as(line), replace(self.position.training, ranking=ranking))


@dataclass(frozen=True)
class _Combining(Stage):
    """The aggregator makes the model of `position`."""

    position: Position
    round_title: str

    def title(self, setup: Setup) -> str:
        return self.round_title

    def after_job(self, setup: Setup, value: str | None) -> Next:
        if value is None:
            return self.position.commit()
        line = self.position.progress.line.model_copy(update={"note": f"The model is unchanged: {value}"})
        training = replace(self.position.training, skipped=self.position.training.skipped + 1)
        return Position(replace(self.position.progress, line=line), training).commit()


def _title(spec: FederationSpec, position: Position) -> str:
    last_round = budget.last_round(spec, position)
    if position.round >= last_round:
        return "Closing evaluation"
    return f"Round {position.round + 1} of {last_round}"


def _line_of_training(round: int, result: PhaseResult, epsilon: float | None) -> HistoryLine:
    trained = result.results(Kind.TRAIN)
    reports = result.reports.get(Kind.TRAIN, {})
    tuned = {site: site_result(report.tuned) for site, report in reports.items() if report.tuned}
    sites: dict[str, dict[RecordedTask, SiteResult]] = {site: {"train": trained[site]} for site in trained}
    for site, scores in tuned.items():
        sites[site]["locallyTuned"] = scores
    return HistoryLine(
        round=round,
        train=weighted_means(trained.values()),
        locally_tuned=weighted_means(tuned.values()) or None,
        sites=sites,
        software=result.software(),
        bytes_up=result.bytes_up,
        epsilon=epsilon,
    )


def _with_all_privacy_spent(spec: FederationSpec, final: Position, *, has_dropped_round: bool) -> Position:
    """A run's last line shows everything that was spent, even on a round that patience dropped."""
    training = final.training
    if has_dropped_round:
        training = budget.charge_for_leaving_sites(spec, training)
    line = final.progress.line.model_copy(update={"epsilon": budget.spent_epsilon(spec, training)})
    return Position(replace(final.progress, line=line), training)
