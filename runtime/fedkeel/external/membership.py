"""An external site's standing in a federation: the invite that it came with, and the keys that it keeps."""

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
    address: str
    credentials: Credentials
    """With an invite's certificate, or a renewal certificate."""

    @property
    def identity(self) -> Identity:
        return Identity.of(self.credentials.certificate)

    @property
    def is_enrolled(self) -> bool:
        return self.identity.purpose is Purpose.RENEWAL


def read_invite(argument: str) -> Invite:
    """From a file, from standard input for "-", or the argument itself."""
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
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "keys"
        self._file = self._folder / "membership.json"

    def membership(self, invite: Invite | None) -> Membership:
        """What is kept, unless the invite is of a later generation."""
        kept = self._kept()
        if invite is None:
            if kept is None:
                raise BadInvite(f"{self._folder.parent} holds no keys yet, so give an invite")
        elif kept and kept.credentials.authority != invite.token.authority:
            raise BadInvite(
                f"the invite is from another CA than the keys in {self._folder}; "
                "if it is the same run, delete that folder alone, and if not, use another stateDir"
            )
        elif kept is None or kept.identity.generation < invite.identity.generation:
            return Membership(invite.address, invite.token)
        if (expiry := kept.identity.expires_at) < datetime.now(UTC):
            raise BadInvite(f"the site's keys expired on {expiry:%F}; have it revoked and invited again")
        return Membership(invite.address if invite else kept.address, kept.credentials)

    def key_for(self, invite: Identity) -> bytes:
        """It is kept before it is used, so that a crash in between does not lose the invite."""
        if not (path := self._folder / f"key-{invite.generation}.pem").exists():
            write_private(path, new_key())
        return path.read_bytes()

    def keep(self, membership: Membership) -> None:
        files = {name: content.decode() for name, content in membership.credentials.files().items()}
        write_private(self._file, json.dumps({"address": membership.address, **files}).encode())
        for path in self._folder.glob("key-*.pem"):
            path.unlink()

    def _kept(self) -> Membership | None:
        if not self._file.exists():
            return None
        try:
            kept = json.loads(self._file.read_bytes())
            files = (kept[name].encode() for name in ("ca.crt", "tls.crt", "tls.key"))
            membership = Membership(kept["address"], Credentials(*files))
            _ = membership.identity
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BadInvite(
                f"{self._file} is damaged; delete it, and have the site revoked and invited again"
            ) from None
        return membership
