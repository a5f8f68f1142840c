"""What the Train workflow commits: its own state, and its artefacts."""

import json
from dataclasses import dataclass, field, replace
from functools import cache

from pydantic import TypeAdapter, with_config

from fedkeel.rounds.artefacts import Content, ModelOfRound, Text
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.workflow import Commit
from fedkeel.status.history import STORED, SiteResult
from fedkeel.status.result_files import BEST, CROSS_SITE, LAST
from fedkeel.workflows.jobs import MODEL
from fedkeel.workflows.train.best import Ranking

BEST_MODEL = "best model"
HELD_MODEL = "held model"
CROSS_SITE_SCORES = "cross-site scores"
RESULT_FILES = {
    LAST: (MODEL,),
    # While no model has a score, the last model is used as the best.
    BEST: (BEST_MODEL, MODEL),
    CROSS_SITE: (CROSS_SITE_SCORES,),
}

Matrix = dict[str, dict[str, SiteResult]]
"""The cross-site scores: by the site that scored, and then by the model's owner."""


@with_config(STORED)
@dataclass(frozen=True, kw_only=True)
class Training:
    """The workflow's own state."""

    skipped: int = 0
    """How many rounds left the model unchanged. Schedules and the server optimizer do not count them."""
    ranking: Ranking = field(default_factory=Ranking)
    privacy_spent: list[tuple[float, int]] = field(default_factory=list)
    """Sampling rates, each with the number of rounds that were published at that rate."""
    spent_sites: list[str] | None = None
    """Under Record privacy, the sites that cannot afford another round, in name order."""


@dataclass(frozen=True)
class Position:
    """A run's progress, with the workflow's state in its typed form."""

    progress: Progress
    training: Training

    @classmethod
    def of(cls, progress: Progress) -> "Position":
        return cls(progress, _adapter().validate_python(progress.workflow))

    @property
    def round(self) -> int:
        return self.progress.round

    @property
    def model_changes(self) -> int:
        """How many rounds have changed the model."""
        return self.round - self.training.skipped

    def stored(self) -> Progress:
        state = _adapter().dump_python(self.training, mode="json", by_alias=True, exclude_none=True)
        return replace(self.progress, workflow=state)

    def commit(self, cross_site: Matrix | None = None) -> Commit:
        ranking = self.training.ranking
        artefacts: dict[str, Content] = {MODEL: ModelOfRound(self.round)}
        if ranking.best:
            artefacts[BEST_MODEL] = ModelOfRound(ranking.best.round)
        if ranking.held:
            artefacts[HELD_MODEL] = ModelOfRound(ranking.held.round)
        if cross_site:
            plain = TypeAdapter(Matrix).dump_python(cross_site, mode="json", by_alias=True, exclude_none=True)
            artefacts[CROSS_SITE_SCORES] = Text(json.dumps(plain, indent=1) + "\n")
        optional = artefacts.keys() & {BEST_MODEL, HELD_MODEL}
        return Commit(self.stored(), artefacts, optional, download=MODEL, result_files=RESULT_FILES)


@cache
def _adapter() -> TypeAdapter[Training]:
    return TypeAdapter(Training)
