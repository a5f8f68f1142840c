"""Signs entries with a site's own P-256 key, and checks them against the fingerprint that a peer pins."""

from dataclasses import replace
from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedkeel import limits
from fedkeel.masking.digests import entry_digest
from fedkeel.pki.keys import load_private, load_public, public_part
from fedkeel.protocol.cohorts import Entry


def fingerprint(public_der: bytes) -> str:
    hashing = hashes.Hash(hashes.SHA256())
    hashing.update(public_der)
    return f"sha256:{hashing.finalize().hex()}"


def signed(entry: Entry, private_pem: bytes) -> Entry:
    entry = replace(entry, signer=public_part(private_pem).hex())
    signature = load_private(private_pem).sign(entry_digest(entry).encode(), ec.ECDSA(hashes.SHA256()))
    return replace(entry, signature=signature.hex())


def signed_by(entry: Entry) -> str | None:
    """Return the fingerprint of the key that has signed the entry, or None if it has no valid signature."""
    return _signed_by(entry.signer, entry.signature, entry_digest(entry))


# The aggregator checks each signature once for every site that pins it.
@lru_cache(limits.MAX_COHORT)
def _signed_by(signer: str, signature: str, message: str) -> str | None:
    try:
        public_der = bytes.fromhex(signer)
        load_public(public_der).verify(bytes.fromhex(signature), message.encode(), ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, ValueError):
        return None
    return fingerprint(public_der)
