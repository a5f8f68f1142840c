"""The pairwise masks of one site in one cohort.

Each pair of members derives the same stream of words. The one whose name comes first adds it, and the other
subtracts it. So the masks cancel in the sum of all uploads, and in no smaller sum.
"""

import json

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedkeel.masking.digests import PROTOCOL, cohort_digest
from fedkeel.protocol.cohorts import Cohort
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.stored import places

WORD_BITS = 64
_BLOCK_WORDS = 2**15
"""A block of words, with its mask, stays in a core's cache while every peer's mask is added."""
_AES_BLOCK_BYTES = 16
_ZEROS = memoryview(bytes(8 * _BLOCK_WORDS))


def new_private_key() -> str:
    return X25519PrivateKey.generate().private_bytes_raw().hex()


def public_key_of(private_key: str) -> str:
    return (
        X25519PrivateKey.from_private_bytes(bytes.fromhex(private_key)).public_key().public_bytes_raw().hex()
    )


class Masks:
    """Masks a vector from its start to its end. Making this raises ValueError if a peer's key is unusable."""

    def __init__(self, site: str, private_key: str, cohort: Cohort) -> None:
        own_key = X25519PrivateKey.from_private_bytes(bytes.fromhex(private_key))
        salt = bytes.fromhex(cohort_digest(cohort))
        self._streams = []
        for peer in cohort.entries:
            if peer.site == site:
                continue
            secret = own_key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(peer.public_key)))
            names = json.dumps([PROTOCOL, *sorted([site, peer.site])]).encode()
            key = HKDF(hashes.SHA256(), length=32, salt=salt, info=names).derive(secret)
            stream = Cipher(algorithms.AES(key), modes.CTR(bytes(_AES_BLOCK_BYTES))).encryptor()
            self._streams.append((stream, np.add if site < peer.site else np.subtract))
        # `update_into` asks for room for one more AES block than it writes.
        self._buffer = bytearray(len(_ZEROS) + _AES_BLOCK_BYTES)
        self._words = np.frombuffer(self._buffer, "<u8", _BLOCK_WORDS)

    def add_to(self, words: Array, bits: int = WORD_BITS) -> None:
        """Mask the next part of the vector in place, modulo 2^64. Each mask's word keeps its top `bits`."""
        for place in places(len(words), _BLOCK_WORDS):
            block = words[place]
            mask = self._words[: len(block)]
            for stream, combine in self._streams:
                stream.update_into(_ZEROS[: block.nbytes], self._buffer)
                if bits < WORD_BITS:
                    mask >>= np.uint64(WORD_BITS - bits)
                combine(block, mask, out=block)
