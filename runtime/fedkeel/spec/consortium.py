"""The Consortium and Invitation resources. The fields' descriptions are what `kubectl explain` shows."""

from datetime import timedelta
from typing import Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field, model_validator

from fedkeel import limits
from fedkeel.spec.fields import (
    ADDRESS_PATTERN,
    HEX_PATTERN,
    LABEL_PATTERN,
    MAX_NAME_CHARS,
    ConsortiumName,
    FreeForm,
    Image,
    ObjectName,
    Section,
    cel,
)
from fedkeel.spec.parties import IPV6_RULE, Service, check_ipv6
from fedkeel.spec.schema import Metadata

CONSORTIUM = "Consortium"
CONSORTIUMS = "consortiums"
INVITATION = "Invitation"
INVITATIONS = "invitations"
MAX_INVITE_LIFETIME = timedelta(days=30)

_MAX_ADDRESS_CHARS = 230
"""This leaves room for the label that goes before the host in a TLS hello."""
_MAX_GENERATION = 2**30
"""This leaves room for a member's generation in the roster, which may be the higher one."""


class MemberSpec(Section):
    """An entry of a Consortium's `spec.members` names one site."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "self.credentialGeneration >= oldSelf.credentialGeneration",
                "credentialGeneration cannot go down, because a revocation is never undone; keep it",
            )
        )
    )

    name: str = Field(pattern=LABEL_PATTERN, max_length=MAX_NAME_CHARS, description="The site's name.")
    credential_generation: int = Field(
        1, ge=1, le=_MAX_GENERATION, description="Raising it revokes the site's invites and its key."
    )


class OwnAuthority(Section):
    """A Consortium's `spec.ca` names a CA of the user's own."""

    secret_name: ObjectName = Field(
        description="A Secret in this namespace with the CA's tls.crt and tls.key, as cert-manager writes it."
    )


class GatewaySpec(Section):
    """A Consortium's `spec.gateway` describes the pod that serves its address."""

    image: Image = Field("", description="The gateway's image. Default: the operator's own.")
    pod_template: FreeForm = Field(
        {}, description="Merged into the gateway's pod. The container is named gateway."
    )


class ConsortiumSpec(Section):
    """Who belongs to a consortium, and how they reach it."""

    model_config = ConfigDict(json_schema_extra=cel(IPV6_RULE))

    members: list[MemberSpec] = Field(
        max_length=limits.MAX_MEMBERS,
        description="The sites that can enrol. Removing one revokes it.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    external_address: str | None = Field(
        None,
        pattern=ADDRESS_PATTERN,
        max_length=_MAX_ADDRESS_CHARS,
        description="The HOST:PORT that members dial. It may be added once a load balancer has an address.",
    )
    service: Service = Field(Service(), description="The Service through which members come in.")
    ca: OwnAuthority | None = Field(None, description="A CA of your own. Default: the operator makes one.")
    gateway: GatewaySpec = Field(GatewaySpec(), description="The gateway's pod.")

    @model_validator(mode="after")
    def _check_ipv6_address(self) -> Self:
        check_ipv6(self.external_address)
        return self


class Consortium(Section):
    """Sites that enrol once, and are then offered every Federation that names this consortium."""

    api_version: Literal["fedkeel.io/v1alpha1"]
    kind: Literal["Consortium"]
    metadata: Metadata
    spec: ConsortiumSpec
    status: FreeForm = Field({}, exclude=True)


class InvitationSpec(Section):
    """The public part of one invite to a consortium. `kubectl fedkeel invite` creates it."""

    model_config = ConfigDict(
        json_schema_extra=cel(("self == oldSelf", "an Invitation cannot change; delete it, and invite again"))
    )

    consortium: ConsortiumName = Field(description="A Consortium in this namespace.")
    member: str = Field(pattern=LABEL_PATTERN, max_length=MAX_NAME_CHARS, description="The site to invite.")
    generation: int = Field(ge=1, description="The member's generation, from the Consortium's status.")
    public_key: str = Field(
        pattern=HEX_PATTERN, max_length=256, description="The invite's P-256 key, as DER in hexadecimal."
    )
    expires_at: AwareDatetime = Field(
        strict=False, description=f"When the invite expires: in at most {MAX_INVITE_LIFETIME.days} days."
    )
