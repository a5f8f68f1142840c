"""Stores a member's lasting key, and the mail that the operator has last sent it.

`fedkeel site enrol` alone writes the membership, and `fedkeel site serve` alone writes the mail. So a site
can enrol again while it is being served.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from pydantic import AwareDatetime, Field

from fedkeel.consortium import names
from fedkeel.consortium.messages import Card, Mail
from fedkeel.consortium.offers import Offer, Offers
from fedkeel.external.preflight import Route
from fedkeel.pki.credentials import Credentials, write_private
from fedkeel.pki.identity import Identity
from fedkeel.pki.keys import new_key, public_part
from fedkeel.status.history import Record
from fedkeel.transport.proxies import Proxy


class NotEnrolled(ValueError):
    """The state folder holds no usable membership. The message says what to do."""


class Membership(Record):
    """What a site keeps from its enrolment."""

    address: str
    consortium_key: str
    invite: str
    """The fingerprint of the invite that was used."""
    key: str = Field(repr=False)
    card: Card

    def opened(self, mail: Mail) -> tuple[Card, list[Offer]]:
        """Return what is in the mail. Raise ValueError unless the operator has signed it for this member."""
        card = mail.card.opened(Card, self.consortium_key)
        offers = mail.offers.opened(Offers, self.consortium_key)
        try:
            x509.load_pem_x509_certificate(card.authority.encode("ascii"))
            is_for_this_key = _identity(card).public_key == public_part(self.key.encode())
        except (KeyError, OverflowError):
            raise ValueError("the mail's certificate is not that of a member") from None
        if not is_for_this_key or offers.member != self.card.member:
            raise ValueError("the mail is for another member, or for another key")
        return card, offers.offers


class Contact(Record):
    """How `fedkeel site serve` last fared at the desk."""

    time: AwareDatetime
    problem: str = ""


@dataclass(frozen=True)
class Enrolled:
    """A member's current credentials and offers."""

    membership: Membership
    card: Card
    """The more recent of the enrolment's card and the mail's."""
    offers: list[Offer] = field(default_factory=list)
    mail_digest: str = ""

    @property
    def credentials(self) -> Credentials:
        card = self.card
        return Credentials(card.authority.encode(), card.certificate.encode(), self.membership.key.encode())

    @property
    def identity(self) -> Identity:
        return _identity(self.card)


class Keys:
    """The files of one state folder that say who the site is, and what it is offered."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "keys"
        self._membership = self._folder / "member.json"
        self._mail = state_dir / "mail.json"
        self._contact = state_dir / "contact.json"

    def membership(self) -> Membership | None:
        try:
            return Membership.model_validate_json(self._membership.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise NotEnrolled(
                f"{self._membership} is damaged; delete that file alone, and have the site revoked and "
                "invited again"
            ) from None

    def enrolled(self, site: str) -> Enrolled:
        membership = self.membership()
        if membership is None:
            raise NotEnrolled(f"{self._folder.parent} holds no keys; run `fedkeel site enrol INVITE` first")
        if membership.card.member != site:
            raise NotEnrolled(
                f"site.yaml names the site {site}, and {self._membership} is for {membership.card.member}; "
                "correct the name, or use another stateDir"
            )
        try:
            mail = Mail.model_validate_json(self._mail.read_bytes())
            card, offers = membership.opened(mail)
        except (FileNotFoundError, ValueError):
            # The desk sends the mail again, because the site names no digest.
            return Enrolled(membership, membership.card)
        newest = max(card, membership.card, key=lambda card: _identity(card).expires_at)
        return Enrolled(membership, newest, offers, mail.digest)

    def key_for(self, generation: int) -> bytes:
        """Return the key with which to enrol in this generation, and create it the first time.

        The key is saved before it is used, so that a crash in between does not waste the invite.
        """
        known = self.membership()
        if known and _identity(known.card).generation == generation:
            return known.key.encode()
        path = self._folder / f"key-{generation}.pem"
        if not path.exists():
            write_private(path, new_key())
        return path.read_bytes()

    def keep_membership(self, membership: Membership) -> None:
        write_private(self._membership, membership.to_json().encode())
        for path in self._folder.glob("key-*.pem"):
            path.unlink()

    def keep_mail(self, mail: Mail) -> None:
        write_private(self._mail, mail.to_json().encode())

    def note_contact(self, problem: str) -> None:
        write_private(self._contact, Contact(time=datetime.now(UTC), problem=problem).to_json().encode())

    def last_contact(self) -> Contact | None:
        try:
            return Contact.model_validate_json(self._contact.read_bytes())
        except (FileNotFoundError, ValueError):
            return None


def route_to_desk(address: str, authority: bytes, proxy_url: str | None) -> Route:
    server_name = names.server_name(names.desk_label(authority), address)
    return Route(address, Proxy.for_reaching(address, proxy_url), authority, server_name)


def _identity(card: Card) -> Identity:
    return Identity.of(card.certificate.encode())
