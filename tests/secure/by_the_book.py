"""The digests and the masks once more, written with none of fedkeel's code."""

import hashlib
import hmac
import json

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

PROTOCOL = "fedkeel secure aggregation 1"


def digest(subject, fields):
    parts = [part for field in [(PROTOCOL, subject), *fields] for part in field]
    parts = [part.encode() if isinstance(part, str) else part for part in parts]
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "big") + part for part in parts)).hexdigest()


def entry_digest(entry):
    fields = {
        "site": entry.site,
        "task": entry.task,
        "weight": float(entry.weight).hex(),
        "public key": entry.public_key,
        "previous": entry.previous,
        "pins": json.dumps(sorted(entry.pins.items())),
        "min peers": str(entry.min_peers),
        "study": entry.study,
        "signer": entry.signer,
    }
    return digest("entry", fields.items())


def cohort_digest(cohort):
    fields = [("entry", entry_digest(entry)) for entry in cohort.entries]
    fields += [("sum", json.dumps([info.name, info.shape, info.type])) for info in cohort.sums]
    return digest("cohort", fields)


def pair_mask(site, private_key, peer, cohort, count):
    """Return the first words of the stream that a site shares with the peer whose entry this is."""
    own = X25519PrivateKey.from_private_bytes(bytes.fromhex(private_key))
    secret = own.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(peer.public_key)))
    # HKDF (RFC 5869) with one block of output.
    extracted = hmac.digest(bytes.fromhex(cohort_digest(cohort)), secret, "sha256")
    info = json.dumps([PROTOCOL, *sorted([site, peer.site])]).encode()
    key = hmac.digest(extracted, info + b"\x01", "sha256")
    counters = b"".join(number.to_bytes(16, "big") for number in range(count // 2 + 1))
    return np.frombuffer(Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters), "<u8", count)
