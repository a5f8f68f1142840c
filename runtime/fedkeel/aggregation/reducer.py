"""The one interface of all rules.

A reducer lives for one round. It is given the sites' uploads one at a time, in the order of the sites' names,
so the order of their arrival cannot affect the result. A reducer that keeps no upload needs no more room
for more sites. One that keeps them all leaves them where they are.

The uploads, the model and the result may all lie in scratch files. So a reducer works a block at a time, and
asks its Context for any room that follows the model's size. Writing there raises OSError if the disk is full.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from fedkeel.aggregation.reduction import Reduction
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import Allocate, StoredTensor


class Unusable(Exception):
    """The round's uploads cannot change the model, and the run goes on. The message says why."""


@dataclass(frozen=True)
class Context:
    """Everything that a reducer may know before the first upload."""

    spec: FederationSpec
    reduction: Reduction
    model: Mapping[TensorInfo, StoredTensor]
    """The bundle that the sites started from. It is empty if they upload sums."""
    combined: Sequence[TensorInfo]
    """The tensors of `model` that the reducer has to combine. The others are frozen."""
    state: Mapping[str, Any]
    """The `state` that this rule returned in the round before."""
    allocate: Allocate
    """Lends room, in memory or in a scratch file."""
    code: Path | None
    """The folder of the user's code."""


@dataclass(frozen=True)
class Contribution:
    """One site's upload."""

    site: str
    weight: float
    metrics: Mapping[str, float]
    tensors: Mapping[TensorInfo, StoredTensor]


class Sink(Protocol):
    """Takes the blocks of one flat tensor, in any order and from any thread. A flat array is a Sink.

    Floats may be given in any precision, and are rounded only after the server optimizer's step.
    """

    def __setitem__(self, place: slice, values: Array, /) -> None: ...


@dataclass(frozen=True)
class Reduced:
    """A reducer's result. Its tensors are worked out when they are asked for, a block at a time."""

    infos: Sequence[TensorInfo]
    write: Callable[[TensorInfo, Sink], None]
    """Gives each block of one tensor to the Sink. After a full disk, it is called again for every tensor."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """What the rule wants back in the next round. It is committed with the model."""


class Reducer(Protocol):
    """Combines one round's uploads. Its class is called with a Context."""

    def add(self, contribution: Contribution) -> None:
        """Take one upload. After an OSError it is given the same upload again, and must count it once."""

    def finish(self) -> Reduced:
        """Return the result, or raise Unusable."""
