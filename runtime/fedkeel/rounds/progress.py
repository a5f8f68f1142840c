"""How far a run has come. Every commit stores this, and a run resumes from it."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import with_config

from fedkeel.status.history import STORED, HistoryLine, Record, SoftwareUse


class MixedCode(Record):
    """A round in which the sites ran different versions of the learner's code."""

    round: int
    software: list[SoftwareUse]

    @classmethod
    def found_in(cls, line: HistoryLine) -> Self | None:
        known = [use for use in line.software or () if use.code]
        versions = {use.code for use in known}
        return cls(round=line.round, software=known) if len(versions) > 1 else None


@with_config(STORED)
@dataclass(frozen=True, kw_only=True)
class Progress:
    """A run's newest history lines, its workflow's state, and what is known of its sites.

    The round machine sets the fields about the sites, and the workflow sets the others.
    """

    line: HistoryLine
    """The newest round's history line."""
    is_line_finished: bool = False
    """Whether that line is final. In training it is not until the next phase has scored its model."""
    previous: HistoryLine | None = None
    earlier_scores: HistoryLine | None = None
    """The newest line that has scores, if `last_finished` has none."""
    workflow: dict[str, Any] = field(default_factory=dict)
    """The workflow's own state, as JSON."""

    state_rounds: dict[str, int] = field(default_factory=dict)
    """By site, the last round whose saved state counts."""
    state_generations: dict[str, int] = field(default_factory=dict)
    """By site, the highest `stateGeneration` that has taken effect, if that is above 1."""
    state_in_pods: list[str] = field(default_factory=list)
    """The sites whose state has no storage but their pod."""
    mixed_code: MixedCode | None = None
    """The first round in which the sites ran different code."""
    first_warnings: dict[str, int] | None = None
    """The first few different warnings of the history's lines, each with the round that first had it."""

    @property
    def round(self) -> int:
        return self.line.round

    @property
    def last_finished(self) -> HistoryLine | None:
        """The newest history line that will not change again."""
        return self.line if self.is_line_finished else self.previous

    @property
    def newest_scores(self) -> HistoryLine | None:
        return self.earlier_scores or self.last_finished

    def with_next_line(self, line: HistoryLine) -> Self:
        """Begin the next round's line. The present one has to be finished."""
        return replace(self, line=line, is_line_finished=False, previous=self.line)

    def finished_as(self, line: HistoryLine) -> Self:
        """Give the newest round's line its final form."""
        scored = self.newest_scores
        keeps_earlier = scored and scored.evaluate and not line.evaluate
        return replace(
            self, line=line, is_line_finished=True, earlier_scores=scored if keeps_earlier else None
        )
