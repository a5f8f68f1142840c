"""The choice of the best model.

Two models are compared on the sites that scored both. A site that answers without a score leaves a gap, and
a mean with a gap can flatter, because the model may have diverged on that site's data. So the model with
fewer gaps wins. With as many gaps, the newer one wins only if it is strictly better.

Two kinds of missing score do not count as gaps. They say nothing about the model, and could keep every later
model from becoming the best:

- A late score is no gap.
- A site that gives no score twice in a row is out of order, and is passed over. The model on which it first
  failed is held until the next scores show whether that is so.

A site that has scored before and then gives NaN or infinity is never passed over: the models have diverged.

Two models that the same sites scored in a pooled metric are compared by their pooled values. Otherwise the
common sites' own values are compared, as those of a plain metric are. No site's counts are kept for this.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace

from pydantic import with_config

from fedkeel.pooling.parts import Part
from fedkeel.protocol.tasks import Outcome
from fedkeel.rounds.scoring import mean
from fedkeel.spec.evaluation import BestRule, Goal
from fedkeel.spec.goals import goal_of
from fedkeel.status.history import STORED, Best, HistoryLine, Record

_DEFAULT_METRICS = ("accuracy", "loss")
_GAPS_WHEN_OUT_OF_ORDER = 2


class Candidate(Record):
    """A model's scores in the metric that picks the best one."""

    round: int
    value: float
    sites: dict[str, tuple[float, float]]
    """By site, the weight and the value that it gave."""
    gaps: list[str]
    """The sites that answered without a score."""
    pooled_sites: list[str] = []
    """If the value is pooled, the sites whose rows count in it. Some may have no value of their own."""

    @property
    def scorers(self) -> set[str]:
        return {*self.sites, *self.pooled_sites}


@with_config(STORED)
@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The best model so far, and everything that the next comparison needs."""

    best: Best | None = None
    best_sites: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By site, the weight and the value that it gave the best model."""
    best_pooled_sites: list[str] = field(default_factory=list)
    """If the best model's value is pooled, the sites whose rows count in it."""
    best_gap_sites: list[str] = field(default_factory=list)
    """The sites whose missing score counts against the best model."""
    scores_since_best: int = 0
    """How many evaluations in a row have not improved. The run stops early when this reaches `patience`."""
    gapped_value: float | None = None
    """The best score of the later models that lost only because of their gaps."""
    gapped_by: list[str] = field(default_factory=list)
    """The sites that left the gaps in that score."""
    held: Candidate | None = None
    """A model that becomes the best if the sites that failed to score it fail on the next one too."""
    gaps_in_a_row: dict[str, int] = field(default_factory=dict)
    """By site, how many of its latest answers had no score."""
    scoring_sites: list[str] = field(default_factory=list)
    """The sites that have ever given a score."""
    diverged_sites: list[str] = field(default_factory=list)
    """Those of them that have given NaN or infinity since their last score."""

    def out_of_order(self) -> set[str]:
        """The sites whose gaps do not count against any model."""
        failing = {site for site, count in self.gaps_in_a_row.items() if count >= _GAPS_WHEN_OUT_OF_ORDER}
        return failing - set(self.diverged_sites)

    def passed_over(self) -> list[str]:
        """The sites that had no say in which model is the best."""
        without_a_say = self.out_of_order() - {*self.best_sites, *self.best_pooled_sites}
        return [site for site in self.gaps_in_a_row if site in without_a_say]


def compare_with_best(ranking: Ranking, line: HistoryLine, rule: BestRule | None) -> Ranking:
    """Compare a model that has just been scored with the best. The first score of a run fixes the metric."""
    names = (ranking.best.metric,) if ranking.best else _wanted_metrics(rule)
    metric = next((name for name in names if name in line.evaluate), None)
    if metric is None:
        return ranking
    pooled_name = line.pooled_name("evaluate", metric)
    kind = line.pooled_in("evaluate")[pooled_name].kind if pooled_name else None
    goal = goal_of(metric, rule, kind)
    results = line.results_of("evaluate")
    newest = _candidate(line, metric)
    not_finite = {site for site in newest.gaps if (pooled_name or metric) in (results[site].not_finite or ())}
    held = ranking.held
    ranking = replace(_with_record_of_sites(ranking, newest, not_finite), held=None)

    if held and ranking.best and _wins(held, ranking, goal):
        ranking = _with_best(ranking, held, metric, goal)
    if _wins(newest, ranking, goal):
        ranking = replace(_with_best(ranking, newest, metric, goal), scores_since_best=0)
    else:
        ranking = _after_losing(ranking, newest, goal)
    # The best model's gaps at sites that are out of order are forgotten. Otherwise, when such a site
    # recovers, the first model that it scores would win for having fewer gaps.
    forgotten = ranking.out_of_order() - not_finite
    return replace(ranking, best_gap_sites=[site for site in ranking.best_gap_sites if site not in forgotten])


def best_in(history: Iterable[HistoryLine], rule: BestRule | None) -> Best | None:
    """The model that a run with this history has chosen."""
    ranking = Ranking()
    for line in history:
        ranking = compare_with_best(ranking, line, rule)
    return ranking.best


def beats(
    scores: Mapping[str, float], best: Mapping[str, float], rule: BestRule | None, pooled: Mapping[str, Part]
) -> bool:
    """Whether a site's newer model replaces its own best. Until one has a score, the newest is the best.

    `pooled` has the pooled metrics that some of the scores come from.
    """
    metric = next((name for name in _wanted_metrics(rule) if name in best), None)
    if metric is None:
        return True
    kind = next((part.kind for name, part in pooled.items() if metric in part.values_named(name)), None)
    return metric in scores and _is_better(scores[metric], best[metric], goal_of(metric, rule, kind))


def _wanted_metrics(rule: BestRule | None) -> tuple[str, ...]:
    return (rule.metric,) if rule else _DEFAULT_METRICS


def _candidate(line: HistoryLine, metric: str) -> Candidate:
    pooled_sites = line.scorers(metric) if line.pooled_name("evaluate", metric) else set()
    sites = {}
    gaps = []
    for site, result in line.results_of("evaluate").items():
        if result.weight > 0 and metric in result.metrics:
            sites[site] = (result.weight, result.metrics[metric])
        elif site not in pooled_sites and (result.weight > 0 or Outcome(result.outcome).failed):
            gaps.append(site)
    return Candidate(
        round=line.round,
        value=line.evaluate[metric],
        sites=sites,
        gaps=gaps,
        pooled_sites=sorted(pooled_sites),
    )


def _with_record_of_sites(ranking: Ranking, newest: Candidate, not_finite: Set[str]) -> Ranking:
    """Bring up to date which sites score, which keep failing to, and at which the models have diverged."""
    # A run that the first release stored has no `scoring_sites`, so those of its best model are added.
    scorers = newest.scorers
    scoring = {*ranking.scoring_sites, *ranking.best_sites, *scorers}
    diverged = {*ranking.diverged_sites, *(not_finite & scoring)} - scorers
    in_a_row = {site: count for site, count in ranking.gaps_in_a_row.items() if site not in scorers}
    for site in newest.gaps:
        in_a_row[site] = in_a_row.get(site, 0) + 1
    return replace(
        ranking, gaps_in_a_row=in_a_row, scoring_sites=sorted(scoring), diverged_sites=sorted(diverged)
    )


def _wins(candidate: Candidate, ranking: Ranking, goal: Goal) -> bool:
    if ranking.best is None:
        return True
    new_gaps = len(set(candidate.gaps) - ranking.out_of_order())
    old_gaps = len(set(ranking.best_gap_sites) - ranking.out_of_order())
    if new_gaps != old_gaps:
        return new_gaps < old_gaps
    new, old = _comparable_scores(candidate, ranking.best, ranking)
    return _is_better(new, old, goal)


def _with_best(ranking: Ranking, winner: Candidate, metric: str, goal: Goal) -> Ranking:
    return replace(
        ranking,
        best=Best(round=winner.round, metric=metric, goal=goal, value=winner.value),
        best_sites=winner.sites,
        best_pooled_sites=winner.pooled_sites,
        best_gap_sites=winner.gaps,
        gapped_value=None,
        gapped_by=[],
    )


def _after_losing(ranking: Ranking, loser: Candidate, goal: Goal) -> Ranking:
    """Take note of a model that scored better than the best, and so lost only because of its gaps."""
    if ranking.best is None:
        return ranking
    new, old = _comparable_scores(loser, ranking.best, ranking)
    if not _is_better(new, old, goal):
        return ranking
    if set(ranking.diverged_sites).isdisjoint(loser.gaps):
        ranking = replace(ranking, held=loser)
    if ranking.gapped_value is not None and not _is_better(new, ranking.gapped_value, goal):
        return ranking
    # Restart the count for early stopping, because the models still improve at the sites that score them.
    return replace(ranking, scores_since_best=0, gapped_value=new, gapped_by=loser.gaps)


def _comparable_scores(candidate: Candidate, best: Best, ranking: Ranking) -> tuple[float, float]:
    """The candidate's score and the best model's, over the sites that gave both, if there are any."""
    common = candidate.sites.keys() & ranking.best_sites.keys()
    is_pooled_alike = candidate.pooled_sites and candidate.pooled_sites == ranking.best_pooled_sites
    if is_pooled_alike or not common:
        return candidate.value, best.value
    new = mean([candidate.sites[site] for site in common])
    old = mean([ranking.best_sites[site] for site in common])
    return new, old


def _is_better(new: float, old: float, goal: Goal) -> bool:
    return new > old if goal == "Maximize" else new < old
