"""Runs a Flower NumPyClient, unchanged, as a Learner. Its list of arrays is named by position."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from flwr.client import Client, NumPyClient

from fedkeel import notices
from fedkeel.api import Learner, Result, Site, Task
from fedkeel.learning import flower_mods
from fedkeel.tensors.dtypes import Array, Model, TensorError
from fedkeel.usercode import BadEntrypoint

_STATE = "flower"
_RECIPE = 'name in spec.initialModel a file of {f"{i:05d}": array for i, array in enumerate(arrays)}'


def adapt(found: Any, site: Site) -> Learner | None:
    """Return a Learner if `found` is a Flower client, its class, or a client_fn."""
    if flower_mods.is_client_app(found):
        raise flower_mods.refusal_of(found)
    if learner := _adapt_client(found, site):
        flower_mods.check_apps_of(found)
    return learner


def _adapt_client(found: Any, site: Site) -> Learner | None:
    if isinstance(found, type) and issubclass(found, NumPyClient):
        offered = site.config | {"site": site}
        found = found(
            **{name: offered[name] for name in inspect.signature(found).parameters if name in offered}
        )
    if isinstance(found, NumPyClient | Client):
        return _FlowerLearner(lambda _: found, site)
    parameters = list(inspect.signature(found).parameters.values()) if inspect.isfunction(found) else []
    if len(parameters) != 1:
        return None
    name, annotation = parameters[0].name, str(parameters[0].annotation)
    if name == "cid" and "Site" not in annotation:
        return _FlowerLearner(lambda _: found(str(site.index)), site)
    is_client_fn = "Context" in annotation or ("client" in found.__name__ and name in ("context", "ctx"))
    return _FlowerLearner(found, site) if is_client_fn else None


class _FlowerLearner(Learner):
    """A client_fn is called for every task, as Flower does, and its `context.state` is the site's state."""

    def __init__(self, client_fn: Callable[[Any], Any], site: Site) -> None:
        self._client_fn = client_fn
        self._site = site

    def initial_model(self) -> Mapping[str, Array]:
        client, _ = self._client({})
        if type(client).get_parameters is not NumPyClient.get_parameters:
            return _numbered(client.get_parameters({}))
        # Flower's torch quickstart leaves this to the server, which sends the same module's state_dict.
        modules = [value for value in vars(client).values() if hasattr(value, "named_parameters")]
        modules = [module for module in modules if next(module.parameters(), None) is not None]
        if len(modules) != 1:
            raise BadEntrypoint(f"the Flower client has no get_parameters; add one, or {_RECIPE}")
        return _numbered([tensor.cpu().numpy() for tensor in modules[0].state_dict().values()])

    def train(self, model: Model, task: Task) -> Result:
        client, context = self._client(task.state)
        if type(client).fit is NumPyClient.fit:
            raise BadEntrypoint("the Flower client has no fit; add one, or give this site tasks: [Evaluate]")
        arrays, examples, metrics = _triple(client.fit(_in_order(model), self._config(task)), "fit")
        if not hasattr(arrays, "__len__") or len(arrays) != len(model):
            raise TensorError(
                f"fit did not return a list of {len(model)} arrays, like the one that it was given"
            )
        stored = _stored(context).SerializeToString()
        return Result(
            model=dict(zip(model, arrays, strict=True)),
            weight=examples,
            metrics=metrics,
            state={_STATE: np.frombuffer(stored, np.uint8)} if stored or task.state else None,
        )

    def evaluate(self, model: Model, task: Task) -> Result:
        client, context = self._client(task.state)
        if type(client).evaluate is NumPyClient.evaluate:
            return super().evaluate(model, task)
        before = _stored(context)
        loss, examples, metrics = _triple(client.evaluate(_in_order(model), self._config(task)), "evaluate")
        if _stored(context) != before:
            notices.give("What evaluate puts in context.state is dropped; only what fit puts there is kept")
        return Result(weight=examples, metrics={**metrics, "loss": loss})

    def _client(self, state: Mapping[str, Any]) -> tuple[NumPyClient, Any]:
        # Not at the top: a learner that only happens to import an older Flower must not fail on these.
        try:
            from flwr.common import Context, RecordDict, serde
            from flwr.proto.recorddict_pb2 import RecordDict as StoredRecords
        except ImportError:
            raise BadEntrypoint(
                "this flwr is too old for fedkeel's adapter; install flwr 1.42 or later"
            ) from None
        site, records = self._site, RecordDict()
        if _STATE in state:
            records = serde.recorddict_from_proto(StoredRecords.FromString(state[_STATE].tobytes()))
        context = Context(
            run_id=site.seed,
            node_id=site.index,
            node_config={"partition-id": site.index, "num-partitions": site.count, **site.config},
            state=records,
            run_config=dict(site.config),
        )
        made = self._client_fn(context)
        # to_client() wraps a NumPyClient in a Client.
        client = getattr(made, "numpy_client", made)
        if not isinstance(client, NumPyClient):
            raise BadEntrypoint(
                f"the Flower client is a {type(made).__name__}; only a NumPyClient is supported"
            )
        return client, context

    def _config(self, task: Task) -> dict[str, Any]:
        rate = {} if task.learning_rate is None else {"learning_rate": task.learning_rate}
        return {**self._site.config, "server_round": task.round, **rate}


def _stored(context: Any) -> Any:
    from flwr.common.serde import recorddict_to_proto

    return recorddict_to_proto(context.state)


def _numbered(arrays: Iterable[Array]) -> Model:
    return {f"{place:05d}": array for place, array in enumerate(arrays)}


def _in_order(model: Model) -> list[Array]:
    if list(model) != list(_numbered(model.values())):
        raise TensorError(
            f"a Flower client takes arrays by position, which these names do not give; {_RECIPE}"
        )
    return list(model.values())


def _triple(returned: Any, method: str) -> tuple[Any, Any, Any]:
    match returned:
        case (first, examples, Mapping() as metrics):
            return first, examples, metrics
    first = "arrays" if method == "fit" else "loss"
    raise TensorError(f"{method} returned a {type(returned).__name__}; return ({first}, examples, metrics)")
