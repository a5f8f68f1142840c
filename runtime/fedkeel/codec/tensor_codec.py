"""Encodes and decodes tensors and deltas, and records each step in their keys' tags, after OpenFL's
TensorCodec.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from fedkeel.codec import lossless
from fedkeel.codec.eden import EDEN
from fedkeel.codec.float16 import Float16
from fedkeel.codec.kc import KC
from fedkeel.codec.pipeline import SEED_BYTES, Damaged, Decoder, Payload, Pipeline, working_dtype
from fedkeel.codec.scr import SCR
from fedkeel.codec.skc import SKC
from fedkeel.codec.stc import STC
from fedkeel.spec.compression import Codec
from fedkeel.tensors.dtypes import Array, Bytes, TensorError, as_bytes, is_float
from fedkeel.tensors.key import (
    AGGREGATED,
    AGGREGATOR,
    COMPRESSED,
    DELTA,
    LOSSY_COMPRESSED,
    LOSSY_DECOMPRESSED,
    MODEL,
    TensorKey,
)
from fedkeel.tensors.layout import TensorInfo

_PIPELINES = {pipeline.name: pipeline for pipeline in (Float16, KC, STC, SKC, SCR, EDEN)}


@dataclass(frozen=True, slots=True)
class Envelope:
    """All that a receiver is told about a tensor before its payload."""

    key: TensorKey
    info: TensorInfo
    pipeline: str
    payload_bytes: int


@dataclass(frozen=True, slots=True)
class Encoded:
    """One tensor as it travels."""

    envelope: Envelope
    payload: Bytes


class TensorCodec:
    """The codec of one direction.

    A lossy one still sends losslessly the tensors that its pipeline does not take.
    """

    def __init__(self, spec: Codec | None = None) -> None:
        self._pipeline: Pipeline | None = None
        if spec and spec.is_lossy:
            self._pipeline = _PIPELINES[spec.codec](**spec.model_dump(exclude={"codec"}, exclude_none=True))

    @property
    def is_lossy(self) -> bool:
        return self._pipeline is not None

    @property
    def name(self) -> str:
        return self._pipeline.name if self._pipeline else lossless.NAME

    def is_lossy_for(self, info: TensorInfo) -> bool:
        if self._pipeline is None or info.buffer or not is_float(info.dtype) or not info.size:
            return False
        return self._pipeline.takes(info)

    def compress(
        self, key: TensorKey, info: TensorInfo, tensor: Array, *, require_lossless: bool = False
    ) -> Encoded:
        if require_lossless or self._pipeline is None or not self.is_lossy_for(info):
            payload = as_bytes(tensor)
            return Encoded(Envelope(key.with_tag(COMPRESSED), info, lossless.NAME, len(payload)), payload)
        # Sites and rounds get different seeds, so that the errors of a random pipeline average out.
        seed = hashlib.sha256(f"{key.origin}/{key.round}/{key.name}".encode()).digest()[:SEED_BYTES]
        with np.errstate(all="ignore"):
            content = self._pipeline.encode(info, np.asarray(tensor, working_dtype(info)).reshape(-1), seed)
        envelope = Envelope(key.with_tag(LOSSY_COMPRESSED), info, self._pipeline.name, len(content))
        return Encoded(envelope, np.frombuffer(content, np.uint8))

    def decompress(self, envelope: Envelope, *, require_lossless: bool = False) -> tuple[TensorKey, Decoder]:
        """Return the key that the decoded tensor will have, and the decoder for its payload."""
        key = envelope.key
        info = envelope.info
        if COMPRESSED in key.tags:
            _require_pipeline(envelope, lossless.NAME)
            return key.without_tag(COMPRESSED), lossless.decoder(info, envelope.payload_bytes)
        if LOSSY_COMPRESSED not in key.tags:
            raise TensorError(f"tensor {key.name!r} is tagged neither {COMPRESSED} nor {LOSSY_COMPRESSED}")
        if require_lossless or self._pipeline is None or not self.is_lossy_for(info):
            raise TensorError(f"tensor {key.name!r} is {LOSSY_COMPRESSED}, and has to travel losslessly")
        _require_pipeline(envelope, self._pipeline.name)
        decoder = _gathering_decoder(self._pipeline, info, envelope.payload_bytes)
        return key.without_tag(LOSSY_COMPRESSED).with_tag(LOSSY_DECOMPRESSED), decoder

    def generate_delta(
        self, key: TensorKey, info: TensorInfo, tensor: Array, base: Array
    ) -> tuple[TensorKey, Array]:
        if MODEL in key.tags:
            raise TensorError(f"tensor {key.name!r} is tagged {MODEL}: it is the base of deltas")
        _require_same_shape(key, tensor, base)
        wide = working_dtype(info)
        with np.errstate(all="ignore"):
            return key.with_tag(DELTA), np.asarray(np.asarray(tensor, wide) - np.asarray(base, wide))

    def apply_delta(
        self, key: TensorKey, delta: Array, base: Array, *, creates_model: bool = False
    ) -> tuple[TensorKey, Array]:
        _require_same_shape(key, delta, base)
        with np.errstate(all="ignore"):
            tensor = np.asarray(np.asarray(base, delta.dtype) + delta, base.dtype)
        if key.origin == AGGREGATOR and not creates_model:
            return key.without_tag(DELTA), tensor
        return key._replace(tags=frozenset({MODEL})), tensor

    def find_dependencies(self, key: TensorKey) -> list[TensorKey]:
        """Return the keys of the base and the delta that rebuild a tensor under a lossy codec."""
        if MODEL not in key.tags or not self.is_lossy or key.round < 1:
            return []
        delta = key._replace(tags=frozenset({AGGREGATED, DELTA, LOSSY_COMPRESSED}))
        return [key._replace(round=key.round - 1), delta]


def _gathering_decoder(pipeline: Pipeline, info: TensorInfo, payload_bytes: int) -> Decoder:
    """A lossy payload can only be decoded whole, so this decoder keeps the pieces until the last one."""
    limit = pipeline.max_payload_bytes(info)
    if not 0 < payload_bytes <= limit:
        raise TensorError(
            f"tensor {info.name!r} takes 1 to {limit} bytes as {pipeline.name}, not {payload_bytes}"
        )
    gathered = bytearray()

    def decode(piece: Bytes) -> Array:
        nonlocal gathered
        gathered += piece.data
        if len(gathered) < payload_bytes:
            return np.empty(0, working_dtype(info))
        payload = Payload(np.frombuffer(gathered, np.uint8))
        gathered = bytearray()
        try:
            with np.errstate(all="ignore"):
                return pipeline.decode(info, payload)
        except Damaged as error:
            raise TensorError(f"tensor {info.name!r} is not valid {pipeline.name}: {error}") from None

    return decode


def _require_pipeline(envelope: Envelope, name: str) -> None:
    if envelope.pipeline != name:
        raise TensorError(
            f"tensor {envelope.key.name!r} is encoded as {envelope.pipeline!r:.40}, not as {name}"
        )


def _require_same_shape(key: TensorKey, tensor: Array, base: Array) -> None:
    if tensor.shape != base.shape:
        raise TensorError(f"tensor {key.name!r} has shape {tensor.shape}, but its base has {base.shape}")
