"""The totals of the sites' sums. Weights are ignored.

Integers and booleans are added exactly, and give int64. Floats are added in float64. If one site sends an
integer where another sends a float, as `sum([])` does, the total is a float. The totals are held in memory,
because the workflow gets them as arrays.
"""

import numpy as np

from fedkeel.aggregation.reducer import Context, Contribution, Reduced, Sink
from fedkeel.tensors.dtypes import Array, is_finite, is_float
from fedkeel.tensors.layout import Section, TensorInfo
from fedkeel.tensors.stored import StoredTensor

Shapes = dict[str, tuple[int, ...]]

_HALF_BITS = 32
_LOW_HALF = 2**_HALF_BITS - 1


class CannotAdd(Exception):
    """The sites' sums have no total, so the run fails. The message says why, and what to change."""


class Sum:
    """Adds up uploads that have the same names and shapes. The first site's upload sets those."""

    def __init__(self, context: Context) -> None:
        self._first_site = ""
        self._totals: dict[str, _Total] = {}

    def add(self, contribution: Contribution) -> None:
        if not self._first_site:
            self._first_site = contribution.site
            self._totals = {info.name: _Total(info) for info in contribution.tensors}
        expected = {name: total.shape for name, total in self._totals.items()}
        found = {info.name: info.shape for info in contribution.tensors}
        require_same_shapes(self._first_site, expected, contribution.site, found)
        for info, tensor in contribution.tensors.items():
            self._totals[info.name].add(tensor)

    def finish(self) -> Reduced:
        def write(info: TensorInfo, into: Sink) -> None:
            into[0 : info.size] = self._totals[info.name].values()

        return Reduced([total.info() for total in self._totals.values()], write)


def require_same_shapes(first_site: str, expected: Shapes, site: str, found: Shapes) -> None:
    """Raise CannotAdd unless two sites' sums have the same names and shapes."""
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise CannotAdd(
                f"the sum {name!r:.80} {_describe(expected.get(name))} at {first_site}, "
                f"but {_describe(found.get(name))} at {site}; "
                "have every site return the same names and shapes, with zeros where it has nothing to add"
            )


class _Total:
    """The running total of one sum.

    Integers are split into their high and low 32 bits, which are added apart. Neither half can overflow with
    fewer than 2**31 sites, so a total that is too large is noticed instead of wrapping around.
    """

    def __init__(self, first: TensorInfo) -> None:
        self.shape = first.shape
        self._name = first.name
        self._floats: Array | None = None
        self._halves: Array | None = None

    def add(self, tensor: StoredTensor) -> None:
        if is_float(tensor.info.dtype):
            self._add_floats(tensor)
        else:
            self._add_integers(tensor)

    def info(self) -> TensorInfo:
        dtype_name = "int64" if self._floats is None else "float64"
        return TensorInfo(self._name, dtype_name, self.shape, section=Section.SUMS)

    def values(self) -> Array:
        total = np.zeros((), np.int64) if self._floats is None else self._floats
        if self._halves is not None:
            total = total + self._joined(*self._halves)
        if not is_finite(total):
            raise CannotAdd(f"the total of {self._name!r:.80} is too large for float64; scale it down")
        return total

    def _add_floats(self, tensor: StoredTensor) -> None:
        if self._floats is None:
            self._floats = np.zeros(tensor.info.size)
        with np.errstate(over="ignore"):
            for place, block in tensor.blocks():
                self._floats[place] += block.astype(np.float64)

    def _add_integers(self, tensor: StoredTensor) -> None:
        if self._halves is None:
            self._halves = np.zeros((2, tensor.info.size), np.int64)
        high, low = self._halves
        for place, block in tensor.blocks():
            wide = block if block.dtype == np.uint64 else block.astype(np.int64)
            high[place] += (wide >> _HALF_BITS).astype(np.int64)
            low[place] += (wide & _LOW_HALF).astype(np.int64)

    def _joined(self, high: Array, low: Array) -> Array:
        high = high + (low >> _HALF_BITS)
        if ((high < -(2**31)) | (high >= 2**31)).any():
            raise CannotAdd(f"the total of {self._name!r:.80} is too large for int64; return it as a float")
        joined: Array = (high << _HALF_BITS) | (low & _LOW_HALF)
        return joined


def _describe(shape: tuple[int, ...] | None) -> str:
    return "is missing" if shape is None else f"has the shape {shape}"
