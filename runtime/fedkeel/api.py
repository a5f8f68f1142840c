"""What users implement. A model is a dict of name -> array, which may be nested."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fedkeel.pooling.parts import Part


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


class _Allowance(Protocol):
    """How a TorchLearner under Record privacy learns what to do, and has it charged to its site's account."""

    @property
    def privacy(self) -> Any:
        """The settings, as a `fedkeel.spec.privacy.Privacy`."""

    def begin(self, model: Mapping[str, NDArray[Any]], sample_rate: float, steps: int) -> None:
        """Raise an error unless the site can afford these steps of DP-SGD from this model."""

    def charge(self, trained: Mapping[str, NDArray[Any]]) -> None:
        """Charge the steps that `begin` announced. Only the model that they made may leave the site."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """One request to train, to evaluate or to answer a question."""

    round: int = 1
    """Training in round r (from 1) makes model r. Evaluating model r (from 0) has round r.

    Questions are numbered from 1.
    """
    learning_rate: float | None = None
    seed: int = 0
    """A stable hash of the federation's seed, the round, the site and the kind of task; below 2**31.

    The coordinator knows it, so never draw privacy noise from it.
    """
    state: dict[str, Any] = field(default_factory=dict)
    """The `Result.state` of this site's last committed round; empty at first."""
    optimizer_state: dict[str, NDArray[Any]] | None = None
    """What the local optimizer goes on from; empty at first. None if `optimizerState` is Reset."""
    statistics: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By column, the figures over all sites, such as `mean` and `std`. Empty without `spec.statistics`."""
    _is_aborted: Callable[[], bool] = field(default=lambda: False, repr=False, compare=False)
    _checkpoints: _Checkpoints | None = field(default=None, repr=False, compare=False)
    _allowance: _Allowance | None = field(default=None, repr=False, compare=False)

    @property
    def aborted(self) -> bool:
        """True once nobody wants the result. Return soon, with anything, or the process is killed."""
        return self._is_aborted()


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a task returns."""

    model: Mapping[str, Any] | None = None
    """The trained model, with the names and shapes that were received. Required from `train`.

    It may be nested, and hold tensors of numpy, torch or JAX.
    """
    weight: float = 1.0
    """This site's share in the means, usually its number of examples."""
    metrics: Mapping[str, SupportsFloat | Part] = field(default_factory=dict)
    """Name -> number, which is averaged over the sites, or a pooled metric from `fedkeel.metrics`.

    Anything else is left out, with a note in the history.
    """
    state: Mapping[str, Any] | None = None
    """Arrays and JSON values that `train` or `answer` keeps on the site. None keeps the earlier state."""
    optimizer_state: Mapping[str, NDArray[Any]] | None = None
    """The local optimizer's arrays. Required from `train` whenever the task has an `optimizer_state`."""
    sums: Mapping[str, NDArray[Any] | float] | None = None
    """Name -> number or array, to be added up over the sites. Required from `answer`."""


@dataclass(frozen=True, kw_only=True)
class Update:
    """One site's result, as a custom aggregation rule gets it."""

    site: str
    weight: float
    metrics: Mapping[str, float]
    tensors: Mapping[str, NDArray[Any]]
    """The site's trained model. Each lookup loads one tensor anew."""


@dataclass(frozen=True, kw_only=True)
class Round:
    """What a custom workflow is called with: first to begin, and then with the answers to each question."""

    number: int = 0
    """How many questions have been answered."""
    totals: dict[str, Any] = field(default_factory=dict)
    """The totals of the sites' `Result.sums` for the last question. Arrays are int64 or float64."""
    sites: tuple[str, ...] = ()
    """The sites whose sums are in the totals."""
    site_count: int = 1
    """How many sites the manifest names."""
    state: dict[str, Any] = field(default_factory=dict)
    """Arrays and JSON values that last from call to call, and through crashes. Change it in place."""
    config: dict[str, Any] = field(default_factory=dict)
    """The manifest's `learner.config`."""


@dataclass(frozen=True)
class Ask:
    """A custom workflow returns this to put a question to the sites."""

    question: Mapping[str, Any]
    """Arrays and JSON values, which every site's `answer` is given."""


@dataclass(frozen=True)
class Finish:
    """A custom workflow returns this to end the run."""

    result: Mapping[str, Any]
    """Its arrays go into result.safetensors, and its JSON values into result.json."""


class _NoEvaluation(NotImplementedError):
    """The learner does not evaluate. If it only has no score this time, the message says why.

    This tells that apart from a NotImplementedError in the learner's code.
    """


class _MissingMethod(NotImplementedError):
    """The learner lacks a method that the run's workflow needs."""

    def __init__(self, learner: Learner, signature: str) -> None:
        super().__init__(
            f"{type(learner).__name__} has no method {signature}, which this workflow needs; add it"
        )


class Learner(ABC):  # noqa: B024
    """Works on one site's data.

    Define the methods that your workflow needs. It owns the arrays that it is given.
    """

    def initial_model(self) -> Mapping[str, Any]:
        """Return model 0. One site is asked, once. With `localTensors` or nesting, every site is asked."""
        raise _MissingMethod(self, "initial_model()")

    def train(self, model: dict[str, NDArray[Any]], task: Task) -> Result:
        """Train from `model` and return the whole trained model."""
        raise _MissingMethod(self, "train(model, task)")

    def answer(self, question: dict[str, Any], task: Task) -> Result:
        """Answer a custom workflow's question with `Result.sums`."""
        raise _MissingMethod(self, "answer(question, task)")

    def evaluate(self, model: dict[str, NDArray[Any]], task: Task) -> Result:
        """Score `model`. A training run can do without this."""
        raise _NoEvaluation

    def table(self) -> Any:
        """Return the site's rows for statistics and trees: a data frame, or a dict of name -> values.

        It is called once. None and NaN are missing values.
        """
        raise _MissingMethod(self, "table()")

    def test_table(self) -> Any:
        """Return the rows that trees are scored on, in the form of `table`, or None if there are none."""
        return None

    def buffers(self) -> Collection[str]:
        """Name the tensors that are statistics rather than weights. Integer and bool tensors always are."""
        return ()

    def initial_optimizer_state(self) -> Mapping[str, NDArray[Any]] | None:
        """For `ContinueGlobal`: arrays with the names, shapes and types of `Result.optimizer_state`."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the learner holds. Called once, when the site stops."""

    def _never_evaluates(self) -> bool:
        """Whether `evaluate` is sure to have no score for any model, so that the site need not be asked."""
        return getattr(self.evaluate, "__func__", None) is Learner.evaluate

    def _tidy_up(self) -> None:  # noqa: B027
        """Free the memory that only the training task which has just ended needed."""
