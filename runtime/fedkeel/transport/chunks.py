"""Cuts a set of tensors into chunks.

A chunk's data is framed by hand and put first, which saves protobuf's two copies on each side. It is still a
valid Chunk message, and any other encoding of one is read too.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from google.protobuf.message import DecodeError

from fedkeel.codec.deltas import whole_envelope
from fedkeel.codec.tensor_codec import Encoded, Envelope, TensorCodec
from fedkeel.protocol.tasks import Report
from fedkeel.tensors.dtypes import Bytes
from fedkeel.tensors.key import DELTA, TensorKey
from fedkeel.tensors.layout import ALIGNMENT, Layout, aligned
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.framing import frame, unframe
from fedkeel.transport.messages import ProtocolError, write_report

CHUNK_BYTES = 2**20
_HEADERS_PER_CHUNK = 1000
_PADDING = np.zeros(ALIGNMENT, np.uint8)


@dataclass(frozen=True)
class Chunk:
    fields: pb.Chunk
    data: Bytes


@dataclass(frozen=True)
class Parcel:
    """Tensors that are ready to travel. Their payloads are not copied until each chunk is due."""

    openings: tuple[bytes, ...] = (b"",)
    """The serialized fields of the chunks that come before the data."""
    payloads: tuple[Bytes, ...] = ()
    names: Collection[str] = ()

    @classmethod
    def of(cls, tensors: Sequence[Encoded]) -> Self:
        payloads, names = tuple(t.payload for t in tensors), [t.envelope.info.name for t in tensors]
        if any(sizes := [len(t.payload) * (DELTA in t.envelope.key.tags) for t in tensors]):
            return cls(
                (pb.Chunk(tensor_count=len(sizes), delta_bytes=sizes).SerializeToString(),), payloads, names
            )
        return cls(_openings([_write_header(tensor.envelope) for tensor in tensors]), payloads, names)

    @classmethod
    def of_model(cls, layout: Layout, buffer: Bytes, key: TensorKey) -> Self:
        """The same bytes as `of` gives for lossless tensors with keys like this one, at less cost."""
        codec, runs = TensorCodec(), layout.fused.views(buffer)
        encoded = (codec.compress(key._replace(name=i.name), i, runs[i.name]) for i in layout.fused)
        return cls(
            _usual_openings(layout, key.tags), tuple(tensor.payload for tensor in encoded), layout.offsets
        )

    def fits_one_chunk(self, max_bytes: int | None = None) -> bool:
        nbytes = sum(aligned(len(payload)) for payload in self.payloads)
        return len(self.openings) == 1 and nbytes <= min(CHUNK_BYTES, max_bytes or CHUNK_BYTES)

    def chunks(
        self, report: Report | None = None, *, keep_open: bool = False, max_first_bytes: int | None = None
    ) -> Iterator[bytes]:
        """Yield serialized chunks. If there are several, the first holds no data."""
        first = pb.Chunk(
            report=write_report(report) if report else None, keep_open=keep_open
        ).SerializeToString()
        if self.fits_one_chunk(max_first_bytes):
            yield frame(next(self._pieces(), []), first + self.openings[0])
            return
        yield first + self.openings[0]
        yield from self.openings[1:]
        yield from map(frame, self._pieces())

    def _pieces(self) -> Iterator[list[memoryview]]:
        pieces: list[memoryview] = []
        size = 0
        for payload in self.payloads:
            for rest in (payload, _PADDING[: -len(payload) % ALIGNMENT]):
                while len(rest):
                    piece, rest = rest[: CHUNK_BYTES - size], rest[CHUNK_BYTES - size :]
                    pieces.append(piece.data)
                    size += len(piece)
                    if size == CHUNK_BYTES:
                        yield pieces
                        pieces, size = [], 0
        if size:
            yield pieces


def parse(content: bytes | memoryview) -> Chunk:
    data, rest = unframe(content)
    try:
        fields = pb.Chunk.FromString(rest)
    except DecodeError:
        raise ProtocolError("a chunk is not a valid Chunk message") from None
    return Chunk(fields, np.frombuffer(fields.data or data, np.uint8))


@lru_cache(4)
def usual_headers(layout: Layout, tags: frozenset[str]) -> list[pb.TensorHeader]:
    """A whole lossless model's headers, which are the same in every round."""
    return [_write_header(whole_envelope(TensorKey(i.name, "", 0, tags), i)) for i in layout]


@lru_cache(4)
def _usual_openings(layout: Layout, tags: frozenset[str]) -> tuple[bytes, ...]:
    return _openings(usual_headers(layout, tags))


def _openings(headers: Sequence[pb.TensorHeader]) -> tuple[bytes, ...]:
    return tuple(
        pb.Chunk(
            tensor_count=0 if start else len(headers), headers=headers[start : start + _HEADERS_PER_CHUNK]
        ).SerializeToString()
        for start in range(0, len(headers) or 1, _HEADERS_PER_CHUNK)
    )


def _write_header(envelope: Envelope) -> pb.TensorHeader:
    return pb.TensorHeader(
        name=envelope.info.name,
        dtype=envelope.info.dtype_name,
        shape=envelope.info.shape,
        buffer=envelope.info.buffer,
        tags=sorted(envelope.key.tags),
        pipeline=envelope.pipeline,
        payload_bytes=envelope.payload_bytes,
    )
