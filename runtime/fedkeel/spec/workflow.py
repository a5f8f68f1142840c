"""The part of the schema that says what a run does, and which other settings then have no effect."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel.spec.fields import Entrypoint, Parameters, Section, cel

_TYPE = Parameters("type", {"entrypoint": ("Custom",)}, required=("entrypoint",))

ASK_QUESTIONS = ("Custom",)
"""The workflows whose sites answer questions with sums."""

_OF_TRAINING = ("aggregation", "compression", "evaluation", "learner.optimizerState")
_OF_CONTRIBUTING = ("participation.sampleFraction", "participation.minResults", "participation.groups")
UNUSED_SETTINGS = {
    "Evaluate": ("rounds", *_OF_TRAINING, *_OF_CONTRIBUTING),
    "Custom": ("initialModel", *_OF_TRAINING, "learner.localTensors"),
}
"""By workflow, the settings that it ignores.

They draw a warning, so that one manifest can train and evaluate.
"""


class WorkflowSpec(Section):
    """Which workflow a run follows."""

    model_config = ConfigDict(json_schema_extra=cel(*_TYPE.rules()))

    type: Literal["Train", "Evaluate", "Custom"] = Field(
        "Train", description="Train a model, only score one, or run a workflow of your own."
    )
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
