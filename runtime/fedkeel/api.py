"""What users implement. A model is a dict of name -> numpy array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class Site:
    """The place where a learner runs; the argument of the manifest's `learner.entrypoint`."""

    name: str
    index: int = 0
    """This site's place among its entry's `replicas`."""
    count: int = 1
    """The entry's `replicas`."""
    seed: int = 0
    """The federation's seed. It is the same at every site, so that data partitions agree."""
    config: dict[str, Any] = field(default_factory=dict)
    """`learner.config` overlaid, key by key, with the collaborator's own `config`."""
    cache_dir: Path = field(default_factory=Path)
    """A writable folder of this site's own, for files that can be made again."""


class _Checkpoints(Protocol):
    """How a Trainer keeps its place while its site is replaced."""

    def begin_loop(self) -> str | None: ...

    def keep(self, write: Callable[[], str]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Task:
    """One request to train or to evaluate."""

    round: int = 1
    """Training in round r (from 1) makes model r. Evaluating model r (from 0) has round r."""
    learning_rate: float | None = None
    seed: int = 0
    """A stable hash of the federation's seed, the round, the site and the kind of task; below 2**31.

    The coordinator knows it, so never draw privacy noise from it.
    """
    state: dict[str, Any] = field(default_factory=dict)
    """The `Result.state` of this site's last committed round; empty at first."""
    optimizer_state: dict[str, NDArray[Any]] | None = None
    """What the local optimizer goes on from; empty at first. None if `optimizerState` is Reset."""
    _is_aborted: Callable[[], bool] = field(default=lambda: False, repr=False, compare=False)
    _checkpoints: _Checkpoints | None = field(default=None, repr=False, compare=False)

    @property
    def aborted(self) -> bool:
        """True once nobody wants the result. Return soon, with anything, or the process is killed."""
        return self._is_aborted()


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a task returns."""

    model: Mapping[str, NDArray[Any]] | None = None
    """The trained model, with the names and shapes that were received. Required from `train`."""
    weight: float = 1.0
    """This site's share in the means, usually its number of examples."""
    metrics: Mapping[str, SupportsFloat] = field(default_factory=dict)
    """Name -> number. Anything else is left out, with a note in the history."""
    state: Mapping[str, Any] | None = None
    """Arrays and JSON values that `train` keeps on the site for later tasks. None keeps the earlier state."""
    optimizer_state: Mapping[str, NDArray[Any]] | None = None
    """The local optimizer's arrays. Required from `train` whenever the task has an `optimizer_state`."""


@dataclass(frozen=True, kw_only=True)
class Update:
    """One site's result, as a custom aggregation rule gets it."""

    site: str
    weight: float
    metrics: Mapping[str, float]
    tensors: Mapping[str, NDArray[Any]]
    """The site's trained model. Each lookup loads one tensor anew."""


class _NoEvaluation(NotImplementedError):
    """Sets a learner that does not evaluate apart from one whose code hit a NotImplementedError."""


class Learner(ABC):
    """Trains and scores a model on one site's data. It owns the arrays that it is handed."""

    @abstractmethod
    def initial_model(self) -> Mapping[str, NDArray[Any]]:
        """Return model 0. One site is asked, once; with `localTensors`, every site is."""

    @abstractmethod
    def train(self, model: dict[str, NDArray[Any]], task: Task) -> Result:
        """Train from `model` and return the whole trained model."""

    def evaluate(self, model: dict[str, NDArray[Any]], task: Task) -> Result:
        """Score `model`. Optional."""
        raise _NoEvaluation

    def buffers(self) -> Collection[str]:
        """Name the tensors that are statistics rather than weights. Integer and bool tensors always are."""
        return ()

    def initial_optimizer_state(self) -> Mapping[str, NDArray[Any]] | None:
        """For `ContinueGlobal`: arrays with the names, shapes and types of `Result.optimizer_state`."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the learner holds. Called once, when the site stops."""
