"""Reads an external site's invite, and stores the keys that the site gets in exchange for it."""

import json
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedkeel.pki import invites
from fedkeel.pki.credentials import Credentials, write_private
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.pki.invites import BadInvite, Invite
from fedkeel.pki.keys import new_key
from fedkeel.text import decoded


@dataclass(frozen=True)
class Membership:
    """The aggregator's address, and the credentials that an external site presents there."""

    address: str
    credentials: Credentials
    """These hold the invite's certificate until the site has enrolled, and then a renewal certificate."""

    @property
    def identity(self) -> Identity:
        return Identity.of(self.credentials.certificate)

    @property
    def is_enrolled(self) -> bool:
        return self.identity.purpose is Purpose.RENEWAL


def read_invite(argument: str) -> Invite:
    """Read an invite from the argument itself, from the file that it names, or for "-" from stdin."""
    if argument.lstrip().startswith(invites.PREFIX):
        return Invite.from_text(argument)
    try:
        with sys.stdin.buffer if argument == "-" else Path(argument).open("rb") as file:
            content = file.read(2 * invites.MAX_BYTES)
    except OSError as error:
        # The argument is not quoted, because it may be an invite that has lost its start.
        raise BadInvite(f"INVITE is no invite, and cannot be read as a file: {error.strerror}") from None
    return Invite.from_text(decoded(content, errors="replace"))


class Keyring:
    """An external site's keys, which are stored in its state folder."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "keys"
        self._file = self._folder / "membership.json"

    def membership(self, invite: Invite | None) -> Membership:
        """Return the stored membership, or the invite's if there is none or the invite is more recent.

        More recent means of a later generation. Otherwise an invite only replaces the stored address. Raise
        BadInvite if the site cannot join.
        """
        stored = self._load()
        if invite is None:
            if stored is None:
                raise BadInvite(f"{self._folder.parent} holds no keys yet, so give an invite")
        elif stored and stored.credentials.authority != invite.token.authority:
            raise BadInvite(
                f"the invite is from another CA than the keys in {self._folder}; "
                "if it is the same run, delete that folder alone, and if not, use another stateDir"
            )
        elif stored is None or stored.identity.generation < invite.identity.generation:
            return Membership(invite.address, invite.token)
        expiry = stored.identity.expires_at
        if expiry < datetime.now(UTC):
            raise BadInvite(f"the site's keys expired on {expiry:%F}; have it revoked and invited again")
        address = invite.address if invite else stored.address
        return Membership(address, stored.credentials)

    def key_for(self, invite: Identity) -> bytes:
        """Return the key with which to enrol on this invite, and create it the first time.

        An invite enrols only one key. The key is saved before it is used, so that a crash in between does not
        waste the invite.
        """
        path = self._folder / f"key-{invite.generation}.pem"
        if not path.exists():
            write_private(path, new_key())
        return path.read_bytes()

    def keep(self, membership: Membership) -> None:
        """Save the membership, and delete the keys that were saved for enrolling."""
        files = {name: content.decode() for name, content in membership.credentials.files().items()}
        write_private(self._file, json.dumps({"address": membership.address, **files}).encode())
        for path in self._folder.glob("key-*.pem"):
            path.unlink()

    def _load(self) -> Membership | None:
        if not self._file.exists():
            return None
        try:
            stored = json.loads(self._file.read_bytes())
            files = (stored[name].encode() for name in ("ca.crt", "tls.crt", "tls.key"))
            membership = Membership(stored["address"], Credentials(*files))
            # Parsing the certificate shows whether it is damaged.
            _ = membership.identity
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BadInvite(
                f"{self._file} is damaged; delete it, and have the site revoked and invited again"
            ) from None
        return membership
