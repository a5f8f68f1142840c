"""The grid on which every site counts its scores.

A score's place on the grid is its distance from the nearest of 0, 0.5 and 1, to about three digits. Scores
bunch at those three points, so that is where the grid is finest. It covers every finite number. With more
digits, a site's counts would be a list of its scores.

The cells nest: they are the whole grid, its halves, their halves, and so on. A cell is named by the integer
at its middle, and that integer's lowest set bit is half its width. So the cells inside a cell are those whose
names lie between its ends. An odd cell holds scores that are taken to be equal, because no site found two
different ones in it. In any other, the order of the rows is unknown.

A site sends the widest cells that each hold only a small share of the rows that score higher. The number of
cells then grows with the logarithm of the number of rows, however the scores are spread. This is a q-digest
(Shrivastava and others, 2004, https://arxiv.org/abs/cs/0408039), with a limit that depends on the rank.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_FRACTION_BITS = 11
_DROPPED_BITS = 52 - _FRACTION_BITS
_DISTANCE_BITS = 11 + _FRACTION_BITS
_PLACE_BITS = _DISTANCE_BITS + 3
"""A place is an anchor, in two bits, and a signed distance from it."""
END = 4 << _PLACE_BITS
"""Every cell's name is above 0 and below this."""


@dataclass(frozen=True)
class Histogram:
    """How many rows lie in each occupied cell. The cells are in rising order."""

    cells: Integers
    counts: Integers

    @classmethod
    def adding_up(cls, cells: Integers, counts: Integers) -> "Histogram":
        """Make a histogram from cells that are in any order, and may repeat."""
        distinct, positions = np.unique(cells, return_inverse=True)
        sums = np.zeros(len(distinct), np.int64)
        np.add.at(sums, positions, counts)
        return cls(distinct, sums)

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    @property
    def starts(self) -> Integers:
        return self.cells - _half_width(self.cells)

    @property
    def ends(self) -> Integers:
        return self.cells + _half_width(self.cells)

    def surely_above(self, other: "Histogram") -> Integers:
        """For each of the other's cells, count the rows here that score higher than anything in it."""
        return _count_from(self.starts, self.counts, other.ends)

    def not_below(self, other: "Histogram") -> Integers:
        """For each of the other's cells, count the rows here that may score as high as something in it."""
        return _count_from(self.ends, self.counts, other.starts + 1)

    def tied_with(self, other: "Histogram") -> Integers:
        """For each of the other's cells, count the rows here that are known to have its very score."""
        from_cell = _count_from(self.cells, self.counts, other.cells)
        from_next = _count_from(self.cells, self.counts, other.cells + 1)
        return (from_cell - from_next) * (other.cells & 1)

    def coarsened(self, fineness: int) -> "Histogram":
        """Join the rows of each cell that has `fineness` times as many rows above it as in it."""
        if self.rows <= fineness:
            return self
        before = np.concatenate([[0], np.cumsum(self.counts)])
        cells = self.cells.copy()
        half_width = END // 2
        candidates = np.array([half_width])
        while half_width > 1 and len(candidates):
            first = np.searchsorted(self.cells, candidates - half_width, side="right")
            last = np.searchsorted(self.cells, candidates + half_width)
            inside = before[last] - before[first]
            is_light = inside <= (before[-1] - before[last]) // fineness
            joins = is_light & (inside > 0)
            cells[_ranges(first[joins], last[joins])] = np.repeat(candidates[joins], (last - first)[joins])
            half_width //= 2
            candidates = np.add.outer(candidates[~is_light], [-half_width, half_width]).ravel()
        return Histogram.adding_up(cells, self.counts)


def finest_cells(scores: NDArray[np.float64]) -> Integers:
    """Return the cell of each score. The scores are finite, distinct and in rising order."""
    anchors = _anchors(scores)
    offsets = scores - anchors / 2
    # The bits of a positive float, read as an integer, rise with its value.
    distances = np.abs(offsets).view(np.int64) >> _DROPPED_BITS
    places = ((2 * anchors + 1) << _DISTANCE_BITS) + np.where(offsets < 0, -distances, distances)
    # Scores that differ but share a place get the even cell around it, so that they do not pass for a tie.
    is_like_the_next = places[:-1] == places[1:]
    is_crowded = np.zeros(len(places), bool)
    is_crowded[:-1] |= is_like_the_next
    is_crowded[1:] |= is_like_the_next
    cells: Integers = 4 * places + 1 + is_crowded
    return cells


def _anchors(scores: NDArray[np.float64]) -> Integers:
    """Return twice the nearest of 0, 0.5 and 1."""
    return (scores >= 0.25).astype(np.int64) + (scores >= 0.75)


def _half_width(cells: Integers) -> Integers:
    return cells & -cells


def _count_from(positions: Integers, counts: Integers, limits: Integers) -> Integers:
    """For each limit, add up the counts whose positions are at or above it."""
    order = np.argsort(positions)
    before = np.concatenate([[0], np.cumsum(counts[order])])
    above: Integers = before[-1] - before[np.searchsorted(positions[order], limits)]
    return above


def _ranges(starts: Integers, stops: Integers) -> Integers:
    """Return the integers from each start up to its stop, one range after another."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)
