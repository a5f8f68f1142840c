"""The roster is a consortium's lasting state: its members' keys and generations, and the operator's keys.

This module makes no API calls. `vault` keeps the roster in a Secret.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Self

from cryptography import x509
from pydantic import Field, model_validator

from fedkeel.consortium import names
from fedkeel.consortium.messages import DeskKeys
from fedkeel.pki.authority import REISSUE_AFTER, Authority, hosts_in
from fedkeel.pki.keys import load_public, new_key, public_der, public_part
from fedkeel.spec.consortium import MemberSpec
from fedkeel.status.history import Record

CERTIFICATE_LIFETIME = timedelta(days=365)
"""For the desk and for the members. It is how long a site may stay away without needing a new invite."""


class Seat(Record):
    """What the roster has on one site. A removed site keeps its seat, so its generation never repeats."""

    generation: int = Field(ge=1)
    credential_generation: int
    """The value that the Consortium's spec last had."""
    is_member: bool = True
    public_key: str | None = None
    """The site's lasting key, once it has enrolled."""

    def following(self, entry: MemberSpec | None) -> "Seat":
        """Return the seat for this entry of the Consortium's spec. None means that the site is not listed."""
        if entry is None:
            if not self.is_member:
                return self
            return Seat(generation=self.generation + 1, credential_generation=0, is_member=False)
        asked = entry.credential_generation
        if not self.is_member:
            return Seat(generation=max(self.generation, asked), credential_generation=asked)
        if asked > self.credential_generation:
            return Seat(generation=max(self.generation + 1, asked), credential_generation=asked)
        # The value can be lower in a Consortium that was made anew. Its next rise has to revoke all the same.
        return self.model_copy(update={"credential_generation": asked})


class Roster(Record):
    """All that has to outlive a Consortium for its members to stay enrolled, apart from the CA."""

    seats: dict[str, Seat]
    signing_key: str = Field(repr=False)
    control_certificate: str
    control_key: str = Field(repr=False)
    desks: list[DeskKeys]
    """The last desk certificate under each CA. An earlier CA's key is gone, so none can be made again."""

    @classmethod
    def create(cls, now: datetime) -> Self:
        control = Authority.create(now)
        return cls(
            seats={},
            signing_key=new_key().decode(),
            control_certificate=control.certificate.decode(),
            control_key=control.key.decode(),
            desks=[],
        )

    @property
    def control(self) -> Authority:
        """The CA of the gateway's control port."""
        return Authority(self.control_certificate.encode(), self.control_key.encode())

    @property
    def consortium_key(self) -> str:
        """The public part of the signing key, as an invite has it."""
        return public_part(self.signing_key.encode()).hex()

    @property
    def members(self) -> dict[str, Seat]:
        """The seats of the sites that are members now, in name order."""
        return {name: seat for name, seat in sorted(self.seats.items()) if seat.is_member}

    def following(self, entries: Sequence[MemberSpec]) -> Self:
        """Return the roster for these entries of the Consortium's spec. Doing it twice changes nothing."""
        listed = {entry.name: entry for entry in entries}
        seats = {name: seat.following(listed.get(name)) for name, seat in self.seats.items()}
        for name in listed.keys() - seats.keys():
            asked = listed[name].credential_generation
            seats[name] = Seat(generation=asked, credential_generation=asked)
        return self.model_copy(update={"seats": seats})

    def no_older_than(self, generations: Mapping[str, int]) -> Self:
        """Return the roster without the keys of earlier generations. One from a backup may have those."""
        seats = dict(self.seats)
        for name, generation in generations.items():
            seat = seats.get(name, Seat(generation=1, credential_generation=1))
            if seat.generation < generation:
                seats[name] = Seat(generation=generation, credential_generation=seat.credential_generation)
        return self.model_copy(update={"seats": seats})

    def with_key(self, member: str, public_key: str) -> Self:
        seat = self.seats[member].model_copy(update={"public_key": public_key})
        return self.model_copy(update={"seats": self.seats | {member: seat}})

    def with_desk(self, authority: Authority, address: str | None, now: datetime) -> Self:
        """Return the roster with a current desk certificate under this CA, and with none that has expired."""
        desks = {desk.authority: desk for desk in self.desks if not _has_expired(desk, now)}
        if address:
            name = names.server_name(names.desk_label(authority.certificate), address)
            trusted = authority.certificate.decode()
            if trusted not in desks or not _is_current(desks[trusted], name, now):
                keys = authority.issue_server([name], now, CERTIFICATE_LIFETIME)
                desks[trusted] = DeskKeys(
                    authority=trusted, certificate=keys.certificate.decode(), key=keys.key.decode()
                )
        return self.model_copy(update={"desks": list(desks.values())})

    @model_validator(mode="after")
    def _have_usable_keys(self) -> Self:
        public_part(self.signing_key.encode())
        _require_a_pair(self.control_certificate, self.control_key)
        for desk in self.desks:
            _load(desk.authority)
            _require_a_pair(desk.certificate, desk.key)
        for seat in self.seats.values():
            if seat.public_key is not None:
                load_public(bytes.fromhex(seat.public_key))
        return self


def _load(certificate: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(certificate.encode())


def _require_a_pair(certificate: str, key: str) -> None:
    if public_der(_load(certificate).public_key()) != public_part(key.encode()):
        raise ValueError("a key does not belong to its certificate")


def _has_expired(desk: DeskKeys, now: datetime) -> bool:
    return any(_load(pem).not_valid_after_utc < now for pem in (desk.authority, desk.certificate))


def _is_current(desk: DeskKeys, name: str, now: datetime) -> bool:
    found = _load(desk.certificate)
    reissue_at = found.not_valid_after_utc - CERTIFICATE_LIFETIME + REISSUE_AFTER
    is_fresh = found.not_valid_before_utc <= now < reissue_at
    return is_fresh and hosts_in(desk.certificate.encode()) == [name]
