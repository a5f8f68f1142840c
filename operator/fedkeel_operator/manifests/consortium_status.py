"""The `status` of a Consortium and of an Invitation. Descriptions here are what `kubectl explain` shows."""

from pydantic import Field

from fedkeel.status.history import Record
from fedkeel_operator.manifests.status import UNSEEN, Condition, DecisionName

READY = "Ready"
SYNCED = "Synced"
MAX_LISTED_DECISIONS = 50
"""This keeps the status of the largest consortium well below what the API server stores."""
UNSEEN_CONSORTIUM = {key: UNSEEN[key] for key in ("message", "observedGeneration")}
"""The status that the API server gives a new Consortium."""


class ConsortiumCondition(Condition):
    """One entry of a Consortium's `status.conditions`."""

    type: str = Field(
        description="Ready (members can enrol and are offered runs), or Synced (the gateway knows the "
        "current members, and refuses every revoked key)."
    )


class MemberStatus(Record):
    """How one member of a consortium stands."""

    name: str = Field(description="The site's name.")
    generation: int = Field(description="It rises each time that the member is revoked or removed.")
    enrolled: bool = Field(description="Whether the roster has the site's key.")
    online: bool = Field(description="Whether the site was calling when the gateway last reported.")
    version: str | None = Field(None, description="The fedkeel release that the site last ran.")
    decisions: dict[str, DecisionName] = Field(
        {}, description=f"By Federation, its answers to the first {MAX_LISTED_DECISIONS} runs it is offered."
    )


class Counts(Record):
    """The totals that `kubectl get consortiums` shows."""

    members: int = Field(description="How many members there are.")
    enrolled: int = Field(description="How many of them have enrolled.")
    online: int = Field(description="How many of them are online.")
    runs: int = Field(description="How many unfinished Federations are offered.")


class ConsortiumStatus(Record):
    """All that the operator writes to a Consortium's `status`."""

    message: str = Field("", description="How the consortium stands, or what it is waiting for.")
    observed_generation: int = Field(0, description="The generation that this status describes.")
    conditions: list[ConsortiumCondition] = Field(
        [],
        description="Ready and Synced.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    counts: Counts | None = Field(None, description="Totals over the members.")
    members: list[MemberStatus] = Field([], description="The members, by name.")

    def member(self, name: str) -> MemberStatus | None:
        return next((member for member in self.members if member.name == name), None)

    def holds(self, kind: str) -> bool:
        """Say whether the condition of this type is true."""
        return any(c.type == kind and c.status == "True" for c in self.conditions)


class InvitationStatus(Record):
    """The operator's answer to an Invitation: either the public parts of the invite, or a refusal."""

    certificate: str | None = Field(None, description="The certificate for the invite's key.")
    authority: str | None = Field(None, description="The consortium's CA.")
    address: str | None = Field(None, description="The consortium's address.")
    consortium_key: str | None = Field(None, description="The public key that signs the operator's messages.")
    refusal: str | None = Field(None, description="Why there is no certificate.")
