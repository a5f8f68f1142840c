"""A trained model on its way out.

The buffer holds the whole model, and after it the payloads of the tensors that go up as lossy deltas. The
learner's process encodes those, because their residuals are saved with the learner's state.
"""

from collections.abc import Mapping, Sequence

from fedkeel.codec.deltas import send_delta
from fedkeel.codec.tensor_codec import Encoded, Envelope, TensorCodec
from fedkeel.collaborator.process.ipc import SharedBuffer
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout


class Outbox:
    def __init__(self, buffer: SharedBuffer, layout: Layout, site: str, round: int) -> None:
        self._buffer = buffer
        self._layout = layout
        self._keys = {info.name: trained_key(info.name, round, site) for info in layout}

    def model(self) -> Model:
        return self._layout.views(self._buffer.view(self._layout.nbytes))

    def add_deltas(
        self, codec: TensorCodec, base: Model, owed: Mapping[str, Array]
    ) -> tuple[list[Envelope], Model]:
        """Return the deltas' envelopes, and the new residuals."""
        model, deltas, residuals = self.model(), [], {}
        for info in self._layout:
            name = info.name
            if sent := send_delta(codec, self._keys[name], info, model[name], base[name], owed.get(name)):
                deltas.append(sent.encoded)
                residuals[name] = sent.residual
        envelopes = [delta.envelope for delta in deltas]
        for delta, place in zip(deltas, self._deltas(envelopes), strict=True):
            place.payload[:] = delta.payload
        return envelopes, residuals

    def upload(self, envelopes: Sequence[Envelope]) -> list[Encoded]:
        deltas = {delta.envelope.info.name: delta for delta in self._deltas(envelopes)}
        codec, model = TensorCodec(), self.model()
        return [
            deltas.get(info.name) or codec.compress(self._keys[info.name], info, model[info.name])
            for info in self._layout
        ]

    def _deltas(self, envelopes: Sequence[Envelope]) -> list[Encoded]:
        start, found = self._layout.nbytes, []
        content = self._buffer.view(start + sum(envelope.payload_bytes for envelope in envelopes))
        for envelope in envelopes:
            found.append(Encoded(envelope, content[start : start + envelope.payload_bytes]))
            start += envelope.payload_bytes
        return found
