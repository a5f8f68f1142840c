"""The tasks that follow a commit."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from fedkeel.aggregation.schedules import scheduled_rate
from fedkeel.protocol.tasks import Kind, Order, task_seed
from fedkeel.rounds import budget
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.selection import cast, reserves
from fedkeel.rounds.step import Step
from fedkeel.spec.members import Member
from fedkeel.spec.schema import FederationSpec

Sampler = Callable[[Collection[str], float], set[str]]
"""Draws each of these sites with this chance."""


@dataclass(frozen=True)
class Planner:
    spec: FederationSpec
    members: Mapping[str, Member]
    progress: Progress
    model_id: str

    @cached_property
    def _last_round(self) -> int:
        return budget.last_round(self.spec, self.progress)

    def next_step(self, sample: Sampler | None) -> Step:
        newest, trains = self.progress.round, self.progress.round < self._last_round
        orders: dict[str, list[Order]] = {site: [] for site in self.members}
        roles = cast(self.spec, self.members, newest + 1)
        drawn = {site for site, tasks in roles.items() if "Train" in tasks and trains}
        expected = len(drawn) * (rate := self.spec.participation.sample_fraction)
        if is_private := self.spec.central_privacy is not None:
            if sample is None:
                raise RuntimeError("Central privacy needs a secret way to sample")
            drawn = sample(drawn, rate)
        for site, tasks in roles.items():
            if "Evaluate" in tasks and not self.progress.scored and self._is_scored(newest):
                orders[site].append(self.order(site, Kind.EVALUATE, newest))
            if site in drawn:
                orders[site].append(self._training(site, tasks))
        if is_private:
            return Step(orders, self.spec, expected_updates=expected)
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
        return round % self.spec.evaluation.every_rounds == 0 or round >= self._last_round
