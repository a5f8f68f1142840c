"""Secrets for the CA and for each pod's credentials. They are immutable: a new CA means new names."""

from base64 import b64decode, b64encode

from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import Credentials
from fedkeel.spec.schema import Federation
from fedkeel_operator.manifests.names import AGGREGATOR, Object, child_name, metadata


def authority_secret_name(federation: Federation) -> str:
    return child_name(federation, "ca", federation.metadata.uid)


def authority_secret(federation: Federation, authority: Authority) -> Object:
    files = {"tls.crt": authority.certificate, "tls.key": authority.key}
    return _secret(metadata(federation, authority_secret_name(federation)), files)


def read_authority(secret: Object) -> Authority:
    return Authority(b64decode(secret["data"]["tls.crt"]), b64decode(secret["data"]["tls.key"]))


def credentials_secret_name(federation: Federation, authority: Authority, site: str | None) -> str:
    return child_name(federation, f"{site or AGGREGATOR}-tls", site, authority.fingerprint)


def credentials_secret(
    federation: Federation, authority: Authority, site: str | None, keys: Credentials
) -> Object:
    return _secret(
        metadata(federation, credentials_secret_name(federation, authority, site), site), keys.files()
    )


def _secret(meta: Object, files: dict[str, bytes]) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": meta,
        "type": "kubernetes.io/tls",
        "immutable": True,
        "data": {name: b64encode(content).decode() for name, content in files.items()},
    }
