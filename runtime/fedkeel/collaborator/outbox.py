"""An update on its way out under a lossy codec.

The buffer holds the whole bundle, and after it the payloads of the tensors that go up as deltas. The
learner's process encodes those, because their residuals are saved with the learner's state.
"""

from collections.abc import Mapping, Sequence

from fedkeel.codec.deltas import send_delta
from fedkeel.codec.tensor_codec import Encoded, Envelope, TensorCodec
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.key import TensorKey, trained_key
from fedkeel.tensors.layout import Section, TensorInfo
from fedkeel.tensors.shared_buffer import SharedBuffer


class Outbox:
    """The buffer of an update that is sent as deltas.

    The learner's process calls `add_deltas`, and the site's own process then calls `upload`.
    """

    def __init__(self, buffer: SharedBuffer, layout: BundleLayout, site: str, round: int) -> None:
        self._buffer = buffer
        self._layout = layout
        self._site = site
        self._round = round

    def add_deltas(
        self, codec: TensorCodec, base: Model, owed: Mapping[str, Array]
    ) -> tuple[list[Envelope], Model]:
        """Return the deltas' envelopes, and the new residuals."""
        model = self._bundle()[Section.MODEL]
        deltas = []
        residuals = {}
        for info in self._layout.sections[Section.MODEL]:
            name = info.name
            if sent := send_delta(codec, self._key(info), info, model[name], base[name], owed.get(name)):
                deltas.append(sent.encoded)
                residuals[name] = sent.residual
        envelopes = [delta.envelope for delta in deltas]
        for delta, place in zip(deltas, self._deltas(envelopes), strict=True):
            place.payload[:] = delta.payload
        return envelopes, residuals

    def upload(self, envelopes: Sequence[Envelope]) -> list[Encoded]:
        """Return every tensor: as its delta if it has one, and otherwise whole."""
        deltas = {delta.envelope.info: delta for delta in self._deltas(envelopes)}
        lossless = TensorCodec()
        return [
            deltas.get(info) or lossless.compress(self._key(info), info, values)
            for info, values in self._bundle().arrays().items()
        ]

    def _bundle(self) -> Bundle:
        return Bundle(self._layout, self._buffer.view(self._layout.nbytes))

    def _key(self, info: TensorInfo) -> TensorKey:
        return trained_key(info.name, self._round, self._site)

    def _deltas(self, envelopes: Sequence[Envelope]) -> list[Encoded]:
        start = self._layout.nbytes
        found = []
        content = self._buffer.view(start + sum(envelope.payload_bytes for envelope in envelopes))
        for envelope in envelopes:
            found.append(Encoded(envelope, content[start : start + envelope.payload_bytes]))
            start += envelope.payload_bytes
        return found
