"""SKC, after OpenFL: STC's selection, then KC over the result, zeros included.

The zeros' level is held at 0, so that a value that was dropped changes nothing.
"""

from dataclasses import dataclass

import numpy as np

from fedkeel.codec import codebook, symbols
from fedkeel.codec.kmeans import fit_levels
from fedkeel.codec.pipeline import Payload
from fedkeel.codec.stc import largest
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import TensorInfo


@dataclass(frozen=True)
class SKC:
    """The pipeline that keeps the share `keep` of the values, and quantizes them to `clusters` levels."""

    keep: float = 0.1
    clusters: int = 6
    name = "SKC"

    def takes(self, info: TensorInfo) -> bool:
        return info.size > 1

    def max_payload_bytes(self, info: TensorInfo) -> int:
        return codebook.max_bytes(info, self.clusters)

    def encode(self, info: TensorInfo, values: Array, seed: bytes) -> bytes:
        places = largest(values, self.keep)
        sparse = np.zeros_like(values)
        sparse[places] = values[places]
        levels = fit_levels(sparse, self.clusters, pin_zero=len(places) < len(values))
        zero_index = np.abs(levels).argmin()
        indices = np.full(len(values), zero_index, np.uint8)
        indices[places] = symbols.nearest(levels, values[places])
        return codebook.write(levels, indices)

    def decode(self, info: TensorInfo, payload: Payload) -> Array:
        return codebook.read(info, payload, self.clusters)
