"""The messages of the desk, which members call, and of the control port, which the operator calls.

Each travels as JSON. Public keys are DER in hexadecimal, and certificates and private keys are PEM.
"""

from enum import StrEnum

from pydantic import Field

from fedkeel import limits
from fedkeel.consortium.offers import FederationName, SiteName, digest_of
from fedkeel.consortium.signing import Signed
from fedkeel.status.history import Record

DESK_SERVICE = "fedkeel.consortium.v1.Desk"
CONTROL_SERVICE = "fedkeel.consortium.v1.Control"
MAX_MESSAGE_BYTES = 64 * 2**20
WAIT_SECONDS = 10
"""How long the gateway keeps a call waiting while it has no news."""
ONLINE_SECONDS = 30
"""A member is online if it has called within this time."""


class Card(Record):
    """A member's certificate for the desk, and the CA to trust there. The operator signs it."""

    consortium: str
    member: SiteName
    authority: str
    certificate: str


class Enrolment(Record):
    """A site's request to have its lasting key written into the roster. The invite's key signs it."""

    member: SiteName
    public_key: str = Field(max_length=256)


class Verdict(StrEnum):
    """Where an offer stands at a site."""

    PENDING = "Pending"
    """It waits for a person at the site."""
    APPROVED = "Approved"
    DECLINED = "Declined"
    """A person at the site has said no."""
    REFUSED = "Refused"
    """The site's site.yaml does not allow the run, so nobody there can approve it."""


class Decision(Record):
    """A site's answer to one offer."""

    offer: str = Field(max_length=64)
    """The offer's digest. A decision on an earlier offer of the same Federation counts as pending."""
    verdict: Verdict
    reason: str = Field("", max_length=limits.MAX_MESSAGE_CHARS)
    is_running: bool = False
    """Whether the site has a process for the run. It has none while its places are full."""


class Standing(Record):
    """What a site says of itself in every call."""

    version: str = Field(pattern=r"^[-+.!\w]{1,64}$")
    decisions: dict[FederationName, Decision] = Field({}, max_length=limits.MAX_OFFERS)


class Mail(Record):
    """What the desk holds for one member."""

    card: Signed
    offers: Signed

    @property
    def digest(self) -> str:
        return digest_of([self.card.text, self.offers.text])


class Call(Record):
    """A site's call for its mail. The desk answers at once unless the site has that mail already."""

    standing: Standing
    mail_digest: str = Field("", max_length=64)


class Answer(Record):
    """The desk's answer to a Call. It has no mail if nothing has changed."""

    mail: Mail | None = None


class Entry(Record):
    """What the desk knows of one member. One that has not enrolled has neither a key nor mail."""

    invite_keys: list[str] = []
    """The public keys of the invites that are good for this member now."""
    public_key: str | None = None
    mail: Mail | None = None


class DeskKeys(Record):
    """The credentials with which the desk serves the sites that trust one CA."""

    authority: str
    certificate: str
    key: str = Field(repr=False)


class Directory(Record):
    """Everything that the operator tells the gateway."""

    desks: list[DeskKeys]
    """There is one for the current CA, and one for each earlier CA that a site may still trust."""
    members: dict[SiteName, Entry]
    runs: list[str]
    """The IDs of the runs that are offered."""

    @property
    def digest(self) -> str:
        return digest_of(self.to_json())


class Presence(Record):
    """What the gateway has last heard from one member, since the gateway started."""

    is_online: bool
    standing: Standing


class Applicant(Record):
    """A site that is waiting at the desk for its enrolment."""

    invite_key: str
    enrolment: Signed


class Attendance(Record):
    """Everything that the gateway tells the operator."""

    directory_digest: str = ""
    """That of the directory which the gateway holds. It holds none after a restart."""
    members: dict[SiteName, Presence] = {}
    applicants: dict[SiteName, Applicant] = {}

    @property
    def digest(self) -> str:
        return digest_of(self.to_json())


class Watch(Record):
    """The operator's call for the attendance. The gateway answers at once unless the operator has it."""

    attendance_digest: str = ""
