"""The tasks that follow a commit."""

from collections.abc import Mapping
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
        # A site picks its best model for crossSite by these scores.
        wants_tuned = self.spec.evaluation.locally_tuned or self.spec.evaluation.cross_site
        orders: dict[str, list[Order]] = {site: [] for site in self.members}
        for site, tasks in cast(self.spec, self.members, newest + 1).items():
            if "Evaluate" in tasks and not self.progress.scored and self._is_scored(newest):
                orders[site].append(self.order(site, Kind.EVALUATE, newest))
            if "Train" in tasks and trains:
                tuned = wants_tuned and "Evaluate" in tasks and self._is_scored(newest + 1)
                orders[site].append(self.order(site, Kind.TRAIN, newest + 1, score_tuned=tuned))
        idle = reserves(self.spec, self.members, newest + 1) if trains else []
        return Step(orders, self.spec, {site: self.order(site, Kind.TRAIN, newest + 1) for site in idle})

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
