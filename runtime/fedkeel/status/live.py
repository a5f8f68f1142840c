"""What an aggregator tells the launcher or the operator while it runs."""

from typing import Literal

from pydantic import Field

from fedkeel.status.absences import Absence
from fedkeel.status.history import Best, Record

Phase = Literal["Pending", "Running", "Succeeded", "Failed"]
FINAL_PHASES = ("Succeeded", "Failed")
MAX_LISTED_SITES = 20

# The reasons that the operator or the launcher acts on.
TRAINING = "Training"
WAITING_FOR_SITES = "WaitingForSites"
WAITING_FOR_STORAGE = "WaitingForStorage"
FROZEN_FIELD_CHANGED = "FrozenFieldChanged"


class Metrics(Record):
    """The learners' newest metrics over all sites: weighted means, or pooled values."""

    train: dict[str, float] = Field({}, description="Metrics of the last completed round.")
    evaluate: dict[str, float] = Field({}, description="Metrics of the last model that was scored.")
    answer: dict[str, float] | None = Field(None, description="Metrics of a Custom workflow's last round.")


class SiteStatus(Record):
    """How one site stands."""

    name: str = Field(description="The site's name.")
    connected: bool = Field(description="Whether the site has a connection to the aggregator.")
    task: str | None = Field(None, description="The task that the round still needs from this site.")
    transfer: str | None = Field(None, description="How far its download or upload is, if that takes long.")
    last_task: str | None = Field(None, description="The task on which it last reported.")
    last_outcome: str | None = Field(None, description="How that task ended.")
    problem: str | None = Field(None, description="Why its last task failed.")
    device: str | None = Field(None, description="Where its torch module is, such as cpu or cuda:0.")
    epsilon: float | None = Field(None, description="Under Record privacy, what the site has spent so far.")


class Collaborators(Record):
    """How the sites stand."""

    total: int = Field(description="How many sites the spec names.")
    connected: int = Field(description="How many of them are connected.")
    sites: list[SiteStatus] = Field(
        description=f"At most {MAX_LISTED_SITES} sites, with preference for the failing, absent and busy."
    )


class RunStatus(Record):
    """How a run stands. The aggregator sends a new one whenever something has changed."""

    generation: int
    """The `metadata.generation` of the manifest that the aggregator was started with."""
    phase: Phase
    reason: str
    message: str
    round: int
    resumed_round: int | None = None
    """The round that this aggregator found in its store."""
    had_ended: bool = False
    """Whether the run had succeeded already when this aggregator started."""
    seconds_per_round: float | None = None
    """The median of the last few rounds."""
    metrics: Metrics
    best: Best | None = None
    epsilon: float | None = None
    collaborators: Collaborators
    tracebacks: dict[str, str] = {}
    """Those of the listed sites that have a problem, and that of the user's code in the aggregator."""
    warnings: list[str] = []
    doubts_about_best: list[str] = []
    """Those of the warnings that belong beside the best model too."""
    absences: list[Absence] = []
    dated_sites: list[str] = []
    """Always empty. If it were left out, the first release's operator would restart the run's pods."""
