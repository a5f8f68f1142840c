"""Runs a Flower NumPyClient, unchanged, as a Learner.

Flower passes a model as a list of arrays, so each tensor is named by its position: 00000, 00001 and so on.
"""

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

_STATE_KEY = "flower"
_NAMING_ADVICE = 'name in spec.initialModel a file of {f"{i:05d}": array for i, array in enumerate(arrays)}'


def adapt(found: Any, site: Site) -> Learner | None:
    """Return a Learner if `found` is a Flower client, its class, or a client_fn."""
    if flower_mods.is_client_app(found):
        raise flower_mods.refusal_of(found)
    learner = _adapt_client(found, site)
    if learner:
        flower_mods.check_apps_of(found)
    return learner


def _adapt_client(found: Any, site: Site) -> Learner | None:
    if isinstance(found, type) and issubclass(found, NumPyClient):
        found = _instantiate(found, site)
    if isinstance(found, NumPyClient | Client):
        return _FlowerLearner(lambda _: found, site)
    if inspect.isfunction(found):
        return _adapt_function(found, site)
    return None


def _instantiate(client_class: type[NumPyClient], site: Site) -> NumPyClient:
    """Make a client. Its constructor may ask by name for `site` and for any key of the site's config."""
    offered = site.config | {"site": site}
    wanted = inspect.signature(client_class).parameters
    return client_class(**{name: offered[name] for name in wanted if name in offered})


def _adapt_function(function: Callable[[Any], Any], site: Site) -> Learner | None:
    """Return a Learner if the signature is that of a client_fn, which takes a `cid` or a Context."""
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) != 1:
        return None
    name = parameters[0].name
    annotation = str(parameters[0].annotation)
    if name == "cid" and "Site" not in annotation:
        return _FlowerLearner(lambda _: function(str(site.index)), site)
    is_named_like_client_fn = "client" in function.__name__ and name in ("context", "ctx")
    if "Context" in annotation or is_named_like_client_fn:
        return _FlowerLearner(function, site)
    return None


class _FlowerLearner(Learner):
    """A Learner that calls a client_fn for every task, as Flower does.

    The client's `context.state` is kept as the site's state.
    """

    def __init__(self, client_fn: Callable[[Any], Any], site: Site) -> None:
        self._client_fn = client_fn
        self._site = site

    def initial_model(self) -> Mapping[str, Array]:
        client, _ = self._client({})
        if type(client).get_parameters is not NumPyClient.get_parameters:
            return _numbered(client.get_parameters({}))
        # The client in Flower's torch quickstart has no get_parameters. There the server builds the same
        # module and sends its state_dict, so the state_dict of the client's only module is used here.
        modules = [value for value in vars(client).values() if hasattr(value, "named_parameters")]
        modules = [module for module in modules if next(module.parameters(), None) is not None]
        if len(modules) != 1:
            raise BadEntrypoint(f"the Flower client has no get_parameters; add one, or {_NAMING_ADVICE}")
        return _numbered([tensor.cpu().numpy() for tensor in modules[0].state_dict().values()])

    def train(self, model: Model, task: Task) -> Result:
        client, context = self._client(task.state)
        if type(client).fit is NumPyClient.fit:
            raise BadEntrypoint("the Flower client has no fit; add one, or give this site tasks: [Evaluate]")
        arrays, examples, metrics = _unpack_result(client.fit(_in_order(model), self._config(task)), "fit")
        if not hasattr(arrays, "__len__") or len(arrays) != len(model):
            raise TensorError(
                f"fit did not return a list of {len(model)} arrays, like the one that it was given"
            )
        stored = _state_message(context).SerializeToString()
        state = None
        if stored or task.state:
            state = {_STATE_KEY: np.frombuffer(stored, np.uint8)}
        return Result(
            model=dict(zip(model, arrays, strict=True)),
            weight=examples,
            metrics=metrics,
            state=state,
        )

    def evaluate(self, model: Model, task: Task) -> Result:
        client, context = self._client(task.state)
        if type(client).evaluate is NumPyClient.evaluate:
            return super().evaluate(model, task)
        before = _state_message(context)
        loss, examples, metrics = _unpack_result(
            client.evaluate(_in_order(model), self._config(task)), "evaluate"
        )
        if _state_message(context) != before:
            notices.give("What evaluate puts in context.state is dropped; only what fit puts there is kept")
        return Result(weight=examples, metrics={**metrics, "loss": loss})

    def _client(self, state: Mapping[str, Any]) -> tuple[NumPyClient, Any]:
        """Call the client_fn with a Context that holds the site's state. Return the client and Context."""
        # An older Flower lacks these. They are imported late, so that a learner which imports such a Flower
        # for another purpose still works.
        try:
            from flwr.common import Context, RecordDict, serde
            from flwr.proto.recorddict_pb2 import RecordDict as StoredRecords
        except ImportError:
            raise BadEntrypoint(
                "this flwr is too old for fedkeel's adapter; install flwr 1.42 or later"
            ) from None
        site = self._site
        records = RecordDict()
        if _STATE_KEY in state:
            records = serde.recorddict_from_proto(StoredRecords.FromString(state[_STATE_KEY].tobytes()))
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
        config: dict[str, Any] = {**self._site.config, "server_round": task.round}
        if task.learning_rate is not None:
            config["learning_rate"] = task.learning_rate
        return config


def _state_message(context: Any) -> Any:
    from flwr.common.serde import recorddict_to_proto

    return recorddict_to_proto(context.state)


def _numbered(arrays: Iterable[Array]) -> Model:
    return {f"{place:05d}": array for place, array in enumerate(arrays)}


def _in_order(model: Model) -> list[Array]:
    if list(model) != list(_numbered(model.values())):
        raise TensorError(
            f"a Flower client takes arrays by position, which these names do not give; {_NAMING_ADVICE}"
        )
    return list(model.values())


def _unpack_result(returned: Any, method: str) -> tuple[Any, Any, Any]:
    match returned:
        case (first, examples, Mapping() as metrics):
            return first, examples, metrics
    first = "arrays" if method == "fit" else "loss"
    raise TensorError(f"{method} returned a {type(returned).__name__}; return ({first}, examples, metrics)")
