"""The `learner` section of a Federation: the code that runs at every site, and its pods."""

import json
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel import limits
from fedkeel.spec.aggregation import Schedule
from fedkeel.spec.fields import (
    LABEL_PATTERN,
    MAX_NAME_CHARS,
    CommandWords,
    Entrypoint,
    FreeForm,
    Frozen,
    Image,
    JobLabels,
    ObjectName,
    Section,
    cel,
    unchanged,
)
from fedkeel.spec.storage import StateStorage

OptimizerState = Literal["Reset", "ContinueLocal", "ContinueGlobal"]
_Pattern = Annotated[str, Field(min_length=1, max_length=limits.MAX_TENSOR_NAME_BYTES)]

_NO_RATE = "a schedule needs a learningRate to start from"
ONE_KIND_OF_CODE = "give either entrypoint, such as learner:build, or command, such as [python, train.py]"
_ONCE_SET = Frozen(shapes_result=False, rule=f"!has(oldSelf.stateStorage) || ({unchanged('stateStorage')})")


class Code(Section):
    """Where the learner's source files are, on a cluster."""

    config_map: ObjectName = Field(description="A ConfigMap in this namespace whose keys are file names.")


class LearnerSpec(Section):
    """The code that runs at every site, and its pods."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "has(self.entrypoint) ? !has(self.command) : has(self.command) || has(self.name)",
                ONE_KIND_OF_CODE,
            ),
            ("!has(self.schedule) || has(self.learningRate)", _NO_RATE),
        )
    )

    name: Annotated[str | None, Frozen()] = Field(
        None,
        pattern=LABEL_PATTERN,
        max_length=MAX_NAME_CHARS,
        description="Which of the learners in their site.yaml the members run. "
        "Required with consortium, and only for that.",
    )
    entrypoint: Annotated[Entrypoint | None, Frozen()] = Field(
        None, description="module:callable. It is called with a Site and returns a Learner."
    )
    command: Annotated[CommandWords | None, Frozen()] = Field(
        None,
        description="Instead of entrypoint: a program and its arguments, such as [python, train.py]. "
        "Each site starts it, and it calls fedkeel.connect.",
    )
    image: Image = Field("", description="The collaborators' image. Default: the chart's torch image.")
    code: Annotated[Code | None, Frozen(shapes_result=False)] = Field(
        None, description="Files to put on the import path. Locally, the manifest's folder is used instead."
    )
    config: Annotated[FreeForm, Frozen()] = Field(
        {}, description="Free-form settings that every site receives as site.config."
    )
    learning_rate: Annotated[float | None, Frozen()] = Field(
        None, ge=0, allow_inf_nan=False, description="Reaches the learner as task.learning_rate."
    )
    schedule: Annotated[Schedule | None, Frozen()] = Field(
        None, description="How learningRate changes from round to round."
    )
    optimizer_state: Annotated[OptimizerState, Frozen()] = Field(
        "Reset",
        description="Whether a site's optimizer starts afresh, from its own state, or from all sites'.",
    )
    local_tensors: Annotated[list[_Pattern], Frozen()] = Field(
        [],
        max_length=limits.MAX_PATTERNS,
        description="Patterns, such as *.norm.*, for the names of tensors that never leave their site.",
    )
    max_attempts: Annotated[int, Frozen()] = Field(
        3, ge=1, le=100, description="How often a site tries a task before it is excused from it."
    )
    state_storage: Annotated[StateStorage | None, _ONCE_SET] = Field(
        None,
        description="A claim per site, so that its state outlives its pod. Automatic if the spec needs it. "
        "It may be added during a run, and is frozen from then on.",
    )
    pod_template: FreeForm = Field(
        {}, description="Merged into every collaborator's pod. The container is named collaborator."
    )
    job_labels: JobLabels = Field(
        None, description="For every collaborator's Job, such as the name of a Kueue queue."
    )

    @model_validator(mode="after")
    def _have_one_kind_of_code(self) -> Self:
        if self.entrypoint and self.command:
            raise ValueError(ONE_KIND_OF_CODE)
        if not (self.entrypoint or self.command or self.name):
            raise ValueError(ONE_KIND_OF_CODE)
        return self

    @property
    def code_arguments(self) -> list[str]:
        """The arguments by which `fedkeel collaborator` is told what to run.

        There are none if only a consortium's members have the code.
        """
        if self.entrypoint:
            return ["--entrypoint", self.entrypoint]
        if self.command:
            return ["--command", json.dumps(self.command)]
        return []

    @model_validator(mode="after")
    def _give_the_schedule_a_rate(self) -> Self:
        if self.schedule and self.learning_rate is None:
            raise ValueError(_NO_RATE)
        return self
