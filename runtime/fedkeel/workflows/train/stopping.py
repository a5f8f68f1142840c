"""When training stops: after its rounds, at its privacy budget, or early, if scores stop improving."""

from fedkeel.rounds.endings import Ending, counted
from fedkeel.spec.schema import FederationSpec
from fedkeel.text import some
from fedkeel.workflows.train import budget
from fedkeel.workflows.train.state import Position


def ending_after(spec: FederationSpec, position: Position) -> Ending | None:
    """Return the run's ending if its newest model has been scored and no further round is due."""
    if not position.progress.is_line_finished:
        return None
    rounds = counted(position.round, "round")
    if position.round >= spec.max_rounds:
        return Ending(True, "RoundsCompleted", f"Completed {rounds}")
    if spec.record_privacy and budget.is_spent(spec, position.training):
        return _ending_of_spent_sites(spec, position)
    if spec.privacy and budget.is_spent(spec, position.training):
        limit = f"spec.privacy.maxEpsilon, {spec.privacy.max_epsilon:g}"
        if position.round == 0:
            advice = "raise noiseMultiplier, in a new run"
            return Ending(False, "PrivacyBudgetTooSmall", f"Even one round would exceed {limit}; {advice}")
        epsilon = budget.spent_epsilon(spec, position.training)
        why = f"epsilon is {epsilon:.4g}, and another would exceed {limit}"
        return Ending(True, "PrivacyBudgetSpent", f"Stopped after {rounds} ({why})")
    ranking = position.training.ranking
    patience = spec.evaluation.patience
    if ranking.best and patience and ranking.scores_since_best >= patience:
        best = ranking.best
        why = f"{best.metric} has not improved since round {best.round}"
        if ranking.gapped_value is not None:
            why = f"{best.metric} has stopped improving; sites have failed to score since round {best.round}"
        return Ending(True, "StoppedEarly", f"Stopped after {rounds} ({why})")
    return None


def _ending_of_spent_sites(spec: FederationSpec, position: Position) -> Ending:
    sites = some(position.training.spent_sites or [])
    needed = budget.trainers_needed(spec)
    lack = f", and a round needs {needed} sites" if needed > 1 else ""
    if position.round == 0:
        advice = "raise noiseMultiplier or maxEpsilon, or take fewer steps a round, in a new run"
        message = f"Even one round would exceed the privacy budget of {sites}{lack}; {advice}"
        return Ending(False, "PrivacyBudgetTooSmall", message)
    why = f"another would exceed the privacy budget of {sites}{lack}"
    return Ending(True, "PrivacyBudgetSpent", f"Stopped after {counted(position.round, 'round')} ({why})")


def may_stop_early(spec: FederationSpec, position: Position) -> bool:
    """Whether the next scores could trigger early stopping."""
    patience = spec.evaluation.patience
    return patience is not None and position.training.ranking.scores_since_best + 1 >= patience
