"""Signs the messages that pass through the gateway, so that the gateway can neither forge nor alter them."""

from typing import Self, TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedkeel.pki.keys import load_private, load_public
from fedkeel.status.history import Record

R = TypeVar("R", bound=Record)

_ALGORITHM = ec.ECDSA(hashes.SHA256())


class BadSignature(ValueError):
    """A message was not signed by the key that has to sign it."""


class Signed(Record):
    """A record as JSON, with a signature in hexadecimal."""

    text: str
    signature: str

    @classmethod
    def of(cls, record: Record, private_pem: bytes) -> Self:
        """Sign a record. Signing it again gives another signature."""
        text = record.to_json()
        signature = load_private(private_pem).sign(_signed_bytes(type(record), text), _ALGORITHM)
        return cls(text=text, signature=signature.hex())

    def opened(self, kind: type[R], public_key: str) -> R:
        """Return the record if this public key, which is DER in hexadecimal, has signed it as a `kind`."""
        try:
            key = load_public(bytes.fromhex(public_key))
            key.verify(bytes.fromhex(self.signature), _signed_bytes(kind, self.text), _ALGORITHM)
        except (InvalidSignature, ValueError):
            raise BadSignature(f"a message of the kind {kind.__name__} has no valid signature") from None
        return kind.model_validate_json(self.text)


def _signed_bytes(kind: type[Record], text: str) -> bytes:
    """The class's name is signed too, so a signed class cannot be renamed without breaking the protocol."""
    return f"fedkeel {kind.__name__}\n{text}".encode()
