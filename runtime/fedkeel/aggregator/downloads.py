"""What sites can download: one model or question at a time, which is encoded once for all of them."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fedkeel.codec.deltas import send_delta
from fedkeel.codec.tensor_codec import Encoded, TensorCodec
from fedkeel.protocol.references import QUESTION, Reference
from fedkeel.spec.compression import Compression
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.key import model_key
from fedkeel.tensors.layout import Section, TensorInfo
from fedkeel.tensors.questions import pack_question
from fedkeel.tensors.stored import StoredBundle
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.content import Content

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

    @classmethod
    def of_question(cls, question: Mapping[str, Any], round: int) -> Self:
        bundle = pack_question(question)
        reference = Reference(round, zlib.crc32(bundle.buffer.data), QUESTION)
        return cls.of(reference, StoredBundle.wrap(bundle))

    def parcel_for(self, held_model_id: str) -> Parcel:
        if self.base and self.from_base and held_model_id == self.base.id:
            return self.from_base
        return self.whole

    def start_of(self, parcel: Parcel) -> pb.Start:
        """Name one of the two parcels by its content, so that its transfer can go on after a restart."""
        transfer_id = self.reference.id
        if self.base and parcel is self.from_base:
            transfer_id += f" from {self.base.id}"
        return pb.Start(transfer_id=transfer_id, data_bytes=parcel.content.nbytes)

    @cached_property
    def only_chunk(self) -> bytes:
        """The whole bundle as one chunk. It has to be small enough for that."""
        (chunk,) = self.whole.chunks()
        return chunk


class Downloads:
    """Holds the current download. The worker replaces it, and the gRPC handlers read it."""

    def __init__(self) -> None:
        self.current: Download | None = None
        self._before: Download | None = None
        self._keeps_before = False

    def keep_bases(self) -> None:
        """From now on keep the last round's model too, as the base of differences."""
        self._keeps_before = True

    def offer(self, download: Download) -> Reference:
        if self.current and self.current.reference != download.reference:
            self.withdraw()
        # What is handed out at a run's end often repeats the download before, so it always gets a base.
        if not self._keeps_before and not download.reference.owner:
            self._before = None
        self.current = download
        return download.reference

    def withdraw(self) -> None:
        """Stop offering the current download. It becomes the base, and the base before it is let go of."""
        if self.current:
            self._before = Download(self.current.reference, self.current.whole)
        self.current = None

    def content_of(self, reference: Reference | None) -> Content | None:
        """The data of a task's input, which its upload may be a difference from."""
        current = self.current
        return current.whole.content if current and current.reference == reference else None

    def content_before(self, held_model_id: str) -> Content | None:
        """The data of the download before the current one, if a site holds that."""
        before = self._before
        return before.whole.content if before and before.reference.id == held_model_id else None


def encode_changes(
    compression: Compression, round: int, new: StoredBundle, old: StoredBundle, owed: Mapping[str, Array]
) -> tuple[Deltas, Model]:
    """Encode the model's change with the download's lossy codec. Return the deltas and the new residuals.

    The model in `new` is overwritten with what a site will rebuild from `old` and the deltas. That way the
    aggregator and the sites hold the same values.
    """
    codec = TensorCodec(compression.download)
    bases = old.section(Section.MODEL)
    deltas = {}
    residuals = {}
    for name, tensor in new.section(Section.MODEL).items():
        info = tensor.info
        key = model_key(name, round)
        sent = send_delta(codec, key, info, tensor.array(), bases[name].array(), owed.get(name))
        if sent is None:
            continue
        tensor[0 : info.size] = sent.received
        deltas[info] = sent.encoded
        if compression.feeds_back(compression.download):
            residuals[name] = sent.residual
    return deltas, residuals
