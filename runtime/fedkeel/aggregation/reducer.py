"""The one interface of all rules.

A reducer lives for one round. It is given the sites' uploads one at a time, in the order of the sites' names,
so the order of their arrival cannot affect the result. A reducer that keeps no upload needs no more memory
for more sites. One that keeps them all leaves them where they are, which may be in scratch files.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from fedkeel.aggregation.reduction import Reduction
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.dtypes import Array, Bytes
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredTensor


class Unusable(Exception):
    """The round's uploads cannot change the model, and the run goes on. The message says why."""


@dataclass(frozen=True)
class Context:
    """Everything that a reducer may know before the first upload."""

    spec: FederationSpec
    reduction: Reduction
    model: Mapping[TensorInfo, Array]
    """The bundle that the sites started from. It is empty if they upload sums."""
    combined: Sequence[TensorInfo]
    """The tensors of `model` that the reducer has to combine. The others are frozen."""
    state: Mapping[str, Any]
    """The `state` that this rule returned in the round before."""
    memory: Callable[[int], Bytes]
    """Lends a buffer of this many bytes."""
    code: Path | None
    """The folder of the user's code."""


@dataclass(frozen=True)
class Contribution:
    """One site's upload."""

    site: str
    weight: float
    metrics: Mapping[str, float]
    tensors: Mapping[TensorInfo, StoredTensor]


@dataclass(frozen=True)
class Reduced:
    """A reducer's result.

    Tensors are worked out when they are asked for, so only one is in float64 at a time.
    """

    infos: Sequence[TensorInfo]
    write: Callable[[TensorInfo, Array], None]
    """Fills a flat array with one tensor, once.

    The array has the tensor's type, or for a float may be float64.
    """
    state: Mapping[str, Any] = field(default_factory=dict)
    """What the rule wants back in the next round. It is committed with the model."""


class Reducer(Protocol):
    """Combines one round's uploads. Its class is called with a Context."""

    def add(self, contribution: Contribution) -> None: ...

    def finish(self) -> Reduced:
        """Return the result, or raise Unusable."""
