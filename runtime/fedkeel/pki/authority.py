"""A certificate authority for one federation, or for one consortium.

Only the aggregator's certificate is good for serving, so a site cannot pose as the aggregator.
"""

import hashlib
import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedkeel.pki.credentials import Credentials, write_private
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.pki.keys import load_private, load_public, new_key, public_part

AUTHORITY_NAME = "fedkeel federation CA"
LIFETIME = timedelta(days=7)
"""How long a certificate is valid if the operator or the launcher issues it."""
REISSUE_AFTER = timedelta(days=1)
"""The age at which they replace it. Training can go on without them for the rest of its lifetime."""
AUTHORITY_LIFETIME = timedelta(days=3650)
_SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
_CLOCK_SKEW = timedelta(hours=1)
_CLIENT_USAGE = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])


@dataclass(frozen=True)
class Authority:
    """The certificate and the private key of a federation's CA, both in PEM."""

    certificate: bytes
    key: bytes = field(repr=False)

    @classmethod
    def create(cls, now: datetime) -> Self:
        key = new_key()
        name = _subject(AUTHORITY_NAME)
        builder = _certificate_builder(
            name, public_part(key), now, now + AUTHORITY_LIFETIME, is_authority=True
        )
        certificate = builder.issuer_name(name).sign(load_private(key), hashes.SHA256())
        return cls(certificate.public_bytes(serialization.Encoding.PEM), key)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls((folder / "tls.crt").read_bytes(), (folder / "tls.key").read_bytes())

    def files(self) -> dict[str, bytes]:
        """Return the files by name. The key comes first, so a folder that has the certificate has both."""
        return {"tls.key": self.key, "tls.crt": self.certificate}

    def write(self, folder: Path) -> None:
        for name, content in self.files().items():
            write_private(folder / name, content)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.certificate).hexdigest()

    def issue_client(self, name: str, now: datetime, lifetime: timedelta = LIFETIME) -> Credentials:
        return self._issue(name, now, lifetime, [_CLIENT_USAGE])

    def issue_server(
        self, hosts: Iterable[str], now: datetime, lifetime: timedelta = LIFETIME
    ) -> Credentials:
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        names = x509.SubjectAlternativeName(map(_host, hosts))
        return self._issue("fedkeel:aggregator", now, lifetime, [usage, names])

    def certify(
        self, identity: Identity, now: datetime, invite_grace: timedelta = AUTHORITY_LIFETIME
    ) -> bytes:
        """Return a client certificate, in PEM, for an identity whose holder keeps its own private key.

        An expired invite passes the TLS handshake for `invite_grace`, so that its holder can be told that it
        has expired. Its real expiry is in its subject.
        """
        until = identity.expires_at
        if identity.purpose is Purpose.INVITE:
            until += invite_grace
        return self._sign(identity.subject(), identity.public_key, now, until, [_CLIENT_USAGE])

    def _issue(
        self, name: str, now: datetime, lifetime: timedelta, extensions: list[x509.ExtensionType]
    ) -> Credentials:
        key = new_key()
        certificate = self._sign(_subject(name), public_part(key), now, now + lifetime, extensions)
        return Credentials(self.certificate, certificate, key)

    @cached_property
    def _signer(self) -> tuple[_SigningKey, x509.Name, x509.AuthorityKeyIdentifier]:
        """The CA's key, name and key ID. They are parsed once: a local run may issue 10,000 certificates."""
        key = serialization.load_pem_private_key(self.key, password=None)
        if not isinstance(key, _SigningKey):
            raise ValueError("the CA's key is neither ECDSA nor RSA")
        certificate = x509.load_pem_x509_certificate(self.certificate)
        # A user's CA may have worked out its key's ID by another method, and the two have to match.
        for extension in certificate.extensions:
            if isinstance(extension.value, x509.SubjectKeyIdentifier):
                key_id = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(extension.value)
                return key, certificate.subject, key_id
        return key, certificate.subject, x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())

    def _sign(
        self,
        subject: x509.Name,
        key: bytes,
        now: datetime,
        until: datetime,
        extensions: list[x509.ExtensionType],
    ) -> bytes:
        signer, issuer, signer_id = self._signer
        builder = _certificate_builder(subject, key, now, until, is_authority=False).issuer_name(issuer)
        for extension in (*extensions, signer_id):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def is_due(certificate: bytes, now: datetime) -> bool:
    """Return whether a certificate that was issued for LIFETIME has to be replaced. A damaged one has to."""
    try:
        found = x509.load_pem_x509_certificate(certificate)
    except ValueError:
        return True
    # A certificate that is not valid yet was issued by a clock that has since been put back.
    if now < found.not_valid_before_utc:
        return True
    reissue_at = found.not_valid_after_utc - (LIFETIME - REISSUE_AFTER)
    return now > reissue_at


def hosts_in(certificate: bytes) -> list[str]:
    """Return the host names and addresses for which a server's certificate is valid."""
    extensions = x509.load_pem_x509_certificate(certificate).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return [str(name.value) for name in names]


def _certificate_builder(
    subject: x509.Name, public_key: bytes, now: datetime, until: datetime, *, is_authority: bool
) -> x509.CertificateBuilder:
    key = load_public(public_key)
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
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(until)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
