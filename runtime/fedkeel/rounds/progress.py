"""The round machine's durable state: what it hands to a commit, and resumes from."""

from typing import Self

from fedkeel.status.history import Best, HistoryLine, Record, SiteResult, SoftwareUse


class Candidate(Record):
    """A model's scores in the metric that picks the best one."""

    round: int
    value: float
    sites: dict[str, tuple[float, float]]
    """By site, the weight and the value that it gave."""
    gaps: list[str]
    """The sites that answered without a score."""


class MixedCode(Record):
    round: int
    software: list[SoftwareUse]

    @classmethod
    def found_in(cls, line: HistoryLine) -> Self | None:
        known = [use for use in line.software or () if use.code]
        return cls(round=line.round, software=known) if len({use.code for use in known}) > 1 else None


class Progress(Record):
    line: HistoryLine
    """The newest model's. Its score comes with the next round, or with the closing evaluation."""
    scored: bool = False
    previous: HistoryLine | None = None
    skipped: int = 0
    """How many rounds left the model unchanged. Schedules and the optimizer do not count them."""
    best: Best | None = None
    best_gap_sites: list[str] = []
    """The sites whose missing score counts against the best model."""
    best_sites: dict[str, tuple[float, float]] = {}
    """By site, the weight and the value that it gave the best model."""
    scores_since_best: int = 0
    gapped_value: float | None = None
    """The best score since then among the models that lost only for their gaps."""
    gapped_by: list[str] = []
    """The sites that gave that model no score."""
    gaps_in_a_row: dict[str, int] = {}
    """By site, how many of its latest answers had no score."""
    scoring_sites: list[str] = []
    """The sites that have ever given a score."""
    diverged_sites: list[str] = []
    """Those of them that have given NaN or infinity since their last score."""
    held: Candidate | None = None
    """A model that becomes the best if the sites that failed to score it fail on the next one too."""
    earlier_scores: HistoryLine | None = None
    """The newest line with scores, while that is older than `last_scored`."""
    cross_site: dict[str, dict[str, SiteResult]] | None = None
    """By the site that scored, then by the model's owner. Only a run's last commit has it."""
    state_rounds: dict[str, int] = {}
    """By site, the last round whose saved state counts."""
    state_generations: dict[str, int] = {}
    """By site, the highest `stateGeneration` that has taken effect, if that is above 1."""
    state_in_pods: list[str] = []
    """The sites whose state has no storage but their pod."""
    privacy_spent: list[tuple[float, int]] | None = None
    """Sampling rates, each with the number of rounds that were made known at it."""
    mixed_code: MixedCode | None = None
    """The first round in which the sites ran different code."""

    @property
    def round(self) -> int:
        return self.line.round

    @property
    def step(self) -> int:
        return self.round - self.skipped

    @property
    def last_scored(self) -> HistoryLine | None:
        """The newest history line that will not change again."""
        return self.line if self.scored else self.previous

    @property
    def newest_scores(self) -> HistoryLine | None:
        return self.earlier_scores or self.last_scored
