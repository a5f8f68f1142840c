"""Issues the invites with which external sites join, and converts them to and from text.

An invite's token is a throwaway key with a certificate. So the aggregator needs no port that is open to
strangers, and the secret itself never goes over the wire, where it could be logged.
"""

import base64
import binascii
import hashlib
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
    """A text is not a valid invite. The message never quotes the text, because an invite is a secret."""


@dataclass(frozen=True)
class Invite:
    """The address of an aggregator or a consortium, and a token that includes the one CA to trust."""

    address: str
    token: Credentials
    consortium_key: str = ""
    """Only an invite to a consortium has this: the public key that signs its messages, in hexadecimal."""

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
        key = new_key()
        identity = Identity(site, Purpose.INVITE, generation, now + lifetime, public_part(key))
        token = Credentials(authority.certificate, authority.certify(identity, now), key)
        return cls(address, token)

    @property
    def identity(self) -> Identity:
        return Identity.of(self.token.certificate)

    @property
    def fingerprint(self) -> str:
        """Tells this invite from any other, and gives away nothing secret."""
        return hashlib.sha256(self.token.certificate).hexdigest()[:16]

    def to_text(self) -> str:
        parts = [self.address, *(content.decode() for content in self.token.files().values())]
        if self.consortium_key:
            parts.append(self.consortium_key)
        compressed = zlib.compress(json.dumps(parts).encode())
        return PREFIX + base64.urlsafe_b64encode(compressed).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Read what `to_text` wrote. White space is ignored, because mail may have wrapped the line."""
        text = "".join(text.split())
        if not text.startswith(PREFIX):
            raise BadInvite(f"an invite starts with {PREFIX!r}, and this does not")
        try:
            compressed = base64.urlsafe_b64decode(text.removeprefix(PREFIX))
            address, authority, certificate, key, *rest = json.loads(_decompress(compressed))
            invite = cls(address, Credentials(authority.encode(), certificate.encode(), key.encode()), *rest)
            x509.load_pem_x509_certificate(invite.token.authority)
            key_matches = invite.identity.public_key == public_part(invite.token.key)
            port = address.rpartition(":")[2]
            if key_matches and port.isdigit():
                return invite
        except (ValueError, TypeError, KeyError, AttributeError, binascii.Error, zlib.error):
            pass
        raise BadInvite("the invite is cut short or altered; copy all of it again")


def _decompress(compressed: bytes) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(compressed, MAX_BYTES)
    if not inflater.eof:
        raise ValueError("the stream is cut short, or holds more than MAX_BYTES")
    return content
