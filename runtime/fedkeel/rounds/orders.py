"""The tasks that follow a commit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fedkeel.aggregation.schedules import scheduled_rate
from fedkeel.rounds.casting import cast, reserves
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.step import Step
from fedkeel.rounds.tasks import Kind, Order, task_seed
from fedkeel.spec.members import Member
from fedkeel.spec.schema import FederationSpec


@dataclass(frozen=True)
class Planner:
    spec: FederationSpec
    members: Mapping[str, Member]
    progress: Progress
    model_id: str

    def next_step(self) -> Step:
        newest, trains = self.progress.round, self.progress.round < self.spec.rounds
        orders: dict[str, list[Order]] = {site: [] for site in self.members}
        roles = cast(self.spec, self.members, newest + 1)
        for site, tasks in roles.items():
            if "Evaluate" in tasks and not self.progress.scored and self._is_scored(newest):
                orders[site].append(self.order(site, Kind.EVALUATE, newest))
            if "Train" in tasks and trains:
                orders[site].append(self._training(site, tasks))
        idle = reserves(self.spec, self.members, newest + 1) if trains else []
        return Step(orders, self.spec, {site: self._training(site, roles[site]) for site in idle})

    def _training(self, site: str, tasks: Collection[str]) -> Order:
        round, evaluation = self.progress.round + 1, self.spec.evaluation
        # A site picks its best model for crossSite by these scores.
        is_wanted = (evaluation.locally_tuned or evaluation.cross_site) and self._is_scored(round)
        return self.order(site, Kind.TRAIN, round, score_tuned=is_wanted and "Evaluate" in tasks)

    def order(self, site: str, kind: Kind, round: int, *, score_tuned: bool = False) -> Order:
        learner, progress = self.spec.learner, self.progress
        rate = learner.learning_rate
        return Order(
            kind,
            round,
            model_id=self.model_id,
            seed=task_seed(self.spec.seed, round, site, Kind.EVALUATE if kind.scores else kind),
            learning_rate=rate and scheduled_rate(rate, learner.schedule, progress.step),
            state_round=progress.state_rounds.get(site, 0),
            site_count=self.members[site].count,
            score_tuned=score_tuned,
        )

    def _is_scored(self, round: int) -> bool:
        return round % self.spec.evaluation.every_rounds == 0 or round >= self.spec.rounds
