"""Writes a forest in XGBoost's JSON format. It does not need XGBoost."""

import json
from itertools import accumulate
from typing import Any

import numpy as np

from fedkeel.trees.growing import GrowingTree, Node
from fedkeel.trees.plan import MISSING_SLOT, Feature, Plan

_OBJECTIVES = {"Logistic": "binary:logistic", "SquaredError": "reg:squarederror"}
_VERSION = [3, 1, 0]
"""The first version that stores the names of categories."""
_NO_CHILD = -1
_NO_PARENT = 2**31 - 1
_ABOVE_ALL = float(np.finfo(np.float32).max)
_REFUSED_IN_NAMES = str.maketrans({"[": "(", "]": ")", "<": " lt "})
_TREES = "\0"
"""Stands for the trees in the file's JSON. No name can hold it."""


def name_in_file(name: str) -> str:
    """Replace the characters that XGBoost refuses in a column's name, or cannot read back."""
    return "".join(char if char.isprintable() else " " for char in name).translate(_REFUSED_IN_NAMES)


def tree_text(tree: GrowingTree, plan: Plan, number: int) -> bytes:
    """Return the JSON of a finished tree. They are numbered from 0."""
    nodes = tree.nodes
    left_children = tree.as_tree().left_children().tolist()
    features = [plan.features[node.split.feature] if node.split else None for node in nodes]
    to_the_right = {}
    for place, (node, feature) in enumerate(zip(nodes, features, strict=True)):
        if node.split and feature and feature.categories is not None:
            to_the_right[place] = np.flatnonzero(~node.split.goes_left[1 : feature.slot_count]).tolist()
    sizes = [len(codes) for codes in to_the_right.values()]
    inner = [(node.split is not None, left) for node, left in zip(nodes, left_children, strict=True)]
    content = {
        "id": number,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(plan.features)),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
        "parents": [_NO_PARENT if node.parent is None else node.parent for node in nodes],
        "left_children": [left if is_inner else _NO_CHILD for is_inner, left in inner],
        "right_children": [left + 1 if is_inner else _NO_CHILD for is_inner, left in inner],
        "split_indices": [feature.place if feature else 0 for feature in features],
        "split_type": [int(place in to_the_right) for place in range(len(nodes))],
        "split_conditions": [_condition(tree, *pair) for pair in zip(nodes, features, strict=True)],
        "default_left": [int(node.split.goes_left[MISSING_SLOT]) if node.split else 0 for node in nodes],
        "categories": [code for codes in to_the_right.values() for code in codes],
        "categories_nodes": list(to_the_right),
        "categories_segments": [0, *accumulate(sizes)][:-1],
        "categories_sizes": sizes,
        "base_weights": [_short(tree.value_of(node)) for node in nodes],
        "loss_changes": [_short(node.split.gain if node.split else 0) for node in nodes],
        "sum_hessian": [_short(node.hessian) for node in nodes],
    }
    return _dump(content)


def model_file(plan: Plan, trees_text: bytes, count: int) -> bytes:
    """Return a whole file. `trees_text` has `count` results of `tree_text`, joined with commas."""
    features = sorted(plan.features, key=lambda feature: feature.place)
    categories = {name_in_file(found.name): found.categories for found in features if found.categories}
    model = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(count)},
        "iteration_indptr": list(range(count + 1)),
        "tree_info": [0] * count,
        "cats": _category_names(features),
        "trees": _TREES,
    }
    learner = {
        "attributes": {"categories": json.dumps(categories)} if categories else {},
        "feature_names": [name_in_file(feature.name) for feature in features],
        "feature_types": ["float" if feature.categories is None else "c" for feature in features],
        "learner_model_param": {
            "base_score": repr(_short(plan.base_score)),
            "boost_from_average": "0",
            "num_class": "0",
            "num_feature": str(len(features)),
            "num_target": "1",
        },
        "objective": {"name": _OBJECTIVES[plan.objective], "reg_loss_param": {"scale_pos_weight": "1"}},
        "gradient_booster": {"name": "gbtree", "model": model},
    }
    head, _, tail = _dump({"learner": learner, "version": _VERSION}).rpartition(_dump(_TREES))
    return b"".join([head, b"[", trees_text, b"]", tail])


def _condition(tree: GrowingTree, node: Node, feature: Feature | None) -> float:
    """Return a leaf's value, or the number below which a row goes left."""
    if node.split is None or feature is None:
        return _short(tree.value_of(node))
    if feature.categories is not None:
        return 0.0
    bins_on_the_left = int(node.split.goes_left[1:].sum())
    return _short([*feature.cuts, _ABOVE_ALL][bins_on_the_left - 1])


def _category_names(features: list[Feature]) -> dict[str, Any]:
    """Return the table by which XGBoost matches a data frame's categories with ours, by name."""
    if all(feature.categories is None for feature in features):
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    columns = []
    sorted_places: list[int] = []
    segments = [0]
    for feature in features:
        names = [name.encode() for name in feature.categories or ()]
        offsets = [0, *accumulate(map(len, names))] if names else []
        columns.append({"offsets": offsets, "values": np.frombuffer(b"".join(names), np.int8).tolist()})
        sorted_places += sorted(range(len(names)), key=names.__getitem__)
        segments.append(len(sorted_places))
    return {"enc": columns, "feature_segments": segments, "sorted_idx": sorted_places}


def _short(value: float) -> float:
    """Round to the nine digits that identify a float32."""
    return float(f"{min(value, _ABOVE_ALL):.9g}")


def _dump(content: Any) -> bytes:
    # XGBoost does not decode escaped letters.
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
