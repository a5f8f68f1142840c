"""An offer describes one run to one member, and holds that member's certificate for the run."""

import hashlib
import json
from typing import Annotated, Any

from pydantic import Field, field_validator

from fedkeel import limits
from fedkeel.consortium.names import ID_PATTERN
from fedkeel.spec.fields import LABEL_PATTERN, MAX_NAME_CHARS, SUBDOMAIN_PATTERN
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.spec.workflow import UNUSED_SETTINGS
from fedkeel.status.history import Record

SiteName = Annotated[str, Field(pattern=LABEL_PATTERN, max_length=MAX_NAME_CHARS)]
FederationName = Annotated[str, Field(pattern=SUBDOMAIN_PATTERN, max_length=MAX_NAME_CHARS)]

_AT_THE_AGGREGATOR = (
    "aggregation",
    "evaluation",
    "initialModel",
    "learner.learningRate",
    "learner.schedule",
    "tracking",
    "workflow.entrypoint",
)
_COURSE = ("rounds", "runId", "participation")


class Terms(Record):
    """What a site is asked to agree to."""

    learner: SiteName
    """The name of a learner in the site's own site.yaml."""
    workflow: str
    tasks: list[str]
    others: list[SiteName]
    """The run's other sites. An entry with replicas is listed by the name of each."""
    seed: int
    config: dict[str, Any]
    has_own_config: bool = False
    """Whether some of the consortium's sites are given another config than this one."""
    settings: dict[str, Any]
    """SiteSettings without their defaults, and without `abandonRound`."""
    at_the_aggregator: dict[str, Any]
    """By their paths in the spec, the settings that a site cannot check."""


class Offer(Record):
    """One run, as it is offered to one member."""

    federation: FederationName
    run: str = Field(pattern=ID_PATTERN)
    terms: Terms
    course: dict[str, Any] = {}
    """By their paths in the spec, the settings that may change without a new approval."""
    abandon_round: int | None = None
    is_active: bool
    """Whether the run wants its sites now. One that is suspended or blocked can be approved in advance."""
    authority: str
    """The run's CA."""
    certificate: str
    """A renewal certificate for the member's lasting key, under the run's CA."""

    @property
    def digest(self) -> str:
        """Identifies all that a decision may depend on."""
        shown = self.model_dump(mode="json", include={"run", "terms", "course", "abandon_round"})
        return digest_of(shown)


class Offers(Record):
    """All the offers to one member, in the order in which every member should work on them."""

    member: SiteName
    offers: list[Offer] = Field(max_length=limits.MAX_OFFERS)

    @field_validator("offers")
    @classmethod
    def _offer_each_federation_once(cls, offers: list[Offer]) -> list[Offer]:
        if len({offer.federation for offer in offers}) < len(offers):
            raise ValueError("a Federation is offered twice")
        return offers


def offer_of(
    spec: FederationSpec,
    site: str,
    *,
    federation: str,
    run: str,
    is_active: bool,
    authority: bytes,
    certificate: bytes,
) -> Offer:
    """Return the offer to one external site of a spec in which the consortium's members are spelled out."""
    masking = spec.secure_aggregation
    return Offer(
        federation=federation,
        run=run,
        terms=_terms_of(spec, site),
        course=_settings_at(spec, _COURSE),
        abandon_round=masking.abandon_round if masking else None,
        is_active=is_active,
        authority=authority.decode(),
        certificate=certificate.decode(),
    )


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _terms_of(spec: FederationSpec, site: str) -> Terms:
    sites = members(spec)
    member = sites[site]
    lasting = spec.for_storing().model_copy(update={"tracking": spec.tracking})
    at_the_aggregator = _settings_at(lasting, _AT_THE_AGGREGATOR)
    if spec.central_privacy:
        at_the_aggregator |= _settings_at(spec, ("privacy",))
    settings = SiteSettings.of(lasting).model_dump(mode="json", by_alias=True, exclude_defaults=True)
    return Terms(
        learner=spec.learner.name or "",
        workflow=spec.workflow.type,
        tasks=sorted(member.entry.tasks),
        others=[name for name in sites if name != site],
        seed=spec.seed,
        config=member.config,
        has_own_config=any(
            other.entry.external and other.config != member.config for other in sites.values()
        ),
        settings=settings,
        at_the_aggregator=at_the_aggregator,
    )


def _settings_at(spec: FederationSpec, paths: tuple[str, ...]) -> dict[str, Any]:
    """Return the settings at these paths that the workflow uses.

    Defaults are left out, so that an upgrade with new fields keeps every approval.
    """
    given = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    unused = UNUSED_SETTINGS.get(spec.workflow.type, ())
    found = {}
    for path in paths:
        section, _, name = path.rpartition(".")
        holder = given.get(section, {}) if section else given
        if name in holder and path not in unused:
            found[path] = holder[name]
    return found
