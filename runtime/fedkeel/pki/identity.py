"""What a site's certificate says of its holder.

Where the aggregator issues certificates, it takes only its own work certificates for tasks. A renewal
certificate is then good only for getting those: an external site's own, or the one in a pod's Secret.
An invite is good only for getting a site's first renewal certificate.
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
    WORK = "work"
    RENEWAL = "renewal"
    INVITE = "invite"


@dataclass(frozen=True)
class Identity:
    site: str
    purpose: Purpose
    generation: int
    """The site's credentialGeneration, or 0 if it is not external."""
    expires_at: datetime
    public_key: bytes

    def subject(self) -> x509.Name:
        # An aggregator that issues none goes by the common name, so no other kind may have the site's there.
        name = (
            self.site if self.purpose is Purpose.WORK and not self.generation else f"fedkeel:{self.purpose}"
        )
        parts = {
            NameOID.COMMON_NAME: name,
            NameOID.ORGANIZATIONAL_UNIT_NAME: self.purpose.value,
            NameOID.USER_ID: self.site,
            NameOID.SERIAL_NUMBER: str(self.generation),
            NameOID.DN_QUALIFIER: str(int(self.expires_at.timestamp())),
        }
        return x509.Name([x509.NameAttribute(oid, value) for oid, value in parts.items()])

    @classmethod
    @lru_cache(2**14)
    def of(cls, pem: bytes) -> Self:
        certificate = x509.load_pem_x509_certificate(pem)
        parts = {attribute.oid: str(attribute.value) for attribute in certificate.subject}
        key = public_der(certificate.public_key())
        if NameOID.USER_ID not in parts:
            return cls(parts[NameOID.COMMON_NAME], Purpose.RENEWAL, 0, certificate.not_valid_after_utc, key)
        return cls(
            parts[NameOID.USER_ID],
            Purpose(parts[NameOID.ORGANIZATIONAL_UNIT_NAME]),
            int(parts[NameOID.SERIAL_NUMBER]),
            datetime.fromtimestamp(int(parts[NameOID.DN_QUALIFIER]), UTC),
            key,
        )
