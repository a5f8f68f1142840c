"""The vocabulary that the aggregator and the sites share."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

DISK_FULL = "DiskFull"
STATE_LOST = "StateLost"
STATE_LOST_ADVICE = "restore it, or raise the site's stateGeneration in the manifest to go on without it"
WITHHELD = "SiteRefused"
"""Starts the message of a site that will not do what it is asked."""


class Kind(StrEnum):
    CONFIGURE = "shareConfig"
    """A site's first task after joining: build the learner with the config that has just arrived."""
    INITIALIZE = "initialize"
    EVALUATE = "evaluate"
    TRAIN = "train"
    SAVE = "saveModel"
    SUBMIT = "submitModel"
    CROSS = "crossSite"
    KEEP = "keepModel"
    """An external site saves the run's last or best model."""

    @classmethod
    def _missing_(cls, value: object) -> "Kind":
        """A newer aggregator's kind keeps its name, so that a site can answer that it does not know it."""
        kind = str.__new__(cls, value)
        kind._name_, kind._value_ = "UNKNOWN", str(value)
        return kind

    @property
    def is_known(self) -> bool:
        return self.name in Kind.__members__

    @property
    def scores(self) -> bool:
        return self in (Kind.EVALUATE, Kind.CROSS)

    @property
    def uploads(self) -> bool:
        return self in (Kind.INITIALIZE, Kind.TRAIN, Kind.SUBMIT)


class Outcome(StrEnum):
    OK = "ok"
    UNKNOWN = "unknown"
    """The site's fedkeel has no such kind of task."""
    UNSUPPORTED = "unsupported"
    """The learner does not do this kind of task."""
    EMPTY = "empty"
    """The learner returned nothing."""
    EXCEPTION = "exception"
    REFUSED = "refused"
    """What the learner returned cannot be used."""
    ABORTED = "aborted"
    """The site stopped the running task when it was no longer wanted, or had no room for its state."""
    LATE = "late"
    """The round closed first. The aggregator records this; no site reports it."""

    @property
    def failed(self) -> bool:
        return self not in (Outcome.OK, Outcome.UNSUPPORTED, Outcome.ABORTED, Outcome.LATE)


class Verdict(StrEnum):
    """What becomes of a report."""

    COUNTED = "counted"
    DUPLICATE = "duplicate"
    LATE = "late"


@dataclass(frozen=True)
class Order:
    """A task as the aggregator issues it. Equal orders ask for the same work, across restarts too."""

    kind: Kind
    round: int
    attempt: int = 1
    model_id: str = ""
    """Names the content of the model to start from."""
    seed: int = 0
    learning_rate: float | None = None
    state_round: int = 0
    """The last committed round in which this site saved state, or 0."""
    site_count: int = 1
    """The site's `count`. Work on a partition for another count must not be taken for this."""
    score_tuned: bool = False
    """Whether the site also scores the model that it has trained."""

    @property
    def model_round(self) -> int:
        return self.round - 1 if self.kind is Kind.TRAIN else self.round

    def __str__(self) -> str:
        match self.kind:
            case Kind.CONFIGURE:
                return "building its learner"
            case Kind.INITIALIZE:
                return "making the initial model"
            case Kind.EVALUATE:
                return f"evaluating model {self.round}"
            case Kind.TRAIN:
                return f"training in round {self.round}"
            case Kind.SAVE:
                return "saving its own model"
            case Kind.KEEP:
                return "saving the run's models"
            case Kind.SUBMIT:
                return "submitting its best model"
            case Kind.CROSS:
                return f"evaluating the model of {self.model_id.partition('/')[0]}"
        return f"a task of the kind {self.kind.value!r:.40}"


@dataclass(frozen=True, order=True)
class Software:
    """What a site runs. What is not known is empty."""

    code: str = ""
    """A hash of the learner's source files."""
    image: str = ""
    """The digest of its pod's image."""
    device: str = ""


@dataclass(frozen=True)
class Report:
    """How a task ended. Its tensors travel beside it."""

    order: Order
    outcome: Outcome
    weight: float = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    saved_state: bool = False
    message: str = ""
    traceback: str = ""
    tuned: "Report | None" = None
    """How scoring the trained model ended."""
    is_lasting: bool = False
    """The learner has no method for this kind of task, so asking again would give the same answer."""
    not_finite: tuple[str, ...] = ()
    """The metrics that screening left out as NaN or infinite."""
    notices: tuple[str, ...] = ()
    """What the user should know about the site's learner."""
    local_tensors: tuple[str, ...] = ()
    """With the initial model: the tensors of `initialModel` that stay on the site."""
    software: Software = Software()

    @property
    def has_tensors(self) -> bool:
        return self.outcome is Outcome.OK and self.order.kind.uploads

    @property
    def lacks_room(self) -> bool:
        """The site's disk is full. The task stays open at no cost of an attempt, and is done again."""
        return self.outcome is Outcome.ABORTED and self.message.startswith(DISK_FULL)


def task_seed(seed: int, round: int, site: str, kind: Kind) -> int:
    """Changing this formula would change every user's results."""
    digest = hashlib.sha256(f"{seed}/{round}/{site}/{kind}".encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1
