"""The desk passes the operator's mail to the members, and their decisions to the operator.

It keeps nothing on disk. After a restart the operator sends the directory again, and the members call again.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from datetime import UTC, datetime

from fedkeel.consortium.messages import (
    ONLINE_SECONDS,
    WAIT_SECONDS,
    Answer,
    Applicant,
    Attendance,
    Call,
    Directory,
    Enrolment,
    Entry,
    Presence,
    Standing,
)
from fedkeel.consortium.signing import Signed
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.pki.keys import load_public
from fedkeel.transport.channels import CallFailed, Rejected

log = logging.getLogger(__name__)

_ASK_AGAIN = "ask the coordinator for a new invite"


class Desk:
    """Holds the directory, and what each member has last said."""

    def __init__(self) -> None:
        self._members: dict[str, Entry] = {}
        self._directory_digest = ""
        self._standings: dict[str, Standing] = {}
        self._goes_offline: dict[str, asyncio.TimerHandle] = {}
        """Has a timer for each member that is online."""
        self._applicants: dict[str, Applicant] = {}
        self._changed = asyncio.Event()

    @property
    def has_directory(self) -> bool:
        return bool(self._directory_digest)

    def take(self, directory: Directory) -> None:
        """Replace the directory, and forget what was heard from any key that it no longer has."""
        for member, entry in self._members.items():
            now = directory.members.get(member, Entry())
            if now.public_key != entry.public_key:
                self._standings.pop(member, None)
                self._applicants.pop(member, None)
            if member in self._applicants and self._applicants[member].invite_key not in now.invite_keys:
                del self._applicants[member]
        self._members = directory.members
        self._directory_digest = directory.digest
        self._announce_change()

    def attendance(self) -> Attendance:
        members = {
            member: Presence(is_online=member in self._goes_offline, standing=standing)
            for member, standing in sorted(self._standings.items())
        }
        return Attendance(
            directory_digest=self._directory_digest, members=members, applicants=dict(self._applicants)
        )

    async def wait_until(self, holds: Callable[[], bool]) -> None:
        """Wait for a condition on the desk, for at most WAIT_SECONDS."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                while not holds():
                    await self._changed.wait()

    async def enrol(self, request: Signed, certificate: bytes) -> Signed:
        """Return the caller's Card, once the operator has written its key into the roster."""
        invite = _identity(certificate)
        member = invite.site
        invite_key = invite.public_key.hex()
        entry = self._entry_of_invite(invite)
        try:
            enrolment = request.opened(Enrolment, invite_key)
            load_public(bytes.fromhex(enrolment.public_key))
        except ValueError as error:
            raise Rejected(f"{member}: {error}") from None
        if enrolment.member != member:
            raise Rejected(f"the invite is for {member}, and not for {enrolment.member}")
        if entry.public_key is None:
            self._applicants.setdefault(member, Applicant(invite_key=invite_key, enrolment=request))
            self._announce_change()
            await self.wait_until(lambda: member not in self._applicants)
            entry = self._entry_of_invite(invite)
        if entry.mail is None:
            raise CallFailed("the coordinator's operator has not recorded the enrolment yet")
        if entry.public_key != enrolment.public_key:
            raise Rejected(
                f"{member} has enrolled already, with another key; if that was not you, have the member "
                "revoked at once. A new invite for a new key also needs that"
            )
        log.info("%s has enrolled", member, extra={"site": member})
        return entry.mail.card

    async def fetch(self, call: Call, certificate: bytes) -> Answer:
        """Note what a member says, and return its mail once there is any that it does not have."""
        caller = _identity(certificate)

        def news() -> Answer:
            entry = self._members.get(caller.site, Entry())
            if entry.mail is None or entry.public_key != caller.public_key.hex():
                raise Rejected(f"{caller.site} has been revoked or removed; {_ASK_AGAIN}")
            if entry.mail.digest == call.mail_digest:
                return Answer()
            return Answer(mail=entry.mail)

        # This refuses a caller that is no member, before its call is noted.
        news()
        self._note_call(caller.site, call.standing)
        await self.wait_until(lambda: news().mail is not None)
        return news()

    def _entry_of_invite(self, invite: Identity) -> Entry:
        member = invite.site
        if invite.purpose is not Purpose.INVITE:
            raise Rejected("only an invite can be used to enrol")
        if invite.expires_at < datetime.now(UTC):
            raise Rejected(f"the invite of {member} expired at {invite.expires_at:%F %T} UTC; {_ASK_AGAIN}")
        entry = self._members.get(member, Entry())
        if invite.public_key.hex() not in entry.invite_keys:
            raise Rejected(f"the invite of {member} has been revoked; {_ASK_AGAIN}")
        return entry

    def _note_call(self, member: str, standing: Standing) -> None:
        timer = self._goes_offline.get(member)
        if timer:
            timer.cancel()
        else:
            log.info("%s is online, with fedkeel %s", member, standing.version, extra={"site": member})
        self._goes_offline[member] = asyncio.get_running_loop().call_later(
            ONLINE_SECONDS, self._note_silence, member
        )
        if timer is None or standing != self._standings.get(member):
            self._standings[member] = standing
            self._announce_change()

    def _note_silence(self, member: str) -> None:
        log.info("%s is offline", member, extra={"site": member})
        del self._goes_offline[member]
        self._announce_change()

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _identity(certificate: bytes) -> Identity:
    """Read a caller's certificate. A CA of the user's own may have issued it for some other service."""
    try:
        return Identity.of(certificate)
    except (KeyError, ValueError, OverflowError):
        raise Rejected("the certificate is not that of a member") from None
