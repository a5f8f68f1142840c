"""Encodes and decodes tensors and keeps their keys' tags true, after OpenFL's TensorCodec."""

from dataclasses import dataclass

from fedkeel.codec.lossless import Lossless
from fedkeel.codec.pipeline import Decoder, Pipeline
from fedkeel.tensors.dtypes import Bytes, TensorError
from fedkeel.tensors.key import COMPRESSED, TensorKey
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredTensor


@dataclass(frozen=True, slots=True)
class Envelope:
    """All that a receiver is told about a tensor before its payload."""

    key: TensorKey
    info: TensorInfo
    pipeline: str
    payload_bytes: int


@dataclass(frozen=True, slots=True)
class Encoded:
    envelope: Envelope
    payload: Bytes


class TensorCodec:
    def __init__(self) -> None:
        self._pipeline: Pipeline = Lossless()

    def compress(self, key: TensorKey, tensor: StoredTensor) -> Encoded:
        payload = self._pipeline.encode(tensor.array())
        return Encoded(
            Envelope(key.with_tag(COMPRESSED), tensor.info, self._pipeline.name, len(payload)), payload
        )

    def decompress(self, envelope: Envelope) -> tuple[TensorKey, Decoder]:
        """Return the key that the decoded tensor will have, and the decoder for its payload."""
        name = envelope.key.name
        if COMPRESSED not in envelope.key.tags:
            raise TensorError(f"tensor {name!r} is not tagged {COMPRESSED}, so it cannot be decoded")
        if envelope.pipeline != self._pipeline.name:
            raise TensorError(
                f"tensor {name!r} is encoded as {envelope.pipeline!r:.40}, not as {self._pipeline.name}"
            )
        decoder = self._pipeline.decoder(envelope.info, envelope.payload_bytes)
        return envelope.key.without_tag(COMPRESSED), decoder
