"""Orders, which the aggregator sends, and reports, which the sites send back."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from fedkeel.pooling.parts import Part
from fedkeel.protocol.cohorts import Offer, Step
from fedkeel.protocol.references import Reference


class Kind(StrEnum):
    """What a task asks of a site."""

    CONFIGURE = "shareConfig"
    """Build the learner with the config that has just arrived. It is a site's first task after joining."""
    INITIALIZE = "initialize"
    EVALUATE = "evaluate"
    TRAIN = "train"
    ANSWER = "answer"
    """Answer a custom workflow's question with sums."""
    SURVEY = "surveyTable"
    """Say which columns the site's table has. The aggregator reads each site's answer by itself."""
    DESCRIBE = "describeTable"
    """Answer a question about the site's table with sums."""
    GROW = "growTree"
    """Sum up the gradients in the newest leaves of a tree."""
    MASK = "mask"
    """Upload the result that the site holds, masked for a sealed cohort."""
    SAVE = "saveModel"
    """Save the last model together with the site's local tensors."""
    SUBMIT = "submitModel"
    """Upload the site's own best model, for the cross-site evaluation."""
    CROSS = "crossSite"
    """Score a model for the cross-site evaluation."""
    KEEP = "keepModel"
    """Save the run's last or best model at an external site."""

    @classmethod
    def _missing_(cls, value: object) -> "Kind":
        """Keep the name of a kind that only a newer aggregator knows, so that the site can say so."""
        kind = str.__new__(cls, value)
        kind._name_ = "UNKNOWN"
        kind._value_ = str(value)
        return kind

    @property
    def is_known(self) -> bool:
        return self.name in Kind.__members__

    @property
    def scores(self) -> bool:
        """Whether the task calls the learner's `evaluate`."""
        return self in (Kind.EVALUATE, Kind.CROSS)

    @property
    def is_summed(self) -> bool:
        """Whether the task's upload is sums, of which the workflow needs only the totals."""
        return self in (Kind.ANSWER, Kind.DESCRIBE, Kind.GROW)

    @property
    def answers(self) -> bool:
        """Whether the task's input is a question, and its upload is the answer."""
        return self.is_summed or self is Kind.SURVEY

    @property
    def contributes(self) -> bool:
        """Whether the task's upload is combined with the other sites'."""
        return self is Kind.TRAIN or self.answers

    @property
    def can_be_masked(self) -> bool:
        """Whether, under secure aggregation, the site holds the task's result back for a MASK task."""
        return self is Kind.TRAIN or self.is_summed

    @property
    def uploads(self) -> bool:
        return self.contributes or self in (Kind.INITIALIZE, Kind.SUBMIT, Kind.MASK)


class Outcome(StrEnum):
    """How an attempt at a task ended."""

    OK = "ok"
    UNKNOWN = "unknown"
    """The site's fedkeel has no such kind of task."""
    UNSUPPORTED = "unsupported"
    """The learner does not do this kind of task."""
    EMPTY = "empty"
    """The learner returned nothing."""
    EXCEPTION = "exception"
    REFUSED = "refused"
    """What the learner returned cannot be used, or the site will not send it."""
    ABORTED = "aborted"
    """The site stopped the running task when it was no longer wanted, or had no disk space for its state."""
    SPENT = "spent"
    """Under Record privacy, the site did not train because that would have passed its budget."""
    LATE = "late"
    """The phase closed first. The aggregator records this; no site reports it."""

    @property
    def failed(self) -> bool:
        return self not in (Outcome.OK, Outcome.UNSUPPORTED, Outcome.ABORTED, Outcome.SPENT, Outcome.LATE)


class Reason(StrEnum):
    """Why a task did not succeed, in the cases that some code acts on. The message is only for people."""

    DISK_FULL = "DiskFull"
    """The site had no disk space for its state. The task stays open, and this costs no attempt."""
    STATE_LOST = "StateLost"
    """The state that the order names is missing or damaged. Raising `stateGeneration` resets it."""
    POLICY = "SiteRefused"
    """The site's own policy forbids the task."""


class Verdict(StrEnum):
    """What the aggregator does with a report."""

    COUNTED = "counted"
    DUPLICATE = "duplicate"
    LATE = "late"


@dataclass(frozen=True)
class Order:
    """One attempt at a task. Equal orders ask for the same work, even from a restarted aggregator."""

    kind: Kind
    round: int
    attempt: int = 1
    input: Reference | None = None
    """The model or the question that the task starts from."""
    seed: int = 0
    learning_rate: float | None = None
    state_round: int = 0
    """The last committed round in which this site saved state, or 0."""
    site_count: int = 1
    """The site's `count`. It keeps work that was done for another number of replicas from being counted."""
    score_tuned: bool = False
    """Whether the site also scores the model that it has trained."""
    known_epsilon: float = 0.0
    """Under Record privacy, the site's epsilon at the last commit. It restores an account that was lost."""
    exchange: int = 0
    """Under secure aggregation, the number of the masked exchange in its round. Otherwise 0."""

    @property
    def step(self) -> Step:
        return Step(self.round, self.exchange)

    @property
    def asks_for_an_offer(self) -> bool:
        """Whether the site keeps the result, and reports an Offer instead."""
        return bool(self.exchange) and self.kind.can_be_masked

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
            case Kind.ANSWER:
                return f"answering question {self.round}"
            case Kind.SURVEY:
                return "listing its table's columns"
            case Kind.DESCRIBE:
                return "describing its table"
            case Kind.GROW:
                return f"growing tree {self.round}"
            case Kind.MASK:
                return f"masking its result of {self.step}"
            case Kind.SAVE:
                return "saving its own model"
            case Kind.KEEP:
                return "saving the run's models"
            case Kind.SUBMIT:
                return "submitting its best model"
            case Kind.CROSS if self.input:
                return f"evaluating the model of {self.input.owner}"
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
    """How an order ended. Its tensors travel beside it."""

    order: Order
    outcome: Outcome
    weight: float = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    saved_state: bool = False
    reason: Reason | None = None
    message: str = ""
    exception_type: str = ""
    """The name of the exception's class. An external site sends nothing else about an exception."""
    traceback: str = ""
    tuned: "Report | None" = None
    """How scoring the trained model ended."""
    lacks_method: bool = False
    """Whether the learner has no method for this kind of task, so that the site need not be asked again.

    The protocol's field for this is `is_lasting`.
    """
    not_finite: tuple[str, ...] = ()
    """The metrics that were left out as NaN or infinite."""
    notices: tuple[str, ...] = ()
    """What the user should know about the site's learner."""
    local_tensors: tuple[str, ...] = ()
    """With the initial model: the tensors of `initialModel` that stay on the site."""
    software: Software = Software()
    pooled: Mapping[str, Part] = field(default_factory=dict)
    """The site's parts of the pooled metrics. `metrics` has only the plain ones."""
    epsilon: float | None = None
    """Under Record privacy, all that the site has spent so far, this task included."""
    is_budget_spent: bool = False
    """With training under Record privacy: whether the site cannot afford another round."""
    offer: Offer | None = None

    @property
    def own_values(self) -> dict[str, float]:
        """The plain metrics, and the values that the pooled ones have on this site's rows alone."""
        values = dict(self.metrics)
        for name, part in self.pooled.items():
            values |= part.values_named(name)
        return values

    @property
    def has_tensors(self) -> bool:
        return self.outcome is Outcome.OK and self.order.kind.uploads and not self.order.asks_for_an_offer

    @property
    def is_disk_full(self) -> bool:
        return self.outcome is Outcome.ABORTED and self.reason is Reason.DISK_FULL


def task_seed(seed: int, round: int, site: str, kind: Kind) -> int:
    """Work out `task.seed`. Changing this formula would change every user's results."""
    digest = hashlib.sha256(f"{seed}/{round}/{site}/{kind}".encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1
