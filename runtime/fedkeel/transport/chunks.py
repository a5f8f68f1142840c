"""Cuts a set of tensors into chunks, and puts one together from chunks.

Chunks that hold only data are framed by hand, which saves protobuf's two copies. They are still
valid Chunk messages, and any other encoding of one is read too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError

from fedkeel import limits
from fedkeel.codec.deltas import Bases, implied_envelope, receiver
from fedkeel.codec.pipeline import Decoder
from fedkeel.codec.tensor_codec import Encoded, Envelope, TensorCodec
from fedkeel.rounds.tasks import Report
from fedkeel.tensors.dtypes import Bytes, TensorError, as_bytes, is_finite
from fedkeel.tensors.key import DELTA, TensorKey
from fedkeel.tensors.layout import ALIGNMENT, Layout, TensorInfo, aligned
from fedkeel.tensors.stored import Region, StoredTensor
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.messages import ProtocolError, write_report

CHUNK_BYTES = 2**20
_HEADERS_PER_CHUNK = 1000
_MAX_LABEL_CHARS = 256
_DATA_TAG = pb.Chunk.DATA_FIELD_NUMBER << 3 | 2
_PADDING = np.zeros(ALIGNMENT, np.uint8)


@dataclass(frozen=True)
class Chunk:
    fields: pb.Chunk
    data: Bytes
    wire_bytes: int


def pack(tensors: Sequence[Encoded], report: Report | None = None) -> Iterator[bytes]:
    """Yield serialized chunks. If there are several, the first holds no data."""
    delta_bytes = [len(tensor.payload) * (DELTA in tensor.envelope.key.tags) for tensor in tensors]
    headers = [] if any(delta_bytes) else [_write_header(tensor.envelope) for tensor in tensors]
    first = pb.Chunk(
        report=write_report(report) if report else None,
        tensor_count=len(tensors),
        delta_bytes=delta_bytes if any(delta_bytes) else None,
        headers=headers[:_HEADERS_PER_CHUNK],
    ).SerializeToString()
    if len(headers) <= _HEADERS_PER_CHUNK and sum(aligned(len(t.payload)) for t in tensors) <= CHUNK_BYTES:
        yield b"".join([first, *_data_chunks(tensors)])
        return
    yield first
    for start in range(_HEADERS_PER_CHUNK, len(headers), _HEADERS_PER_CHUNK):
        yield pb.Chunk(headers=headers[start : start + _HEADERS_PER_CHUNK]).SerializeToString()
    yield from _data_chunks(tensors)


def parse(content: bytes) -> Chunk:
    for prefix_bytes in range(2, 6):
        size = len(content) - prefix_bytes
        if size > 0 and content.startswith(prefix := _data_prefix(size)) and len(prefix) == prefix_bytes:
            return Chunk(pb.Chunk(), np.frombuffer(content, np.uint8, offset=prefix_bytes), len(content))
    try:
        fields = pb.Chunk.FromString(content)
    except DecodeError:
        raise ProtocolError("a chunk is not a valid Chunk message") from None
    return Chunk(fields, np.frombuffer(fields.data, np.uint8), len(content))


class Unpacker:
    """Checks and decodes tensors as they arrive. Nothing is allocated until the headers have passed.

    `expected_key` gives the key that a tensor must have once decoded. With `expected_layout`, the
    names, types and shapes must match it, and without, `max_bytes` bounds their size. Deltas are added to
    what `bases` finds. With `watch_values`, `non_finite` names the tensors that hold NaN or infinity. `feed`
    raises neither for that nor for a damaged payload, because gRPC loses an answer sent while the peer is
    still writing.
    """

    def __init__(
        self,
        codec: TensorCodec,
        expected_key: Callable[[str], TensorKey],
        expected_layout: Layout | None,
        allocate: Callable[[int], Region],
        *,
        bases: Bases | None = None,
        max_bytes: int | None = None,
        watch_values: bool,
    ) -> None:
        self._codec = codec
        self._expected_key = expected_key
        self._expected_layout = expected_layout
        self._allocate = allocate
        self._bases = bases
        self._max_bytes = max_bytes
        self._watch_values = watch_values
        self.non_finite: set[str] = set()
        self._count = 0
        self._envelopes: list[Envelope] = []
        self._incoming: list[_Incoming] = []
        self._damage: str | None = None
        self._position = 0
        self._layout: Layout | None = None
        self._region: Region | None = None

    @property
    def complete(self) -> bool:
        return self._layout is not None and self._position == self._count

    @property
    def has_deltas(self) -> bool:
        return any(DELTA in envelope.key.tags for envelope in self._envelopes)

    def feed(self, chunk: Chunk) -> None:
        if not self._count:
            self._count = chunk.fields.tensor_count
            if not 0 < self._count <= limits.MAX_TENSORS:
                raise TensorError(f"a model has 1 to {limits.MAX_TENSORS} tensors, not {self._count}")
            if chunk.fields.delta_bytes:
                self._take_sizes(chunk.fields.delta_bytes)
        elif not chunk.fields.headers and not len(chunk.data):
            raise ProtocolError("a chunk holds neither headers nor data")
        if chunk.fields.headers:
            self._take_headers(chunk.fields.headers)
        if len(chunk.data):
            self._take_data(chunk.data)

    def result(self) -> tuple[Layout, list[StoredTensor]]:
        if self._layout is None or not self.complete:
            raise ProtocolError("the stream ended before the last tensor")
        if self._damage:
            raise TensorError(self._damage)
        region = self._region or self._allocate(self._layout.nbytes)
        return self._layout, [
            StoredTensor(t.info, region, self._layout.offsets[t.info.name]) for t in self._incoming
        ]

    def _take_headers(self, headers: Sequence[pb.TensorHeader]) -> None:
        if len(self._envelopes) + len(headers) > self._count:
            raise ProtocolError(f"there are more headers than the {self._count} announced")
        for header in headers:
            if sum(map(len, header.tags)) + len(header.tags) + len(header.pipeline) > _MAX_LABEL_CHARS:
                raise ProtocolError(f"the tags and pipeline of tensor {header.name!r:.80} are far too long")
            info = TensorInfo(header.name, header.dtype, tuple(header.shape), header.buffer)
            key = self._expected_key(info.name)._replace(tags=frozenset(header.tags))
            self._envelopes.append(Envelope(key, info, header.pipeline, header.payload_bytes))
            # One more than the model has is enough to name a tensor that does not belong.
            if self._expected_layout and len(self._envelopes) > len(self._expected_layout):
                self._open_tensors()
        if len(self._envelopes) == self._count:
            self._open_tensors()

    def _take_sizes(self, delta_bytes: Sequence[int]) -> None:
        if self._expected_layout is None:
            raise TensorError("the tensors are deltas, and there is no model to add them to")
        if not len(delta_bytes) == self._count == len(self._expected_layout):
            raise TensorError(f"the model has {len(self._expected_layout)} tensors, not {len(delta_bytes)}")
        self._envelopes = [
            implied_envelope(self._codec, self._expected_key(info.name), info, nbytes)
            for info, nbytes in zip(self._expected_layout, delta_bytes, strict=True)
        ]
        self._open_tensors()

    def _open_tensors(self) -> None:
        layout = Layout(envelope.info for envelope in self._envelopes)
        if self._expected_layout:
            self._expected_layout.require_same(layout)
        elif self._max_bytes is not None and layout.nbytes > self._max_bytes:
            raise TensorError(
                f"the model takes {layout.nbytes:,} bytes, and the aggregator's machine has "
                f"{self._max_bytes:,} of memory; share fewer tensors, or use a larger machine"
            )
        for envelope in self._envelopes:
            decoder = receiver(self._codec, envelope, self._expected_key(envelope.info.name), self._bases)
            offset = layout.offsets[envelope.info.name]
            self._incoming.append(_Incoming(envelope.info, decoder, envelope.payload_bytes, offset))
        self._layout = layout
        self._skip_finished()

    def _take_data(self, data: Bytes) -> None:
        if self._layout is None or len(data) % ALIGNMENT:
            raise ProtocolError(f"data must follow all headers, in multiples of {ALIGNMENT} bytes")
        while len(data):
            if self.complete:
                raise ProtocolError("there is data after the last tensor")
            tensor = self._incoming[self._position]
            piece = data[: tensor.payload_bytes_left]
            if not self._damage:
                self._decode(tensor, piece, self._layout)
            tensor.payload_bytes_left -= len(piece)
            data = data[aligned(len(piece)) :]
            self._skip_finished()

    def _decode(self, tensor: "_Incoming", piece: Bytes, layout: Layout) -> None:
        try:
            values = tensor.decoder(piece)
        except TensorError as error:
            self._damage = str(error)
            return
        if not len(values):
            return
        if self._watch_values and not is_finite(values):
            self.non_finite.add(tensor.info.name)
        self._region = self._region or self._allocate(layout.nbytes)
        self._region.write(tensor.offset, as_bytes(values))
        tensor.offset += values.nbytes

    def _skip_finished(self) -> None:
        while self._position < self._count and not self._incoming[self._position].payload_bytes_left:
            self._position += 1


@dataclass(slots=True)
class _Incoming:
    info: TensorInfo
    decoder: Decoder
    payload_bytes_left: int
    offset: int
    """Where in the region its next elements go."""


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


def _data_chunks(tensors: Sequence[Encoded]) -> Iterator[bytes]:
    pieces: list[memoryview] = []
    size = 0
    for tensor in tensors:
        for rest in (tensor.payload, _PADDING[: -len(tensor.payload) % ALIGNMENT]):
            while len(rest):
                piece, rest = rest[: CHUNK_BYTES - size], rest[CHUNK_BYTES - size :]
                pieces.append(piece.data)
                size += len(piece)
                if size == CHUNK_BYTES:
                    yield b"".join([_data_prefix(size), *pieces])
                    pieces, size = [], 0
    if size:
        yield b"".join([_data_prefix(size), *pieces])


def _data_prefix(size: int) -> bytes:
    """The data field's tag, and its length as a varint."""
    prefix = bytearray([_DATA_TAG])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)
