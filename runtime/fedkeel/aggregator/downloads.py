"""What sites can download: one model or question at a time, which is encoded once for all of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from fedkeel.codec.deltas import send_delta
from fedkeel.codec.tensor_codec import Encoded, TensorCodec
from fedkeel.protocol.references import Reference
from fedkeel.spec.compression import Compression
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.key import model_key
from fedkeel.tensors.layout import Section, TensorInfo
from fedkeel.tensors.stored import StoredBundle
from fedkeel.transport.chunks import Parcel

Deltas = Mapping[TensorInfo, Encoded]


@dataclass(frozen=True)
class Download:
    """A bundle as sites get it. Its chunks are cut from its own region, so that it is not in memory twice."""

    reference: Reference
    whole: Parcel
    base: Reference | None = None
    from_base: Parcel | None = None
    """What a site gets instead of `whole` if it holds the model `base`."""

    @classmethod
    def of(
        cls,
        reference: Reference,
        bundle: StoredBundle,
        base: Reference | None = None,
        deltas: Deltas | None = None,
    ) -> Self:
        whole = Parcel.of_bundle(bundle, model_key("", reference.round))
        if not (base and deltas):
            return cls(reference, whole)
        lossless = TensorCodec()
        tensors = [
            deltas.get(tensor.info)
            or lossless.compress(model_key(tensor.info.name, reference.round), tensor.info, tensor.array())
            for tensor in bundle.tensors()
        ]
        return cls(reference, whole, base, Parcel.of(tensors))

    def parcel_for(self, held_model_id: str) -> Parcel:
        if self.base and self.from_base and held_model_id == self.base.id:
            return self.from_base
        return self.whole

    @cached_property
    def only_chunk(self) -> bytes:
        """The whole bundle as one chunk. It has to be small enough for that."""
        (chunk,) = self.whole.chunks()
        return chunk


class Downloads:
    """Holds the current download. The worker replaces it, and the gRPC handlers read it."""

    def __init__(self) -> None:
        self.current: Download | None = None

    def offer(self, download: Download) -> Reference:
        self.current = download
        return download.reference

    def withdraw(self) -> None:
        """Let go of the current download, so that its memory is free before the next one is made."""
        self.current = None


def encode_changes(
    compression: Compression, round: int, new: Bundle, old: Bundle, owed: Mapping[str, Array]
) -> tuple[Deltas, Model]:
    """Encode the model's change with the download's lossy codec. Return the deltas and the new residuals.

    The model in `new` is overwritten with what a site will rebuild from `old` and the deltas. That way the
    aggregator and the sites hold the same values.
    """
    codec = TensorCodec(compression.download)
    model = new[Section.MODEL]
    base = old[Section.MODEL]
    deltas = {}
    residuals = {}
    for info in new.layout.sections[Section.MODEL]:
        name = info.name
        sent = send_delta(codec, model_key(name, round), info, model[name], base[name], owed.get(name))
        if sent is None:
            continue
        model[name][...] = sent.received
        deltas[info] = sent.encoded
        if compression.feeds_back(compression.download):
            residuals[name] = sent.residual
    return deltas, residuals
