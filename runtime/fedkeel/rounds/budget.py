"""What a run's rounds have cost in privacy, and whether it can afford another."""

from bisect import bisect_left

from fedkeel.privacy import accountant
from fedkeel.rounds.progress import Progress
from fedkeel.spec.schema import FederationSpec


def after_round(spec: FederationSpec, progress: Progress) -> list[tuple[float, int]] | None:
    return accountant.with_rounds(progress.privacy_spent or (), _rate(spec)) if spec.privacy else None


def spent_epsilon(spec: FederationSpec, progress: Progress | None) -> float | None:
    spent = progress.privacy_spent if progress else None
    return accountant.epsilon(spec.privacy, spent or ()) if spec.privacy else None


def shown_epsilon(spec: FederationSpec, progress: Progress | None, *, is_training: bool) -> float | None:
    """Under Local a round costs from when it is handed out, and not only once it is committed."""
    if spec.privacy and progress and is_training and not spec.central_privacy:
        return accountant.epsilon(spec.privacy, after_round(spec, progress) or ())
    return spent_epsilon(spec, progress)


def closed(spec: FederationSpec, final: Progress, *, has_dropped_round: bool) -> Progress:
    """A run's last line has all that was spent, on rounds that made no model too."""
    if spec.privacy is None:
        return final
    if has_dropped_round and not spec.central_privacy:
        final = final.model_copy(update={"privacy_spent": after_round(spec, final)})
    return final.model_copy(
        update={"line": final.line.model_copy(update={"epsilon": spent_epsilon(spec, final)})}
    )


def is_spent(spec: FederationSpec, progress: Progress) -> bool:
    return bool(spec.privacy and not accountant.can_afford(spec.privacy, after_round(spec, progress) or ()))


def last_round(spec: FederationSpec, progress: Progress | None) -> int:
    """As far as is known so far."""
    return min(progress.round, spec.rounds) if progress and is_spent(spec, progress) else spec.rounds


def forecast(spec: FederationSpec) -> tuple[int, float]:
    """How many rounds a new run can afford, and their epsilon."""
    if not (privacy := spec.privacy):
        return spec.rounds, 0.0
    counts, rate = range(1, spec.rounds + 1), _rate(spec)
    rounds = bisect_left(counts, True, key=lambda count: not accountant.can_afford(privacy, [(rate, count)]))
    return rounds, accountant.epsilon(privacy, [(rate, rounds)])


def _rate(spec: FederationSpec) -> float:
    # Under Local the aggregator knows whom it drew, so sampling hides nothing from it.
    return spec.participation.sample_fraction if spec.central_privacy else 1.0
