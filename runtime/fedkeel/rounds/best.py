"""The choice of the best model.

Two models are compared on the sites that scored both. A site that answers without a score leaves a gap, and
a mean with a gap can flatter, because the model may have diverged on that site's data. So the model with
fewer gaps wins, and with as many, the newer one wins only if it is strictly better.

Some missing scores say nothing about the model, and would fix the best one for ever if they counted:

- A late score is no gap.
- A site that gives no score twice in a row is out of order, and is passed over. The model on which it first
  failed is held until the next scores show whether that is so.

A site that has scored before and then gives NaN or infinity is never passed over: the models have diverged.
"""

from collections.abc import Iterable, Mapping, Set

from fedkeel.protocol.tasks import Outcome
from fedkeel.rounds.progress import Candidate, Progress
from fedkeel.rounds.scoring import mean, weighted_means
from fedkeel.spec.goals import goal_of
from fedkeel.spec.schema import BestRule, Evaluation, Goal
from fedkeel.status.history import Best, HistoryLine, SiteResult

_DEFAULT_METRICS = ("accuracy", "loss")
_GAPS_WHEN_OUT_OF_ORDER = 2


def with_scores(
    progress: Progress, results: Mapping[str, SiteResult], bytes_down: int, spec: Evaluation
) -> Progress:
    """Finish the newest model's history line. `results` is empty for a model that is not scored."""
    sites, before = dict(progress.line.sites), progress.newest_scores
    for site, result in results.items():
        sites[site] = {**sites.get(site, {}), "evaluate": result}
    means = weighted_means(results.values())
    line = progress.line.model_copy(update={"evaluate": means, "sites": sites, "bytes_down": bytes_down})
    # A closing score off the grid spends no patience, or raising `rounds` would change where a run stops.
    was_tried = line.round % spec.every_rounds == 0 and any(
        r.outcome != Outcome.LATE for r in results.values()
    )
    changes = {
        "line": line,
        "scored": True,
        "earlier_scores": before if before and before.evaluate and not means else None,
        "scores_since_best": progress.scores_since_best + was_tried,
    }
    return _choose_best(progress.model_copy(update=changes), spec.best)


def best_in(history: Iterable[HistoryLine], rule: BestRule | None) -> Best | None:
    """The model that a run with this history has chosen."""
    progress = Progress(line=HistoryLine(round=0))
    for line in history:
        progress = _choose_best(progress.model_copy(update={"line": line}), rule)
    return progress.best


def passed_over(progress: Progress) -> list[str]:
    """The sites that are out of order, and so had no say in which model is the best."""
    with_a_say = {*progress.best_sites, *progress.diverged_sites}
    gaps = progress.gaps_in_a_row
    return [site for site in gaps if gaps[site] >= _GAPS_WHEN_OUT_OF_ORDER and site not in with_a_say]


def beats(scores: Mapping[str, float], best: Mapping[str, float], rule: BestRule | None) -> bool:
    """Whether a site's newer model replaces its best. Until one has a score, the newest is the best."""
    metric = next((name for name in ((rule.metric,) if rule else _DEFAULT_METRICS) if name in best), None)
    if metric is None or metric not in scores:
        return metric is None
    return _is_better(scores[metric], best[metric], goal_of(metric, rule))


def _choose_best(progress: Progress, rule: BestRule | None) -> Progress:
    """Let the newest model, now scored, challenge the best. The first score fixes the metric."""
    line = progress.line
    metric = next((name for name in _metrics_to_try(progress.best, rule) if name in line.evaluate), None)
    if metric is None:
        return progress
    goal = goal_of(metric, rule)
    results = {site: tasks["evaluate"] for site, tasks in line.sites.items() if "evaluate" in tasks}
    newest = _candidate(line, results, metric)
    not_finite = {site for site in newest.gaps if metric in (results[site].not_finite or ())}
    # A run that the first release stored knows only the sites that scored its best model.
    scoring = {*progress.scoring_sites, *progress.best_sites, *newest.sites}
    diverged = {*progress.diverged_sites, *(not_finite & scoring)} - newest.sites.keys()

    in_a_row = {site: count for site, count in progress.gaps_in_a_row.items() if site not in newest.sites}
    in_a_row |= {site: in_a_row.get(site, 0) + 1 for site in newest.gaps}
    out_of_order = {site for site, count in in_a_row.items() if count >= _GAPS_WHEN_OUT_OF_ORDER} - diverged
    held = progress.held
    changes = {
        "gaps_in_a_row": in_a_row,
        "scoring_sites": sorted(scoring),
        "diverged_sites": sorted(diverged),
        "held": None,
    }
    progress = progress.model_copy(update=changes)

    if held and progress.best and _wins(held, progress, goal, out_of_order):
        progress = _crowned(held, progress, metric, goal)
    if _wins(newest, progress, goal, out_of_order):
        progress = _crowned(newest, progress, metric, goal).model_copy(update={"scores_since_best": 0})
    else:
        progress = _after_losing(newest, progress, goal, may_be_held=diverged.isdisjoint(newest.gaps))
    # A site that recovers must not hand the win to whichever model it scores first.
    forgiven = out_of_order - not_finite
    gaps = [site for site in progress.best_gap_sites if site not in forgiven]
    return progress.model_copy(update={"best_gap_sites": gaps})


def _metrics_to_try(best: Best | None, rule: BestRule | None) -> tuple[str, ...]:
    if best:
        return (best.metric,)
    return (rule.metric,) if rule else _DEFAULT_METRICS


def _candidate(line: HistoryLine, results: Mapping[str, SiteResult], metric: str) -> Candidate:
    sites = {
        site: (result.weight, result.metrics[metric])
        for site, result in results.items()
        if result.weight > 0 and metric in result.metrics
    }
    gaps = [
        site
        for site, result in results.items()
        if site not in sites and (result.weight > 0 or Outcome(result.outcome).failed)
    ]
    return Candidate(round=line.round, value=line.evaluate[metric], sites=sites, gaps=gaps)


def _wins(candidate: Candidate, progress: Progress, goal: Goal, out_of_order: Set[str]) -> bool:
    if progress.best is None:
        return True
    new_gaps = len(set(candidate.gaps) - out_of_order)
    old_gaps = len(set(progress.best_gap_sites) - out_of_order)
    if new_gaps != old_gaps:
        return new_gaps < old_gaps
    return _is_better(*_comparable(candidate, progress.best, progress), goal)


def _crowned(winner: Candidate, progress: Progress, metric: str, goal: Goal) -> Progress:
    changes = {
        "best": Best(round=winner.round, metric=metric, goal=goal, value=winner.value),
        "best_sites": winner.sites,
        "best_gap_sites": winner.gaps,
        "gapped_value": None,
        "gapped_by": [],
    }
    return progress.model_copy(update=changes)


def _after_losing(loser: Candidate, progress: Progress, goal: Goal, *, may_be_held: bool) -> Progress:
    """Note a model that scored better than the best, and so lost only for its gaps."""
    if progress.best is None:
        return progress
    new, old = _comparable(loser, progress.best, progress)
    if not _is_better(new, old, goal):
        return progress
    if may_be_held:
        progress = progress.model_copy(update={"held": loser})
    if progress.gapped_value is not None and not _is_better(new, progress.gapped_value, goal):
        return progress
    # Patience does not run out on a model that keeps improving where it can be scored.
    return progress.model_copy(update={"scores_since_best": 0, "gapped_value": new, "gapped_by": loser.gaps})


def _comparable(candidate: Candidate, best: Best, progress: Progress) -> tuple[float, float]:
    """The candidate's score and the best model's, over the sites that gave both, if there are any."""
    common = candidate.sites.keys() & progress.best_sites.keys()
    if not common:
        return candidate.value, best.value
    new = mean([candidate.sites[site] for site in common])
    old = mean([progress.best_sites[site] for site in common])
    return new, old


def _is_better(new: float, old: float, goal: Goal) -> bool:
    return new > old if goal == "Maximize" else new < old
