"""A site's rows while trees grow: their slots, their predictions so far, and their gradients.

All of it follows from the table and the question, and is only kept to save time.
"""

from typing import Any

import numpy as np

from fedkeel.tables.names import BadTable
from fedkeel.tables.table import Table
from fedkeel.tensors.dtypes import Array
from fedkeel.trees import objectives
from fedkeel.trees.plan import SCALE, Plan
from fedkeel.trees.tree import LEAF, Tree, unpack_trees

try:
    from fedkeel.trees import kernels
except ModuleNotFoundError as error:
    raise BadTable(f"trees need {error.name} at every site: pip install 'fedkeel[trees]'") from None


class Rows:
    """The rows of one table, under one plan."""

    def __init__(self, table: Table, labels: Array, plan: Plan) -> None:
        self._plan = plan
        self._labels = labels
        self._starts = plan.starts()
        self._slot_count = max(feature.slot_count for feature in plan.features)
        self._slots = np.empty((table.rows, len(plan.features)), np.min_scalar_type(self._slot_count - 1))
        for place, feature in enumerate(plan.features):
            self._slots[:, place] = feature.slots_of(table)
        self._forest = b""
        self.margins = np.full(table.rows, plan.base_margin)
        """What the forest predicts for each row, before the logistic function."""
        self._tree: Tree | None = None
        self._node_of_row = np.zeros(table.rows, np.int32)
        """Each row's leaf in `_tree`."""
        self._derivatives: objectives.Derivatives | None = None

    def __len__(self) -> int:
        return len(self._labels)

    def follow(self, forest: bytes) -> None:
        """Bring the predictions up to this forest. After a restart, it may be shorter than the last."""
        if not forest.startswith(self._forest):
            self._forest = b""
            self.margins[:] = self._plan.base_margin
            self._derivatives = None
        for tree in unpack_trees(forest[len(self._forest) :]):
            self.margins += tree.values[self._leaves_in(tree)]
            self._derivatives = None
        self._forest = forest

    def loss(self) -> float:
        return self._scaled_derivatives().loss

    def scores(self) -> dict[str, Any]:
        return objectives.scores(self._plan.objective, self.margins, self._labels, self._plan.base_margin)

    def histograms(self, tree: Tree, leaves: Array) -> Array:
        """Return, by leaf and slot, the rows' gradients, their hessians and their number."""
        derivatives = self._scaled_derivatives()
        node_of_row = self._leaves_in(tree)
        histograms = np.zeros((len(leaves), self._starts[-1], 3), np.int64)
        for leaf, into in zip(leaves.tolist(), histograms, strict=True):
            rows = np.flatnonzero(node_of_row == leaf)
            # Copying the leaf's rows together first halves the time, which would go to waiting for memory.
            slots = self._slots.take(rows, axis=0)
            kernels.add_up(slots, self._starts, derivatives.gradients[rows], derivatives.hessians[rows], into)
        return histograms

    def _scaled_derivatives(self) -> objectives.Derivatives:
        if self._derivatives is None:
            found = objectives.derivatives(self._plan.objective, self.margins, self._labels)
            self._derivatives = objectives.Derivatives(
                np.rint(found.gradients * (SCALE / self._plan.unit)).astype(np.int64),
                np.rint(found.hessians * SCALE).astype(np.int64),
                found.loss,
            )
        return self._derivatives

    def _leaves_in(self, tree: Tree) -> Array:
        left_children = tree.left_children()
        self._require_fit(tree, left_children)
        if self._tree is None or not tree.has_grown_from(self._tree):
            self._node_of_row[:] = 0
        kernels.descend(self._slots, tree.features, left_children, tree.goes_left, self._node_of_row)
        self._tree = tree
        return self._node_of_row

    def _require_fit(self, tree: Tree, left_children: Array) -> None:
        """Refuse a tree that would make a kernel read outside its arrays, or never end."""
        inner = np.flatnonzero(tree.features != LEAF)
        has_its_nodes = tree.goes_left.shape == (2 * len(inner) + 1, self._slot_count)
        has_known_features = ((tree.features >= LEAF) & (tree.features < len(self._plan.features))).all()
        if not (has_its_nodes and has_known_features and (left_children[inner] > inner).all()):
            raise BadTable("the aggregator sent a tree that does not fit the run's columns")
