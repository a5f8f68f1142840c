"""Spells out a consortium's members in a Federation, and builds its offers. It makes no API calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedkeel.consortium import names
from fedkeel.consortium.offers import Offer, offer_of
from fedkeel.spec.consortium import Consortium
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.spec.schema import Federation
from fedkeel.text import some
from fedkeel.transport import addresses
from fedkeel_operator.controller.consortia import Blocked
from fedkeel_operator.controller.consortia.roster import Roster
from fedkeel_operator.controller.consortia.vault import refuse_exposure
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import INVALID_SPEC

WAITING_FOR_CONSORTIUM = "WaitingForConsortium"
NOT_A_MEMBER = "NotAMember"
_CERTIFICATES_BYTES = 2000
_MAX_OFFERS_BYTES = 4 * 2**20


@dataclass(frozen=True)
class ResolvedRun:
    """A run of a consortium, with the Federation as its aggregator gets it."""

    federation: Federation
    run: str
    pinned: list[str] | None
    """The members to keep to from now on, or None if the spec chooses them."""

    @cached_property
    def drafts(self) -> dict[str, Offer]:
        """The offer to each external site, in name order. It is not active, and has no certificates yet."""
        spec = self.federation.spec
        sites = sorted(entry.name for entry in spec.collaborators if entry.external)
        return {
            site: offer_of(
                spec,
                site,
                federation=self.federation.metadata.name,
                run=self.run,
                is_active=False,
                authority=b"",
                certificate=b"",
            )
            for site in sites
        }

    @cached_property
    def offers_bytes(self) -> int:
        """About how much the run adds to the directory."""
        return sum(len(draft.to_json().encode()) + _CERTIFICATES_BYTES for draft in self.drafts.values())


def resolve(
    federation: Federation, consortium: Consortium, roster: Roster, run: str, pinned: Sequence[str] | None
) -> ResolvedRun:
    """Give the Federation its external sites, their generations and its address, or raise Blocked."""
    name = consortium.metadata.name
    address = consortium.spec.external_address
    if not address:
        raise Blocked(
            WAITING_FOR_CONSORTIUM, f"Consortium {name} has no address yet; set its spec.externalAddress"
        )
    document = federation.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    spec = document["spec"]
    _refuse_exposure(spec, consortium, roster)
    entries = spec.get("collaborators", [])
    members = None
    if federation.spec.takes_all_members:
        members = list(pinned or roster.members)
        entries += [{"name": member, "external": True} for member in members]
    spec["collaborators"] = _seated(entries, name, roster)
    _, port = addresses.split(address)
    host = names.server_name(names.run_label(run), address)
    spec["aggregator"] = spec.get("aggregator", {}) | {"externalAddress": f"{host}:{port}"}
    try:
        resolved = ResolvedRun(parse_federation(document), run, members)
    except ManifestError as error:
        sites = [entry["name"] for entry in spec["collaborators"] if entry.get("external")]
        message = f"With the members {some(sites)} of Consortium {name}, the spec is invalid: {error}"
        raise Blocked(INVALID_SPEC, message) from None
    if resolved.offers_bytes > _MAX_OFFERS_BYTES:
        raise Blocked(
            INVALID_SPEC,
            f"The offers to all members take {resolved.offers_bytes:,} bytes, and the limit is "
            f"{_MAX_OFFERS_BYTES:,}; put paths in config, not data",
        )
    return resolved


def _seated(entries: list[Object], consortium: str, roster: Roster) -> list[Object]:
    """Return the entries without the members that have been removed, and with the others' generations."""
    seated = []
    for entry in entries:
        seat = roster.seats.get(entry["name"])
        if not entry.get("external"):
            seated.append(entry)
        elif seat is None:
            raise Blocked(
                NOT_A_MEMBER,
                f"Site {entry['name']} is not a member of Consortium {consortium}; "
                "add it there, or remove it from spec.collaborators",
            )
        elif seat.is_member:
            seated.append(entry | {"credentialGeneration": seat.generation})
    if not any(entry.get("external") for entry in seated):
        raise Blocked(
            NOT_A_MEMBER,
            f"No site of this run is a member of Consortium {consortium} now; add members there, "
            "or list others as external sites under spec.collaborators",
        )
    return seated


def _refuse_exposure(spec: Object, consortium: Consortium, roster: Roster) -> None:
    settings = {
        "spec.storage": spec.get("storage"),
        "spec.learner.podTemplate": spec["learner"].get("podTemplate"),
        "spec.aggregator.podTemplate": spec.get("aggregator", {}).get("podTemplate"),
    }
    for entry in spec.get("collaborators", ()):
        settings[f"spec.collaborators[{entry['name']}].podTemplate"] = entry.get("podTemplate")
    for path, value in settings.items():
        if value:
            refuse_exposure(consortium, roster, value, path)
