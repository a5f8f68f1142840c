"""The parts of the schema that say how updates become the next model.

The API server fills in no defaults for a method's parameters. If it did, its rules could not tell that the
user had given a parameter to the wrong method.
"""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel import limits
from fedkeel.spec.fields import Entrypoint, Parameters, Section, cel

_DECAYS = ("Exponential", "InverseLinear", "InverseSqrt")
_ADAPTIVE = ("Adagrad", "Adam", "Yogi")
_SCHEDULE = Parameters(
    "decay", dict.fromkeys(("rate", "decayRounds", "staircase"), _DECAYS), required=("rate",)
)
_OPTIMIZER = Parameters(
    "name",
    {
        "momentum": ("SGD",),
        **dict.fromkeys(("beta1", "tau", "initialAccumulator"), _ADAPTIVE),
        **dict.fromkeys(("beta2", "biasCorrection"), ("Adam", "Yogi")),
    },
)
_METHOD = Parameters(
    "method",
    {
        "trimFraction": ("TrimmedMean",),
        "byzantine": ("Krum",),
        "selected": ("Krum",),
        "entrypoint": ("Custom",),
    },
    required=("trimFraction", "byzantine", "entrypoint"),
)
_RATE_TOO_HIGH = "an Exponential rate above 1 would grow without bound; use 1 or less"
_TRIM_TOO_HIGH = "a trimFraction of half or more would leave nothing; use less than 0.5"


class Schedule(Section):
    """A schedule says how a learning rate changes from round to round."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            *_SCHEDULE.rules(),
            ("self.decay != 'Exponential' || !has(self.rate) || self.rate <= 1.0", _RATE_TOO_HIGH),
        )
    )

    decay: Literal["Constant", "Exponential", "InverseLinear", "InverseSqrt"] = Field(
        "Constant",
        description="With u = rounds since warm-up / decayRounds: 1, rate^u, 1/(1+rate*u), or its root.",
    )
    rate: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="Required, unless decay is Constant."
    )
    decay_rounds: int | None = Field(
        None, ge=1, le=limits.MAX_ROUNDS, description="The unit of u. Default: 1."
    )
    staircase: bool | None = Field(None, description="Whether u is rounded down. Default: false.")
    warmup_rounds: int = Field(
        0, ge=0, le=limits.MAX_ROUNDS, description="Rounds over which the rate first rises evenly."
    )

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        _SCHEDULE.check(self)
        if self.decay == "Exponential" and (self.rate or 0) > 1:
            raise ValueError(_RATE_TOO_HIGH)
        return self


class Optimizer(Section):
    """`spec.aggregation.optimizer` says how the model moves towards the combined updates."""

    model_config = ConfigDict(json_schema_extra=cel(*_OPTIMIZER.rules()))

    name: Literal["SGD", "Adagrad", "Adam", "Yogi"] = Field(
        "SGD", description="SGD at a rate of 1 is FedAvg."
    )
    learning_rate: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="Default: 1 for SGD, else 0.01."
    )
    schedule: Schedule | None = Field(None, description="How learningRate changes from round to round.")
    momentum: float | None = Field(None, ge=0, lt=1, description="For SGD. Default: 0.")
    beta1: float | None = Field(
        None, ge=0, lt=1, description="Default: 0 for Adagrad, 0.9 for Adam and Yogi."
    )
    beta2: float | None = Field(None, ge=0, lt=1, description="For Adam and Yogi. Default: 0.99.")
    tau: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="Added to the root of v. Default: 0.001."
    )
    initial_accumulator: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="Where v starts. Default: 0."
    )
    bias_correction: bool | None = Field(None, description="For Adam and Yogi. Default: false.")

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        _OPTIMIZER.check(self)
        return self


class Aggregation(Section):
    """`spec.aggregation` chooses the rule that combines the updates, and the server optimizer."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            *_METHOD.rules(), ("!has(self.trimFraction) || self.trimFraction < 0.5", _TRIM_TOO_HIGH)
        )
    )

    method: Literal["WeightedMean", "Median", "TrimmedMean", "Krum", "GeometricMedian", "Custom"] = Field(
        "WeightedMean", description="How the sites' models are combined."
    )
    trim_fraction: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="For TrimmedMean: the share dropped at each end."
    )
    byzantine: int | None = Field(
        None, ge=0, le=limits.MAX_SITES, description="For Krum: how many sites may be hostile."
    )
    selected: int | None = Field(
        None, ge=1, le=limits.MAX_SITES, description="For Krum: how many updates are averaged. Default: 1."
    )
    entrypoint: Entrypoint | None = Field(
        None, description="For Custom: module:callable. It runs in the aggregator."
    )
    buffers: Literal["Combine", "Frozen"] = Field(
        "Combine",
        description="Whether buffers, such as BatchNorm's statistics, are combined or stay as in model 0. "
        "Default: Combine, and under privacy Frozen.",
        # The API server must not fill this in, because it cannot make a default depend on another field.
        json_schema_extra={"default": None},
    )
    optimizer: Optimizer = Field(Optimizer(), description="How the model moves towards the combination.")

    @property
    def updates_to_compare(self) -> int:
        """The fewest updates among which Krum can choose, or 0 for any other method."""
        return 0 if self.byzantine is None else 2 * self.byzantine + 3

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        _METHOD.check(self)
        if (self.trim_fraction or 0) >= 0.5:
            raise ValueError(_TRIM_TOO_HIGH)
        return self
