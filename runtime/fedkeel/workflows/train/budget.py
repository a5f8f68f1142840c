"""What a run's rounds have cost in privacy, and whether it can afford another.

Under Central and Local privacy, the run keeps one count. Under Record privacy each site keeps its own, and
the run only remembers which sites have said that their budget is spent.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace

from fedkeel.privacy import accountant
from fedkeel.protocol.tasks import Report
from fedkeel.rounds.selection import Roles
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.workflows.train.state import Position, Training


def charge_for_round(spec: FederationSpec, training: Training) -> Training:
    if spec.privacy is None or spec.record_privacy:
        return training
    return replace(training, privacy_spent=accountant.with_rounds(training.privacy_spent, _rate(spec)))


def charge_for_unfinished_round(spec: FederationSpec, training: Training) -> Training:
    """Charge for a round whose tasks have been sent, but which has made no model.

    Only Local privacy charges for it, because there an update costs as soon as it leaves its site. Under
    Central privacy only a published model has a cost.
    """
    return training if spec.central_privacy else charge_for_round(spec, training)


def spent_epsilon(spec: FederationSpec, training: Training) -> float | None:
    if spec.privacy is None:
        return None
    return accountant.epsilon(spec.privacy, training.privacy_spent)


def is_spent(spec: FederationSpec, training: Training) -> bool:
    """Whether another round would exceed `maxEpsilon`, or too few sites can afford one."""
    if spec.privacy is None:
        return False
    if spec.record_privacy:
        return _are_too_few_left(spec, training)
    return not accountant.can_afford(spec.privacy, charge_for_round(spec, training).privacy_spent)


def with_spent_sites(spec: FederationSpec, training: Training, trained: Mapping[str, Report]) -> Training:
    """Add the sites whose reports on training say that they cannot afford another round."""
    spent = {site for site, report in trained.items() if report.is_budget_spent}
    if not (spent and spec.record_privacy):
        return training
    return replace(training, spent_sites=sorted(spent.union(training.spent_sites or ())))


def without_spent_sites(roles: Roles, training: Training) -> Roles:
    if not training.spent_sites:
        return roles
    return replace(roles, trainers=roles.trainers.difference(training.spent_sites))


def trainers_needed(spec: FederationSpec) -> int:
    """Under Record privacy, the run goes on for as long as this many sites can afford to train."""
    needed = max(spec.participation.min_results, spec.aggregation.updates_to_compare)
    if spec.secure_aggregation:
        return max(needed, spec.secure_aggregation.min_sites or len(Roles.of(members(spec)).trainers))
    return needed


def _are_too_few_left(spec: FederationSpec, training: Training) -> bool:
    if not training.spent_sites:
        return False
    left = without_spent_sites(Roles.of(members(spec)), training).trainers
    return len(left) < trainers_needed(spec)


def last_round(spec: FederationSpec, position: Position) -> int:
    """The last round that will be trained, as far as is known so far."""
    if is_spent(spec, position.training):
        return min(position.round, spec.max_rounds)
    return spec.max_rounds


def forecast(spec: FederationSpec) -> tuple[int, float]:
    """How many rounds a new run can afford, and their epsilon."""
    privacy = spec.privacy
    if privacy is None:
        return spec.max_rounds, 0.0
    rate = _rate(spec)

    def is_too_many(rounds: int) -> bool:
        return not accountant.can_afford(privacy, [(rate, rounds)])

    rounds = bisect_left(range(1, spec.max_rounds + 1), True, key=is_too_many)
    return rounds, accountant.epsilon(privacy, [(rate, rounds)])


def _rate(spec: FederationSpec) -> float:
    # Sampling lowers the cost only under Central privacy. Under Local privacy the aggregator knows which
    # sites it sampled, so sampling hides nothing from it.
    return spec.participation.sample_fraction if spec.central_privacy else 1.0
