"""Writes the records that Flower's FedAvg would send to a ClientApp, and reads those of the reply.

Flower has two formats. One is for `@app.train` and `@app.evaluate`, and the other is for a client_fn.
"""

from copy import deepcopy
from typing import Any, Protocol

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common import Code, EvaluateIns, FitIns, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat

from fedkeel import limits, notices
from fedkeel.api import Result, Task, _NoEvaluation
from fedkeel.learning.flower_arrays import are_positions, by_position, in_order, named_like
from fedkeel.learning.flower_settings import AppSettings
from fedkeel.tensors.dtypes import Model, TensorError
from fedkeel.usercode import BadEntrypoint


class ErrorReply(Exception):
    """The ClientApp replied that it has failed."""


class ModRefusal(ErrorReply):
    """A mod replied that it cannot handle the message, or the reply to it."""


class Records(Protocol):
    """One format of the content of messages."""

    def to_train(self, model: Model, task: Task) -> RecordDict: ...

    def to_evaluate(self, model: Model, task: Task) -> RecordDict: ...

    def read_training(self, reply: RecordDict, model: Model) -> Result:
        """Return the result of training. `model` is the one that was sent."""

    def read_evaluation(self, reply: RecordDict) -> Result: ...


class MessageApiRecords:
    """The format of `flwr.serverapp.strategy.FedAvg`."""

    def __init__(self, settings: AppSettings) -> None:
        self._settings = settings

    def to_train(self, model: Model, task: Task) -> RecordDict:
        return self._records(model, task, self._settings.train_config)

    def to_evaluate(self, model: Model, task: Task) -> RecordDict:
        return self._records(model, task, self._settings.evaluate_config)

    def read_training(self, reply: RecordDict, model: Model) -> Result:
        record = _only(reply.array_records, "ArrayRecord", "train")
        trained = {name: array.numpy() for name, array in record.items()}
        if trained.keys() != model.keys() and (are_positions(trained) or are_positions(model)):
            # One of the two records was made from a list, so only their order relates them.
            trained = named_like(model, list(in_order(trained).values()))
        weight, metrics = self._read_metrics(reply, "train")
        return Result(model=trained, weight=weight, metrics=metrics)

    def read_evaluation(self, reply: RecordDict) -> Result:
        weight, metrics = self._read_metrics(reply, "evaluate")
        return Result(weight=weight, metrics=metrics)

    def _records(self, model: Model, task: Task, config: dict[str, Any]) -> RecordDict:
        arrays = ArrayRecord({name: Array(tensor) for name, tensor in in_order(model).items()})
        # The config is copied, because the app may change the lists in it.
        config = deepcopy(config) | {"server-round": task.round} | _learning_rate(task)
        return RecordDict(
            {self._settings.arrays_key: arrays, self._settings.config_key: ConfigRecord(config)}
        )

    def _read_metrics(self, reply: RecordDict, function: str) -> tuple[Any, dict[str, Any]]:
        """Return the reply's weight, and its other metrics."""
        if reply.config_records:
            notices.give(
                f"The ConfigRecord in the reply of @app.{function} stays on the site, as nothing would read "
                "it. Put numbers that you want in the history into the MetricRecord"
            )
        metrics = dict(_only(reply.metric_records, "MetricRecord", function))
        key = self._settings.weight_key
        if key not in metrics:
            raise TensorError(
                f"the MetricRecord that @app.{function} returned has no {key!r}, which weights the site; "
                "add it, or name another metric in spec.learner.config.flower.weightKey"
            )
        weight = metrics.pop(key)
        return weight, _with_lists_spread(metrics)


class ClientFnRecords:
    """The format of `flwr.server.strategy.FedAvg`. The config is that of a client outside an app."""

    def __init__(self, settings: AppSettings) -> None:
        self._settings = settings

    def to_train(self, model: Model, task: Task) -> RecordDict:
        config = self._config(task, self._settings.train_config)
        instruction = FitIns(ndarrays_to_parameters(by_position(model)), config)
        return compat.fitins_to_recorddict(instruction, keep_input=False)

    def to_evaluate(self, model: Model, task: Task) -> RecordDict:
        config = self._config(task, self._settings.evaluate_config)
        instruction = EvaluateIns(ndarrays_to_parameters(by_position(model)), config)
        return compat.evaluateins_to_recorddict(instruction, keep_input=False)

    def read_training(self, reply: RecordDict, model: Model) -> Result:
        fitted = compat.recorddict_to_fitres(reply, keep_input=False)
        if fitted.status.code is Code.FIT_NOT_IMPLEMENTED:
            raise BadEntrypoint("the Flower client has no fit; add one, or give this site tasks: [Evaluate]")
        _require_success(fitted.status)
        trained = named_like(model, parameters_to_ndarrays(fitted.parameters))
        metrics: dict[str, Any] = fitted.metrics
        return Result(model=trained, weight=fitted.num_examples, metrics=metrics)

    def read_evaluation(self, reply: RecordDict) -> Result:
        scored = compat.recorddict_to_evaluateres(reply)
        if scored.status.code is Code.EVALUATE_NOT_IMPLEMENTED:
            raise _NoEvaluation
        _require_success(scored.status)
        metrics: dict[str, Any] = {**scored.metrics, "loss": scored.loss}
        return Result(weight=scored.num_examples, metrics=metrics)

    def _config(self, task: Task, sent: dict[str, Any]) -> dict[str, Any]:
        run_config = self._settings.run_config
        scalars = {key: value for key, value in run_config.items() if isinstance(value, int | float | str)}
        return scalars | sent | {"server_round": task.round} | _learning_rate(task)


def _learning_rate(task: Task) -> dict[str, float]:
    if task.learning_rate is None:
        return {}
    return {"learning_rate": task.learning_rate}


def _only(records: Any, kind: str, function: str) -> Any:
    if len(records) != 1:
        raise TensorError(
            f"the reply of @app.{function} has {len(records)} {kind}s; "
            "return exactly one, as Flower's FedAvg requires"
        )
    return next(iter(records.values()))


def _with_lists_spread(metrics: dict[str, Any]) -> dict[str, Any]:
    """Make a metric of each element of a list, so that lists are averaged element by element, as in Flower.

    A list that a report has no room for stays whole. It is then left out with a note, like any other value
    that is not a number.
    """
    spread: dict[str, Any] = {}
    room = limits.MAX_METRICS - len(metrics)
    for name, value in metrics.items():
        if isinstance(value, list) and len(value) - 1 <= room:
            room -= len(value) - 1
            spread |= {f"{name}.{place}": element for place, element in enumerate(value)}
        else:
            spread[name] = value
    return spread


def _require_success(status: Status) -> None:
    if status.code is not Code.OK:
        raise ErrorReply(f"{status.message} ({status.code.name})")
