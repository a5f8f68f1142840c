"""An invite: the aggregator's address, the one CA to trust, and a token.

The token is a throwaway key with a certificate. So the aggregator needs no port that is open to strangers,
and the secret itself never goes over the wire, where it could be logged.
"""

import base64
import binascii
import json
import zlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from cryptography import x509

from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import Credentials
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.pki.keys import new_key, public_part

PREFIX = "fedkeel-invite-1."
DEFAULT_LIFETIME = timedelta(days=3)
MAX_BYTES = 2**14


class BadInvite(ValueError):
    """The message never quotes the invite."""


@dataclass(frozen=True)
class Invite:
    address: str
    token: Credentials

    @classmethod
    def issue(
        cls,
        authority: Authority,
        address: str,
        site: str,
        generation: int,
        now: datetime,
        lifetime: timedelta,
    ) -> Self:
        identity = Identity(site, Purpose.INVITE, generation, now + lifetime, public_part(key := new_key()))
        return cls(address, Credentials(authority.certificate, authority.certify(identity, now), key))

    @property
    def identity(self) -> Identity:
        return Identity.of(self.token.certificate)

    def to_text(self) -> str:
        parts = [self.address, *(content.decode() for content in self.token.files().values())]
        return PREFIX + base64.urlsafe_b64encode(zlib.compress(json.dumps(parts).encode())).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Mail may have wrapped its line."""
        if not (text := "".join(text.split())).startswith(PREFIX):
            raise BadInvite(f"an invite starts with {PREFIX!r}, and this does not")
        try:
            inflater = zlib.decompressobj()
            content = inflater.decompress(base64.urlsafe_b64decode(text.removeprefix(PREFIX)), MAX_BYTES)
            address, *files = json.loads(content if inflater.eof else b"")
            invite = cls(address, Credentials(*(file.encode() for file in files)))
            x509.load_pem_x509_certificate(invite.token.authority)
            if (
                invite.identity.public_key == public_part(invite.token.key)
                and address.rpartition(":")[2].isdigit()
            ):
                return invite
        except (ValueError, TypeError, KeyError, AttributeError, binascii.Error, zlib.error):
            pass
        raise BadInvite("the invite is cut short or altered; copy all of it again")
