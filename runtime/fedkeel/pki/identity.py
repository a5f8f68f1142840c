"""What a site's certificate says about its holder, and how that is written in the certificate's subject.

Where the aggregator issues certificates, each has one of three purposes:

- A work certificate comes from the aggregator, and is the only kind that it accepts for tasks.
- A renewal certificate is good only for getting work certificates. An external site holds one of its own,
  and a pod has one in its Secret.
- An invite is good only for getting a site's first renewal certificate.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from typing import Self

from cryptography import x509
from cryptography.x509.oid import NameOID

from fedkeel.pki.keys import public_der


class Purpose(StrEnum):
    """What a certificate may be used for."""

    WORK = "work"
    RENEWAL = "renewal"
    INVITE = "invite"


@dataclass(frozen=True)
class Identity:
    """The site that holds a certificate, and what the certificate allows it to do until when."""

    site: str
    purpose: Purpose
    generation: int
    """The site's credentialGeneration, or 0 if it is not external."""
    expires_at: datetime
    public_key: bytes

    def subject(self) -> x509.Name:
        # An aggregator that issues no certificates identifies a site by the common name alone. So only the
        # work certificate of a site that is not external may have the site's name there.
        if self.purpose is Purpose.WORK and not self.generation:
            common_name = self.site
        else:
            common_name = f"fedkeel:{self.purpose}"
        parts = {
            NameOID.COMMON_NAME: common_name,
            NameOID.ORGANIZATIONAL_UNIT_NAME: self.purpose.value,
            NameOID.USER_ID: self.site,
            NameOID.SERIAL_NUMBER: str(self.generation),
            NameOID.DN_QUALIFIER: str(int(self.expires_at.timestamp())),
        }
        return x509.Name([x509.NameAttribute(oid, value) for oid, value in parts.items()])

    @classmethod
    @lru_cache(2**14)
    def of(cls, pem: bytes) -> Self:
        """Read the identity from a certificate."""
        certificate = x509.load_pem_x509_certificate(pem)
        parts = {attribute.oid: str(attribute.value) for attribute in certificate.subject}
        key = public_der(certificate.public_key())
        if NameOID.USER_ID not in parts:
            # The operator and the launcher issue certificates that have only a common name.
            return cls(parts[NameOID.COMMON_NAME], Purpose.RENEWAL, 0, certificate.not_valid_after_utc, key)
        return cls(
            site=parts[NameOID.USER_ID],
            purpose=Purpose(parts[NameOID.ORGANIZATIONAL_UNIT_NAME]),
            generation=int(parts[NameOID.SERIAL_NUMBER]),
            expires_at=datetime.fromtimestamp(int(parts[NameOID.DN_QUALIFIER]), UTC),
            public_key=key,
        )
