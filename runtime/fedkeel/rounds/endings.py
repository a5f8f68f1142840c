"""How a run ends, in words."""

from dataclasses import dataclass

from fedkeel.protocol.tasks import Kind, Report
from fedkeel.rounds import budget
from fedkeel.rounds.progress import Progress
from fedkeel.spec.schema import FederationSpec


@dataclass(frozen=True)
class Ending:
    succeeded: bool
    reason: str
    message: str


def success(spec: FederationSpec, progress: Progress) -> Ending | None:
    """The ending of a run that needs no further round."""
    if not progress.scored:
        return None
    if progress.round >= spec.rounds:
        return Ending(True, "RoundsCompleted", f"Completed {_count(progress.round, 'round')}")
    if spec.privacy and budget.is_spent(spec, progress):
        limit = f"spec.privacy.maxEpsilon, {spec.privacy.max_epsilon:g}"
        if not progress.round:
            advice = "raise noiseMultiplier, in a new run"
            return Ending(False, "PrivacyBudgetTooSmall", f"Even one round would pass {limit}; {advice}")
        done = f"Stopped after {_count(progress.round, 'round')}"
        spent = budget.spent_epsilon(spec, progress)
        return Ending(
            True, "PrivacyBudgetSpent", f"{done} (epsilon is {spent:.4g}, and another would pass {limit})"
        )
    best, patience = progress.best, spec.evaluation.patience
    if best and patience and progress.scores_since_best >= patience:
        why = f"{best.metric} has not improved since round {best.round}"
        if progress.gapped_value is not None:
            why = f"{best.metric} has stopped improving; sites have failed to score since round {best.round}"
        return Ending(True, "StoppedEarly", f"Stopped after {_count(progress.round, 'round')} ({why})")
    return None


def failure(failures: list[tuple[str, Report]], asked: int, min_results: int) -> Ending:
    site, report = failures[0]
    order = report.order
    who = site if len(failures) == 1 else f"{site} and {len(failures) - 1} more"
    failed = f"{who} failed {_count(order.attempt, 'attempt')}"
    if order.kind is Kind.INITIALIZE:
        return Ending(False, "NoInitialModel", f"{failed} at {order}: {report.message}")
    if order.kind is Kind.TRAIN and min_results > 1:
        reach = f"at most {asked - len(failures)} of {asked} sites can still succeed"
        message = (
            f"minResults is {min_results}, and in round {order.round} {reach}; {failed}: {report.message}"
        )
        return Ending(False, "TooFewResults", message)
    return Ending(False, "NoResults", f"No site succeeded in {order}; {failed}: {report.message}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
