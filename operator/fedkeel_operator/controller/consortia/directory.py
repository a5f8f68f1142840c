"""Builds the directory that the operator sends to a gateway. It makes no API calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from fedkeel.consortium.messages import Card, Directory, Entry, Mail
from fedkeel.consortium.offers import Offer, Offers
from fedkeel.consortium.signing import Signed
from fedkeel.pki.authority import REISSUE_AFTER, Authority
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.status.history import Record
from fedkeel_operator.controller.consortia.roster import CERTIFICATE_LIFETIME, Roster
from fedkeel_operator.controller.consortia.runs import OfferedRun

_RUN_CERTIFICATE_LIFETIME = timedelta(days=30)


@dataclass(frozen=True)
class _Holder:
    """An enrolled member, as its certificates name it."""

    member: str
    generation: int
    public_key: str


class DirectoryWriter:
    """Builds one consortium's directories.

    A signature differs each time that it is made. So the writer remembers what it has signed, and the
    directory changes only when its content does, or once a day for new certificates.
    """

    def __init__(self, consortium: str) -> None:
        self._consortium = consortium
        self._certificates: dict[tuple[bytes, _Holder], tuple[datetime, str]] = {}
        """By CA and holder, each certificate with the time of its issue."""
        self._signed: dict[tuple[str, str, type[Record]], Signed] = {}
        """By signing key, member and kind, the record that was signed last."""

    def write(
        self,
        roster: Roster,
        authority: Authority,
        runs: Sequence[OfferedRun],
        invite_keys: Mapping[str, list[str]],
        now: datetime,
    ) -> Directory:
        self._certificates = {
            key: (issued_at, certificate)
            for key, (issued_at, certificate) in self._certificates.items()
            if issued_at <= now < issued_at + REISSUE_AFTER
        }
        entries = {}
        for member, seat in roster.members.items():
            mail = None
            if seat.public_key:
                holder = _Holder(member, seat.generation, seat.public_key)
                mail = self._mail(holder, roster, authority, runs, now)
            keys = invite_keys.get(member, [])
            entries[member] = Entry(invite_keys=keys, public_key=seat.public_key, mail=mail)
        return Directory(desks=roster.desks, members=entries, runs=[run.resolved.run for run in runs])

    def _mail(
        self, holder: _Holder, roster: Roster, authority: Authority, runs: Sequence[OfferedRun], now: datetime
    ) -> Mail:
        member = holder.member
        card = Card(
            consortium=self._consortium,
            member=member,
            authority=authority.certificate.decode(),
            certificate=self._certificate(authority, holder, CERTIFICATE_LIFETIME, now),
        )
        offers = [self._offer(run, holder, now) for run in runs if member in run.resolved.drafts]
        return Mail(
            card=self._sign(card, member, roster.signing_key),
            offers=self._sign(Offers(member=member, offers=offers), member, roster.signing_key),
        )

    def _offer(self, run: OfferedRun, holder: _Holder, now: datetime) -> Offer:
        rest = {
            "is_active": run.is_active,
            "authority": run.authority.certificate.decode(),
            "certificate": self._certificate(run.authority, holder, _RUN_CERTIFICATE_LIFETIME, now),
        }
        return run.resolved.drafts[holder.member].model_copy(update=rest)

    def _certificate(self, authority: Authority, holder: _Holder, lifetime: timedelta, now: datetime) -> str:
        key = (authority.certificate, holder)
        if key not in self._certificates:
            public_key = bytes.fromhex(holder.public_key)
            identity = Identity(holder.member, Purpose.RENEWAL, holder.generation, now + lifetime, public_key)
            self._certificates[key] = (now, authority.certify(identity, now).decode())
        _, certificate = self._certificates[key]
        return certificate

    def _sign(self, record: Record, member: str, signing_key: str) -> Signed:
        key = (signing_key, member, type(record))
        if key not in self._signed or self._signed[key].text != record.to_json():
            self._signed[key] = Signed.of(record, signing_key.encode())
        return self._signed[key]
