"""Puts a bundle together from chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedkeel import limits
from fedkeel.codec.deltas import Bases, implied_envelope, receiver, whole_envelope
from fedkeel.codec.pipeline import Decoder
from fedkeel.codec.tensor_codec import Envelope, TensorCodec
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.dtypes import Array, Bytes, TensorError, as_bytes, is_finite
from fedkeel.tensors.key import DELTA, TensorKey
from fedkeel.tensors.layout import ALIGNMENT, Section, TensorInfo, aligned
from fedkeel.tensors.stored import Region, StoredBundle
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.chunks import Chunk, read_header, usual_headers
from fedkeel.transport.messages import ProtocolError

_MAX_LABEL_CHARS = 256
_MAX_GATHERED_BYTES = 2**18


class Unpacker:
    """Checks and decodes a bundle as its chunks arrive. Nothing is allocated until the headers have passed.

    - `expected_key` gives the key that a tensor must have once it is decoded.
    - With `expected_layout`, names, types and shapes must match it. Without, `max_bytes` bounds the size.
    - A delta is added to the tensor that `bases` finds. Only the model's tensors can be deltas.
    - A lossy payload is decoded whole. With `spool`, a long one waits there until it has all arrived.
    - With `watch_values`, `non_finite` has the tensors that may hold NaN or infinity.
    - If the headers are exactly those of the expected layout, or else of `likely_layout`, they are not parsed
      again, and the tensors are decoded fused.

    `feed` does not raise for bad values or a damaged payload, because gRPC loses an answer that is sent while
    the peer is still writing. `result` does.
    """

    def __init__(
        self,
        codec: TensorCodec,
        expected_key: Callable[[str], TensorKey],
        expected_layout: BundleLayout | None,
        allocate: Callable[[int], Region],
        *,
        bases: Bases | None = None,
        max_bytes: int | None = None,
        likely_layout: BundleLayout | None = None,
        spool: Callable[[int], Region] | None = None,
        watch_values: bool,
    ) -> None:
        self._codec = codec
        self._expected_key = expected_key
        self._expected_layout = expected_layout
        self._allocate = allocate
        self._spool = spool
        self._bases = bases
        self._max_bytes = max_bytes
        self._watch_values = watch_values
        self._likely_layout = expected_layout or likely_layout
        self._usual_so_far = 0
        self._suspects: set[TensorInfo] = set()
        self._count = 0
        self._envelopes: list[Envelope] = []
        self._pending: list[_Pending] = []
        self._damage: str | None = None
        self._position = 0
        self._layout: BundleLayout | None = None
        self._region: Region | None = None

    @property
    def complete(self) -> bool:
        return self._layout is not None and self._position == len(self._pending)

    @property
    def non_finite(self) -> set[TensorInfo]:
        if self._layout is None:
            return set()
        return {info for unit in self._suspects for info in self._layout.covered_by(unit)}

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

    def result(self) -> StoredBundle:
        if self._layout is None or not self.complete:
            raise ProtocolError("the stream ended before the last tensor")
        if self._damage:
            raise TensorError(self._damage)
        return StoredBundle(self._layout, self._region or self._allocate(self._layout.nbytes))

    def _take_headers(self, headers: Sequence[pb.TensorHeader]) -> None:
        if self._layout or len(self._envelopes) + len(headers) > self._count:
            raise ProtocolError(f"there are more headers than the {self._count} announced")
        if self._likely_layout and len(self._likely_layout) == self._count:
            self._compare_headers(headers, self._likely_layout)
        else:
            self._parse_headers(headers)

    def _compare_headers(self, headers: Sequence[pb.TensorHeader], likely: BundleLayout) -> None:
        usual = usual_headers(likely, self._expected_key("").tags)
        start = self._usual_so_far
        if list(headers) != usual[start : start + len(headers)]:
            self._likely_layout = None
            self._take_headers([*usual[:start], *headers])
            return
        self._usual_so_far += len(headers)
        if self._usual_so_far == self._count:
            self._envelopes = [whole_envelope(self._expected_key(info.name), info) for info in likely.fused]
            self._start_decoding(likely)

    def _parse_headers(self, headers: Sequence[pb.TensorHeader]) -> None:
        for header in headers:
            if sum(map(len, header.tags)) + len(header.tags) + len(header.pipeline) > _MAX_LABEL_CHARS:
                raise ProtocolError(f"the tags and pipeline of tensor {header.name!r:.80} are far too long")
            info = read_header(header)
            key = self._expected_key(info.name)._replace(tags=frozenset(header.tags))
            self._envelopes.append(Envelope(key, info, header.pipeline, header.payload_bytes))
            # Once there is one header too many, the check can name a tensor that does not belong.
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
        layout = BundleLayout.of(envelope.info for envelope in self._envelopes)
        if self._expected_layout:
            self._expected_layout.require_same(layout)
        elif self._max_bytes is not None and layout.nbytes > self._max_bytes:
            raise TensorError(
                f"the tensors take {layout.nbytes:,} bytes, and the aggregator has room for "
                f"{self._max_bytes:,}; share fewer tensors, or give it more scratch space (for sums, memory)"
            )
        self._start_decoding(self._expected_layout or layout)

    def _start_decoding(self, layout: BundleLayout) -> None:
        for envelope in self._envelopes:
            info = envelope.info
            bases = self._bases if info.section is Section.MODEL else None
            decoder = receiver(self._codec, envelope, self._expected_key(info.name), bases)
            if self._spool and DELTA in envelope.key.tags and envelope.payload_bytes > _MAX_GATHERED_BYTES:
                decoder = _Spooled(decoder, envelope, self._spool)
            self._pending.append(_Pending(info, decoder, envelope.payload_bytes, layout.offset_of(info)))
        self._layout = layout
        self._skip_finished()

    def _take_data(self, data: Bytes) -> None:
        if self._layout is None or len(data) % ALIGNMENT:
            raise ProtocolError(f"data must follow all headers, in multiples of {ALIGNMENT} bytes")
        while len(data):
            if self.complete:
                raise ProtocolError("there is data after the last tensor")
            tensor = self._pending[self._position]
            piece = data[: tensor.payload_bytes_left]
            if not self._damage:
                self._decode(tensor, piece, self._layout)
            tensor.payload_bytes_left -= len(piece)
            data = data[aligned(len(piece)) :]
            self._skip_finished()

    def _decode(self, tensor: "_Pending", piece: Bytes, layout: BundleLayout) -> None:
        try:
            values = tensor.decoder(piece)
        except TensorError as error:
            self._damage = str(error)
            return
        if not len(values):
            return
        if self._watch_values and not is_finite(values):
            self._suspects.add(tensor.info)
        self._region = self._region or self._allocate(layout.nbytes)
        self._region.write(tensor.offset, as_bytes(values))
        tensor.offset += values.nbytes

    def _skip_finished(self) -> None:
        while not self.complete and not self._pending[self._position].payload_bytes_left:
            self._position += 1


class _Spooled:
    """A decoder that collects its payload in a region, so that many slow uploads do not fill the memory."""

    def __init__(self, decode: Decoder, envelope: Envelope, allocate: Callable[[int], Region]) -> None:
        self._decode = decode
        self._nbytes = envelope.payload_bytes
        self._allocate = allocate
        self._region: Region | None = None
        self._offset = 0

    def __call__(self, piece: Bytes) -> Array:
        if len(piece) == self._nbytes:
            return self._decode(piece)
        region = self._region or self._allocate(self._nbytes)
        region.write(self._offset, piece)
        self._offset += len(piece)
        if self._offset < self._nbytes:
            self._region = region
            return piece[:0]
        self._region = None
        return self._decode(region.read(0, self._nbytes))


@dataclass(slots=True)
class _Pending:
    """A tensor whose payload has yet to arrive in full."""

    info: TensorInfo
    decoder: Decoder
    payload_bytes_left: int
    offset: int
    """Where in the region its next elements go."""
