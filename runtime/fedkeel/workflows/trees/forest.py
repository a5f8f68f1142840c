"""The trees so far, as the aggregator stores them from commit to commit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedkeel.rounds.artefacts import File, Tree
from fedkeel.tensors.dtypes import Array
from fedkeel.trees.growing import GrowingTree
from fedkeel.trees.plan import Plan
from fedkeel.trees.xgboost_file import model_file, tree_text


@dataclass(frozen=True)
class Forest:
    """Each tree is written out once in both of its forms, and later rounds only copy those bytes."""

    packed: bytes = b""
    """The trees as the sites get them."""
    texts: bytes = b""
    """The trees as XGBoost's file has them, each followed by a comma."""
    text_ends: tuple[int, ...] = ()

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["packed"].tobytes(), stored["texts"].tobytes(), tuple(stored["ends"].tolist()))

    def stored(self) -> Tree:
        ends = np.array(self.text_ends, np.int64)
        return Tree({"packed": as_array(self.packed), "texts": as_array(self.texts), "ends": ends})

    def with_tree(self, tree: GrowingTree, plan: Plan) -> "Forest":
        texts = self.texts + tree_text(tree, plan, len(self.text_ends)) + b","
        return Forest(self.packed + tree.as_tree().pack(), texts, (*self.text_ends, len(texts)))

    def file(self, plan: Plan, count: int) -> File:
        """Return XGBoost's file of the first `count` trees."""
        return File(model_file(plan, self.texts[: self.text_ends[count - 1] - 1], count))


def as_array(content: bytes) -> Array:
    return np.frombuffer(content, np.uint8)
