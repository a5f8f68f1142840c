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
    return secret(meta, authority.files()) | {"immutable": True}


def kept_authority_name(federation: Federation, results: Object) -> str:
    """Name the copy of a CA that stays with the results.

    Each consortium has its own copy, because it counts its members' generations for itself. Under a CA
    from elsewhere, a certificate that was revoked there could be good again.
    """
    return "-".join(filter(None, ("fedkeel-ca", results["metadata"]["uid"], federation.spec.consortium)))


def kept_authority_secret(federation: Federation, authority: Authority, results: Object) -> Object:
    """Build a copy of the CA that the results claim owns.

    A Federation that continues the run takes it over, so the external sites' certificates stay valid.
    """
    meta = metadata(federation, kept_authority_name(federation, results), owned=False)
    owner = results["metadata"]
    meta["ownerReferences"] = [
        {"apiVersion": "v1", "kind": results["kind"], "name": owner["name"], "uid": owner["uid"]}
    ]
    return secret(meta, authority.files()) | {"immutable": True}


def read_authority(found: Object) -> Authority:
    return Authority(read_certificate(found), b64decode(found["data"]["tls.key"]))


def credentials_secret_name(federation: Federation, authority: Authority, site: str | None) -> str:
    # The running Jobs of the first release mount these names, so no part of them may change.
    return child_name(federation, f"{site or AGGREGATOR}-tls", site, authority.fingerprint, "reissued")


def read_certificate(found: Object) -> bytes:
    return b64decode(found["data"]["tls.crt"])


def credentials_secret(
    federation: Federation, authority: Authority, site: str | None, keys: Credentials
) -> Object:
    return secret(
        metadata(federation, credentials_secret_name(federation, authority, site), site), keys.files()
    )


def secret(meta: Object, files: dict[str, bytes], kind: str = "kubernetes.io/tls") -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": meta,
        "type": kind,
        "data": {name: b64encode(content).decode() for name, content in files.items()},
    }
