"""The part of the schema that describes the sites, the aggregator, and how external sites reach it."""

import ipaddress
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel import limits
from fedkeel.spec.fields import (
    ADDRESS_PATTERN,
    LABEL_PATTERN,
    MAX_NAME_CHARS,
    FreeForm,
    Frozen,
    Image,
    JobLabels,
    Section,
    cel,
)
from fedkeel.spec.participation import Tasks
from fedkeel.text import some

_MAX_REPLICATED_NAME_CHARS = MAX_NAME_CHARS - len(f"-{limits.MAX_SITES - 1}")
_NAME_TOO_LONG = f"a name with replicas has at most {_MAX_REPLICATED_NAME_CHARS} characters"
_ONLY_EXTERNAL = "credentialGeneration is only for a site with external: true; remove it"
_PODS_INSIDE = (
    "pods is only for a site in the cluster; remove it, and give an external site's command in its site.yaml"
)
PODS_NEED_A_COMMAND = (
    "pods needs learner.command, such as [torchrun, train.py]; an entrypoint runs in one process"
)
PODS_RULE = (
    "has(self.learner.command) || !has(self.collaborators) || self.collaborators.all(c, !has(c.pods))",
    PODS_NEED_A_COMMAND,
)
_NOT_IPV6 = "externalAddress has no IPv6 address in its brackets; write one such as [2001:db8::1]:7443"
IPV6_RULE = (
    "!has(self.externalAddress) || !self.externalAddress.startsWith('[')"
    " || isIP(self.externalAddress.substring(1, self.externalAddress.indexOf(']')))",
    _NOT_IPV6,
)
SITES_ARE_OPEN = (
    "!has(self.collaborators)"
    " || (has(self.consortium) && !self.collaborators.exists(c, has(c.external) && c.external))"
)
"""This CEL expression, in a rule on the spec, is true if the spec does not name all the sites.

Rules that count sites are then left to the operator.
"""


class Collaborator(Section):
    """An entry of `spec.collaborators` describes one site, or with `replicas` several alike."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            (f"!has(self.replicas) || size(self.name) <= {_MAX_REPLICATED_NAME_CHARS}", _NAME_TOO_LONG),
            ("!has(self.credentialGeneration) || (has(self.external) && self.external)", _ONLY_EXTERNAL),
            ("!has(self.pods) || !has(self.external) || !self.external", _PODS_INSIDE),
            (
                "!has(oldSelf.credentialGeneration) || !has(self.external) || !self.external"
                " || (has(self.credentialGeneration) ? self.credentialGeneration : 1)"
                " >= oldSelf.credentialGeneration",
                "credentialGeneration cannot go down, which would undo a revocation; keep it",
            ),
        )
    )

    name: str = Field(
        pattern=LABEL_PATTERN,
        max_length=MAX_NAME_CHARS,
        description="The site's name, and its certificate's.",
    )
    replicas: int | None = Field(
        None, ge=1, le=limits.MAX_SITES, description="Makes this many sites, named NAME-0, NAME-1, ..."
    )
    pods: int | None = Field(
        None,
        ge=1,
        le=limits.MAX_PODS,
        description="The site runs learner.command on this many pods, as one torch.distributed group. "
        "Default: 1.",
    )
    tasks: Tasks = Field(["Train", "Evaluate"], description="What the site may be asked to do.")
    config: Annotated[FreeForm, Frozen()] = Field({}, description="Overlaid, key by key, on learner.config.")
    pod_template: FreeForm = Field({}, description="Merged into this site's pod, after learner.podTemplate.")
    job_labels: JobLabels = Field(None, description="For this site's Job, after learner.jobLabels.")
    external: bool | None = Field(
        None, description="Whether the site runs elsewhere, and joins with an invite. Default: false."
    )
    credential_generation: int | None = Field(
        None, ge=1, le=2**31 - 1, description="Raising it revokes the site's invite and keys. Default: 1."
    )
    state_generation: int | None = Field(
        None,
        ge=1,
        le=2**31 - 1,
        description="Raising it resets the site's state, as after a loss. Default: 1.",
    )

    @property
    def generation(self) -> int:
        """The generation that the site's certificates have to name, or 0 if the site is not external."""
        if not self.external:
            return 0
        return self.credential_generation or 1

    @property
    def other_pods(self) -> int:
        """How many pods the site has besides its first."""
        return (self.pods or 1) - 1

    @model_validator(mode="after")
    def _check_credential_generation(self) -> Self:
        if self.credential_generation and not self.external:
            raise ValueError(_ONLY_EXTERNAL)
        return self

    @model_validator(mode="after")
    def _check_pods(self) -> Self:
        if self.pods and self.external:
            raise ValueError(_PODS_INSIDE)
        return self

    @model_validator(mode="after")
    def _check_name_length(self) -> Self:
        if self.replicas and len(self.name) > _MAX_REPLICATED_NAME_CHARS:
            raise ValueError(_NAME_TOO_LONG)
        return self

    def site_names(self) -> list[str]:
        return [f"{self.name}-{i}" for i in range(self.replicas)] if self.replicas else [self.name]


def sets_pods(entries: Iterable[Collaborator]) -> bool:
    """Say whether any entry has `pods`.

    All sites run the same command, so it then gets torch.distributed's variables even on a single pod.
    """
    return any(entry.pods for entry in entries)


def one_machine_warning(entries: Iterable[Collaborator]) -> str | None:
    """Say what `fedkeel run` does with the sites that have several pods, if there are any."""
    names = [entry.name for entry in entries if entry.other_pods]
    if not names:
        return None
    return (
        f"A local run has one machine, so it ignores `pods` and starts the command once for {some(names)}. "
        "With fewer ranks, the result differs from a cluster's."
    )


class Service(Section):
    """Describes the Service through which external sites reach an aggregator, or a consortium's gateway."""

    type: Literal["LoadBalancer", "NodePort", "ClusterIP"] = Field(
        "LoadBalancer", description="ClusterIP is for a gateway of your own that passes TLS through."
    )
    annotations: dict[str, str] = Field({}, description="For the Service, such as a cloud's settings.")


class AggregatorSpec(Section):
    """`spec.aggregator` describes the aggregator's pod, its address and the certificates that it issues."""

    model_config = ConfigDict(json_schema_extra=cel(IPV6_RULE))

    image: Image = Field(
        "",
        description="The aggregator's image. Default: the operator's own; "
        "with a Custom rule or workflow, the learner's.",
    )
    pod_template: FreeForm = Field(
        {}, description="Merged into the aggregator's pod. The container is named aggregator."
    )
    job_labels: JobLabels = Field(None, description="For the aggregator's Job.")
    service: Service | None = Field(
        None, description="A second Service, through which external sites come in. It has no metrics port."
    )
    external_address: str | None = Field(
        None, pattern=ADDRESS_PATTERN, max_length=259, description="The HOST:PORT that external sites dial."
    )
    certificate_seconds: int | None = Field(
        None,
        ge=4,
        le=7 * 86_400,
        description="Has the aggregator issue certificates of this life. With external sites: a day.",
    )

    @model_validator(mode="after")
    def _check_ipv6_address(self) -> Self:
        check_ipv6(self.external_address)
        return self


def check_ipv6(address: str | None) -> None:
    """The Python form of IPV6_RULE."""
    if address and address.startswith("[") and not _is_ipv6(address[1 : address.index("]")]):
        raise ValueError(_NOT_IPV6)


def _is_ipv6(host: str) -> bool:
    """Return whether this is an IPv6 address. As for the API server, an IPv4-mapped one does not count."""
    try:
        return ipaddress.IPv6Address(host).ipv4_mapped is None
    except ValueError:
        return False
