"""The part of the schema that asks for secure aggregation, and what cannot go with it."""

from typing import TYPE_CHECKING, Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel import limits
from fedkeel.spec.fields import Section, cel, unchanged
from fedkeel.spec.parties import SITES_ARE_OPEN
from fedkeel.spec.workflow import workflow_type

if TYPE_CHECKING:
    from fedkeel.spec.schema import FederationSpec

FEWEST_MEMBERS = 3
"""Of two sites, each could subtract its own part from the sum."""
_POWERS_OF_TWO = [2**exponent for exponent in range(53)]
_NO_POWER_OF_TWO = "maxChange has to be a power of two, such as 1048576"


class SecureAggregation(Section):
    """`spec.secureAggregation` has the sites mask what they send, so that only its sum can be read."""

    model_config = ConfigDict(
        json_schema_extra=cel((f"self.maxChange in {_POWERS_OF_TWO}", _NO_POWER_OF_TWO))
    )

    min_sites: int | None = Field(
        None,
        ge=FEWEST_MEMBERS,
        le=limits.MAX_COHORT,
        description="No sum has fewer sites. Default: all that have the task Train.",
    )
    max_change: int = Field(
        2**20,
        ge=1,
        le=_POWERS_OF_TWO[-1],
        description="The most by which a site may change one value of the model in a round. "
        "It is a power of two.",
    )
    abandon_round: int | None = Field(
        None,
        ge=1,
        le=limits.MAX_ROUNDS,
        description="A round to give up, because a site of its sealed cohort is gone for good. "
        "That exposes the site's update if its upload had already left.",
    )

    @model_validator(mode="after")
    def _require_a_power_of_two(self) -> Self:
        if self.max_change not in _POWERS_OF_TWO:
            raise ValueError(_NO_POWER_OF_TWO)
        return self


SAME_SECURE_AGGREGATION = (
    "has(self.secureAggregation) == has(oldSelf.secureAggregation) && (!has(self.secureAggregation)"
    f" || ({unchanged('secureAggregation.minSites')} && {unchanged('secureAggregation.maxChange')}))"
)
"""The CEL rule that freezes the section, apart from `abandonRound`."""

_TRAINERS = "self.collaborators.map(c, 'Train' in c.tasks ? (has(c.replicas) ? c.replicas : 1) : 0).sum()"
_MIN_SITES = f"(has(self.secureAggregation.minSites) ? self.secureAggregation.minSites : {FEWEST_MEMBERS})"
_VARIES = "changes the sites from round to round, and the difference of two sums would give one away"
_RULES = [
    (
        f"{SITES_ARE_OPEN} || {_TRAINERS} >= {_MIN_SITES}",
        f"secureAggregation needs at least {FEWEST_MEMBERS} sites with the task Train, and at least "
        "minSites; add sites",
    ),
    (
        f"!has(self.collaborators) || {_TRAINERS} <= {limits.MAX_COHORT}",
        f"secureAggregation works for at most {limits.MAX_COHORT} sites with the task Train; use fewer",
    ),
    (
        "self.aggregation.method == 'WeightedMean'",
        "secureAggregation hides the single updates that this rule needs; remove aggregation.method",
    ),
    (
        "!self.evaluation.crossSite",
        "secureAggregation hides each site's own model, and crossSite hands it round; remove crossSite",
    ),
    (
        "self.compression.upload.codec == 'Lossless'",
        "secureAggregation adds uploads up, and compressed ones do not add; remove compression.upload",
    ),
    (
        "self.learner.optimizerState != 'ContinueGlobal'",
        "secureAggregation rounds too coarsely for an optimizer's state; use Reset or ContinueLocal",
    ),
    (
        "self.participation.sampleFraction == 1.0",
        f"under secureAggregation, remove sampleFraction: it {_VARIES}",
    ),
    (
        "self.participation.closeAtFraction == 1.0",
        f"under secureAggregation, remove closeAtFraction: it {_VARIES}",
    ),
    (
        "size(self.participation.groups) == 0",
        f"under secureAggregation, remove participation.groups: it {_VARIES}",
    ),
    (
        f"!has(self.secureAggregation.abandonRound) || {workflow_type()} == 'Train'",
        "only a round of training can be given up; remove abandonRound, and start a new run",
    ),
]
SECURE_AGGREGATION_RULES = [(f"!has(self.secureAggregation) || {rule}", why) for rule, why in _RULES]


def check_secure_aggregation(spec: "FederationSpec") -> None:
    """The Python form of SECURE_AGGREGATION_RULES, in the same order."""
    section = spec.secure_aggregation
    if section is None:
        return
    trainers = sum(entry.replicas or 1 for entry in spec.collaborators if "Train" in entry.tasks)
    breaches = (
        not spec.takes_all_members and trainers < (section.min_sites or FEWEST_MEMBERS),
        trainers > limits.MAX_COHORT,
        spec.aggregation.method != "WeightedMean",
        spec.evaluation.cross_site,
        spec.compression.upload.is_lossy,
        spec.learner.optimizer_state == "ContinueGlobal",
        spec.participation.sample_fraction < 1,
        spec.participation.close_at_fraction < 1,
        bool(spec.participation.groups),
        section.abandon_round is not None and spec.workflow.type != "Train",
    )
    for is_breached, (_, message) in zip(breaches, _RULES, strict=True):
        if is_breached:
            raise ValueError(message)
