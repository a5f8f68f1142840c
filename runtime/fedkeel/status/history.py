"""The lines of history.jsonl. There is one for each round."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from fedkeel.spec.evaluation import Goal

STORED = ConfigDict(alias_generator=to_camel, populate_by_name=True, allow_inf_nan=False)
"""How a class is written as JSON. Unknown fields are ignored, so an operator can read a newer aggregator."""


class Record(BaseModel):
    """A value that is stored or sent as JSON, with camelCase names."""

    model_config = STORED | ConfigDict(frozen=True)

    def to_json(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)


ScoredTask = Literal["train", "evaluate", "locallyTuned", "answer"]
RecordedTask = ScoredTask | Literal["initialize", "saveModel", "submitModel", "keepModel"]

GLOBAL_BEST = "global:best"
GLOBAL_LAST = "global:last"
"""The owners of the run's own models, as in the cross-site scores. No site can have these names."""

ALL_SITES = "all:pooled"
"""The row of the cross-site scores that has each model's pooled metrics. No site can have this name."""

NOT_FINITE = "metrics left out as NaN or infinite: "


class SiteResult(Record):
    """How one task ended at one site."""

    outcome: str
    weight: float = 0
    metrics: dict[str, float] = {}
    attempts: int = 1
    message: str | None = None
    not_finite: list[str] | None = None
    """The metrics that were NaN or infinite."""
    pooled: list[str] | None = None
    """The pooled metrics that the site's rows count in, even if they have no value at this site alone."""

    @model_validator(mode="before")
    @classmethod
    def _take_names_from_the_message(cls, data: Any) -> Any:
        """Read a result that the first release stored, which has these names in its message alone."""
        if not isinstance(data, dict) or data.get("not_finite") or data.get("notFinite"):
            return data
        message = data.get("message")
        if not isinstance(message, str) or not message.startswith(NOT_FINITE):
            return data
        return data | {"notFinite": message.removeprefix(NOT_FINITE).split(", ")}


class Pooled(Record):
    """A metric that was worked out from all sites' rows together, and so is not a mean of sites."""

    kind: str
    """total, maximum, minimum, auroc or confusion."""
    names: list[str]
    """The keys of `HistoryLine.means` that it supplies."""
    roc: list[tuple[float, float]] | None = None
    """For auroc: at most 101 points of the curve, each a false and a true positive rate."""
    matrix: list[list[int]] | None = None
    """For confusion: the counts, with a row for each true class and a column for each predicted one."""


class SoftwareUse(Record):
    """What some sites ran in a round."""

    code: str | None = None
    image: str | None = None
    device: str | None = None
    sites: list[str]


class Best(Record):
    """The best model of a run."""

    round: int = Field(description="The round that made the best model.")
    metric: str = Field(description="The metric by which models are compared.")
    goal: Goal = Field(description="Whether higher or lower is better.")
    value: float = Field(description="The best model's score.")


class HistoryLine(Record):
    """One round.

    In training, that is the training that made model `round`, and how that model then scored.
    """

    round: int
    train: dict[str, float] = {}
    evaluate: dict[str, float] = {}
    locally_tuned: dict[str, float] | None = None
    answer: dict[str, float] | None = None
    """The means of the metrics that came with the answers to a workflow's question."""
    pooled: dict[ScoredTask, dict[str, Pooled]] | None = None
    """By task and by the name that the learner gave, the metrics that are not weighted means of sites."""
    sites: dict[str, dict[RecordedTask, SiteResult]] = {}
    share_config: dict[str, SiteResult] | None = None
    state_reset: dict[str, str] | None = None
    """By site, why its state was reset."""
    software: list[SoftwareUse] | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0
    epsilon: float | None = None
    """Under Record privacy, this is the largest of `site_epsilons`."""
    site_epsilons: dict[str, float] | None = None
    """Under Record privacy, what each site has reported spending so far."""
    note: str | None = None
    warnings: list[str] | None = None
    """Where a figure, such as a pooled metric, may not be what it would be on all sites' rows together."""

    def means(self, task: ScoredTask) -> dict[str, float]:
        """Return a task's metrics over all sites. Those that `pooled` does not name are weighted means."""
        by_task = {
            "train": self.train,
            "evaluate": self.evaluate,
            "locallyTuned": self.locally_tuned,
            "answer": self.answer,
        }
        return by_task[task] or {}

    def pooled_in(self, task: ScoredTask) -> dict[str, Pooled]:
        return (self.pooled or {}).get(task, {})

    def pooled_name(self, task: ScoredTask, metric: str) -> str | None:
        """Return the name of the pooled metric that supplies this value, or None if it is a mean of sites."""
        return next((name for name, pooled in self.pooled_in(task).items() if metric in pooled.names), None)

    def results_of(self, task: RecordedTask) -> dict[str, SiteResult]:
        return {site: tasks[task] for site, tasks in self.sites.items() if task in tasks}

    def scorers(self, metric: str) -> set[str]:
        """Return the sites whose data went into the model's score in this metric."""
        results = self.results_of("evaluate").items()
        if name := self.pooled_name("evaluate", metric):
            return {site for site, result in results if name in (result.pooled or ())}
        return {site for site, result in results if result.weight > 0 and metric in result.metrics}

    def with_results(self, task: RecordedTask, results: Mapping[str, SiteResult]) -> Self:
        sites = dict(self.sites)
        for site, result in results.items():
            sites[site] = {**sites.get(site, {}), task: result}
        return self.model_copy(update={"sites": sites})
