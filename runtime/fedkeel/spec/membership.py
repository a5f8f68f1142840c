"""What a Federation's spec has to have, and may not have, with and without `consortium`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedkeel.spec.schema import FederationSpec


def _every_entry(condition: str) -> str:
    return f"(!has(self.collaborators) || self.collaborators.all(c, {condition}))"


_IS_EXTERNAL = "(has(c.external) && c.external)"
_RULES = [
    (
        "has(self.consortium) || has(self.collaborators)",
        "collaborators is required; list the sites, or name a consortium",
    ),
    (
        "has(self.consortium) || !has(self.learner.name)",
        "learner.name is only for a Federation with consortium; remove it",
    ),
    (
        "!has(self.consortium) || has(self.learner.name)",
        "learner.name is required with consortium; name a learner of the members' site.yaml",
    ),
    (
        f"has(self.learner.entrypoint) || has(self.learner.command) || {_every_entry(_IS_EXTERNAL)}",
        "a site in the cluster needs learner.entrypoint or learner.command; give one, "
        "or add external: true if the site is a member of the consortium",
    ),
    (
        "!has(self.consortium) || !has(self.aggregator.service)",
        "members come in through the Consortium's Service; remove aggregator.service",
    ),
    (
        f"!has(self.consortium) || {_every_entry(f'!has(c.replicas) || !{_IS_EXTERNAL}')}",
        "with consortium, an external entry is one member; remove its replicas, and list each by name",
    ),
]
_OWN_ADDRESS = "members dial the Consortium's address; remove aggregator.externalAddress"
_OWN_GENERATION = "a member is revoked in the Consortium; remove credentialGeneration from collaborators"
MEMBERSHIP_RULES = [
    *_RULES,
    ("!has(self.consortium) || !has(self.aggregator.externalAddress)", _OWN_ADDRESS),
    (f"!has(self.consortium) || {_every_entry('!has(c.credentialGeneration)')}", _OWN_GENERATION),
]


def check_membership(spec: "FederationSpec") -> None:
    """The Python form of the rules that also hold for the spec that the operator gives an aggregator."""
    has_consortium = spec.consortium is not None
    entries = spec.collaborators
    breaches = (
        not has_consortium and not entries,
        not has_consortium and spec.learner.name is not None,
        has_consortium and spec.learner.name is None,
        not spec.learner.code_arguments and not all(entry.external for entry in entries),
        has_consortium and spec.aggregator.service is not None,
        has_consortium and any(entry.external and entry.replicas for entry in entries),
    )
    for is_breached, (_, message) in zip(breaches, _RULES, strict=True):
        if is_breached:
            raise ValueError(message)


def why_not_local(spec: "FederationSpec") -> str | None:
    """Say why a spec cannot be run without a cluster, if it cannot."""
    if not spec.consortium:
        return None
    return (
        f"spec.consortium: only the operator can offer a run to the members of {spec.consortium}, so use "
        "kubectl apply. To try the run on this machine, remove consortium and learner.name, "
        "and give learner.entrypoint and collaborators"
    )


def field_of_the_operator(spec: "FederationSpec") -> str | None:
    """Say what is wrong if a user has set a field that the operator fills in for a consortium's run."""
    if not spec.consortium:
        return None
    if spec.aggregator.external_address:
        return _OWN_ADDRESS
    if any(entry.credential_generation for entry in spec.collaborators):
        return _OWN_GENERATION
    return None
