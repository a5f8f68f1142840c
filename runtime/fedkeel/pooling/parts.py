"""A part is what some rows contribute to a pooled metric: those of a batch, of a site or of all sites.

Merging parts gives the part of all their rows, with the same bits in any order.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedkeel import limits
from fedkeel.pooling import curves
from fedkeel.pooling.classes import class_scores
from fedkeel.pooling.grid import END, Histogram, Integers

AVERAGE_PRECISION = "/average_precision"

_FINENESS = 384
"""A cell that is sent has this many times as many rows above it as in it, unless it cannot be split.

Joining cells then moves the pooled AUROC by at most 0.5 / _FINENESS, however the rows are split.
"""
_MAX_SENT_CELLS = 2**14
"""For each class. Scores that need more cells than this are sent on a coarser grid."""
_MAX_KEPT_CELLS = 2**18
_KEPT_FINENESS = 2**13
_BATCH_BYTES = 2**19
"""Histograms are merged about this many bytes at a time, because sorting takes several times their size."""
_MAX_ROWS = 2**48
_MAX_NUMBER = 1e300
"""Under these two limits, the sums of all sites cannot overflow."""
_NUMBER_KINDS: dict[str, Callable[[Collection[float]], float]] = {
    "total": math.fsum,
    "maximum": max,
    "minimum": min,
}


@dataclass(frozen=True, repr=False)
class Part:
    """One contribution to a pooled metric. `data` holds little-endian numbers of 8 bytes:

    - total, maximum, minimum: one float. A maximum or a minimum of no rows has none.
    - confusion: the matrix's integers, row by row.
    - auroc: pairs of integers, a cell of the grid and its count. The cells of class 0 come first, negated.
    """

    __pydantic_config__ = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}

    kind: str
    data: bytes

    @classmethod
    def of_numbers(cls, kind: str, numbers: Collection[float]) -> Self:
        if not numbers and kind != "total":
            return cls(kind, b"")
        # Adding 0 turns -0 into 0. Otherwise the maximum of the two would depend on their order.
        return cls(kind, np.array(_NUMBER_KINDS[kind](numbers) + 0.0, "<f8").tobytes())

    @classmethod
    def of_matrix(cls, matrix: Integers) -> Self:
        return cls("confusion", matrix.astype("<i8").tobytes())

    @classmethod
    def of_histograms(cls, negatives: Histogram, positives: Histogram) -> Self:
        cells = np.concatenate([-negatives.cells[::-1], positives.cells])
        counts = np.concatenate([negatives.counts[::-1], positives.counts])
        return cls("auroc", np.column_stack([cells, counts]).astype("<i8").tobytes())

    @classmethod
    def merged(cls, parts: Collection["Part"]) -> Self:
        """Merge one or more parts, which have the same `form`."""
        kind = next(iter(parts)).kind
        if kind == "confusion":
            matrix = np.zeros_like(next(iter(parts)).matrix)
            for part in parts:
                matrix += part.matrix
            return cls.of_matrix(matrix)
        if kind == "auroc":
            whole = cls(kind, b"")
            for batch in _batches(parts):
                cells, counts = np.frombuffer(b"".join([whole.data, *batch]), "<i8").reshape(-1, 2).T
                whole = cls.of_histograms(*_by_class(Histogram.adding_up(cells, counts)))
            return whole
        data = b"".join(part.data for part in parts)
        return cls.of_numbers(kind, np.frombuffer(data, "<f8").tolist())

    def __repr__(self) -> str:
        return f"<pooled {self.form}: {self.values_named(self.kind)}>"

    @property
    def form(self) -> str:
        """What has to agree for two parts to merge, in words."""
        if self.kind == "confusion":
            return f"confusion of {len(self.matrix)} classes"
        return self.kind

    @property
    def matrix(self) -> Integers:
        counts = np.frombuffer(self.data, "<i8")
        return counts.reshape(math.isqrt(len(counts)), -1)

    @property
    def histograms(self) -> tuple[Histogram, Histogram]:
        """The scores of class 0, and those of class 1."""
        cells, counts = np.frombuffer(self.data, "<i8").reshape(-1, 2).T
        return _by_class(Histogram(cells, counts))

    def values_named(self, name: str) -> dict[str, float]:
        """Return the plain numbers that are defined for these rows, for a metric with this name."""
        return {name + ending: value for ending, value in self._values.items()}

    def names_by_class(self, name: str) -> set[str]:
        """Return the names of the values that each describe one class of a confusion matrix."""
        return {name + ending for ending in self._values if ending[-1:].isdigit()}

    @property
    def max_error(self) -> float:
        """How far a value can be from that of the exact scores."""
        return max((estimate.max_error for estimate in self._estimates.values()), default=0)

    @property
    def is_bunched(self) -> bool:
        """Whether so many different scores share cells that a value cannot be relied on."""
        return any(estimate.max_error > estimate.tolerance for estimate in self._estimates.values())

    @property
    def counts_rows(self) -> bool:
        """Whether it counts the rows cell by cell, so that a count may be that of a single row."""
        return self.kind not in _NUMBER_KINDS

    def roc(self) -> list[tuple[float, float]] | None:
        return curves.roc_points(*self.histograms) if self._estimates else None

    def for_sending(self) -> Self:
        """Return the part in the size in which it leaves a site."""
        return self._within(_MAX_SENT_CELLS, _FINENESS)

    def for_keeping(self) -> Self:
        """Return the part in a size that a site can keep while it adds more batches."""
        if len(self.data) <= 16 * _MAX_KEPT_CELLS:
            return self
        return self._within(_MAX_KEPT_CELLS // 2, _KEPT_FINENESS)

    def problem(self) -> str | None:
        """Say why a part that has arrived cannot be used. Nothing else may be read before this."""
        if self.kind in _NUMBER_KINDS:
            is_valid = self._is_a_number()
        elif self.kind == "confusion":
            is_valid = self._is_a_matrix()
        elif self.kind == "auroc":
            is_valid = self._is_two_histograms()
        else:
            return f"is of the kind {self.kind!r:.40}, which is unknown; upgrade the aggregator"
        return None if is_valid else f"is out of range, or is not a valid {self.kind}"

    @cached_property
    def _values(self) -> dict[str, float]:
        if self.kind == "confusion":
            return class_scores(self.matrix)
        if self.kind == "auroc":
            return {ending: estimate.value for ending, estimate in self._estimates.items()}
        if not self.data:
            return {}
        return {"": np.frombuffer(self.data, "<f8").item()}

    @cached_property
    def _estimates(self) -> dict[str, curves.Estimate]:
        if self.kind != "auroc":
            return {}
        negatives, positives = self.histograms
        if not (negatives.rows and positives.rows):
            return {}
        return {
            "": curves.area_under_roc(negatives, positives),
            AVERAGE_PRECISION: curves.average_precision(negatives, positives),
        }

    def _within(self, max_cells: int, fineness: int) -> Self:
        if self.kind != "auroc":
            return self
        histograms = [histogram.coarsened(fineness) for histogram in self.histograms]
        if max(len(histogram.cells) for histogram in histograms) > max_cells:
            return self._within(max_cells, fineness // 2)
        return self.of_histograms(*histograms)

    def _is_a_number(self) -> bool:
        return len(self.data) in (0, 8) and all(
            abs(number) <= _MAX_NUMBER for number in self._values.values()
        )

    def _is_a_matrix(self) -> bool:
        classes = math.isqrt(len(self.data) // 8)
        is_square = 0 < classes <= limits.MAX_CLASSES and len(self.data) == 8 * classes**2
        return is_square and _are_counts(self.matrix, at_least=0)

    def _is_two_histograms(self) -> bool:
        if len(self.data) % 16:
            return False
        cells, counts = np.frombuffer(self.data, "<i8").reshape(-1, 2).T
        are_on_the_grid = np.all((cells > -END) & (cells < END) & (cells != 0))
        return bool(are_on_the_grid and np.all(cells[:-1] < cells[1:])) and _are_counts(counts, at_least=1)


def _batches(parts: Iterable[Part]) -> Iterator[list[bytes]]:
    batch = []
    nbytes = 0
    for part in parts:
        batch.append(part.data)
        nbytes += len(part.data)
        if nbytes >= _BATCH_BYTES:
            yield batch
            batch = []
            nbytes = 0
    yield batch


def _by_class(signed: Histogram) -> tuple[Histogram, Histogram]:
    split = np.searchsorted(signed.cells, 0)
    negatives = Histogram(-signed.cells[:split][::-1], signed.counts[:split][::-1])
    return negatives, Histogram(signed.cells[split:], signed.counts[split:])


def _are_counts(counts: Integers, *, at_least: int) -> bool:
    return bool(np.all(counts >= at_least) and counts.sum(dtype=np.float64) <= _MAX_ROWS)
