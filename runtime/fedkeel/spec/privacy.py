"""The part of the schema that asks for differential privacy, and what cannot go with it."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel.spec.fields import Section, cel

if TYPE_CHECKING:
    from fedkeel.spec.schema import FederationSpec

Disclosure = Literal["TrainingMetrics", "ExampleCount"]
"""What epsilon does not cover under Record privacy, and what therefore stays on a site by default."""

SHOWS_BATCHES = (
    "A site's epsilon shows how many batches its data makes, and so roughly its number of examples; "
    "to hide that, set privacy.sampleRate"
)
_ONLY_FOR_RECORDS = "sampleRate and disclose are for mode Record; remove them"


class Privacy(Section):
    """Differential privacy that protects a whole site, or each record at a site."""

    # The API server rounds a minimum down before it compares a whole number with it, and so would accept 0.
    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "self.clipNorm > 0.0 && self.noiseMultiplier > 0.0",
                "clipNorm and noiseMultiplier have to be above 0",
            ),
            ("self.mode == 'Record' || (!has(self.sampleRate) && !has(self.disclose))", _ONLY_FOR_RECORDS),
        )
    )

    mode: Literal["Central", "Local", "Record"] = Field(
        description="Central and Local protect a whole site, with noise on the sum or on each update. "
        "Record protects each record, by DP-SGD at the sites."
    )
    clip_norm: float = Field(
        ge=1e-12,
        le=1e12,
        description="An update, or under Record one record's gradient, is scaled down to this L2 norm.",
    )
    noise_multiplier: float = Field(
        ge=1e-3, le=1e6, description="The noise's standard deviation, as a multiple of clipNorm."
    )
    delta: float = Field(1e-5, gt=0, lt=1, description="The delta for which epsilon is given.")
    max_epsilon: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="The run, or under Record each site, stops before a round that would exceed this.",
    )
    sample_rate: float | None = Field(
        None,
        gt=0,
        le=1,
        description="For Record: the chance that a record is in a batch. Default: 1 over the number of "
        "batches at each site, which its epsilon then reveals.",
    )
    disclose: list[Disclosure] | None = Field(
        None,
        max_length=2,
        description="For Record: which of TrainingMetrics and ExampleCount leave the sites, with no noise. "
        "An external site has to allow them too. Default: neither.",
    )

    @model_validator(mode="after")
    def _fit_the_mode(self) -> Self:
        if self.mode != "Record" and (self.sample_rate is not None or self.disclose is not None):
            raise ValueError(_ONLY_FOR_RECORDS)
        return self

    def discloses(self, what: Disclosure) -> bool:
        return what in (self.disclose or ())

    @property
    def deviation(self) -> float:
        return self.noise_multiplier * self.clip_norm


_ANY = "!has(self.privacy) || "
_OF_SITES = "!has(self.privacy) || self.privacy.mode == 'Record' || "
_CENTRAL = "!has(self.privacy) || self.privacy.mode != 'Central' || "
PRIVACY_RULES = [
    (
        _OF_SITES + "self.aggregation.method == 'WeightedMean'",
        "privacy is accounted for WeightedMean alone; remove aggregation.method",
    ),
    (
        _ANY + "!has(self.aggregation.buffers) || self.aggregation.buffers == 'Frozen'",
        "privacy adds no noise to buffers, so they cannot be combined; remove aggregation.buffers",
    ),
    (
        _OF_SITES + "self.learner.optimizerState != 'ContinueGlobal'",
        "privacy adds no noise to optimizer state, so it cannot be shared; use Reset or ContinueLocal",
    ),
    (_OF_SITES + "!self.evaluation.crossSite", "crossSite sends models with no noise; remove crossSite"),
    (
        _CENTRAL + "(!has(self.participation.deadlineSeconds) && self.participation.closeAtFraction == 1.0)",
        "under Central privacy one site must not decide whether another counts; "
        "remove deadlineSeconds and closeAtFraction",
    ),
    (
        _CENTRAL + "self.participation.minResults == 1",
        "under Central privacy a round counts whoever was sampled, even nobody; remove minResults",
    ),
    (
        _ANY + "self.privacy.mode != 'Record' || !has(self.learner.command)",
        "Record privacy needs a TorchLearner, which takes the noisy steps; replace learner.command",
    ),
]


def check_privacy(spec: "FederationSpec") -> None:
    """The Python form of PRIVACY_RULES, in the same order."""
    if spec.privacy is None:
        return
    is_central = spec.privacy.mode == "Central"
    # Under Record privacy, whatever is computed from a site's noisy gradients is covered already.
    protects_sites = spec.privacy.mode != "Record"
    breaches = (
        protects_sites and spec.aggregation.method != "WeightedMean",
        spec.aggregation.buffers != "Frozen",
        protects_sites and spec.learner.optimizer_state == "ContinueGlobal",
        protects_sites and spec.evaluation.cross_site,
        is_central and spec.participation.may_close_early,
        is_central and spec.participation.min_results != 1,
        not protects_sites and spec.learner.command is not None,
    )
    for is_breached, (_, message) in zip(breaches, PRIVACY_RULES, strict=True):
        if is_breached:
            raise ValueError(message)
