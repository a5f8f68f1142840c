"""KC, after OpenFL: each value becomes the nearest of `clusters` levels that k-means finds."""

from dataclasses import dataclass

from fedkeel.codec import codebook, symbols
from fedkeel.codec.kmeans import fit_levels
from fedkeel.codec.pipeline import Payload
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import TensorInfo


@dataclass(frozen=True)
class KC:
    """The pipeline that quantizes a tensor to at most `clusters` levels."""

    clusters: int = 6
    name = "KC"

    def takes(self, info: TensorInfo) -> bool:
        return info.size > self.clusters

    def max_payload_bytes(self, info: TensorInfo) -> int:
        return codebook.max_bytes(info, self.clusters)

    def encode(self, info: TensorInfo, values: Array, seed: bytes) -> bytes:
        levels = fit_levels(values, self.clusters)
        return codebook.write(levels, symbols.nearest(levels, values))

    def decode(self, info: TensorInfo, payload: Payload) -> Array:
        return codebook.read(info, payload, self.clusters)
