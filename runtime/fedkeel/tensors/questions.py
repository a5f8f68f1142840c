"""Turns a workflow's question into a bundle, and back.

The question's arrays become numbered tensors. Its structure and its JSON values travel as the bytes of one
more.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.layout import Section
from fedkeel.tensors.trees import flatten, rebuild

_TREE = "tree"


def pack_question(question: Mapping[str, Any]) -> Bundle:
    arrays: Model = {}
    tree = json.dumps(flatten(question, arrays, "question")).encode()
    return Bundle.of(Section.QUESTION, {_TREE: np.frombuffer(tree, np.uint8), **arrays})


def unpack_question(bundle: Bundle) -> dict[str, Any]:
    """Return a question that shares no memory with the bundle."""
    arrays = {name: tensor.copy() for name, tensor in bundle[Section.QUESTION].items()}
    tree = json.loads(arrays.pop(_TREE).tobytes())
    question: dict[str, Any] = rebuild(tree, arrays)
    return question
