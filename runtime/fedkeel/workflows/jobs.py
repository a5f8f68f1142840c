"""The jobs that a workflow can ask of the aggregator. `aggregator/jobs.py` carries them out."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from fedkeel.aggregation.reduction import Reduction
from fedkeel.protocol.cohorts import Step
from fedkeel.protocol.tasks import Order
from fedkeel.rounds.workflow import Job
from fedkeel.tensors.dtypes import Model

MODEL = "model"
"""The name of the artefact that holds a run's newest model. The aggregator loads it when it resumes."""
TASK_STATISTICS = "task statistics"
"""The name of the Tree whose entry `json` the aggregator sends to every site, for `task.statistics`."""


@dataclass(frozen=True)
class OfferModel(Job):
    """Read the values of model 0, and offer them for download. It returns their Reference."""

    url: str
    activity: ClassVar[str] = "reading spec.initialModel.url"


@dataclass(frozen=True)
class AdoptModel(Job):
    """Make model 0 from a site's upload. If values were offered, the upload gives only their layout."""

    site: str
    order: Order
    local_tensors: Collection[str]
    """The offered tensors that stay on the sites, and so are no part of model 0."""


@dataclass(frozen=True)
class UpdateModel(Job):
    """Make the next model from a round's updates.

    The job returns None. If the updates are unusable, it keeps the last model and returns the reason.
    """

    reduction: Reduction
    step: int
    """How many earlier rounds changed the model."""
    is_abandoned: bool = False
    """Whether the round has been given up, so that the model stays as it is."""


@dataclass(frozen=True)
class SealCohort(Job):
    """Store the proposal as this step's seal, unless it has one.

    The job returns the step's seal, or None if that is damaged.
    """

    step: Step
    proposal: str | None = None


@dataclass(frozen=True)
class ServeModel(Job):
    """Offer a model for download, without the optimizer's state. It returns the model's Reference."""

    owner: str
    round: int
    upload: Order | None = None
    """The order for which the site `owner` has uploaded the model. A global model has none."""


@dataclass(frozen=True)
class OfferQuestion(Job):
    """Offer a question for download without committing it. It returns the question's Reference."""

    question: Mapping[str, Any]
    round: int
    activity: ClassVar[str] = "the workflow is working"


@dataclass(frozen=True)
class Inputs:
    """What the function of a Compute job is given."""

    totals: Model
    trees: Mapping[str, Mapping[str, Any]]
    """The last commit's Tree artefacts, by name. The function must not change them."""
    code: Path | None
    """The folder of the user's code."""
    figures: Mapping[str, Model] = field(default_factory=dict)
    """By site, the part of its answer that is not added up."""


@dataclass(frozen=True)
class Compute(Job):
    """Call a function off the event loop, with the result of `reduction`.

    The job returns the function's result.
    """

    function: Callable[[Inputs], Any]
    reduction: Reduction | None = None
    activity: ClassVar[str] = "the workflow is working"
