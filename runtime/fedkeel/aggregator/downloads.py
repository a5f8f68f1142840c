"""A model as sites get it. It is encoded once for all of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from fedkeel.codec.deltas import send_delta
from fedkeel.codec.tensor_codec import Encoded, TensorCodec
from fedkeel.spec.compression import Compression
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.key import model_key
from fedkeel.tensors.layout import Layout
from fedkeel.transport.chunks import pack


@dataclass(frozen=True)
class Deltas:
    base_id: str
    tensors: Mapping[str, Encoded]


@dataclass(frozen=True)
class Download:
    model_id: str
    whole: tuple[bytes, ...]
    base_id: str = ""
    from_base: tuple[bytes, ...] = ()

    @classmethod
    def of(
        cls, model_id: str, round: int, layout: Layout, model: Model, deltas: Deltas | None = None
    ) -> Self:
        codec = TensorCodec()
        whole = {i.name: codec.compress(model_key(i.name, round), i, model[i.name]) for i in layout}
        chunks = tuple(pack(list(whole.values())))
        if not (deltas and deltas.tensors):
            return cls(model_id, chunks)
        return cls(model_id, chunks, deltas.base_id, tuple(pack(list({**whole, **deltas.tensors}.values()))))

    def chunks_for(self, held_model_id: str) -> tuple[bytes, ...]:
        return self.from_base if self.from_base and held_model_id == self.base_id else self.whole


def narrow_to_codec(
    compression: Compression, round: int, layout: Layout, model: Model, base: Model, owed: Mapping[str, Array]
) -> tuple[dict[str, Encoded], Model]:
    """Put into `model` what a site that holds `base` will rebuild. Return the deltas and the residuals."""
    codec, deltas, residuals = TensorCodec(compression.download), {}, {}
    for info in layout if codec.is_lossy else ():
        name = info.name
        if sent := send_delta(codec, model_key(name, round), info, model[name], base[name], owed.get(name)):
            model[name], deltas[name] = sent.received, sent.encoded
            if compression.feeds_back(compression.download):
                residuals[name] = sent.residual
    return deltas, residuals
