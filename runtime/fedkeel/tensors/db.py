"""The store through which every tensor passes, after OpenFL's TensorDB.

Unlike OpenFL's, it can fold contributions in one at a time and drop them, so memory does not grow
with the number of sites. The total weight is unknown until the last one, so weights are raw, and
the rule normalises them.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from fedkeel.tensors.dtypes import Array, is_float
from fedkeel.tensors.key import TensorKey
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredTensor


class Combiner(Protocol):
    """Combines one tensor across sites."""

    def add(self, tensor: StoredTensor, weight: float) -> None: ...

    def absorb(self) -> None:
        """Let go of the tensors added so far, unless the rule needs them all at once."""

    def write(self, result: Array) -> None:
        """Fill a flat array, of the tensor's own type or, for a float, of a wider one."""


Rule = Callable[[TensorInfo], Combiner]


@dataclass
class _Partial:
    info: TensorInfo
    combiner: Combiner
    weights: dict[str, float]


class TensorDB:
    """Thread-safe. Combining has its own lock, so it never holds up `cache` and `get`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._combining = threading.RLock()
        self._tensors: dict[TensorKey, StoredTensor] = {}
        self._partials: dict[TensorKey, _Partial] = {}

    def cache(self, tensors: Mapping[TensorKey, StoredTensor]) -> None:
        """Store all of `tensors` in one step."""
        with self._lock:
            self._tensors.update(tensors)

    def get(self, key: TensorKey) -> StoredTensor | None:
        with self._lock:
            return self._tensors.get(key)

    def __getitem__(self, key: TensorKey) -> StoredTensor:
        with self._lock:
            return self._tensors[key]

    def discard(self, keys: Iterable[TensorKey]) -> None:
        with self._lock:
            for key in keys:
                self._tensors.pop(key, None)

    def fold(self, key: TensorKey, site: str, weight: float, rule: Rule) -> None:
        """Move one site's contribution into the aggregate of `key`. Sites must come in name order."""
        with self._combining:
            self._add(key, site, weight, rule).combiner.absorb()

    def aggregate(
        self, key: TensorKey, weights: Mapping[str, float], rule: Rule, into: Array | None = None
    ) -> StoredTensor | None:
        """Return the cached aggregate, else finish and cache it. None if a contribution is missing.

        Without `into`, floats come as float64, so that a small change to a narrow one reaches the optimizer.
        """
        with self._combining:
            if cached := self.get(key):
                return cached
            folded = self._partials[key].weights if key in self._partials else {}
            if not folded.items() <= weights.items() or not sum(weights.values()) > 0:
                raise ValueError(f"the weights for {key.name!r} must be positive and include those folded")
            waiting = sorted(weights.keys() - folded.keys())
            if any(self.get(key.from_site(site)) is None for site in waiting):
                return None
            for site in waiting:
                self._add(key, site, weights[site], rule)
            partial = self._partials.pop(key)
            info = partial.info
            if into is None:
                info = replace(info, dtype_name="float64") if is_float(info.dtype) else info
                into = np.empty(info.shape, info.dtype)
            partial.combiner.write(into.reshape(-1))
            result = StoredTensor.wrap(info, into)
            self.cache({key: result})
            return result

    def clean_up(self, keep_rounds: int = 1) -> None:
        """Keep the newest `keep_rounds` rounds. A negative number keeps everything."""
        if keep_rounds < 0:
            return
        with self._combining, self._lock:
            oldest = max((key.round for key in self._tensors), default=0) - keep_rounds + 1
            self._tensors = {k: v for k, v in self._tensors.items() if k.round >= oldest}
            self._partials = {k: v for k, v in self._partials.items() if k.round >= oldest}

    def _add(self, key: TensorKey, site: str, weight: float, rule: Rule) -> _Partial:
        partial = self._partials.get(key)
        if partial and site <= (last := next(reversed(partial.weights))):
            raise ValueError(f"{site} cannot be folded into {key.name!r} after {last}")
        with self._lock:
            tensor = self._tensors.pop(key.from_site(site))
        if partial is None:
            partial = self._partials[key] = _Partial(tensor.info, rule(tensor.info), {})
        partial.combiner.add(tensor, weight)
        partial.weights[site] = weight
        return partial
