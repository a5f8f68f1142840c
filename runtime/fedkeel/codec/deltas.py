"""A tensor's way from sender to receiver, the same in both directions.

Under a lossy codec the sender encodes u = new - base + residual, and decodes it as the receiver will. What is
still missing then, rounding to the tensor's type included, is the next residual.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedkeel.codec import lossless
from fedkeel.codec.pipeline import Decoder
from fedkeel.codec.tensor_codec import Encoded, Envelope, TensorCodec
from fedkeel.tensors.dtypes import Array, Bytes, TensorError, is_finite
from fedkeel.tensors.key import AGGREGATED, COMPRESSED, DELTA, LOSSY_COMPRESSED, MODEL, TensorKey, model_key
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredTensor

Bases = Callable[[TensorKey], StoredTensor | None]
"""Finds the tensors of the model that a receiver holds."""


@dataclass(frozen=True)
class Sent:
    """A delta that is ready to travel."""

    encoded: Encoded
    received: Array
    """Bit for bit what the receiver will hold."""
    residual: Array


def send_delta(
    codec: TensorCodec, key: TensorKey, info: TensorInfo, tensor: Array, base: Array, residual: Array | None
) -> Sent | None:
    """Encode a tensor's change.

    Return None if the codec does not take the tensor, or a value is not finite.
    """
    if not codec.is_lossy_for(info):
        return None
    # A tensor that is tagged as the model is the base of deltas, so its own delta is tagged as an aggregate.
    source = key._replace(tags=frozenset({AGGREGATED})) if MODEL in key.tags else key
    delta_key, delta = codec.generate_delta(source, info, tensor, base)
    with np.errstate(all="ignore"):
        if residual is not None:
            delta += residual
        if not is_finite(delta):
            return None
        encoded = codec.compress(delta_key, info, delta)
        decode = receiver(codec, encoded.envelope, key, lambda _: StoredTensor.wrap(info, base))
        received = decode(encoded.payload).reshape(info.shape)
        delta -= codec.generate_delta(source, info, received, base)[1]
    return Sent(encoded, received, delta) if is_finite(delta) else None


def whole_envelope(key: TensorKey, info: TensorInfo) -> Envelope:
    return Envelope(key.with_tag(COMPRESSED), info, lossless.NAME, info.nbytes)


def implied_envelope(codec: TensorCodec, key: TensorKey, info: TensorInfo, delta_bytes: int) -> Envelope:
    """Rebuild the envelope for a sender that gives only the size of a tensor's delta.

    0 means the whole tensor.
    """
    if not delta_bytes:
        return whole_envelope(key, info)
    return Envelope(_delta_key(codec, key), info, codec.name, delta_bytes)


def receiver(codec: TensorCodec, envelope: Envelope, expected: TensorKey, bases: Bases | None) -> Decoder:
    """Return a decoder that gives the tensor `expected`, whether it comes whole or as a delta."""
    if DELTA not in envelope.key.tags:
        key, decode = codec.decompress(envelope, require_lossless=True)
        _require_tags(key, expected)
        return decode
    base = bases(model_key(expected.name, expected.round - 1)) if bases else None
    if base is None:
        raise TensorError(f"tensor {expected.name!r} is a delta, and there is no model to add it to")
    key, decode = codec.decompress(envelope, require_lossless=base.info.buffer)
    _require_tags(envelope.key, _delta_key(codec, expected))

    def rebuild(piece: Bytes) -> Array:
        delta = decode(piece)
        if not len(delta):
            return delta
        shaped = delta.reshape(envelope.info.shape)
        _, tensor = codec.apply_delta(key, shaped, base.array(), creates_model=MODEL in expected.tags)
        return tensor.reshape(-1)

    return rebuild


def _delta_key(codec: TensorCodec, key: TensorKey) -> TensorKey:
    dependencies = codec.find_dependencies(key)
    return dependencies[-1] if dependencies else key.with_tag(DELTA).with_tag(LOSSY_COMPRESSED)


def _require_tags(key: TensorKey, expected: TensorKey) -> None:
    if key.tags != expected.tags:
        raise TensorError(
            f"tensor {key.name!r} is tagged {sorted(key.tags)!s:.80}, not {sorted(expected.tags)}"
        )
