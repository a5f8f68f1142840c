"""What sites and the aggregator tell each other under secure aggregation. docs/security.md has the protocol.

Keys, digests and signatures are hexadecimal text. These values travel and are stored as JSON.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

from pydantic import TypeAdapter


class Step(NamedTuple):
    """Names one masked exchange of a run. Later exchanges compare as greater."""

    round: int
    number: int
    """The exchange's place in its round, from 1. Statistics and trees have several in a round."""

    def __str__(self) -> str:
        if self.number == 1 and self.round:
            return f"round {self.round}"
        return f"question {self.number} of round {self.round}"

    @property
    def stem(self) -> str:
        """The name of the step's files, without an ending."""
        return f"{self.round:08d}-{self.number:04d}"


SumType = Literal["integer", "float32", "float64"]


@dataclass(frozen=True)
class SumInfo:
    """One sum of an answer, without its values."""

    name: str
    shape: tuple[int, ...]
    type: SumType


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What a site says to the other members of a cohort about the result that it holds."""

    site: str
    task: str
    """The digest of everything that the aggregator has to give all members alike."""
    weight: float
    public_key: str
    """The X25519 key that the site has made for this one result."""
    previous: str = ""
    """The digest of the cohort of the site's last pledge."""
    pins: Mapping[str, str] = field(default_factory=dict)
    """By peer, the fingerprint of its signing key. This and the fields below are empty without pins."""
    min_peers: int = 0
    study: str = ""
    signer: str = ""
    """The site's public signing key, in DER."""
    signature: str = ""

    @property
    def requires_every_peer(self) -> bool:
        return self.min_peers == len(self.pins)


@dataclass(frozen=True)
class Offer:
    """What a site reports in place of an upload. It keeps the result until a cohort is sealed."""

    entry: Entry
    sums: tuple[SumInfo, ...] = ()
    """The result's sums, by name. An update has none."""
    members: tuple[str, ...] = ()
    """The only cohort that the site accepts, if an earlier pledge binds it to one."""


@dataclass(frozen=True)
class Cohort:
    """The sites whose masks cancel in one sum."""

    entries: tuple[Entry, ...]
    """The members' entries, in name order."""
    sums: tuple[SumInfo, ...] = ()
    """The sums that are added, each in the widest type that a member has. Updates have none."""

    @property
    def members(self) -> tuple[str, ...]:
        return tuple(entry.site for entry in self.entries)


def offer_to_json(offer: Offer) -> str:
    return _offer_adapter().dump_json(offer, exclude_defaults=True).decode()


def offer_from_json(text: str) -> Offer:
    """Raise ValueError if the text is no offer."""
    return _offer_adapter().validate_json(text)


def cohort_to_json(cohort: Cohort) -> str:
    return _cohort_adapter().dump_json(cohort, exclude_defaults=True).decode()


def cohort_from_json(text: str) -> Cohort:
    """Raise ValueError if the text is no cohort."""
    return _cohort_adapter().validate_json(text)


@cache
def _offer_adapter() -> TypeAdapter[Offer]:
    return TypeAdapter(Offer)


@cache
def _cohort_adapter() -> TypeAdapter[Cohort]:
    return TypeAdapter(Cohort)
