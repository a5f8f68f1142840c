"""The tasks of the step that follows a commit."""

from collections.abc import Mapping

from fedkeel.aggregation.schedules import scheduled_rate
from fedkeel.rounds.casting import cast
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.tasks import Kind, Order, task_seed
from fedkeel.spec.members import Member
from fedkeel.spec.schema import FederationSpec


def next_orders(
    spec: FederationSpec, members: Mapping[str, Member], progress: Progress, model_id: str
) -> dict[str, list[Order]]:
    learner, newest = spec.learner, progress.round
    rate = learner.learning_rate and scheduled_rate(learner.learning_rate, learner.schedule, progress.step)

    def is_scored(round: int) -> bool:
        return round % spec.evaluation.every_rounds == 0 or round >= spec.rounds

    def order(site: str, kind: Kind, round: int, *, score_tuned: bool = False) -> Order:
        return Order(
            kind,
            round,
            model_id=model_id,
            seed=task_seed(spec.seed, round, site, kind),
            learning_rate=rate,
            state_round=progress.state_rounds.get(site, 0),
            site_count=members[site].count,
            score_tuned=score_tuned,
        )

    orders: dict[str, list[Order]] = {site: [] for site in members}
    for site, tasks in cast(spec, members, newest + 1).items():
        if "Evaluate" in tasks and not progress.scored and is_scored(newest):
            orders[site].append(order(site, Kind.EVALUATE, newest))
        if "Train" in tasks and newest < spec.rounds:
            tuned = spec.evaluation.locally_tuned and "Evaluate" in tasks and is_scored(newest + 1)
            orders[site].append(order(site, Kind.TRAIN, newest + 1, score_tuned=tuned))
    return orders
