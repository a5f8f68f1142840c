"""The part of the schema that asks for differential privacy, and what cannot go with it."""

from typing import TYPE_CHECKING, Literal

from pydantic import ConfigDict, Field

from fedkeel.spec.fields import Section, cel

if TYPE_CHECKING:
    from fedkeel.spec.schema import FederationSpec


class Privacy(Section):
    """Differential privacy that protects a whole site."""

    # The API server rounds a minimum down before it compares a whole number with it, and so would accept 0.
    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "self.clipNorm > 0.0 && self.noiseMultiplier > 0.0",
                "clipNorm and noiseMultiplier have to be above 0",
            )
        )
    )

    mode: Literal["Central", "Local"] = Field(
        description="Whether the aggregator adds noise to the sum, or each site to its own update."
    )
    clip_norm: float = Field(
        ge=1e-12, le=1e12, description="An update is scaled down to this L2 norm, over the whole model."
    )
    noise_multiplier: float = Field(
        ge=1e-3, le=1e6, description="The noise's standard deviation, as a multiple of clipNorm."
    )
    delta: float = Field(1e-5, gt=0, lt=1, description="The delta for which epsilon is given.")
    max_epsilon: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="The run ends before a round that would exceed this."
    )

    @property
    def deviation(self) -> float:
        return self.noise_multiplier * self.clip_norm


_ANY = "!has(self.privacy) || "
_CENTRAL = "!has(self.privacy) || self.privacy.mode != 'Central' || "
PRIVACY_RULES = [
    (
        _ANY + "self.aggregation.method == 'WeightedMean'",
        "privacy is accounted for WeightedMean alone; remove aggregation.method",
    ),
    (
        _ANY + "!has(self.aggregation.buffers) || self.aggregation.buffers == 'Frozen'",
        "privacy adds no noise to buffers, so they cannot be combined; remove aggregation.buffers",
    ),
    (
        _ANY + "self.learner.optimizerState != 'ContinueGlobal'",
        "privacy adds no noise to optimizer state, so it cannot be shared; use Reset or ContinueLocal",
    ),
    (_ANY + "!self.evaluation.crossSite", "crossSite sends models with no noise; remove crossSite"),
    (
        _CENTRAL + "(!has(self.participation.deadlineSeconds) && self.participation.closeAtFraction == 1.0)",
        "under Central privacy one site must not decide whether another counts; "
        "remove deadlineSeconds and closeAtFraction",
    ),
    (
        _CENTRAL + "self.participation.minResults == 1",
        "under Central privacy a round counts whoever was sampled, even nobody; remove minResults",
    ),
]


def check_privacy(spec: "FederationSpec") -> None:
    """The Python form of PRIVACY_RULES, in the same order."""
    if spec.privacy is None:
        return
    is_central = spec.privacy.mode == "Central"
    breaches = (
        spec.aggregation.method != "WeightedMean",
        spec.aggregation.buffers != "Frozen",
        spec.learner.optimizer_state == "ContinueGlobal",
        spec.evaluation.cross_site,
        is_central and spec.participation.may_close_early,
        is_central and spec.participation.min_results != 1,
    )
    for is_breached, (_, message) in zip(breaches, PRIVACY_RULES, strict=True):
        if is_breached:
            raise ValueError(message)
