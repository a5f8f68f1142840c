"""What a workflow can put into a commit, beside its progress."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedkeel.tensors.dtypes import Array


@dataclass(frozen=True)
class ModelOfRound:
    """The aggregator's newest model, or an earlier one that the last commit holds."""

    round: int


@dataclass(frozen=True)
class Tree:
    """Nested arrays and JSON values, which the workflow gets back later."""

    value: Mapping[str, Any]


@dataclass(frozen=True)
class Text:
    """The content of a small result file."""

    text: str


@dataclass(frozen=True)
class File:
    """The content of a result file that is too large for the commit's record, which is kept for ever."""

    content: bytes


@dataclass(frozen=True)
class Tensors:
    """The content of a safetensors result file."""

    tensors: Mapping[str, Array]


Content = ModelOfRound | Tree | Text | File | Tensors
