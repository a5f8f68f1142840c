"""Builds the orders that workflows hand out."""

from collections.abc import Set

from fedkeel.aggregation.schedules import scheduled_rate
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order, task_seed
from fedkeel.rounds.phase import Absent, Phase, Pool, Quorum
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.workflow import Setup


class Orders:
    """Makes orders that start from one commit, and from one download.

    `step` is the place in the learning rate's schedule.
    """

    def __init__(self, setup: Setup, progress: Progress, download: Reference | None, step: int = 0) -> None:
        self._setup = setup
        self._progress = progress
        self._download = download
        learner = setup.spec.learner
        self._learning_rate = learner.learning_rate
        if learner.learning_rate:
            self._learning_rate = scheduled_rate(learner.learning_rate, learner.schedule, step)

    def make(self, site: str, kind: Kind, round: int, *, score_tuned: bool = False) -> Order:
        # All kinds of scoring task get the same seed, so that they give a model the same scores.
        seed_kind = Kind.EVALUATE if kind.scores else kind
        epsilons = self._progress.line.site_epsilons or {}
        return Order(
            kind,
            round,
            input=self._download,
            seed=task_seed(self._setup.spec.seed, round, site, seed_kind),
            learning_rate=self._learning_rate,
            state_round=self._progress.state_rounds.get(site, 0),
            site_count=self._setup.sites[site].count,
            score_tuned=score_tuned,
            known_epsilon=epsilons.get(site, 0.0) if kind is Kind.TRAIN else 0.0,
        )

    def scoring(self, sites: Set[str], round: int) -> Pool:
        """Return the pool in which these sites score the model of this round."""
        return Pool(Kind.EVALUATE, sites, lambda site: self.make(site, Kind.EVALUATE, round))


def scoring_phase(
    setup: Setup, scoring: Pool, *, requires_a_score: bool = True, needs_weight: bool = False
) -> Phase:
    """A phase in which sites only score a model.

    It waits past its deadline only for sites that are connected. With `requires_a_score`, it fails if every
    site's task fails.
    """
    return Phase(
        {},
        optional=scoring,
        quorums={
            Kind.EVALUATE: Quorum(
                to_close=1, to_succeed=1 if requires_a_score else 0, needs_weight=needs_weight
            )
        },
        fraction=setup.spec.participation.close_at_fraction,
        absent=Absent.AWAITED_UNTIL_DEADLINE,
    )
