"""A Federation's `status`. Descriptions here are what `kubectl explain` shows."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from fedkeel.spec.workflow import WITH_ROUNDS
from fedkeel.status.history import Best, Record
from fedkeel.status.live import Collaborators, Metrics

FederationPhase = Literal["Pending", "Running", "Suspended", "Succeeded", "Failed"]
DecisionName = Literal["Pending", "Approved", "Declined", "Refused"]
Hindrance = Literal["NotEnrolled", "Offline", "Queued"]
INVALID_SPEC = "InvalidSpec"
JOB_FAILED = "JobFailed"
UNSEEN = {
    "phase": "Pending",
    "message": "The operator has not seen it yet; is it watching this namespace?",
    "observedGeneration": 0,
}
"""The status that the API server gives a new Federation. Without one, Helm and Flux would think it ready."""


def job_failed(site: str | None) -> str:
    """Return how the message of a JobFailed condition begins."""
    owner = f"site {site}" if site else "the aggregator"
    return f"The Job of {owner} has failed"


def is_stalled_in_first_release(reason: str | None, message: str) -> bool:
    """Say whether a run cannot end until someone acts, from its Ready condition's reason and its message.

    The first release's status has no Stalled condition. A failed Job stalls the run only if it is the
    aggregator's, and only the message says whose it is.
    """
    return reason == INVALID_SPEC or (reason == JOB_FAILED and message.startswith(job_failed(None)))


class Condition(Record):
    """One entry of `status.conditions`, in Kubernetes' usual form."""

    type: str = Field(
        description="Ready (the run is as its spec asks: training, suspended or complete), Complete, Failed, "
        "Stalled (it cannot go on without a change) or Degraded."
    )
    status: Literal["True", "False", "Unknown"] = Field(description="Whether the condition holds.")
    reason: str = Field(description="The cause, in one CamelCase word.")
    message: str = Field(description="The cause, for people.")
    observed_generation: int = Field(description="The generation that this was found for.")
    last_transition_time: datetime = Field(description="When the condition's status last changed.")


class Images(Record):
    """The images for pods whose spec names none."""

    aggregator: str = Field(description="Used unless spec.aggregator.image is set.")
    collaborator: str = Field(description="Used unless spec.learner.image is set.")


class StorageStatus(Record):
    """Where the results are: in a claim, or at a URL."""

    claim_name: str | None = Field(None, description="The PersistentVolumeClaim that holds the results.")
    url: str | None = Field(None, description="The prefix that holds them instead.")


class Applied(Record):
    """The last edit of the spec that changed the run, and so restarted the aggregator."""

    generation: int = Field(description="The generation that the aggregator runs.")
    digest: str = Field(description="Of the fields whose change restarts the aggregator.")


class ConsortiumRun(Record):
    """The place of a run in its consortium."""

    name: str = Field(description="The Consortium.")
    run: str = Field(description="The ID by which the members and the gateway know the run.")
    members: list[str] | None = Field(
        None, description="If the spec has no external site: the members when the run began."
    )
    active: bool = Field(
        description="Whether the run wants its sites now. If not, they can still approve it."
    )


class Approval(Record):
    """One member's answer to the offer of a run."""

    site: str = Field(description="The member's name.")
    decision: DecisionName = Field(
        description="Declined is a person's answer. Refused means that site.yaml rules the run out."
    )
    reason: str | None = Field(None, description="The site's own words.")
    hindrance: Hindrance | None = Field(
        None, description="What else keeps the site away. Queued means that it is busy with other runs."
    )
    generation: int = Field(description="The member's generation in the Consortium.")
    offer: str = Field(description="The digest of the offer that the decision is about.")


class FederationStatus(Record):
    """All that the operator writes to a Federation's `status`."""

    phase: FederationPhase = Field("Pending", description="Pending until the initial model is committed.")
    message: str = Field("", description="What the run is waiting for, or how it ended.")
    observed_generation: int = Field(0, description="The generation that this status describes.")
    conditions: list[Condition] = Field(
        [],
        description="Ready, Complete, Failed, Stalled and Degraded.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    run_id: str | None = Field(None, description="The spec.runId of the run that this status describes.")
    round: int = Field(0, description="How many rounds are committed.")
    seconds_per_round: float | None = Field(None, description="The median of the last 15 rounds.")
    metrics: Metrics | None = Field(None, description="The latest metrics, by task.")
    best: Best | None = Field(None, description="The best model so far.")
    best_rounded: str | None = Field(None, description="The best model's score in four digits, for tables.")
    epsilon: float | None = Field(
        None,
        description="The privacy spent so far, for spec.privacy.delta. Under Record, the most of any site.",
    )
    collaborators: Collaborators | None = Field(
        None, description="The sites, as the aggregator last saw them."
    )
    consortium: ConsortiumRun | None = Field(None, description="With spec.consortium: the run's place there.")
    approvals: list[Approval] | None = Field(None, description="With spec.consortium: each member's answer.")
    storage: StorageStatus | None = Field(None, description="Where the results are.")
    images: Images | None = Field(None, description="The default images, pinned when the run began.")
    warnings: list[str] = Field([], description="What was found amiss and worked around.")
    applied: Applied | None = Field(
        None, description="The last edit that changed the run. A TTL or a reclaim policy does not."
    )


def planned_rounds(spec: Mapping[str, Any]) -> int | None:
    """Return how many rounds a run will take, or None if its workflow does not plan them.

    `spec` is the Federation's spec as the API server has it.
    """
    trains = spec.get("workflow", {}).get("type", "Train") in WITH_ROUNDS
    return spec["rounds"] if trains else None
