"""A certificate authority for one federation.

Only the aggregator's certificate is good for serving, so a site cannot pose as the aggregator.
"""

import hashlib
import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedkeel.pki.credentials import Credentials

_LIFETIME = timedelta(days=3650)
_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class Authority:
    """Both in PEM."""

    certificate: bytes
    key: bytes = field(repr=False)

    @classmethod
    def create(cls, now: datetime) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        name = "fedkeel federation CA"
        certificate = (
            _draft(name, key, now, is_authority=True).issuer_name(_subject(name)).sign(key, hashes.SHA256())
        )
        return cls(certificate.public_bytes(serialization.Encoding.PEM), _pem(key))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.certificate).hexdigest()

    def issue_client(self, name: str, now: datetime) -> Credentials:
        return self._issue(name, now, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])

    def issue_server(self, hosts: Iterable[str], now: datetime) -> Credentials:
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        return self._issue("fedkeel:aggregator", now, [usage, x509.SubjectAlternativeName(map(_host, hosts))])

    def _issue(self, name: str, now: datetime, extensions: list[x509.ExtensionType]) -> Credentials:
        signer = serialization.load_pem_private_key(self.key, password=None)
        if not isinstance(signer, ec.EllipticCurvePrivateKey):
            raise ValueError("the federation's CA key is not an elliptic-curve key")
        key = ec.generate_private_key(ec.SECP256R1())
        issuer = x509.load_pem_x509_certificate(self.certificate).subject
        draft = _draft(name, key, now, is_authority=False).issuer_name(issuer)
        for extension in (
            *extensions,
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        ):
            draft = draft.add_extension(extension, critical=False)
        certificate = draft.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        return Credentials(self.certificate, certificate, _pem(key))


def _draft(
    name: str, key: ec.EllipticCurvePrivateKey, now: datetime, *, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
