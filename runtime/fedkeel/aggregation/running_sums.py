"""Running sums of a model's tensors, which lie in a region and so may be larger than memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import Allocate, allocate_tensors, places

Term = Callable[[TensorInfo, slice], Array]
"""Returns an array with one block of what is to be added."""


class RunningSums:
    """One sum for each tensor. The sums start at 0, and are added to in place."""

    def __init__(self, infos: Sequence[TensorInfo], allocate: Allocate, dtype_name: str = "float64") -> None:
        self._dtype_name = dtype_name
        wide = (replace(info, dtype_name=dtype_name) for info in infos)
        self._sums = dict(zip(infos, allocate_tensors(wide, allocate), strict=True))
        self._is_empty = True
        self._blocks_done = 0
        """How far the term that is being added has got."""
        self._unwritten: Array | None = None
        """The next block's new values. A write that fails halfway may have destroyed its old ones."""

    def add(self, term: Term) -> None:
        """Add a term to the sums. After an OSError, call this with the same term to add the rest."""
        with np.errstate(over="ignore", invalid="ignore"):
            for info, place in islice(self._blocks(), self._blocks_done, None):
                if self._unwritten is None:
                    self._unwritten = self._added(info, place, term(info, place))
                self._sums[info][place] = self._unwritten
                self._unwritten = None
                self._blocks_done += 1
        self._blocks_done = 0
        self._is_empty = False

    def block(self, info: TensorInfo, place: slice) -> Array:
        """Return one block of a sum. The caller must not change it."""
        if self._is_empty:
            return np.zeros(place.stop - place.start, self._dtype_name)
        return self._sums[info][place]

    def _added(self, info: TensorInfo, place: slice, values: Array) -> Array:
        # A block in memory is a view, so this adds in place, and writing it back copies nothing.
        total = self.block(info, place)
        total += values
        return total

    def _blocks(self) -> Iterator[tuple[TensorInfo, slice]]:
        for info in self._sums:
            for place in places(info.size):
                yield info, place
