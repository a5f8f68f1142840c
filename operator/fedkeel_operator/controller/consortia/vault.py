"""Keeps a consortium's roster and its CA in Secrets.

Neither Secret has an owner, so deleting the Consortium makes nobody enrol again. One that is damaged is
reported and never replaced, because that would lock every member out.
"""

from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from fedkeel.pki.authority import Authority
from fedkeel.pki.keys import public_der
from fedkeel.spec.consortium import Consortium
from fedkeel_operator.controller.api import Api
from fedkeel_operator.controller.consortia import Blocked
from fedkeel_operator.controller.consortia.roster import Roster
from fedkeel_operator.manifests import gateway, names, secrets
from fedkeel_operator.manifests.consortium_status import ConsortiumStatus
from fedkeel_operator.manifests.names import Object

ROSTER_UNUSABLE = "RosterUnusable"
CA_UNUSABLE = "CAUnusable"
SECRET_EXPOSED = "SecretExposed"
_ROSTER_FILE = "roster.json"


@dataclass(frozen=True)
class Vault:
    """Access to one consortium's Secrets."""

    api: Api
    consortium: Consortium

    async def roster(self) -> Roster | None:
        """Return the stored roster, or None if the consortium has never had one."""
        name = _roster_name(self.consortium)
        secret = await self._get(name)
        if secret is None and self.consortium.status.get("members"):
            raise Blocked(
                ROSTER_UNUSABLE,
                f"The Secret {name} with the members' keys is gone; restore it. To have every member "
                "enrol again instead, delete the Consortium and apply it anew. Then give each of its "
                "Federations a new runId before it goes on, or revoked keys are good for it again",
            )
        if secret is None:
            return None
        try:
            stored = Roster.model_validate_json(_file_in(secret, _ROSTER_FILE))
        except (ValueError, TypeError, UnsupportedAlgorithm):
            # The error's own text is left out, because it may quote a key.
            raise Blocked(
                ROSTER_UNUSABLE, f"The Secret {name} has no valid {_ROSTER_FILE}; restore it from a backup"
            ) from None
        members = ConsortiumStatus.model_validate(self.consortium.status).members
        return stored.no_older_than({member.name: member.generation for member in members})

    async def store(self, roster: Roster, stored: Roster | None) -> None:
        """Write the roster if it differs from the `stored` one."""
        name = _roster_name(self.consortium)
        secret = secrets.secret(self._metadata(name), {_ROSTER_FILE: roster.to_json().encode()}, "Opaque")
        if stored is None:
            await self.api.create(secret)
        elif roster != stored:
            await self.api.patch("Secret", self.consortium.metadata.namespace, name, {"data": secret["data"]})

    async def authority(self, now: datetime) -> Authority:
        """Return the consortium's CA. If the user brings none, create one the first time."""
        users = self.consortium.spec.ca
        name = users.secret_name if users else _authority_name(self.consortium)
        secret = await self._get(name)
        if secret is None and users:
            raise Blocked(CA_UNUSABLE, f"The Secret {name} of spec.ca.secretName does not exist; create it")
        if secret is None:
            secret = await self.api.create(
                secrets.secret(self._metadata(name), Authority.create(now).files())
            )
        try:
            authority = _authority_from(_file_in(secret, "tls.crt"), _file_in(secret, "tls.key"))
            _require_validity(authority, now)
        except ValueError as problem:
            advice = "restore it from a backup, or delete it to get a new CA"
            if users:
                advice = (
                    "give it a current CA and its key, as a cert-manager Certificate with isCA: true does"
                )
            raise Blocked(
                CA_UNUSABLE, f"The Secret {name} cannot serve as the CA: {problem}; {advice}"
            ) from None
        return authority

    async def _get(self, name: str) -> Object | None:
        return await self.api.get("Secret", self.consortium.metadata.namespace, name)

    def _metadata(self, name: str) -> Object:
        meta = self.consortium.metadata
        labels = {names.APP_LABEL: names.APP, names.CONSORTIUM_LABEL: meta.name}
        return {"name": name, "namespace": meta.namespace, "labels": labels}


def refuse_exposure(consortium: Consortium, roster: Roster, settings: object, path: str) -> None:
    """Raise Blocked if `settings`, which are at `path` in a spec, would give a pod a consortium's Secret."""
    private = {
        _roster_name(consortium),
        _authority_name(consortium),
        gateway.credentials_name(consortium.metadata.name, roster.control),
    }
    if consortium.spec.ca:
        private.add(consortium.spec.ca.secret_name)
    for name in _secrets_named_in(settings):
        if name in private:
            raise Blocked(
                SECRET_EXPOSED,
                f"{path} names the Secret {name}, which has keys of Consortium {consortium.metadata.name} "
                "that the pod must not hold; remove it",
            )


def _secrets_named_in(value: object, field: str = "") -> Iterator[str]:
    """Yield each `secretName`, and the `name` in each field such as `secretRef` or `secretKeyRef`."""
    if isinstance(value, list):
        for entry in value:
            yield from _secrets_named_in(entry, field)
    elif isinstance(value, dict):
        for key, inner in value.items():
            is_a_secrets_name = key == "secretName" or (key == "name" and "secret" in field.lower())
            if is_a_secrets_name and isinstance(inner, str):
                yield inner
            yield from _secrets_named_in(inner, key)


def _roster_name(consortium: Consortium) -> str:
    return f"{consortium.metadata.name}-roster"


def _authority_name(consortium: Consortium) -> str:
    """Name the CA that the operator makes. NAME-ca is left free, as the likely name of a user's own."""
    return f"{consortium.metadata.name}-consortium-ca"


def _file_in(secret: Object, name: str) -> bytes:
    return b64decode(secret.get("data", {}).get(name, ""))


@lru_cache(64)
def _authority_from(chain: bytes, key: bytes) -> Authority:
    """Return the first certificate of the chain with its key, or raise ValueError with what is wrong.

    The result is cached, because loading an RSA key takes up to half a second.
    """
    try:
        certificate = x509.load_pem_x509_certificates(chain)[0]
        extensions = [extension.value for extension in certificate.extensions]
    except (ValueError, x509.DuplicateExtension, x509.InvalidVersion):
        raise ValueError("tls.crt has no certificate in PEM") from None
    is_authority = any(isinstance(found, x509.BasicConstraints) and found.ca for found in extensions)
    may_sign = all(found.key_cert_sign for found in extensions if isinstance(found, x509.KeyUsage))
    if not (is_authority and may_sign):
        raise ValueError("the first certificate of tls.crt is not that of a CA")
    try:
        private = serialization.load_pem_private_key(key, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError("tls.key has no unencrypted private key in PEM") from None
    if not isinstance(private, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
        raise ValueError("tls.key is neither an ECDSA nor an RSA key")
    if public_der(private.public_key()) != public_der(certificate.public_key()):
        raise ValueError("tls.key does not match the first certificate of tls.crt")
    return Authority(certificate.public_bytes(serialization.Encoding.PEM), key)


def _require_validity(authority: Authority, now: datetime) -> None:
    certificate = x509.load_pem_x509_certificate(authority.certificate)
    if now > certificate.not_valid_after_utc:
        raise ValueError(f"its certificate expired at {certificate.not_valid_after_utc:%F %T} UTC")
    if now < certificate.not_valid_before_utc:
        raise ValueError(f"its certificate is not valid until {certificate.not_valid_before_utc:%F %T} UTC")
