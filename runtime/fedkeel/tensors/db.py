"""The store through which every tensor in the aggregator passes, after OpenFL's TensorDB.

It holds the newest model, and the uploads that wait for their turn. Unlike OpenFL's, it gives each upload
away as soon as that can be combined, so that memory does not grow with the number of sites.
"""

import threading
from collections.abc import Iterable, Mapping

from fedkeel.tensors.key import TensorKey
from fedkeel.tensors.stored import StoredTensor


class TensorDB:
    """Tensors by their keys. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tensors: dict[TensorKey, StoredTensor] = {}

    def cache(self, tensors: Mapping[TensorKey, StoredTensor]) -> None:
        """Store all of `tensors` in one step."""
        with self._lock:
            self._tensors.update(tensors)

    def get(self, key: TensorKey) -> StoredTensor | None:
        with self._lock:
            return self._tensors.get(key)

    def take(self, keys: Iterable[TensorKey]) -> list[StoredTensor]:
        """Remove these tensors, and return them."""
        with self._lock:
            return [self._tensors.pop(key) for key in keys]

    def drop_before(self, round: int) -> None:
        with self._lock:
            self._tensors = {key: tensor for key, tensor in self._tensors.items() if key.round >= round}
