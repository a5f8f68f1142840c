"""The `evaluation` section of a Federation: when models are scored, and how the best one is chosen."""

from typing import Annotated, Literal

from pydantic import Field

from fedkeel import limits
from fedkeel.spec.fields import Frozen, Section

Goal = Literal["Maximize", "Minimize"]


class BestRule(Section):
    """How the best model is chosen."""

    metric: str = Field(
        min_length=1, max_length=limits.MAX_METRIC_NAME_CHARS, description="A metric that evaluate returns."
    )
    goal: Goal | None = Field(
        None,
        description="Default: by the metric's name. For one that is not known, the run says what it assumed.",
    )


class Evaluation(Section):
    """When and how a training run scores its models."""

    best: Annotated[BestRule | None, Frozen()] = Field(
        None, description="How the best model is chosen. Default: by accuracy if reported, else by loss."
    )
    every_rounds: Annotated[int, Frozen()] = Field(
        1, ge=1, le=limits.MAX_ROUNDS, description="Models 0, N, 2N, ... and the last one are scored."
    )
    patience: Annotated[int | None, Frozen()] = Field(
        None, ge=1, le=limits.MAX_ROUNDS, description="Stop when this many scores in a row are not the best."
    )
    locally_tuned: Annotated[bool, Frozen()] = Field(
        False, description="Whether a site also scores the model that it has just trained."
    )
    cross_site: Annotated[bool, Frozen()] = Field(
        False, description="Whether at the end each site scores every site's best model, and the global ones."
    )
