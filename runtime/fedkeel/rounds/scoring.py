"""Means of the sites' metrics, and the choice of the best model."""

import math
import re
from collections.abc import Collection, Iterable, Mapping

from fedkeel.rounds.progress import Progress
from fedkeel.rounds.tasks import Outcome
from fedkeel.spec.schema import BestRule, Evaluation, Goal
from fedkeel.status.history import Best, HistoryLine, SiteResult

_DEFAULT_METRICS = ("accuracy", "loss")
_LOWER_IS_BETTER = re.compile(
    "loss|error|entropy|perplexity|(?<![a-z])(r?mse|mae|mape|nll|ppl|[wc]er|brier)(?![a-z])", re.IGNORECASE
)


def weighted_means(results: Collection[SiteResult]) -> dict[str, float]:
    """Each metric's mean over the sites that reported it with a weight. The order has no effect."""
    weighted = [result for result in results if result.weight > 0]
    return {
        name: _mean([(result.weight, result.metrics[name]) for result in weighted if name in result.metrics])
        for name in sorted({name for result in weighted for name in result.metrics})
    }


def _mean(pairs: Collection[tuple[float, float]]) -> float:
    # Dividing the weights by a power of two is exact, and keeps the products from overflowing.
    total, exponent = math.frexp(math.fsum(weight for weight, _ in pairs))
    mean = math.fsum(math.ldexp(weight, -exponent) * value for weight, value in pairs) / total
    values = [value for _, value in pairs]
    return min(max(mean, min(values)), max(values))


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


def _choose_best(progress: Progress, rule: BestRule | None) -> Progress:
    """Let the newest model, now scored, challenge the best. The first score fixes the metric.

    A mean that leaves a site out can flatter, as when the model has diverged on that site's data. So
    the model with fewer such gaps wins, and with as many, the newer one only if it is strictly better.
    A late score is no gap: it says nothing of the model, and one dead site would fix the best for ever.
    Instead, two models that different sites have scored are compared on those that scored both.
    """
    best, line = progress.best, progress.line
    candidates = (best.metric,) if best else (rule.metric,) if rule else _DEFAULT_METRICS
    metric = next((name for name in candidates if name in line.evaluate), None)
    if metric is None:
        return progress
    goal, value = _goal(metric, rule), line.evaluate[metric]
    gaps = sum(_is_gap(tasks["evaluate"], metric) for tasks in line.sites.values() if "evaluate" in tasks)
    sign = -1 if goal == "Maximize" else 1
    sites = {
        site: (result.weight, result.metrics[metric])
        for site, tasks in line.sites.items()
        if (result := tasks.get("evaluate")) and result.weight > 0 and metric in result.metrics
    }
    if best:
        old, new = best.value, value
        if common := sites.keys() & progress.best_sites.keys():
            old, new = (_mean([scores[site] for site in common]) for scores in (progress.best_sites, sites))
        if (progress.best_gaps, sign * old) <= (gaps, sign * new):
            bar = old if progress.gapped_value is None else progress.gapped_value
            # Patience does not run out on a model that keeps improving where it can be scored.
            improves = gaps > progress.best_gaps and sign * new < sign * bar
            return progress.model_copy(
                update={"scores_since_best": 0, "gapped_value": new} if improves else {}
            )
    winner = Best(round=line.round, metric=metric, goal=goal, value=value)
    changes = {"best": winner, "best_gaps": gaps, "best_sites": sites}
    return progress.model_copy(update=changes | {"scores_since_best": 0, "gapped_value": None})


def beats(scores: Mapping[str, float], best: Mapping[str, float], rule: BestRule | None) -> bool:
    """Whether a site's newer model replaces its best. Until one has a score, the newest is the best."""
    metric = next((name for name in ((rule.metric,) if rule else _DEFAULT_METRICS) if name in best), None)
    if metric is None or metric not in scores:
        return metric is None
    return (
        scores[metric] > best[metric] if _goal(metric, rule) == "Maximize" else scores[metric] < best[metric]
    )


def _is_gap(result: SiteResult, metric: str) -> bool:
    """The site failed, or screening left the metric out, which is when a success carries a message."""
    left_out = result.weight > 0 and result.message is not None and metric not in result.metrics
    return left_out or Outcome(result.outcome).failed


def _goal(metric: str, rule: BestRule | None) -> Goal:
    return (rule and rule.goal) or ("Minimize" if _LOWER_IS_BETTER.search(metric) else "Maximize")
