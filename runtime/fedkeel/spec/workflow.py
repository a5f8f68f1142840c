"""The part of the schema that says what a run does, and which other settings then have no effect."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel.spec.fields import Entrypoint, Parameters, Section, cel
from fedkeel.spec.trees import Trees

_TYPE = Parameters(
    "type", {"entrypoint": ("Custom",), "trees": ("BoostedTrees",)}, required=("entrypoint", "trees")
)

ASK_QUESTIONS = ("Custom",)
"""The workflows whose questions go to the learners' own `answer`."""

WITH_ROUNDS = ("Train", "BoostedTrees")
"""The workflows that improve a model for `rounds` rounds."""

_OF_TRAINING = ("aggregation", "compression", "evaluation", "learner.optimizerState")
_OF_CONTRIBUTING = ("participation.sampleFraction", "participation.minResults", "participation.groups")
_OF_TENSORS = ("initialModel", "learner.localTensors")
_OF_STEPS = ("learner.learningRate", "learner.schedule")
UNUSED_SETTINGS = {
    "Evaluate": ("rounds", *_OF_TRAINING, *_OF_CONTRIBUTING),
    "Statistics": (
        "rounds",
        *_OF_TRAINING,
        *_OF_TENSORS,
        *_OF_STEPS,
        "participation.sampleFraction",
        "participation.groups",
    ),
    "BoostedTrees": (
        "aggregation",
        "compression",
        "evaluation.locallyTuned",
        "evaluation.crossSite",
        "learner.optimizerState",
        *_OF_TENSORS,
        *_OF_STEPS,
        *_OF_CONTRIBUTING,
        "participation.deadlineSeconds",
        "participation.closeAtFraction",
        "statistics.bins",
    ),
    "Custom": ("initialModel", *_OF_TRAINING, "learner.localTensors", "statistics"),
}
"""By workflow, the settings that it ignores.

They draw a warning, so that one manifest can train and evaluate.
"""


class WorkflowSpec(Section):
    """Which workflow a run follows."""

    model_config = ConfigDict(json_schema_extra=cel(*_TYPE.rules()))

    type: Literal["Train", "Evaluate", "Statistics", "BoostedTrees", "Custom"] = Field(
        "Train",
        description="Train a model, only score one, describe the sites' tables, grow trees from them, "
        "or run a workflow of your own.",
    )
    trees: Trees | None = Field(None, description="For BoostedTrees: the trees' settings.")
    entrypoint: Entrypoint | None = Field(
        None,
        description="For Custom: module:callable. It runs in the aggregator, and is called with a Round.",
    )

    @model_validator(mode="after")
    def _fit_the_type(self) -> Self:
        _TYPE.check(self)
        return self


def workflow_type(spec: str = "self") -> str:
    """A CEL expression for the type. A manifest may have no `workflow` at all."""
    return f"(has({spec}.workflow) ? {spec}.workflow.type : 'Train')"


SAME_WORKFLOW = (
    f"{workflow_type()} == {workflow_type('oldSelf')}"
    f" && ({workflow_type()} == 'Train' || self.workflow == oldSelf.workflow)"
)
"""The CEL rule that freezes the workflow. Spelling out the default is no change."""
