"""Cuts a bundle into chunks.

A chunk's data is framed by hand and put first, which saves protobuf's two copies on each side. It is still a
valid Chunk message, and any other encoding of one is read too.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import numpy as np
from google.protobuf.message import DecodeError

from fedkeel.codec.deltas import whole_envelope
from fedkeel.codec.tensor_codec import Encoded, Envelope
from fedkeel.protocol.tasks import Report
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.dtypes import Bytes
from fedkeel.tensors.flat_names import flat_name, from_flat_name
from fedkeel.tensors.key import DELTA, TensorKey
from fedkeel.tensors.layout import Section, TensorInfo
from fedkeel.tensors.stored import StoredBundle
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.content import Content
from fedkeel.transport.framing import frame, unframe
from fedkeel.transport.messages import ProtocolError, write_report

CHUNK_BYTES = 2**20
_HEADERS_PER_CHUNK = 1000
_NAMED_SECTIONS = frozenset(Section) - {Section.MODEL, Section.OPTIMIZER}
"""The sections that a header names. The other two travel as they did in the first release."""


@dataclass(frozen=True)
class Chunk:
    """One message of a transfer, as it has been received."""

    fields: pb.Chunk
    data: Bytes


@dataclass(frozen=True)
class Parcel:
    """A bundle that is ready to travel. Its payloads are not copied until each chunk is due."""

    openings: tuple[bytes, ...] = (b"",)
    """The serialized fields of the chunks that come before the data."""
    content: Content = field(default_factory=Content)
    infos: Iterable[TensorInfo] = ()

    @classmethod
    def of(cls, tensors: Sequence[Encoded]) -> Self:
        content = Content.of(tensor.payload for tensor in tensors)
        infos = [tensor.envelope.info for tensor in tensors]
        delta_bytes = [len(tensor.payload) if DELTA in tensor.envelope.key.tags else 0 for tensor in tensors]
        if any(delta_bytes):
            # The receiver holds the model before, and so needs no headers, which could outweigh the deltas.
            opening = pb.Chunk(tensor_count=len(tensors), delta_bytes=delta_bytes).SerializeToString()
            return cls((opening,), content, infos)
        return cls(_openings([_write_header(tensor.envelope) for tensor in tensors]), content, infos)

    @classmethod
    def of_bundle(cls, bundle: StoredBundle, key: TensorKey) -> Self:
        """Give the same bytes as `of` does for lossless tensors with keys like this one, but sooner."""
        return cls(_usual_openings(bundle.layout, key.tags), Content.of_bundle(bundle), bundle.layout)

    def names(self) -> list[str]:
        """The tensors' names, as they are on the wire."""
        return [flat_name(info) for info in self.infos]

    def fits_one_chunk(self, max_bytes: int | None = None) -> bool:
        limit = CHUNK_BYTES if max_bytes is None else min(CHUNK_BYTES, max_bytes)
        return len(self.openings) == 1 and self.content.nbytes <= limit

    def chunks(
        self,
        report: Report | None = None,
        *,
        keep_open: bool = False,
        max_first_bytes: int | None = None,
        start: pb.Start | None = None,
    ) -> Iterator[bytes]:
        """Yield serialized chunks. If there are several, the first holds no data.

        A paced transfer takes only the first from here, and a Sender cuts the rest.
        """
        written = write_report(report) if report else None
        first = pb.Chunk(report=written, keep_open=keep_open, start=start).SerializeToString()
        if self.fits_one_chunk(max_first_bytes):
            yield frame(self.content.pieces(0, self.content.nbytes), first + self.openings[0])
            return
        yield first + self.openings[0]
        yield from self.openings[1:]
        for offset in range(0, self.content.nbytes, CHUNK_BYTES):
            yield frame(self.content.pieces(offset, CHUNK_BYTES))


def parse(content: bytes | memoryview) -> Chunk:
    data, rest = unframe(content)
    try:
        fields = pb.Chunk.FromString(rest)
    except DecodeError:
        raise ProtocolError("a chunk is not a valid Chunk message") from None
    return Chunk(fields, np.frombuffer(fields.data or data, np.uint8))


@lru_cache(4)
def usual_headers(layout: BundleLayout, tags: frozenset[str]) -> list[pb.TensorHeader]:
    """The headers of a bundle that travels whole and lossless. A model's are the same in every round."""
    return [_write_header(whole_envelope(TensorKey(i.name, "", 0, tags), i)) for i in layout]


@lru_cache(4)
def _usual_openings(layout: BundleLayout, tags: frozenset[str]) -> tuple[bytes, ...]:
    return _openings(usual_headers(layout, tags))


def _openings(headers: Sequence[pb.TensorHeader]) -> tuple[bytes, ...]:
    chunks = [pb.Chunk(tensor_count=len(headers), headers=headers[:_HEADERS_PER_CHUNK])]
    for start in range(_HEADERS_PER_CHUNK, len(headers), _HEADERS_PER_CHUNK):
        chunks.append(pb.Chunk(headers=headers[start : start + _HEADERS_PER_CHUNK]))
    return tuple(chunk.SerializeToString() for chunk in chunks)


def read_header(header: pb.TensorHeader) -> TensorInfo:
    if not header.section:
        section, name = from_flat_name(header.name)
    elif header.section in _NAMED_SECTIONS:
        section = Section(header.section)
        name = header.name
    else:
        raise ProtocolError(f"tensor {header.name!r:.80} is in the unknown section {header.section!r:.40}")
    return TensorInfo(name, header.dtype, tuple(header.shape), header.buffer, section)


def _write_header(envelope: Envelope) -> pb.TensorHeader:
    info = envelope.info
    return pb.TensorHeader(
        name=flat_name(info),
        dtype=info.dtype_name,
        shape=info.shape,
        buffer=info.buffer,
        tags=sorted(envelope.key.tags),
        pipeline=envelope.pipeline,
        payload_bytes=envelope.payload_bytes,
        section=info.section if info.section in _NAMED_SECTIONS else "",
    )
