"""Builds the Secrets for the CA and for each pod's credentials. A new CA gives the credentials new names."""

from base64 import b64decode, b64encode

from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import Credentials
from fedkeel.spec.schema import Federation
from fedkeel_operator.manifests.names import AGGREGATOR, Object, child_name, metadata, run_key


def authority_secret_name(federation: Federation) -> str:
    """Name the CA's Secret. Each run has its own CA, so no site of an earlier run can reach a later one."""
    return child_name(federation, "ca", run_key(federation))


def authority_secret(federation: Federation, authority: Authority) -> Object:
    meta = metadata(federation, authority_secret_name(federation))
    return _secret(meta, authority.files()) | {"immutable": True}


def kept_authority_name(results: Object) -> str:
    return f"fedkeel-ca-{results['metadata']['uid']}"


def kept_authority_secret(federation: Federation, authority: Authority, results: Object) -> Object:
    """Build a copy of the CA that the results claim owns.

    A Federation that continues the run takes it over, so the external sites' certificates stay valid.
    """
    meta = metadata(federation, kept_authority_name(results), owned=False)
    owner = results["metadata"]
    meta["ownerReferences"] = [
        {"apiVersion": "v1", "kind": results["kind"], "name": owner["name"], "uid": owner["uid"]}
    ]
    return _secret(meta, authority.files()) | {"immutable": True}


def read_authority(secret: Object) -> Authority:
    return Authority(read_certificate(secret), b64decode(secret["data"]["tls.key"]))


def credentials_secret_name(federation: Federation, authority: Authority, site: str | None) -> str:
    # The running Jobs of the first release mount these names, so no part of them may change.
    return child_name(federation, f"{site or AGGREGATOR}-tls", site, authority.fingerprint, "reissued")


def read_certificate(secret: Object) -> bytes:
    return b64decode(secret["data"]["tls.crt"])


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
        "data": {name: b64encode(content).decode() for name, content in files.items()},
    }
