"""What every pipeline provides."""

from collections.abc import Callable
from typing import Protocol

from fedkeel.tensors.dtypes import Array, Bytes
from fedkeel.tensors.layout import TensorInfo

Decoder = Callable[[Bytes], Array]
"""Takes a payload's next piece and returns the next flattened elements, which may be none yet.

Every piece but the last is a multiple of the layout's alignment long.
"""


class Pipeline(Protocol):
    @property
    def name(self) -> str:
        """The name in manifests and on the wire."""

    def encode(self, tensor: Array) -> Bytes: ...

    def decoder(self, info: TensorInfo, payload_bytes: int) -> Decoder:
        """Raise TensorError, before allocating anything, if such a payload cannot be this tensor."""
