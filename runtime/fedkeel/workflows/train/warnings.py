"""The warnings in a training run's status, where the result may not be what its user expects.

A warning is shown whenever its text is new, so none of them holds a count that grows with the rounds.
"""

from collections.abc import Iterator

from fedkeel.spec.goals import assumed_goal
from fedkeel.spec.privacy import SHOWS_BATCHES
from fedkeel.spec.schema import FederationSpec
from fedkeel.text import some
from fedkeel.workflows.train import budget
from fedkeel.workflows.train.state import Position


def about_the_spec(spec: FederationSpec) -> Iterator[str]:
    method = spec.aggregation.method
    codec = spec.compression.upload.codec
    if method in ("Median", "TrimmedMean") and codec in ("STC", "SKC", "SCR"):
        yield (
            f"{method} drops a change that few sites send, and {codec} sends few, so the model may barely "
            "move; upload with KC, EDEN or Float16 instead"
        )
    if assumption := assumed_goal(spec.evaluation.best):
        yield assumption
    if spec.record_privacy and spec.record_privacy.sample_rate is None:
        yield SHOWS_BATCHES


def about_spent_sites(spec: FederationSpec, position: Position) -> Iterator[str]:
    spent = position.training.spent_sites
    if spent and position.round < budget.last_round(spec, position):
        yield f"The privacy budget of {some(spent)} is spent, so only the other sites go on training"


def about_the_best_model(spec: FederationSpec, position: Position, *, has_ended: bool) -> Iterator[str]:
    ranking = position.training.ranking
    if ranking.best is None:
        yield from _about_a_missing_metric(spec, position)
        return
    # Do not warn while a model is held, because the next scores may still make it the best.
    if ranking.gapped_by and (has_ended or not ranking.held):
        yield (
            f"The best model stays that of round {ranking.best.round}, although a later one scored better "
            f"at the other sites: {some(ranking.gapped_by)} failed to score it, or gave NaN or infinity"
        )
    if sites := ranking.passed_over():
        metric = ranking.best.metric
        yield f"The best model is chosen without {some(sites)}, from which no {metric} has come lately"


def _about_a_missing_metric(spec: FederationSpec, position: Position) -> Iterator[str]:
    line = position.progress.newest_scores
    rule = spec.evaluation.best
    if not line or not (rule or line.evaluate):
        return
    wanted = repr(rule.metric) if rule else "'accuracy' or 'loss'"
    reported = some([repr(name) for name in line.evaluate]) or "nothing"
    yield (
        f"No best model is chosen, so the last one is used: evaluate reports {reported}, "
        f"and spec.evaluation.best.metric is {wanted}"
    )
