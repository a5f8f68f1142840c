"""Grows one tree, level by level, from histograms that are summed over the sites.

This is XGBoost's `hist` method (Chen and Guestrin, 2016). With the sums G of the gradients and H of the
hessians in a node, and the penalty λ:

    a leaf's value  = -learningRate * G / (H + λ)
    a split's gain  = G_left² / (H_left + λ) + G_right² / (H_right + λ) - G² / (H + λ)

Missing values go to the side on which they gain more. Categories are sorted by G / (H + λ), and then split
like bins. Of two sibling leaves only the smaller is asked for, because the other is the rest of their parent.
"""

from dataclasses import dataclass

import numpy as np

from fedkeel.spec.trees import Trees
from fedkeel.tensors.dtypes import Array
from fedkeel.trees.plan import MISSING_SLOT, SCALE, Plan
from fedkeel.trees.tree import LEAF, Tree

_GRADIENT, _HESSIAN, _COUNT = range(3)
_LEAST_GAIN = 1e-6
"""XGBoost's limit. For a target of very small numbers, it is taken relative to their size."""


@dataclass(frozen=True)
class Split:
    """How a node divides its rows."""

    feature: int
    goes_left: Array
    """By slot."""
    gain: float
    left_totals: Array


@dataclass
class Node:
    """A node of the growing tree."""

    totals: Array
    """The gradients, the hessians and the number of its rows, as the sites send them."""
    parent: int | None = None
    split: Split | None = None

    @property
    def hessian(self) -> float:
        return float(self.totals[_HESSIAN]) / SCALE


class GrowingTree:
    """Ask the sites for the histograms of the leaves in `wanted`, and call `grow`, until none is wanted."""

    def __init__(self, plan: Plan, settings: Trees, min_count: int) -> None:
        self._plan = plan
        self._settings = settings
        self._min_count = min_count
        self._starts = plan.starts()
        # Splits are sought in a rectangle with a row for each feature. These are its cells that hold a slot.
        slot_counts = np.diff(self._starts)
        self._is_slot = np.arange(slot_counts.max()) < slot_counts[:, None]
        self._categorical = [
            place for place, found in enumerate(plan.features) if found.categories is not None
        ]
        self._depth = 0
        self._histograms: dict[int, Array] = {}
        """The histograms of the nodes that were split last."""
        self.nodes = [Node(np.zeros(3, np.int64))]
        self.wanted = [0]

    def grow(self, histograms: Array) -> None:
        """Split the newest leaves wherever that gains something."""
        level = self._with_siblings(dict(zip(self.wanted, histograms, strict=True)))
        if self._depth == 0:
            self.nodes[0].totals = level[0][: self._starts[1]].sum(axis=0)
        self._depth += 1
        self._histograms = {}
        self.wanted = []
        for place, histogram in sorted(level.items()):
            node = self.nodes[place]
            node.split = self._best_split(histogram, node.totals)
            if node.split is None:
                continue
            left = Node(node.split.left_totals, parent=place)
            right = Node(node.totals - left.totals, parent=place)
            self.nodes += [left, right]
            if self._depth < self._settings.max_depth:
                self._histograms[place] = histogram
                is_left_smaller = left.totals[_COUNT] <= right.totals[_COUNT]
                self.wanted.append(len(self.nodes) - (2 if is_left_smaller else 1))

    def value_of(self, node: Node) -> float:
        """Return what the node would add to a prediction as a leaf, rounded as XGBoost holds it."""
        step = float(node.totals[_GRADIENT] / self._curvature(node.totals))
        return float(np.float32(-self._settings.learning_rate * step * self._plan.unit))

    def as_tree(self) -> Tree:
        features = np.full(len(self.nodes), LEAF, np.int16)
        goes_left = np.zeros((len(self.nodes), self._is_slot.shape[1]), bool)
        values = np.zeros(len(self.nodes), np.float32)
        for place, node in enumerate(self.nodes):
            if node.split:
                features[place] = node.split.feature
                goes_left[place] = node.split.goes_left
            elif not self.wanted:
                values[place] = self.value_of(node)
        return Tree(features, goes_left, values)

    def _with_siblings(self, asked: dict[int, Array]) -> dict[int, Array]:
        level = dict(asked)
        for place, histogram in asked.items():
            if (parent := self.nodes[place].parent) is not None:
                # Left children have odd places.
                sibling = place + 1 if place % 2 else place - 1
                level[sibling] = self._histograms[parent] - histogram
        return level

    def _best_split(self, histogram: Array, totals: Array) -> Split | None:
        if totals[_COUNT] < 2 * self._min_count:
            return None
        cells = np.zeros((3, *self._is_slot.shape), np.int64)
        cells[:, self._is_slot] = histogram.T
        missing = cells[:, :, MISSING_SLOT, None]
        bins = cells[:, :, 1:]
        orders = {}
        for feature in self._categorical:
            steps = bins[_GRADIENT, feature] / self._curvature(bins[:, feature])
            orders[feature] = np.argsort(steps, kind="stable")
            bins[:, feature] = bins[:, feature, orders[feature]]

        # The axes are the three sums, the feature, whether missing values go left, and the last left bin.
        present = bins.cumsum(axis=2)
        left = np.stack([present, present + missing], axis=2)
        right = totals[:, None, None, None] - left
        gains = self._score(left) + self._score(right) - self._score(totals)
        gains[~(self._is_large_enough(left) & self._is_large_enough(right))] = 0
        feature, missing_goes_left, last = map(int, np.unravel_index(gains.argmax(), gains.shape))
        gain = float(gains[feature, missing_goes_left, last])
        if gain * max(self._plan.unit, 1) ** 2 <= _LEAST_GAIN:
            return None

        goes_left = np.zeros(self._is_slot.shape[1], bool)
        goes_left[MISSING_SLOT] = missing_goes_left
        goes_left[1 + orders.get(feature, np.arange(last + 1))[: last + 1]] = True
        left_totals = left[:, feature, missing_goes_left, last].copy()
        if feature in orders and goes_left[1:][self._is_slot[feature, 1:]].all():
            # XGBoost cannot load a split that has no category on the right, so swap the sides.
            goes_left = ~goes_left
            left_totals = totals - left_totals
        return Split(feature, goes_left & self._is_slot[feature], gain * self._plan.unit**2, left_totals)

    def _curvature(self, sums: Array) -> Array:
        """Return H + λ, in the sites' scale. It is never 0."""
        curvature: Array = sums[_HESSIAN] + max(self._settings.l2_penalty * SCALE, 1.0)
        return curvature

    def _score(self, sums: Array) -> Array:
        score: Array = np.square(sums[_GRADIENT] / SCALE) * SCALE / self._curvature(sums)
        return score

    def _is_large_enough(self, sums: Array) -> Array:
        has_weight = sums[_HESSIAN] >= self._settings.min_child_weight * SCALE
        is_large_enough: Array = has_weight & (sums[_COUNT] >= self._min_count)
        return is_large_enough
