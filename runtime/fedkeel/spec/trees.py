"""The `workflow.trees` section of a Federation: what boosted trees predict, and how they grow."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from fedkeel import limits
from fedkeel.spec.fields import Parameters, Section, cel
from fedkeel.spec.statistics import ColumnName

Objective = Literal["Logistic", "SquaredError"]


def _require_integer_or_text(value: object) -> object:
    if type(value) not in (int, str):
        raise ValueError('expected a whole number or text; put quotes round values such as "yes" and "1.5"')
    return value


_Value = Annotated[
    int | ColumnName,
    BeforeValidator(_require_integer_or_text),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "maxLength": limits.MAX_COLUMN_NAME_CHARS}),
]
_OBJECTIVE = Parameters("objective", {"positive": ("Logistic",)})


class Trees(Section):
    """The settings of boosted trees. They mean what their namesakes in XGBoost do."""

    model_config = ConfigDict(json_schema_extra=cel(*_OBJECTIVE.rules()))

    target: ColumnName = Field(description="The column to predict.")
    objective: Objective = Field(
        "Logistic", description="Logistic is for two classes, and SquaredError for a quantity."
    )
    positive: list[_Value] | None = Field(
        None,
        min_length=1,
        max_length=limits.MAX_CATEGORIES,
        description="The target's values that count as class 1. Default: the target holds only 0 and 1.",
    )
    max_depth: int = Field(6, ge=1, le=limits.MAX_TREE_DEPTH, description="The most splits above a leaf.")
    learning_rate: float = Field(0.3, gt=0, le=1, description="Each tree's values are multiplied by this.")
    bins: int = Field(
        64, ge=2, le=limits.MAX_TREE_BINS, description="A column of numbers is cut into at most this many."
    )
    l2_penalty: float = Field(
        1, ge=0, le=limits.MAX_WEIGHT, description="It shrinks the leaves' values. XGBoost calls it lambda."
    )
    min_child_weight: float = Field(
        1, ge=0, le=limits.MAX_WEIGHT, description="The least sum of second derivatives in a leaf."
    )

    @model_validator(mode="after")
    def _fit_the_objective(self) -> Self:
        _OBJECTIVE.check(self)
        return self
